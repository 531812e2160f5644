"""Reads and writes safetensors a block at a time. The library's own writer would need every tensor in memory first."""

import json
import struct
from collections.abc import Mapping
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from speed_strategy.checkpoint.errors import CheckpointError
from speed_strategy.checkpoint.location import Sink
from speed_strategy.zero.offload.placement import as_bytes
from speed_strategy.zero.state_dict.lazy_tensor import LazyTensor, blocks, copy_of

_DTYPES = {
    torch.float64: "F64", torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16",
    torch.float8_e4m3fn: "F8_E4M3", torch.float8_e5m2: "F8_E5M2", torch.complex64: "C64", torch.bool: "BOOL",
    torch.int64: "I64", torch.int32: "I32", torch.int16: "I16", torch.int8: "I8",
    torch.uint64: "U64", torch.uint32: "U32", torch.uint16: "U16", torch.uint8: "U8",
}  # fmt: skip


def read_safetensors(file: Path) -> dict[str, Tensor]:
    """The file's tensors, as lazy tensors."""
    from safetensors import SafetensorError, safe_open

    def read(key: str, start: int, stop: int) -> Tensor:
        # An open file keeps every page that was read from it in this process's memory.
        with safe_open(file, "pt") as opened:
            return opened.get_tensor(key).reshape(-1)[start:stop]

    dtypes = {name: dtype for dtype, name in _DTYPES.items()}
    tensors: dict[str, Tensor] = {}
    try:
        with safe_open(file, "pt") as opened:
            for key in opened.keys():  # noqa: SIM118
                entry = opened.get_slice(key)
                dtype = dtypes.get(entry.get_dtype()) or opened.get_tensor(key).dtype
                tensors[key] = LazyTensor(
                    torch.empty(entry.get_shape(), dtype=dtype, device="meta"), partial(read, key)
                )
    except SafetensorError as error:
        raise ValueError(f"{file} is not a complete safetensors file: {error}.") from error
    return tensors


def write_safetensors(tensors: Mapping[str, Tensor], sink: Sink) -> None:
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    # The format allows no padding. Writing the widest dtypes first keeps every tensor aligned.
    names, end = sorted(tensors, key=lambda name: -tensors[name].itemsize), 0
    for name in names:
        tensor = tensors[name]
        if tensor.dtype not in _DTYPES:
            raise CheckpointError(f"safetensors can't hold {name}, which is {tensor.dtype}. Export to a .ckpt file.")
        span = [end, end + tensor.nbytes]
        header[name], end = {"dtype": _DTYPES[tensor.dtype], "shape": [*tensor.shape], "data_offsets": span}, span[1]
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    sink.write(struct.pack("<Q", len(text)) + text)
    for tensor in (tensors[name] for name in names if tensors[name].numel()):
        for block in blocks(tensor if tensor.is_contiguous() else copy_of(tensor).contiguous()):
            sink.write(as_bytes(block))

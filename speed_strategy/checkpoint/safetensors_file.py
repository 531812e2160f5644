"""Writes safetensors a block at a time. The library's own writer would need every tensor in memory first."""

import json
import struct
from collections.abc import Mapping

import torch
from torch import Tensor

from speed_strategy.checkpoint.errors import CheckpointError
from speed_strategy.checkpoint.location import Sink
from speed_strategy.zero.deferred import blocks, copy_of
from speed_strategy.zero.disk import as_bytes

_DTYPES = {
    torch.float64: "F64", torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16",
    torch.float8_e4m3fn: "F8_E4M3", torch.float8_e5m2: "F8_E5M2", torch.complex64: "C64", torch.bool: "BOOL",
    torch.int64: "I64", torch.int32: "I32", torch.int16: "I16", torch.int8: "I8",
    torch.uint64: "U64", torch.uint32: "U32", torch.uint16: "U16", torch.uint8: "U8",
}  # fmt: skip


def write_safetensors(tensors: Mapping[str, Tensor], sink: Sink) -> None:
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    # The format allows no gaps, so this is what aligns them.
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

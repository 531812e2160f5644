"""Packs a weight into one flat tensor of bytes, and unpacks it with bitsandbytes' kernels.

Bytes can be sharded and saved like any parameter, and `module.to(dtype)` leaves them alone.

| Format | Block | Layout |
|---|---|---|
| `nf4` | 64 | Half a byte for each weight. A byte for each block's scale. Floats: one for 256 scales, and their mean. |
| `int8` | 256 | A byte for each weight. A float for each block's scale. |
"""

import functools
import logging
import sys
from importlib.util import find_spec

import torch
import torch.nn.functional as F
from torch import Tensor

from speed_strategy.recipe.errors import require_package
from speed_strategy.recipe.model.attention import without_hub_kernels
from speed_strategy.zero import trim_growth

_BLOCK = {"nf4": 64, "int8": 256}
_SCALES_IN_A_BLOCK = 256
# Larger pieces leave holes in the heap.
_PACKED_AT_ONCE = 2**19
_FLOAT = 4
_LARGEST_INT8 = 127
_ops = torch.ops.bitsandbytes


def import_bitsandbytes() -> None:
    """If it is installed. On CPUs with bf16, a plain import would run a kernel from the Hub, or warn that it can't."""
    if "bitsandbytes" not in sys.modules and find_spec("bitsandbytes"):
        logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
        with without_hub_kernels(), torch.device("cpu"):
            import bitsandbytes  # noqa: F401


def require_bitsandbytes(user: str) -> None:
    require_package("bitsandbytes", user)
    import_bitsandbytes()


@functools.cache
def _table(quantization: str, device: torch.device) -> Tensor:
    """What each byte stands for: in `int8` a weight, and in `nf4` a scale."""
    from bitsandbytes.functional import create_dynamic_map

    with torch.device("cpu"), torch.inference_mode(False):
        if quantization == "nf4":
            return create_dynamic_map().to(device, torch.float32)
        return ((torch.arange(256, dtype=torch.float32) - _LARGEST_INT8) / _LARGEST_INT8).to(device)


@functools.cache
def _sizes(quantization: str, count: int) -> tuple[int, ...]:
    """The bytes of each part, for `count` weights. The last block is filled up with zeros."""
    number = -(-count // _BLOCK[quantization])
    if quantization == "int8":
        return number * _BLOCK[quantization], number * _FLOAT
    groups = -(-number // _SCALES_IN_A_BLOCK)
    return number * _BLOCK[quantization] // 2, number, -number % _FLOAT, groups * _FLOAT, _FLOAT


@torch.no_grad()
def pack(weight: Tensor, quantization: str) -> Tensor:
    """On the CPU, so that any machine makes the same bytes of a base that a checkpoint leaves out."""
    sizes, block = _sizes(quantization, weight.numel()), _BLOCK[quantization]
    packed = torch.zeros(sum(sizes), dtype=torch.uint8, device="meta" if weight.is_meta else "cpu")
    if weight.is_meta:
        return packed
    parts, scales = packed.split(sizes), torch.empty(-(-weight.numel() // block), dtype=torch.float32, device="cpu")
    stored, count = parts[0].view(len(scales), -1), _PACKED_AT_ONCE // block
    pieces = weight.reshape(-1).split(_PACKED_AT_ONCE)
    for piece, codes_out, scales_out in zip(pieces, stored.split(count), scales.split(count), strict=True):
        rows = F.pad(piece.to("cpu", torch.float32), (0, -len(piece) % block)).view(-1, block)
        codes, largest = _ops.quantize_4bit(rows, block, "nf4", torch.uint8) if quantization == "nf4" else _int8(rows)
        codes_out.copy_(codes.view_as(codes_out))
        scales_out.copy_(largest)
    if quantization == "int8":
        parts[1].view(torch.float32).copy_(scales)
        return packed
    # In fp32, the mean would depend on the number of threads.
    mean = scales.double().mean().float()
    codes, largest = _ops.quantize_blockwise(scales - mean, _table("nf4", packed.device), _SCALES_IN_A_BLOCK)
    parts[1].copy_(codes)
    parts[3].view(torch.float32).copy_(largest)
    parts[4].view(torch.float32).copy_(mean)
    return packed


def _int8(rows: Tensor) -> tuple[Tensor, Tensor]:
    largest = rows.abs().amax(dim=1)
    steps = rows / largest.clamp(min=torch.finfo().tiny).unsqueeze(1) * _LARGEST_INT8
    return steps.round_().add_(_LARGEST_INT8).to(torch.uint8), largest


def unpack(packed: Tensor, shape: torch.Size, quantization: str, dtype: torch.dtype) -> Tensor:
    count, block = shape.numel(), _BLOCK[quantization]
    if packed.is_meta:
        return torch.empty(shape, dtype=dtype, device="meta")
    if packed.is_cpu:  # Or the unpacked weights would leave more holes in malloc's heap than packing has saved.
        trim_growth()
    if quantization == "nf4":
        codes, scales = _nf4_parts(packed, count)
        weight = _ops.dequantize_4bit.default(codes, scales, block, "nf4", (len(scales), block), dtype)
    else:
        codes, scales = packed.split_with_sizes(_sizes(quantization, count))
        table = _table(quantization, packed.device)
        weight = _ops.dequantize_blockwise.default(codes, scales.view(torch.float32), table, block, dtype)
    return (weight if weight.numel() == count else weight.view(-1)[:count]).view(shape)


def _nf4_parts(packed: Tensor, count: int) -> tuple[Tensor, Tensor]:
    codes, scales, _, largest, mean = packed.split_with_sizes(_sizes("nf4", count))
    table, largest = _table("nf4", packed.device), largest.view(torch.float32)
    scales = _ops.dequantize_blockwise.default(scales, largest, table, _SCALES_IN_A_BLOCK, torch.float32)
    return codes, scales.add_(mean.view(torch.float32))


def multiply(input: Tensor, packed: Tensor, shape: torch.Size, quantization: str, bias: Tensor | None) -> Tensor:
    """`F.linear` in the input's dtype, without a graph."""
    if quantization == "nf4" and input.is_cuda and input.numel() and not shape[1] % _BLOCK["nf4"]:
        # For a few rows, as in generation, this multiplies without unpacking.
        codes, scales = _nf4_parts(packed, shape.numel())
        return _ops.gemm_4bit.default(input.contiguous(), codes.view(-1, 1), shape, scales, _BLOCK["nf4"], "nf4", bias)
    return F.linear(input, unpack(packed, shape, quantization, input.dtype), bias)

"""The kernel under `rotary`. With `transposed` it is that op's backward."""

import ctypes
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from speed_strategy.ops.backend import CudaOp, Op
from speed_strategy.ops.core.plans import Plan, planned
from speed_strategy.ops.core.tensors import TYPE_CODES, divide_up, pack_width, sample, widened, words
from speed_strategy.ops.native.cpu import CpuKernel
from speed_strategy.ops.native.cuda import THREADS, CudaModule
from speed_strategy.ops.native.interface import Variant

_HEADS_PER_THREAD = 4

# The struct starts with five words for each of the six tensors, of which the first is its address.
_ADDRESSES = slice(0, 6 * 5, 5)


class Rotation(NamedTuple):
    """Shaped as `rotary` says, with a batch dimension in cos and sin. Strides are free but for the last, which is 1."""

    query: Tensor
    key: Tensor
    cos: Tensor
    sin: Tensor
    new_query: Tensor
    new_key: Tensor


def _arrange(*tensors: Tensor) -> Rotation:
    return Rotation._make(tensor if tensor.stride(-1) == 1 else tensor.contiguous() for tensor in tensors)


def reference(input: Tensor, cos: Tensor, sin: Tensor, transposed: bool) -> Tensor:
    x, cos, sin = widened(input), cos.unsqueeze(1), sin.unsqueeze(1)
    half = x.shape[-1] // 2
    if transposed:
        first, second = (x * sin).split([half, half], dim=-1)
        return (x * cos + torch.cat([second, -first], dim=-1)).to(input.dtype)
    first, second = x.split([half, half], dim=-1)
    return (x * cos + torch.cat([-second, first], dim=-1) * sin).to(input.dtype)


def _reference(t: Rotation, transposed: bool) -> None:
    t.new_query.copy_(reference(t.query, t.cos, t.sin, transposed))
    t.new_key.copy_(reference(t.key, t.cos, t.sin, transposed))


def _arguments(t: Rotation, transposed: bool) -> ctypes.Array:
    """Rotary in csrc/common/rotary.h."""
    fields: list[int] = []
    for tensor in t:
        strides = tensor.stride()[:-1]
        if len(strides) == 2:
            strides = (strides[0] if tensor.shape[0] > 1 else 0, 0, strides[1])
        fields += (tensor.data_ptr(), TYPE_CODES[tensor.dtype], *strides)
    batch, heads, length, width = t.query.shape
    return words(*fields, batch * length, length, heads, t.key.shape[1], width // 2, transposed)


def _cpu(kernel: CpuKernel, t: Rotation, transposed: bool) -> Plan:
    struct = _arguments(t, transposed)
    return Plan(struct, _ADDRESSES, [kernel.prepare(struct, elements=2 * (t.query.numel() + t.key.numel()))]).run()


def _specialize(t: Rotation, transposed: bool) -> Variant:
    half = t.query.shape[3] // 2
    # cos and sin come from the cache, so their dtype doesn't narrow the pack: they only have to be aligned.
    pack = pack_width(half, t.query, t.key) if pack_width(half, t.cos, t.sin) > 1 else 1
    return t.query.dtype, t.cos.dtype, pack


def _cuda(module: CudaModule, t: Rotation, transposed: bool) -> Plan:
    batch, heads, length, width = t.query.shape
    pack: Any = module.variant[-1]
    threads = batch * length * divide_up(heads + t.key.shape[1], _HEADS_PER_THREAD) * (width // 2 // pack)
    struct = _arguments(t, transposed)
    return Plan(struct, _ADDRESSES, [module.prepare("rotary", struct, blocks=divide_up(threads, THREADS))]).run()


def _example(run: Callable[..., None], variant: Any, device: torch.device) -> list[Tensor]:
    dtype, angle_dtype, pack = variant
    batch, length, width = 2, 19, 6 * pack
    heads = sample(batch * length * 9 * width, dtype, device, seed=0).view(batch, length, 9, width).transpose(1, 2)
    cos, sin = sample(2 * length * width, angle_dtype, device, seed=1).view(2, 1, length, width)
    results = [torch.zeros_like(heads), torch.zeros_like(heads)]
    for transposed, result in zip((False, True), results, strict=True):
        run(Rotation(heads[:, :7], heads[:, 7:], cos, sin, result[:, :7], result[:, 7:]), transposed)
    return results


_SAMPLES: list[Variant] = [
    (torch.bfloat16, torch.float32, 8),
    (torch.float16, torch.float16, 8),
    (torch.float32, torch.float32, 4),
    (torch.bfloat16, torch.bfloat16, 1),
]

ROTARY = Op(name="rotary", reference=_reference, cpu=_cpu, cuda=CudaOp(_cuda, _example, _specialize, _SAMPLES))

run_rotation = planned(ROTARY, _arrange)

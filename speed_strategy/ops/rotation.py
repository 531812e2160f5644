"""Rotary position embedding of queries and keys. With `transposed`, its kernel is its own backward."""

import ctypes
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from speed_strategy.ops.backend import CudaOp, Op
from speed_strategy.ops.core.checks import check_shape, check_tensors
from speed_strategy.ops.core.library import define, is_plain_backward, needs_reference, reference_gradients
from speed_strategy.ops.core.plans import Plan, Planned
from speed_strategy.ops.core.tensors import TYPE_CODES, divide_up, pack_width, sample, widened, words
from speed_strategy.ops.native.cpu import CpuKernel
from speed_strategy.ops.native.cuda import THREADS, CudaModule
from speed_strategy.ops.native.interface import Variant

_HEADS_PER_THREAD = 4

# The struct starts with five words for each of the six tensors, of which the first is its address.
_ADDRESSES = slice(0, 6 * 5, 5)


def rotary(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """`x * cos + rotate_half(x) * sin` for x = query and x = key, as in transformers' `apply_rotary_pos_emb`.

    It is computed in fp32. Each result has its input's dtype and order in memory.

    Args:
        query, key: [batch, heads, sequence, width], with an even width. Their numbers of heads may differ.
        cos, sin: [batch or 1, sequence, width], or [sequence, width].
    """
    if key is None or cos is None or sin is None:
        raise TypeError("rotary needs tensors as key, cos and sin, but got None.")
    check_tensors("rotary", query=query, key=key, cos=cos, sin=sin)
    shape, key_shape, angles = query.shape, key.shape, cos.shape
    if len(shape) != 4 or len(key_shape) != 4 or shape[3] % 2:
        raise ValueError(
            "rotary needs query and key of shape [batch, heads, sequence, width] with an even width, "
            f"but got {list(shape)} and {list(key_shape)}."
        )
    batch, _, length, width = shape
    check_shape("rotary", "key", key, (batch, key_shape[1], length, width), "that of query but for the heads")
    check_shape("rotary", "sin", sin, angles, "that of cos")
    if len(angles) == 2:
        cos, sin = cos.unsqueeze(0), sin.unsqueeze(0)
    if cos.shape != (1, length, width):
        check_shape("rotary", "cos", cos, (batch, length, width), "or that with a batch of 1 or none")
    if needs_reference(query, key, cos, sin):
        return reference(query, key, cos, sin, False)

    # The kernel takes one dtype for each pair.
    if cos.dtype != sin.dtype:
        cos, sin = cos.float(), sin.float()
    if query.dtype != key.dtype:
        query, key = (_ROTARY(heads, heads[:, :0], cos, sin, False, None)[0] for heads in (query, key))
        return query, key
    return _ROTARY(query, key, cos, sin, False, None)


def reference(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, transposed: bool) -> tuple[Tensor, Tensor]:
    return _rotated(query, cos, sin, transposed), _rotated(key, cos, sin, transposed)


def _order(tensor: Tensor) -> list[int]:
    """Batch, heads and sequence, from outermost in memory to innermost. One that was expanded goes first."""
    strides = tensor.stride()
    if strides[0] >= strides[2] >= strides[1] > 0:
        return [0, 2, 1]
    return sorted(range(3), key=lambda dimension: (bool(strides[dimension] != 0), -strides[dimension]))


def _outputs(
    query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, transposed: bool, orders: Sequence[int] | None
) -> tuple[Tensor, Tensor]:
    orders = orders or _order(query) + _order(key)
    return (
        torch.empty_permuted(query.shape, (*orders[:3], 3), dtype=query.dtype, device=query.device),
        torch.empty_permuted(key.shape, (*orders[3:], 3), dtype=key.dtype, device=key.device),
    )


def _forward(
    query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, transposed: bool, orders: Sequence[int] | None
) -> tuple[Tensor, Tensor]:
    run = _PLANNED if query.numel() or key.numel() else _outputs
    return run(query, key, cos, sin, transposed, orders and tuple(orders))


def _save(ctx: Any, arguments: tuple, outputs: tuple[Tensor, Tensor]) -> None:
    query, key, cos, sin, ctx.transposed, _ = arguments
    # Gradients in the inputs' order pass back through the projections' transposes and views without a copy.
    ctx.orders = (*_order(query), *_order(key))
    ctx.save_for_backward(cos, sin, *([query, key] if cos.requires_grad or sin.requires_grad else []))


def _gradients(ctx: Any, *grads: Tensor) -> tuple:
    cos, sin, *inputs = ctx.saved_tensors
    grad_angles: Sequence[Tensor | None] = (None, None)
    if inputs:
        needed = (False, False, *ctx.needs_input_grad[2:4], False)
        grad_angles = reference_gradients(reference, (*inputs, cos, sin, ctx.transposed), grads, needed)[2:4]
    # The op is linear in query and key, so its transpose is the gradient, and can be differentiated in turn.
    if not is_plain_backward():
        return *reference(grads[0], grads[1], cos, sin, not ctx.transposed), *grad_angles, None, None
    return *_ROTARY(*grads, cos, sin, not ctx.transposed, ctx.orders), *grad_angles, None, None


class Rotation(NamedTuple):
    """Shaped as `rotary` says, with a batch dimension in cos and sin. Strides are free but for the last, which is 1."""

    query: Tensor
    key: Tensor
    cos: Tensor
    sin: Tensor
    new_query: Tensor
    new_key: Tensor


def arrange(*arguments: Any) -> tuple[Rotation, bool]:
    """Takes the fields of a `Rotation`, and then `transposed`."""
    return Rotation._make(each if each.stride(-1) == 1 else each.contiguous() for each in arguments[:6]), arguments[6]


def _rotated(input: Tensor, cos: Tensor, sin: Tensor, transposed: bool) -> Tensor:
    x, cos, sin = widened(input), cos.unsqueeze(1), sin.unsqueeze(1)
    half = x.shape[-1] // 2
    if transposed:
        first, second = (x * sin).split([half, half], dim=-1)
        return (x * cos + torch.cat([second, -first], dim=-1)).to(input.dtype)
    first, second = x.split([half, half], dim=-1)
    return (x * cos + torch.cat([-second, first], dim=-1) * sin).to(input.dtype)


def _kernel_reference(t: Rotation, transposed: bool) -> None:
    t.new_query.copy_(_rotated(t.query, t.cos, t.sin, transposed))
    t.new_key.copy_(_rotated(t.key, t.cos, t.sin, transposed))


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

ROTARY = Op(name="rotary", reference=_kernel_reference, cpu=_cpu, cuda=CudaOp(_cuda, _example, _specialize, _SAMPLES))

_PLANNED = Planned(ROTARY, 4, _outputs, arrange)

_ROTARY = define(
    "rotary(Tensor query, Tensor key, Tensor cos, Tensor sin, bool transposed, int[]? orders) -> (Tensor, Tensor)",
    kernel=_forward,
    fake=_outputs,
    setup_context=_save,
    backward=_gradients,
    planned=_PLANNED,
)

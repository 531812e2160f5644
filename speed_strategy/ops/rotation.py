"""Rotary position embedding of queries and keys. Transposed, its kernel is its own backward."""

import ctypes
import math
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

# The bits of a layout. With none, all of each head is rotated, and in every tensor a pair is column i of each half.
TRANSPOSED = 1
# In these tensors, a pair is columns 2i and 2i + 1.
INTERLEAVED_INPUT, INTERLEAVED_OUTPUT, INTERLEAVED_ANGLES = 2, 4, 8
INTERLEAVED = INTERLEAVED_INPUT | INTERLEAVED_OUTPUT
# cos and sin have one column for each pair.
SHARED_ANGLES = 16
# A head has more columns than cos and sin rotate. They are copied, and lie after or before the others.
PASSES_AFTER, PASSES_BEFORE = 32, 64


def rotary(
    query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, *, rotary_dim: int | None = None, interleaved: bool = False
) -> tuple[Tensor, Tensor]:
    """`x * cos + rotate_half(x) * sin` for x = query and x = key, as in transformers' `apply_rotary_pos_emb`.

    It is computed in fp32. Each result has its input's dtype and order in memory.

    Args:
        query, key: [batch, heads, sequence, width], with an even width. Their numbers of heads may differ.
        cos, sin: [batch or 1, sequence, rotary_dim], or [sequence, rotary_dim].
        rotary_dim: How many of each head's first columns are rotated, by default all. The others are copied.
        interleaved: A pair is two neighbouring columns, in cos and sin too, and not a column of each half.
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
    rotated = width if rotary_dim is None else rotary_dim
    if rotary_dim is not None and (rotated % 2 or not 0 < rotated <= width):
        raise ValueError(f"rotary needs an even rotary_dim from 2 to the heads' width, {width}, but got {rotated}.")
    if len(angles) == 2:
        cos, sin = cos.unsqueeze(0), sin.unsqueeze(0)
    if cos.shape != (1, length, rotated):
        check_shape("rotary", "cos", cos, (batch, length, rotated), "or that with a batch of 1 or none")
    layout = (INTERLEAVED | INTERLEAVED_ANGLES if interleaved else 0) | (PASSES_AFTER if rotated < width else 0)
    return unchecked_rotary(query, key, cos, sin, layout, None)


def unchecked_rotary(
    query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, layout: int, orders: Sequence[int] | None
) -> tuple[Tensor, Tensor]:
    """`orders` has each result's `_order`. By default it is that of its input."""
    if needs_reference(query, key, cos, sin):
        return reference(query, key, cos, sin, layout)
    # The kernel takes one dtype for each pair.
    if cos.dtype != sin.dtype:
        cos, sin = cos.float(), sin.float()
    if query.dtype != key.dtype:
        query, key = (_ROTARY(heads, heads[:, :0], cos, sin, layout, orders)[0] for heads in (query, key))
        return query, key
    return _ROTARY(query, key, cos, sin, layout, orders)


def reference(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, layout: int) -> tuple[Tensor, Tensor]:
    return _rotated(query, cos, sin, layout), _rotated(key, cos, sin, layout)


def _transpose(layout: int) -> int:
    """The layout of the gradient, which reads what the op wrote."""
    differ = layout & INTERLEAVED not in (0, INTERLEAVED)
    return layout ^ TRANSPOSED ^ (INTERLEAVED if differ else 0)


def _count_pairs(cos: Tensor, layout: int) -> int:
    return cos.shape[-1] if layout & SHARED_ANGLES else cos.shape[-1] // 2


def _order(tensor: Tensor) -> list[int]:
    """Batch, heads and sequence, from outermost in memory to innermost. One that was expanded goes first."""
    strides = tensor.stride()
    if strides[0] >= strides[2] >= strides[1] > 0:
        return [0, 2, 1]
    return sorted(range(3), key=lambda dimension: (bool(strides[dimension] != 0), -strides[dimension]))


def _outputs(
    query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, layout: int, orders: Sequence[int] | None
) -> tuple[Tensor, Tensor]:
    orders = orders or _order(query) + _order(key)
    return (
        torch.empty_permuted(query.shape, (*orders[:3], 3), dtype=query.dtype, device=query.device),
        torch.empty_permuted(key.shape, (*orders[3:], 3), dtype=key.dtype, device=key.device),
    )


def _forward(
    query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, layout: int, orders: Sequence[int] | None
) -> tuple[Tensor, Tensor]:
    run = _PLANNED if query.numel() or key.numel() else _outputs
    return run(query, key, cos, sin, layout, orders and tuple(orders))


def _save(ctx: Any, arguments: tuple, outputs: tuple[Tensor, Tensor]) -> None:
    query, key, cos, sin, ctx.layout, _ = arguments
    # Gradients in the inputs' order pass back through the projections' transposes and views without a copy.
    ctx.orders = (*_order(query), *_order(key))
    ctx.save_for_backward(cos, sin, *([query, key] if cos.requires_grad or sin.requires_grad else []))


def _gradients(ctx: Any, *grads: Tensor) -> tuple:
    cos, sin, *inputs = ctx.saved_tensors
    grad_angles: Sequence[Tensor | None] = (None, None)
    if inputs:
        needed = (False, False, *ctx.needs_input_grad[2:4], False)
        grad_angles = reference_gradients(reference, (*inputs, cos, sin, ctx.layout), grads, needed)[2:4]
    # The op is linear in query and key, so its transpose is the gradient, and can be differentiated in turn.
    if not is_plain_backward():
        return *reference(grads[0], grads[1], cos, sin, _transpose(ctx.layout)), *grad_angles, None, None
    return *_ROTARY(*grads, cos, sin, _transpose(ctx.layout), ctx.orders), *grad_angles, None, None


class Rotation(NamedTuple):
    """Shaped as `rotary` says, with a batch dimension in cos and sin. Strides are free but for the last, which is 1."""

    query: Tensor
    key: Tensor
    cos: Tensor
    sin: Tensor
    new_query: Tensor
    new_key: Tensor


def arrange(*arguments: Any) -> tuple[Rotation, int]:
    """Takes the fields of a `Rotation`, and then a layout."""
    return Rotation._make(each if each.stride(-1) == 1 else each.contiguous() for each in arguments[:6]), arguments[6]


def _members(tensor: Tensor, interleaved: int) -> tuple[Tensor, ...]:
    """The first and the second of each pair."""
    half = tensor.shape[-1] // 2
    return tensor.unflatten(-1, (half, 2)).unbind(-1) if interleaved else tensor.split([half, half], dim=-1)


def _rotated(input: Tensor, cos: Tensor, sin: Tensor, layout: int) -> Tensor:
    passed = input.shape[-1] - 2 * _count_pairs(cos, layout)
    sizes = (passed if layout & PASSES_BEFORE else 0, input.shape[-1] - passed, 0 if layout & PASSES_BEFORE else passed)
    before, x, after = widened(input).split(list(sizes), dim=-1)
    x1, x2 = _members(x, layout & INTERLEAVED_INPUT)
    (cos1, cos2), (sin1, sin2) = (
        (table, table) if layout & SHARED_ANGLES else _members(table, layout & INTERLEAVED_ANGLES)
        for table in (cos.unsqueeze(1), sin.unsqueeze(1))
    )
    if layout & TRANSPOSED:
        sin1, sin2 = -sin2, -sin1
    results = [x1 * cos1 - x2 * sin1, x2 * cos2 + x1 * sin2]
    if layout & INTERLEAVED_OUTPUT:
        results = [torch.stack(results, dim=-1).flatten(-2)]
    return torch.cat([before, *results, after], dim=-1).to(input.dtype)


def _kernel_reference(t: Rotation, layout: int) -> None:
    t.new_query.copy_(_rotated(t.query, t.cos, t.sin, layout))
    t.new_key.copy_(_rotated(t.key, t.cos, t.sin, layout))


def _arguments(t: Rotation, layout: int) -> ctypes.Array:
    """Rotary in csrc/common/rotary.h."""
    fields: list[int] = []
    for tensor in t:
        strides = tensor.stride()[:-1]
        if len(strides) == 2:
            strides = (strides[0] if tensor.shape[0] > 1 else 0, 0, strides[1])
        fields += (tensor.data_ptr(), TYPE_CODES[tensor.dtype], *strides)
    batch, heads, length, width = t.query.shape
    pairs = _count_pairs(t.cos, layout)
    return words(*fields, batch * length, length, heads, t.key.shape[1], pairs, layout, width - 2 * pairs)


def _cpu(kernel: CpuKernel, t: Rotation, layout: int) -> Plan:
    struct = _arguments(t, layout)
    return Plan(struct, _ADDRESSES, [kernel.prepare(struct, elements=2 * (t.query.numel() + t.key.numel()))]).run()


def _specialize(t: Rotation, layout: int) -> Variant:
    unit = math.gcd(_count_pairs(t.cos, layout), t.query.shape[3] // 2)
    # cos and sin come from the cache, so their dtype doesn't narrow the pack: they only have to be aligned.
    pack = pack_width(unit, t.query, t.key) if pack_width(unit, t.cos, t.sin) > 1 else 1
    return t.query.dtype, t.cos.dtype, pack, layout & ~TRANSPOSED


def _cuda(module: CudaModule, t: Rotation, layout: int) -> Plan:
    batch, heads, length, width = t.query.shape
    pack: Any = module.variant[2]
    threads = batch * length * divide_up(heads + t.key.shape[1], _HEADS_PER_THREAD) * (width // 2 // pack)
    struct = _arguments(t, layout)
    return Plan(struct, _ADDRESSES, [module.prepare("rotary", struct, blocks=divide_up(threads, THREADS))]).run()


def _example(run: Callable[..., None], variant: Any, device: torch.device) -> list[Tensor]:
    dtype, angle_dtype, pack, layout = variant
    batch, length, width = 2, 19, (10 if layout & (PASSES_AFTER | PASSES_BEFORE) else 6) * pack
    columns = (3 if layout & SHARED_ANGLES else 6) * pack
    heads = sample(batch * length * 9 * width, dtype, device, seed=0).view(batch, length, 9, width).transpose(1, 2)
    cos, sin = sample(2 * length * columns, angle_dtype, device, seed=1).view(2, 1, length, columns)
    results = [torch.zeros_like(heads), torch.zeros_like(heads)]
    for transposed, result in zip((0, TRANSPOSED), results, strict=True):
        run(Rotation(heads[:, :7], heads[:, 7:], cos, sin, result[:, :7], result[:, 7:]), layout | transposed)
    return results


_SAMPLES: list[Variant] = [
    (torch.bfloat16, torch.float32, 8, 0),
    (torch.float16, torch.float16, 8, 0),
    (torch.float32, torch.float32, 4, 0),
    (torch.bfloat16, torch.bfloat16, 1, 0),
    (torch.bfloat16, torch.float32, 8, INTERLEAVED | INTERLEAVED_ANGLES | PASSES_AFTER),
    (torch.float16, torch.float32, 8, INTERLEAVED_INPUT | SHARED_ANGLES),
    (torch.float32, torch.float32, 1, INTERLEAVED_OUTPUT | PASSES_BEFORE),
]

ROTARY = Op(name="rotary", reference=_kernel_reference, cpu=_cpu, cuda=CudaOp(_cuda, _example, _specialize, _SAMPLES))

_PLANNED = Planned(ROTARY, 4, _outputs, arrange)

_ROTARY = define(
    "rotary(Tensor query, Tensor key, Tensor cos, Tensor sin, int layout, int[]? orders) -> (Tensor, Tensor)",
    kernel=_forward,
    fake=_outputs,
    setup_context=_save,
    backward=_gradients,
    planned=_PLANNED,
)

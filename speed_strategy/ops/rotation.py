"""Rotary position embedding of queries and keys."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from speed_strategy.ops.core.checks import check_shape, check_tensors
from speed_strategy.ops.core.library import define, is_transformed, needs_reference, reference_gradients
from speed_strategy.ops.rotation_kernel import reference, run_rotation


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
        return _reference(query, key, cos, sin, False)

    # The kernel takes one dtype for each pair.
    if cos.dtype != sin.dtype:
        cos, sin = cos.float(), sin.float()
    if query.dtype != key.dtype:
        query, key = (_ROTARY(heads, heads[:, :0], cos, sin, False, None)[0] for heads in (query, key))
        return query, key
    return _ROTARY(query, key, cos, sin, False, None)


def _reference(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, transposed: bool) -> tuple[Tensor, Tensor]:
    return reference(query, cos, sin, transposed), reference(key, cos, sin, transposed)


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
    outputs = _outputs(query, key, cos, sin, transposed, orders)
    if query.numel() or key.numel():
        run_rotation((query, key, cos, sin, *outputs), transposed)
    return outputs


def _save(ctx: Any, arguments: tuple, outputs: tuple[Tensor, Tensor]) -> None:
    query, key, cos, sin, ctx.transposed, _ = arguments
    # Gradients in the inputs' order pass back through the projections' transposes and views without a copy.
    ctx.orders = _order(query) + _order(key)
    ctx.save_for_backward(cos, sin, *([query, key] if cos.requires_grad or sin.requires_grad else []))


def _gradients(ctx: Any, *grads: Tensor) -> tuple:
    cos, sin, *inputs = ctx.saved_tensors
    grad_angles: Sequence[Tensor | None] = (None, None)
    if inputs:
        needed = (False, False, *ctx.needs_input_grad[2:4], False)
        grad_angles = reference_gradients(_reference, (*inputs, cos, sin, ctx.transposed), grads, needed)[2:4]
    # The op is linear in query and key, so its transpose is the gradient, and can be differentiated in turn.
    if is_transformed():
        return *_reference(grads[0], grads[1], cos, sin, not ctx.transposed), *grad_angles, None, None
    return *_ROTARY(*grads, cos, sin, not ctx.transposed, ctx.orders), *grad_angles, None, None


_ROTARY = define(
    "rotary(Tensor query, Tensor key, Tensor cos, Tensor sin, bool transposed, int[]? orders) -> (Tensor, Tensor)",
    kernel=_forward,
    fake=_outputs,
    setup_context=_save,
    backward=_gradients,
)

"""RMSNorm and LayerNorm over the last dimension, each with an optional residual add."""

from typing import Any, overload

import torch
from torch import Tensor

from speed_strategy.ops.core.checks import check_last_dimension, check_shape, check_tensors
from speed_strategy.ops.core.library import applying, define, is_plain_backward, needs_reference, reference_gradients
from speed_strategy.ops.core.plans import Planned
from speed_strategy.ops.core.tensors import KERNEL_DTYPES, aligned, as_matrices, new_like
from speed_strategy.ops.norm_kernel import NORM_BACKWARD, NORM_FORWARD, NormBackward, NormForward, reference


@overload
def rms_norm(
    input: Tensor,
    weight: Tensor | None = ...,
    eps: float = ...,
    *,
    residual: None = ...,
    out_dtype: torch.dtype | None = ...,
) -> Tensor: ...
@overload
def rms_norm(
    input: Tensor,
    weight: Tensor | None = ...,
    eps: float = ...,
    *,
    residual: Tensor,
    out_dtype: torch.dtype | None = ...,
) -> tuple[Tensor, Tensor]: ...
def rms_norm(
    input: Tensor,
    weight: Tensor | None = None,
    eps: float = 1e-6,
    *,
    residual: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """`x / sqrt(mean(x^2) + eps) * weight` over the last dimension, computed in fp32 and rounded once.

    Args:
        residual: If given, x is `input + residual`, and the result is `(normed, x)`. Otherwise x is `input`.
        out_dtype: The dtype of the normed result. The default is that of x, with or without autocast.
    """
    return _norm("rms_norm", input, residual, weight, None, eps, False, out_dtype)


@overload
def layer_norm(
    input: Tensor,
    weight: Tensor | None = ...,
    bias: Tensor | None = ...,
    eps: float = ...,
    *,
    residual: None = ...,
    out_dtype: torch.dtype | None = ...,
) -> Tensor: ...
@overload
def layer_norm(
    input: Tensor,
    weight: Tensor | None = ...,
    bias: Tensor | None = ...,
    eps: float = ...,
    *,
    residual: Tensor,
    out_dtype: torch.dtype | None = ...,
) -> tuple[Tensor, Tensor]: ...
def layer_norm(
    input: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    residual: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """`(x - mean(x)) / sqrt(var(x) + eps) * weight + bias` over the last dimension. The keywords are `rms_norm`'s."""
    return _norm("layer_norm", input, residual, weight, bias, eps, True, out_dtype)


def _norm(
    name: str,
    input: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    centered: bool,
    out_dtype: torch.dtype | None,
) -> Any:
    check_tensors(name, input=input, residual=residual, weight=weight, bias=bias)
    check_last_dimension(name, input, weight=weight, bias=bias)
    check_shape(name, "residual", residual, input.shape, "that of input")
    if not isinstance(eps, (int, float)) or not eps >= 0:
        raise ValueError(f"{name} needs eps to be a number that isn't negative, but got {eps!r}.")
    if out_dtype is None:
        out_dtype = input.dtype if residual is None else torch.promote_types(input.dtype, residual.dtype)
    elif not isinstance(out_dtype, torch.dtype) or not out_dtype.is_floating_point:
        raise TypeError(f"{name} needs a floating-point out_dtype, but got {out_dtype!r}.")

    if out_dtype not in KERNEL_DTYPES or needs_reference(input, residual, weight, bias):
        total = input if residual is None else input + residual
        normed = reference(total, weight, bias, eps, centered, out_dtype)
        return normed if residual is None else (normed, total)

    # The kernels take a residual that has the sum's dtype, and one dtype for both parameters.
    if residual is not None and residual.dtype != input.dtype:
        input, residual = (residual, input) if input.dtype == torch.float32 else (input, residual.float())
    if weight is not None and bias is not None and weight.dtype != bias.dtype:
        weight, bias = weight.float(), bias.float()
    normed, total, _ = _NORM(input, residual, weight, bias, float(eps), centered, out_dtype)
    return normed if residual is None else (normed, total)


def _forward_outputs(
    input: Tensor, residual: Tensor | None, weight: Any, bias: Any, eps: float, centered: bool, out_dtype: torch.dtype
) -> tuple[Tensor, Tensor | None, Tensor]:
    statistics = torch.empty(*input.shape[:-1], 2, dtype=torch.float32, device=input.device)
    total = None if residual is None else new_like(residual)
    return new_like(input, out_dtype), total, statistics


def _arrange_forward(*arguments: Any) -> tuple:
    input, residual, weight, bias, normed, total, statistics = as_matrices(*arguments[:7])
    return NormForward(input, residual, aligned(weight), aligned(bias), total, normed, statistics), *arguments[7:9]


_FORWARD = Planned(NORM_FORWARD, 4, _forward_outputs, _arrange_forward, sources=(0, 1, 2, 3, 5, 4, 6))


def _forward(*arguments: Any) -> tuple[Tensor, Tensor | None, Tensor]:
    if arguments[0].numel():
        return _FORWARD(*arguments)
    normed, total, statistics = _forward_outputs(*arguments)
    return normed, total, statistics.zero_()


def _save(ctx: Any, arguments: tuple, outputs: tuple[Tensor, Tensor | None, Tensor]) -> None:
    input, residual, weight, bias, ctx.eps, ctx.centered, ctx.out_dtype = arguments
    _, total, statistics = outputs
    ctx.input_dtype, ctx.has_total = input.dtype, residual is not None or total is input
    ctx.save_for_backward(input if residual is None else total, weight, bias, statistics)
    ctx.mark_non_differentiable(*([statistics] if ctx.has_total or total is None else [statistics, total]))
    ctx.set_materialize_grads(False)


def _gradients(ctx: Any, grad_output: Tensor | None, grad_total: Tensor | None, _: None) -> tuple:
    """There is one more than the op has arguments, for `_Norm`. Autograd allows that of a None."""
    x, weight, bias, statistics = ctx.saved_tensors
    needs_input, needs_residual, needs_weight, needs_bias = ctx.needs_input_grad[:4]
    needs_x = needs_input or needs_residual
    grad_total = grad_total if ctx.has_total else None

    # Where no kernel gives the input's gradient in its own dtype, autograd casts it.
    if grad_output is None:
        grad_input = grad_x = grad_total
        grad_weight = grad_bias = None
    elif not is_plain_backward():
        arguments = (x, weight, bias, ctx.eps, ctx.centered, ctx.out_dtype)
        needed = (needs_x, needs_weight, needs_bias, False, False, False)
        grad_x, grad_weight, grad_bias = reference_gradients(reference, arguments, [grad_output], needed)[:3]
        grad_input = grad_x = grad_x if grad_x is None or grad_total is None else grad_x + grad_total
    else:
        copy_dtype = ctx.input_dtype if needs_input and ctx.input_dtype != x.dtype else None
        wanted = (needs_x, copy_dtype, needs_weight, bias.dtype if needs_bias else None)
        grad_x, grad_copy, grad_weight, grad_bias = _NORM_BACKWARD(
            grad_output, grad_total, x, weight, statistics, ctx.centered, *wanted
        )
        grad_input = grad_x if copy_dtype is None else grad_copy
    return (
        grad_input if needs_input else None,
        grad_x if needs_residual else None,
        grad_weight if needs_weight else None,
        grad_bias if needs_bias else None,
        *[None] * 4,
    )


def _backward_outputs(
    grad_output: Tensor,
    grad_total: Tensor | None,
    input: Tensor,
    weight: Any,
    statistics: Tensor,
    centered: bool,
    needs_input: bool,
    copy_dtype: torch.dtype | None,
    needs_weight: bool,
    bias_dtype: torch.dtype | None,
) -> tuple[Tensor | None, ...]:
    return (
        new_like(input) if needs_input else None,
        None if copy_dtype is None else new_like(input, copy_dtype),
        new_like(weight) if needs_weight else None,
        None if bias_dtype is None else input.new_empty(input.shape[-1], dtype=bias_dtype),
    )


def _arrange_backward(*arguments: Any) -> tuple[NormBackward, bool]:
    grad_output, grad_total, input, weight = as_matrices(*arguments[:4])
    statistics, *grads, centered = arguments[4:10]
    return NormBackward(grad_output, grad_total, input, aligned(weight), statistics.contiguous(), *grads), centered


_BACKWARD = Planned(NORM_BACKWARD, 5, _backward_outputs, _arrange_backward)


def _backward(*arguments: Any) -> tuple[Tensor | None, ...]:
    if arguments[0].numel():
        return _BACKWARD(*arguments)
    return tuple(None if grad is None else grad.zero_() for grad in _backward_outputs(*arguments))


class _Norm(torch.autograd.Function):
    """The op in eager mode, with `branches` as a further argument.

    With that there is no residual, and a view of the input is the second result, which a registered op may not give.
    Backward then adds that view's gradient within its kernel, where autograd would take a pass of its own.
    """

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, Tensor | None, Tensor]:
        arguments, branches = arguments[:-1], arguments[-1]
        normed, total, statistics = _FORWARD.replay(arguments) or _NORM(*arguments)
        _save(ctx, arguments, outputs := (normed, arguments[0] if branches else total, statistics))
        return outputs

    backward = staticmethod(_gradients)  # type: ignore[assignment]


# For a caller that has made the checks of `_norm`, and has tensors whose dtypes it would leave as they are. It takes
# the arguments from `input` on, and returns the norm, the sum and the statistics.
unchecked_norm = applying(_Norm)

_NORM = define(
    "norm(Tensor input, Tensor? residual, Tensor? weight, Tensor? bias, float eps, bool centered, ScalarType out_dtype)"
    " -> (Tensor normed, Tensor total, Tensor statistics)",
    kernel=_forward,
    fake=_forward_outputs,
    setup_context=_save,
    backward=_gradients,
    planned=_FORWARD,
)
_NORM_BACKWARD = define(
    "norm_backward(Tensor grad_output, Tensor? grad_total, Tensor input, Tensor? weight, Tensor statistics,"
    " bool centered, bool needs_input, ScalarType? copy_dtype, bool needs_weight, ScalarType? bias_dtype)"
    " -> (Tensor grad_input, Tensor grad_copy, Tensor grad_weight, Tensor grad_bias)",
    kernel=_backward,
    fake=_backward_outputs,
    planned=_BACKWARD,
)

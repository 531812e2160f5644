"""RMSNorm and LayerNorm over the last dimension, each with an optional residual add."""

from typing import Any, overload

import torch
from torch import Tensor

from speed_strategy.ops.checks import check_last_dimension, check_shape, check_tensors
from speed_strategy.ops.tensors import widened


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

    total = input if residual is None else input + residual
    normed = reference(total, weight, bias, eps, centered, out_dtype)
    return normed if residual is None else (normed, total)


def reference(
    input: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, centered: bool, out_dtype: torch.dtype
) -> Tensor:
    x = widened(input)
    if centered:
        x = x - x.mean(-1, keepdim=True)
    x = x * ((x * x).mean(-1, keepdim=True) + eps).rsqrt()
    if weight is not None:
        x = x * weight
    return (x if bias is None else x + bias).to(out_dtype)

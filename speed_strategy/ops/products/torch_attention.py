"""Serves the ops behind `F.scaled_dot_product_attention` with our kernels. Arguments are those of torch's ops."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

from speed_strategy._compat import fused_sdp_choice, get_tracing_state
from speed_strategy.ops.core.library import is_transformed
from speed_strategy.ops.core.tensors import PLAIN_TYPES
from speed_strategy.ops.products import attention_kernel
from speed_strategy.ops.products.attention import attend, check_arguments
from speed_strategy.ops.products.kernels import LEAST_WORK, attention_dtypes

# The kernels have a lane for each query.
_LEAST_QUERIES = 8


def _suits(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, dropout: float) -> bool:
    if dropout or query.ndim != 4 or key.ndim != 4 or not value.numel():
        return False
    if query.shape[2] < _LEAST_QUERIES or query.numel() * key.shape[2] < LEAST_WORK:
        return False
    try:
        check_arguments(query, key, value, mask)
    except (TypeError, ValueError):
        return False
    return True


def flash_suits(query: Tensor, key: Tensor, value: Tensor, dropout: float = 0, *_: Any, **options: Any) -> bool:
    mask = options.get("attn_mask")
    if mask is not None and mask.dtype not in (torch.float32, query.dtype):
        return False
    return _suits(query, key, value, mask, dropout) and value.shape[3] == query.shape[3]


def flash_backward_suits(grad: Tensor, *arguments: Any, **options: Any) -> bool:
    query, key, value, out, log_sums, dropout, _ = arguments
    if not (grad.shape == out.shape == query.shape and grad.dtype == out.dtype == query.dtype):
        return False
    if log_sums.shape != query.shape[:3] or log_sums.dtype != torch.float32:
        return False
    return flash_suits(query, key, value, dropout, **options)


def _scale(query: Tensor, scale: float | None) -> float:
    return query.shape[3] ** -0.5 if scale is None else scale


def flash(
    _: Any, query: Tensor, key: Tensor, value: Tensor, __: float = 0, causal: bool = False, **options: Any
) -> Any:
    scale = _scale(query, options.get("scale"))
    return attention_kernel.forward(query, key, value, options.get("attn_mask"), None, causal, scale, as_torch=True)


def flash_backward(_: Any, *arguments: Any, attn_mask: Tensor | None = None, scale: float | None = None) -> Any:
    grad, query, key, value, out, log_sums, _, causal = arguments
    return attention_kernel.backward(
        grad, query, key, value, attn_mask, None, out, log_sums, causal, _scale(query, scale)
    )


def whole(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    dropout: float = 0,
    causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor | None:
    """Takes the calls for which torch would first turn a boolean mask into floats, or would hold all the scores.

    Returns None for others.
    """
    tensors = (query, key, value) if mask is None else (query, key, value, mask)
    if not all(type(each) in PLAIN_TYPES and each.is_cpu for each in tensors):
        return None
    is_boolean = mask is not None and mask.dtype == torch.bool
    if not (is_boolean or enable_gqa or key.shape[-1:] != value.shape[-1:]):
        return None
    if mask is not None and (causal or mask.ndim < 2 or mask.requires_grad):
        return None
    if mask is not None and mask.dtype not in (torch.bool, torch.float32, query.dtype):
        return None
    # This switch, which `sdpa_kernel` sets, is for CPUs too.
    if not torch.backends.cuda.flash_sdp_enabled() or is_transformed() or get_tracing_state():
        return None
    if not _suits(query, key, value, mask, dropout) or not (enable_gqa or key.shape[1] == query.shape[1]):
        return None
    if query.dtype not in attention_dtypes():
        return None
    choice = fused_sdp_choice(query, key, value, mask, dropout, causal, scale=scale, enable_gqa=enable_gqa)
    is_flash = choice == SDPBackend.FLASH_ATTENTION.value
    if is_flash and not is_boolean:
        return None
    # Where torch would save no reference to a tensor, the caller may change it before backward.
    if mask is not None and torch.is_grad_enabled():
        mask = attention_kernel.unexpanded(mask).clone()
    if is_flash:
        return attend(query, key, value, mask, None, causal, _scale(query, scale))[0]
    # torch's other path works in fp32, which keeps far more of a gradient when keys or values have a common part.
    copies = (each.to(torch.float32, copy=True) for each in (query, key, value))
    out = attend(*copies, mask, None, causal, _scale(query, scale))[0]
    return out.to(query.dtype, copy=True, memory_format=torch.contiguous_format)

"""Attention that skips what its masks hide."""

from numbers import Integral
from typing import Any

import torch
from torch import Tensor

# By name, since `Packing` puts a function that calls `attention` in its place.
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.flop_counter import register_flop_formula

from speed_strategy.ops.core.autocast import operand
from speed_strategy.ops.core.checks import check_shape, check_tensors
from speed_strategy.ops.core.library import define, is_plain_backward, needs_reference, reference_gradients
from speed_strategy.ops.core.tensors import KERNEL_DTYPES, widened
from speed_strategy.ops.native.cpu import Trait
from speed_strategy.ops.products import attention_kernel
from speed_strategy.ops.products.documents import Documents, attend_on_gpu
from speed_strategy.ops.products.kernels import traits


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    *,
    causal: bool = False,
    window: int | None = None,
    documents: Tensor | Documents | None = None,
    scale: float | None = None,
    dropout: float = 0.0,
) -> Tensor:
    """`F.scaled_dot_product_attention`, autocast included, in which a query sees the keys that all the options allow.

    Args:
        query, key, value: [batch, heads, sequence, width]. Key and value may have fewer heads, which adjacent heads
            of the query then share.
        mask: True where a query may see a key, or else a bias for the scores. It broadcasts to [batch, heads, queries,
            keys], so a mask for padding is [batch, 1, 1, keys].
        causal: Query i sees the keys up to i.
        window: Query i sees the keys that are fewer than so many places from i.
        documents: Integers, [batch or 1, sequence]. A query sees only its own run of equal numbers. A GPU
            skips the other keys if they are on the host, or are given as `Documents`.
        scale: The factor for the scores. By default it is one over the root of the width.
        dropout: The share of the weights to drop, which torch then does with its own code and random numbers.
    """
    if key is None or value is None:
        raise TypeError("attention needs tensors as key and value, but got None.")
    check_tensors("attention", query=query, key=key, value=value)
    query, key, value = map(_under_autocast, (query, key, value))
    check_arguments(query, key, value, mask)
    mask = None if mask is None else _under_autocast(mask)
    if not 0 <= dropout <= 1:
        raise ValueError(f"attention got dropout={dropout}. Use a probability from 0 to 1.")
    if isinstance(scale, Tensor):
        raise TypeError("attention needs a number as scale, but got a tensor. Multiply the query by it instead.")
    numbers, causal = documents.numbers if isinstance(documents, Documents) else documents, bool(causal)
    _check_ranges(query, key, window, numbers)
    scale = max(1, query.shape[3]) ** -0.5 if scale is None else float(scale)
    if query.is_cuda and mask is None and query.numel() and value.numel() and not needs_reference(query, key, value):
        if isinstance(documents, Tensor) and documents.is_cpu and not torch.compiler.is_compiling():
            documents = Documents(documents.expand(len(query), -1), query.device)
        if isinstance(documents, Documents) and documents.edges.is_cuda and len(documents.numbers) == len(query):
            out = attend_on_gpu(query, key, value, documents, causal, window, scale, dropout)
            if out is not None:
                return out
    ranges = _ranges(query, key, window, numbers)
    bias = None if mask is None or mask.dtype == torch.bool else mask
    suits = (
        query.is_cpu and query.numel() and value.numel() and not dropout and (bias is None or not bias.requires_grad)
    )
    if suits and not needs_reference(query, key, value, bias) and _has_kernels():
        return attend(query, key, value, mask, ranges, causal, scale)[0]

    dtype = query.dtype
    if bias is not None:
        # A GPU's kernels want one dtype, and 16 bits would ruin a bias such as ALiBi's.
        wide = torch.promote_types(dtype, bias.dtype)
        query, key, value, mask = (each.to(wide) for each in (query, key, value, bias))
    if mask is not None or ranges is not None:
        mask, causal = _joined_mask(query, key, mask, ranges, causal), False
        # With a mask, torch would hold all the scores rather than share heads.
        key, value = _for_each_head(key, query), _for_each_head(value, query)
    options: dict[str, Any] = {"scale": scale, "enable_gqa": key.shape[1] != query.shape[1]}
    return scaled_dot_product_attention(query, key, value, mask, dropout, causal, **options).to(dtype)


def _under_autocast(tensor: Tensor) -> Tensor:
    return operand(tensor) if tensor.dtype in KERNEL_DTYPES and not tensor.is_meta else tensor


@torch.compiler.assume_constant_result
def _has_kernels() -> bool:
    return Trait.PRODUCTS in traits()


def check_arguments(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> None:
    if not query.dtype == key.dtype == value.dtype:
        dtypes = [each.dtype for each in (query, key, value)]
        raise TypeError(f"attention needs query, key and value of one dtype, but got {dtypes}. Cast them first.")
    if not query.ndim == key.ndim == value.ndim == 4 or not key.shape[1] or query.shape[1] % key.shape[1]:
        raise ValueError(
            "attention needs query, key and value of shape [batch, heads, sequence, width], where the key's heads "
            f"divide the query's, but got {list(query.shape)}, {list(key.shape)} and {list(value.shape)}."
        )
    batch, heads, queries, width = query.shape
    check_shape("attention", "key", key, (batch, *key.shape[1:3], width), "with the batch and width of query")
    check_shape("attention", "value", value, (*key.shape[:3], value.shape[3]), "that of key but for the width")
    if mask is None:
        return
    if not isinstance(mask, Tensor) or not (mask.dtype == torch.bool or mask.dtype.is_floating_point):
        raise TypeError("attention needs a boolean or floating-point mask. For one of zeros and ones, use mask.bool().")
    if type(mask).__name__ == "CausalBias":
        raise TypeError(
            "attention needs a mask with values, which a CausalBias lacks. Pass causal=True or a boolean mask."
        )
    if mask.device != query.device:
        raise ValueError(f"attention got query on {query.device} but mask on {mask.device}. Move them to one device.")
    scores = (batch, heads, queries, key.shape[2])
    if not 1 <= mask.ndim <= 4 or any(
        n not in (1, full) for n, full in zip(mask.shape[::-1], scores[::-1], strict=False)
    ):
        raise ValueError(f"attention needs a mask that broadcasts to {list(scores)}, but got {list(mask.shape)}.")


def _check_ranges(query: Tensor, key: Tensor, window: int | None, documents: Tensor | None) -> None:
    batch, length, keys = query.shape[0], query.shape[2], key.shape[2]
    if window is not None and not (isinstance(window, Integral) and window >= 1):
        raise ValueError(
            f"attention got window={window!r}. Use a whole number of keys above 0, or None for all of them."
        )
    if documents is not None:
        if not isinstance(documents, Tensor) or documents.dtype.is_floating_point:
            raise TypeError("attention needs a tensor of integers as documents, with a number for each token.")
        if keys != length:
            raise ValueError(f"attention with documents needs a key for each query, but got {keys} for {length}.")
        if documents.shape != (1, length):
            check_shape("attention", "documents", documents, (batch, length), "or that with a batch of 1")


def _ranges(query: Tensor, key: Tensor, window: int | None, documents: Tensor | None) -> Tensor | None:
    if window is None and documents is None:
        return None
    length, keys = query.shape[2], key.shape[2]
    places = torch.arange(length, dtype=torch.int32, device=query.device)[None]
    reach = length + keys if window is None else min(int(window), length + keys)
    starts, ends = places - reach + 1, places + reach
    if documents is not None:
        documents = documents.to(query.device)
        is_first, is_last = documents != documents.roll(1, 1), documents != documents.roll(-1, 1)
        starts = starts.maximum(torch.where(is_first, places, 0).cummax(1).values)
        ends = ends.minimum(torch.where(is_last, places + 1, length).flip(1).cummin(1).values.flip(1))
    return torch.stack([starts, ends], -1)[:, None]


def _joined_mask(query: Tensor, key: Tensor, mask: Tensor | None, ranges: Tensor | None, causal: bool) -> Tensor:
    keys = torch.arange(key.shape[2], device=query.device)
    seen = torch.ones_like(keys, dtype=torch.bool).view(1, 1, 1, len(keys))
    if ranges is not None:
        seen = (ranges[..., :1] <= keys) & (keys < ranges[..., 1:])
    if causal:
        seen = seen & (keys <= torch.arange(query.shape[2], device=query.device)[:, None])
    if mask is None or mask.dtype == torch.bool:
        return seen if mask is None else seen & mask
    return torch.where(seen, mask, -torch.inf)


def _for_each_head(keys: Tensor, query: Tensor) -> Tensor:
    return keys if keys.shape[1] == query.shape[1] else keys.repeat_interleave(query.shape[1] // keys.shape[1], 1)


def _differentiable(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, ranges: Tensor | None, causal: bool, scale: float
) -> Tensor:
    """torch's fused attention has no second derivative."""
    scores = widened(query) @ widened(_for_each_head(key, query)).mT * scale
    mask = _joined_mask(query, key, mask, ranges, causal)
    scores = scores.masked_fill(~mask, -torch.inf) if mask.dtype == torch.bool else scores + mask
    blind = scores.isneginf().all(-1, keepdim=True)
    weights = scores.masked_fill(blind, 0).softmax(-1).masked_fill(blind, 0)
    return (weights @ widened(_for_each_head(value, query))).to(query.dtype)


def _save(ctx: Any, arguments: tuple, outputs: tuple[Tensor, Tensor]) -> None:
    *tensors, ctx.causal, ctx.scale = arguments
    ctx.save_for_backward(*tensors, *outputs)
    ctx.mark_non_differentiable(outputs[1])
    ctx.set_materialize_grads(False)


def _gradients(ctx: Any, grad: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
    if grad is None:
        return (None,) * 7
    saved, options = ctx.saved_tensors, (ctx.causal, ctx.scale)
    if not is_plain_backward():
        return reference_gradients(_differentiable, (*saved[:5], *options), [grad], ctx.needs_input_grad)
    return *_BACKWARD(grad, *saved, *options), None, None, None, None


_INPUTS, _OPTIONS = "Tensor query, Tensor key, Tensor value, Tensor? mask, Tensor? ranges", "bool causal, float scale"

# For arguments that have been checked. It also returns the logarithms that backward needs.
attend = define(
    f"attention({_INPUTS}, {_OPTIONS}) -> (Tensor, Tensor)",
    kernel=attention_kernel.forward,
    fake=attention_kernel.forward_outputs,
    setup_context=_save,
    backward=_gradients,
)
_BACKWARD = define(
    f"attention_backward(Tensor grad, {_INPUTS}, Tensor out, Tensor log_sums, {_OPTIONS}) -> (Tensor, Tensor, Tensor)",
    kernel=attention_kernel.backward,
    fake=attention_kernel.backward_outputs,
)


@register_flop_formula(torch.ops.speed_strategy.attention)
def _flops(query: torch.Size, key: torch.Size, value: torch.Size, *_: Any, **__: Any) -> int:
    """For torch's FlopCounterMode, which gives shapes, and counts the products of hidden keys too."""
    return 2 * query[0] * query[1] * query[2] * key[2] * (key[3] + value[3])


@register_flop_formula(torch.ops.speed_strategy.attention_backward)
def _backward_flops(grad: torch.Size, *shapes: Any, **_: Any) -> int:
    return 2 * _flops(*shapes)

"""Our attention kernels. Their results mean what those of torch's flash attention do, and are laid out alike.

Tensors are [batch, heads, sequence, width], and none is empty. `mask` is boolean or a bias, and broadcasts to the
scores. `ranges` is int32 [batch or 1, 1, queries, 2]: each query's first key, and the one after its last.

`log_sums` has the logarithm of each softmax's sum. Unless it is `as_torch`, a fourth dimension splits that into two
terms, of which the smaller would otherwise be lost where all of a query's keys have a huge bias.
"""

import struct

import torch
from torch import Tensor

from speed_strategy.ops.core.pages import on_huge_pages
from speed_strategy.ops.core.tensors import TYPE_CODES
from speed_strategy.ops.products.kernels import run

# AttentionArguments in csrc/cpu/products/attention.h.
_ATTENTION = struct.Struct("68qd")
_TENSORS = 12
_ABSENT = (0,) * 5
# The kernel knows for itself that ranges are int32.
_CODES = {**TYPE_CODES, torch.bool: 3, torch.int32: TYPE_CODES[torch.float32]}


def forward_outputs(
    query: Tensor, key: Tensor, value: Tensor, *_: object, as_torch: bool = False
) -> tuple[Tensor, Tensor]:
    batch, heads, length, width = query.shape
    like_query = value.shape[3] == width and query.stride(3) == 1
    out = torch.empty_like(query) if like_query else None
    if out is None or out.stride(3) != 1:
        out = _by_token(query, (batch, heads, length, value.shape[3]))
    terms = () if as_torch else (2,)
    return out, query.new_empty(batch, length, heads, *terms, dtype=torch.float32).transpose(1, 2)


def backward_outputs(grad: Tensor, query: Tensor, key: Tensor, value: Tensor, *_: object) -> tuple[Tensor, ...]:
    return tuple(_by_token(each, each.shape) for each in (query, key, value))


def _by_token(like: Tensor, shape: tuple[int, ...]) -> Tensor:
    return torch.empty_permuted(shape, (0, 2, 1, 3), dtype=like.dtype, device=like.device)


def forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    ranges: Tensor | None,
    causal: bool,
    scale: float,
    as_torch: bool = False,
) -> tuple[Tensor, Tensor]:
    out, log_sums = forward_outputs(query, key, value, as_torch=as_torch)
    on_huge_pages(out)
    _run("attention_forward", (query, key, value, mask, ranges, out), log_sums, (), causal, scale)
    return out, log_sums


def backward(
    grad: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    ranges: Tensor | None,
    out: Tensor,
    log_sums: Tensor,
    causal: bool,
    scale: float,
) -> tuple[Tensor, ...]:
    grads = tuple(map(on_huge_pages, backward_outputs(grad, query, key, value)))
    _run("attention_backward", (query, key, value, mask, ranges, out), log_sums, (grad, *grads), causal, scale)
    return grads


def unexpanded(tensor: Tensor) -> Tensor:
    """A view with a size of 1 wherever the tensor is broadcast."""
    return tensor if all(tensor.stride()) else tensor[tuple(slice(None if each else 1) for each in tensor.stride())]


def _run(name: str, inputs: tuple, log_sums: Tensor, grads: tuple[Tensor, ...], causal: bool, scale: float) -> None:
    query, key, value, mask, *rest = inputs
    (batch, heads, queries, width), (_, key_heads, keys, value_width) = query.shape, value.shape
    if mask is not None:
        mask = mask.expand(*[1] * (4 - mask.ndim), *mask.shape[:-1], keys)
    terms = (log_sums[..., None], None) if log_sums.ndim == 3 else log_sums.split(1, 3)
    # The list keeps any copies alive.
    tensors = [_with_adjacent_rows(each) for each in (query, key, value, mask, *rest, *terms, *grads)]
    fields = [field for each in tensors for field in _fields(each)] + [*_ABSENT] * (_TENSORS - len(tensors))
    arguments = _ATTENTION.pack(*fields, batch, heads, key_heads, queries, keys, width, value_width, causal, scale)
    run(name, arguments, query.dtype, batch * heads * queries * keys * (width + value_width))


def _with_adjacent_rows(tensor: Tensor | None) -> Tensor | None:
    if tensor is None or tensor.stride(3) == 1 or tensor.shape[3] == 1:
        return tensor
    return unexpanded(tensor).expand(-1, -1, -1, tensor.shape[3]).contiguous()


def _fields(tensor: Tensor | None) -> tuple[int, ...]:
    if tensor is None:
        return _ABSENT
    (batch, heads, length, _), strides = tensor.shape, tensor.stride()
    broadcast = strides[0] * (batch > 1), strides[1] * (heads > 1), strides[2] * (length > 1)
    return tensor.data_ptr(), _CODES[tensor.dtype], *broadcast

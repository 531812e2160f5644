"""Has torch's own matrix products and attention run on the quickest code that we have for this CPU.

The kernels sit in torch's dispatcher below autograd, which therefore saves and returns what it always does. A call that
is small, or that torch would refuse, goes on to torch.
"""

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

from speed_strategy._compat import (
    DisableAutocast,
    DispatchKey,
    dispatch_keyset_full_after,
    fused_sdp_choice,
    get_tracing_state,
    lookup_op,
    never_compile,
)
from speed_strategy.ops.core.library import is_transformed
from speed_strategy.ops.core.pages import LARGEST_BLOCK, embedding_gradient, on_huge_pages
from speed_strategy.ops.core.tensors import PLAIN_TYPES
from speed_strategy.ops.products import attention_kernel, kernels, widening
from speed_strategy.ops.products.attention import attend, check_arguments
from speed_strategy.ops.products.matmul import matmul_into

# Every op passes this dispatch key last, and these have no kernel there.
_KEY = "BackendSelect"
_BELOW = dispatch_keyset_full_after(DispatchKey.BackendSelect)
_FLASH = "_scaled_dot_product_flash_attention_for_cpu"
_PRODUCTS = ("mm", "mm.out", "addmm", "addmm.out", "bmm", "bmm.out", "baddbmm", "baddbmm.out")

# Packing or copying operands doesn't pay for fewer multiply-adds than this, nor for a matrix that is nearly a vector.
_LEAST_WORK = 2**19
_LEAST_SIDE, _LEAST_QUERIES = 4, 8

# What says whether to take a call, and what then computes it, given the op to go on with and the arguments.
_Route = tuple[Callable[..., bool], Callable[..., Any]]

_libraries: list[torch.library.Library] = []
_users = 0
_callers: set[int] = set()


@contextmanager
def quicker_products(narrow: bool = False) -> Iterator[None]:
    """It applies to all threads. Uses may overlap, and the first says whether the model is `narrow`.

    The products of a narrow model are so short that only widening is worth a look at each.
    """
    global _users
    if not _libraries:
        _libraries.append(library := torch.library.Library("aten", "IMPL"))
        for name, routes in _routes(narrow).items():
            library.impl(name, _kernel(name, routes), _KEY, with_keyset=True)
        if dtypes := kernels.attention_dtypes():
            library.impl("scaled_dot_product_attention", _whole_attention(dtypes), "AutogradCPU")
    _users += 1
    try:
        yield
    finally:
        _users -= 1
        kernels.release_workspace()
        # Removing a kernel is fatal to a thread that is about to enter it. If others multiply, they stay, but idle.
        while _libraries and not _users and _callers <= {threading.get_ident()}:
            _libraries.pop()._destroy()


def _routes(narrow: bool) -> dict[str, dict[torch.dtype, _Route]]:
    routes: dict[str, dict[torch.dtype, _Route]] = {}

    def add(dtypes: tuple[torch.dtype, ...], name: str, *route: Any) -> None:
        for dtype in dtypes:
            routes.setdefault(name, {})[dtype] = route

    widened = () if kernels.cpu_multiplies_bf16() else (torch.bfloat16,)
    multiplied = tuple(dtype for dtype in kernels.matmul_dtypes() if not narrow or dtype in widened)
    for name in _PRODUCTS:
        suits = functools.partial(_product_suits, 3 if name.startswith("b") else 2)
        add(widened, name, suits, widening.product)
        add(multiplied, name, suits, _product)
    for name in ("convolution", "convolution_backward"):
        add(widened, name, _convolution_pays, widening.in_one_piece)
    add(widened, _FLASH, _widening_attention_pays, widening.attention)
    add(widened, f"{_FLASH}_backward", _widening_attention_pays, widening.in_one_piece)
    add(kernels.attention_dtypes(), _FLASH, _flash_suits, _flash)
    add(kernels.attention_dtypes(), f"{_FLASH}_backward", _flash_backward_suits, _flash_backward)
    add((torch.float32,), "embedding_dense_backward", _embedding_is_large, _embedding_gradient)
    return routes


def _kernel(name: str, routes: dict[torch.dtype, _Route]) -> Callable[..., Any]:
    op = lookup_op(f"aten::{name}")

    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        _callers.add(threading.get_ident())
        keys &= _BELOW
        route = routes.get(args[0].dtype) if _users and keys.highestPriorityTypeId() == DispatchKey.CPU else None
        if route is None or not route[0](*args, **kwargs):
            return op.redispatch(keys, *args, **kwargs)
        with DisableAutocast():
            return route[1](functools.partial(op.redispatch, keys), *args, **kwargs)

    never_compile(kernel.__code__)
    return kernel


def _product_suits(ndim: int, *operands: Tensor, beta: Any = 1, alpha: Any = 1, out: Tensor | None = None) -> bool:
    *added, left, right = operands
    if not left.ndim == right.ndim == ndim:
        return False
    (*batch, rows, depth), columns = left.shape, right.shape[-1]
    if left.numel() * columns < _LEAST_WORK or min(rows, depth, columns) < _LEAST_SIDE:
        return False
    shape = (*batch, rows, columns)
    if right.shape != (*batch, depth, columns) or not left.dtype == right.dtype == operands[0].dtype:
        return False
    if added and not (alpha and {type(alpha), type(beta)} <= {int, float} and _broadcasts(added[0], shape)):
        return False
    if out is None:
        # Older versions of torch have named dimensions, which only its own kernels pass on.
        return not (hasattr(left, "has_names") and any(each.has_names() for each in operands))
    if out.dtype != left.dtype or out.shape != shape or not _has_separate_rows(out):
        return False
    return out.untyped_storage().data_ptr() not in [each.untyped_storage().data_ptr() for each in operands]


def _broadcasts(tensor: Tensor, shape: tuple[int, ...]) -> bool:
    sizes = tensor.shape
    return len(sizes) <= len(shape) and all(n in (1, full) for n, full in zip(sizes[::-1], shape[::-1], strict=False))


def _has_separate_rows(out: Tensor) -> bool:
    return out.is_contiguous() or (out.ndim == 2 and out.stride(1) == 1 and out.stride(0) >= out.shape[1])


def _product(_: Any, *operands: Tensor, beta: float = 1, alpha: float = 1, out: Tensor | None = None) -> Tensor:
    *added, left, right = operands
    out = on_huge_pages(left.new_empty(*left.shape[:-1], right.shape[-1])) if out is None else out
    return matmul_into(out, left, right, added[0] if added and beta else None, beta=beta, alpha=alpha)


def _embedding_is_large(grad: Tensor, indices: Tensor, rows: int, padding: int, by_frequency: bool) -> bool:
    fits = grad.shape[:-1] == indices.shape and grad.ndim > 0 and padding < rows
    return fits and not by_frequency and rows * grad.shape[-1] * grad.itemsize >= LARGEST_BLOCK


def _embedding_gradient(_: Any, grad: Tensor, indices: Tensor, rows: int, padding: int, __: bool) -> Tensor:
    return embedding_gradient(grad, indices, rows, padding)


def _convolution_pays(first: Tensor, second: Tensor, *_: Any) -> bool:
    return first.dtype == second.dtype and first.numel() * second.numel() >= _LEAST_WORK * 2**6


def _widening_attention_pays(first: Tensor, second: Tensor, *_: Any, **__: Any) -> bool:
    if first.ndim != 4 or first.dtype != second.dtype:
        return False
    return first.shape[2] >= _LEAST_SIDE and first.numel() * first.shape[2] >= _LEAST_WORK


def _attention_suits(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, dropout: float) -> bool:
    if dropout or query.ndim != 4 or key.ndim != 4 or not value.numel():
        return False
    if query.shape[2] < _LEAST_QUERIES or query.numel() * key.shape[2] < _LEAST_WORK:
        return False
    try:
        check_arguments(query, key, value, mask)
    except (TypeError, ValueError):
        return False
    return True


def _flash_suits(query: Tensor, key: Tensor, value: Tensor, dropout: float = 0, *_: Any, **options: Any) -> bool:
    mask = options.get("attn_mask")
    if mask is not None and mask.dtype not in (torch.float32, query.dtype):
        return False
    return _attention_suits(query, key, value, mask, dropout) and value.shape[3] == query.shape[3]


def _flash_backward_suits(grad: Tensor, *arguments: Any, **options: Any) -> bool:
    query, key, value, out, log_sums, dropout, _ = arguments
    if not (grad.shape == out.shape == query.shape and grad.dtype == out.dtype == query.dtype):
        return False
    if log_sums.shape != query.shape[:3] or log_sums.dtype != torch.float32:
        return False
    return _flash_suits(query, key, value, dropout, **options)


def _scale(query: Tensor, scale: float | None) -> float:
    return query.shape[3] ** -0.5 if scale is None else scale


def _flash(_: Any, query: Tensor, key: Tensor, value: Tensor, __: float = 0, causal: bool = False, **options: Any) -> Any:
    scale = _scale(query, options.get("scale"))
    return attention_kernel.forward(query, key, value, options.get("attn_mask"), None, causal, scale)


def _flash_backward(_: Any, *arguments: Any, attn_mask: Tensor | None = None, scale: float | None = None) -> Any:
    grad, query, key, value, out, log_sums, _, causal = arguments
    return attention_kernel.backward(grad, query, key, value, attn_mask, None, out, log_sums, causal, _scale(query, scale))


def _whole_attention(dtypes: tuple[torch.dtype, ...]) -> Callable[..., Tensor]:
    """Takes the calls for which torch would first turn a boolean mask into floats, or would hold all the scores."""
    op = lookup_op("aten::scaled_dot_product_attention")

    def kernel(*args: Any, **options: Any) -> Tensor:
        _callers.add(threading.get_ident())
        out = _attend_as_torch(*args, **options) if _users and args[0].dtype in dtypes else None
        return op.decompose(*args, **options) if out is None else out

    never_compile(kernel.__code__)
    return kernel


def _attend_as_torch(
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
    if not torch.backends.cuda.flash_sdp_enabled() or is_transformed() or get_tracing_state():
        return None
    if not _attention_suits(query, key, value, mask, dropout) or not (enable_gqa or key.shape[1] == query.shape[1]):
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
    out = attend(query.clone(), key.clone(), value.clone(), mask, None, causal, _scale(query, scale))[0]
    return out.clone(memory_format=torch.contiguous_format)

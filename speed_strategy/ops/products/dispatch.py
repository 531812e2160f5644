"""Has torch's own matrix products, attention and embedding gradients run on the quickest code for this CPU.

The kernels sit in torch's dispatcher below autograd, which therefore saves and returns what it always does. A call that
is small, or that torch would refuse, goes on to torch.
"""

import functools
import threading
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from operator import methodcaller
from typing import Any

import torch
from torch import Tensor

from speed_strategy._compat import (
    DisableAutocast,
    DisableTorchFunction,
    DispatchKey,
    dispatch_keyset_full_after,
    lookup_op,
    never_compile,
)
from speed_strategy.ops.core.pages import LARGEST_BLOCK, embedding_gradient, on_huge_pages
from speed_strategy.ops.core.tensors import KERNEL_DTYPES
from speed_strategy.ops.products import kernels, torch_attention, widening
from speed_strategy.ops.products.kernels import LEAST_WORK
from speed_strategy.ops.products.matmul import matmul_into

# Every op passes this dispatch key last, and these have no kernel there.
_KEY = "BackendSelect"
_BELOW = dispatch_keyset_full_after(DispatchKey.BackendSelect)
_WHOLE, _FLASH = "scaled_dot_product_attention", "_scaled_dot_product_flash_attention_for_cpu"
_PRODUCTS = ("mm", "mm.out", "addmm", "addmm.out", "bmm", "bmm.out", "baddbmm", "baddbmm.out")

# Packing or copying operands doesn't pay for a matrix that is nearly a vector.
_LEAST_SIDE = 4

# What says whether to take a call, and what then computes it, given the op to go on with and the arguments.
_Route = tuple[Callable[..., bool], Callable[..., Any]]

# The routes in force, by op and dtype. A kernel without any is idle.
_routes: dict[str, dict[torch.dtype, _Route]] = {}
_libraries: dict[str, torch.library.Library] = {}
_users = 0
_callers: set[int] = set()


@contextmanager
def quicker_products(dtypes: Collection[torch.dtype] = KERNEL_DTYPES, narrow: bool = False) -> Iterator[None]:
    """It applies to all threads, and uses may overlap.

    Even a call that goes on to torch costs microseconds, so products are met only for the `dtypes` that a run has.
    Those of a `narrow` model are so short that only widening is worth a look at each.
    """
    global _users
    for name, routes in _choose_routes(dtypes, narrow).items():
        _routes.setdefault(name, {}).update(routes)
        if name not in _libraries:
            _install(name, _kernel(name), _KEY, with_keyset=True)
    if _FLASH in _routes and _WHOLE not in _libraries:
        _install(_WHOLE, _whole_attention, "AutogradCPU")
    _users += 1
    try:
        yield
    finally:
        _users -= 1
        kernels.release_workspace()
        if not _users:
            _routes.clear()
        # Removing a kernel is fatal to a thread that is about to enter it. If others multiply, they stay, but idle.
        while _libraries and not _users and _callers <= {threading.get_ident()}:
            name, library = _libraries.popitem()
            library._destroy()
            _forget_lookups(name)


def _install(name: str, kernel: Callable[..., Any], key: str, **options: bool) -> None:
    never_compile(kernel.__code__)
    _libraries[name] = torch.library.Library("aten", "IMPL")
    _libraries[name].impl(name, kernel, key, **options)
    _forget_lookups(name)


def _forget_lookups(name: str) -> None:
    """torch.compile remembers which keys have kernels. If one has gone, it would drop the op's gradient."""
    lookup_op(f"aten::{name}")._dispatch_cache.clear()


def _choose_routes(used: Collection[torch.dtype], narrow: bool) -> dict[str, dict[torch.dtype, _Route]]:
    routes: dict[str, dict[torch.dtype, _Route]] = {}

    def add(dtypes: tuple[torch.dtype, ...], name: str, *route: Any) -> None:
        for dtype in dtypes:
            routes.setdefault(name, {})[dtype] = route

    widened = (torch.bfloat16,) if torch.bfloat16 in used and not kernels.cpu_multiplies_bf16() else ()
    wanted = widened if narrow else used
    multiplied = tuple(dtype for dtype in kernels.matmul_dtypes() if dtype in wanted)
    attended = kernels.attention_dtypes()
    for name in _PRODUCTS:
        suits = functools.partial(_product_suits, 3 if name.startswith("b") else 2)
        add(widened, name, suits, widening.product)
        add(multiplied, name, suits, _product)
    for name in ("convolution", "convolution_backward"):
        add(widened, name, _convolution_pays, widening.in_one_piece)
    add(widened, _FLASH, _widening_attention_pays, widening.attention)
    add(widened, f"{_FLASH}_backward", _widening_attention_pays, widening.in_one_piece)
    add(attended, _FLASH, torch_attention.flash_suits, torch_attention.flash)
    add(attended, f"{_FLASH}_backward", torch_attention.flash_backward_suits, torch_attention.flash_backward)
    add((torch.float32,), "embedding_dense_backward", _embedding_is_large, _embedding_gradient)
    return routes


def _kernel(name: str) -> Callable[..., Any]:
    op = lookup_op(f"aten::{name}")

    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        _callers.add(threading.get_ident())
        keys &= _BELOW
        # A tensor that autograd has saved keeps its class, whose code torch wouldn't run here.
        with DisableTorchFunction():
            routes = _routes.get(name) if keys.highestPriorityTypeId() == DispatchKey.CPU else None
            if (route := routes and routes.get(args[0].dtype)) and route[0](*args, **kwargs):
                with DisableAutocast():
                    return route[1](functools.partial(op.redispatch, keys), *args, **kwargs)
        return op.redispatch(keys, *args, **kwargs)

    return kernel


def _whole_attention(*args: Any, **options: Any) -> Tensor:
    """This op is only made of others, so it has to be met above autograd."""
    _callers.add(threading.get_ident())
    out = torch_attention.whole(*args, **options) if _users else None
    return torch.ops.aten.scaled_dot_product_attention.default.decompose(*args, **options) if out is None else out


def _product_suits(ndim: int, *operands: Tensor, beta: Any = 1, alpha: Any = 1, out: Tensor | None = None) -> bool:
    *added, left, right = operands
    if not left.ndim == right.ndim == ndim:
        return False
    (*batch, rows, depth), columns = left.shape, right.shape[-1]
    if left.numel() * columns < LEAST_WORK or min(rows, depth, columns) < _LEAST_SIDE:
        return False
    shape = (*batch, rows, columns)
    if right.shape != (*batch, depth, columns) or not left.dtype == right.dtype == operands[0].dtype:
        return False
    if added and not (alpha and {type(alpha), type(beta)} <= {int, float} and _broadcasts(added[0], shape)):
        return False
    if out is None:
        # Older versions of torch have named dimensions, which only its own kernels pass on.
        return not (hasattr(left, "has_names") and any(map(methodcaller("has_names"), operands)))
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
    return first.dtype == second.dtype and first.numel() * second.numel() >= LEAST_WORK * 2**6


def _widening_attention_pays(first: Tensor, second: Tensor, *_: Any, **__: Any) -> bool:
    if first.ndim != 4 or first.dtype != second.dtype:
        return False
    return first.shape[2] >= _LEAST_SIDE and first.numel() * first.shape[2] >= LEAST_WORK

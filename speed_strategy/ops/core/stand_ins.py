"""Stand-ins: tensors that have no memory, and get their values at their first use.

Sharded parameters, lazy gradients and lazy logits are stand-ins. Each kind is a subclass whose `__torch_function__`
answers what it can without values. Some callers bypass that: `torch.tensor(t)`, `other.data = t`, TorchScript and C++.
So a stand-in also carries a dispatch key that no other tensor has, whose kernel gives it its values in place and then
runs the op. Code that asks for its address gets an error.
"""

import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NoReturn, TypeVar

import torch
from torch import Tensor

from speed_strategy._compat import (
    DisableTorchFunction,
    DispatchKeySet,
    ExcludeDispatchKeyGuard,
    ScriptFunction,
    ScriptMethod,
    ScriptModule,
    ScriptModuleDict,
    ScriptParameterDict,
    disabled_torch_function_impl,
    dispatch_get_all_op_names,
    dispatch_key_parse,
    dispatch_keys,
    hide_address,
    jit_recursive,
    lookup_op,
    tree_leaves,
    use_count,
)

# Calls that a tensor can answer without its values.
METADATA = frozenset(
    [
        *(
            getattr(Tensor, name).__get__
            for name in (
                "shape", "dtype", "device", "layout", "ndim", "itemsize", "requires_grad", "grad_fn", "is_leaf",
                "is_cpu", "is_cuda", "is_meta", "is_sparse", "is_nested", "is_quantized", "grad",
            )
        ),
        *(
            getattr(Tensor, name)
            for name in (
                "size", "dim", "ndimension", "numel", "nelement", "element_size", "get_device", "is_floating_point",
                "is_complex", "__len__",
            )
        ),
        torch.numel,
        torch.is_floating_point,
        torch.is_complex,
    ]
)  # fmt: skip

T = TypeVar("T", bound=Tensor)
# Gives the true tensor, laid out as its stand-in is.
Fetch = Callable[[], Tensor]

# torch reserves it for tensors that are materialized later. It comes before autograd and autocast.
_KEY_NAME = "DeferredInit"
_KEY = dispatch_key_parse(_KEY_NAME)
_KEYS = DispatchKeySet(_KEY)
_NO_ADDRESS = (
    "speed holds no memory for this weight, gradient or logits tensor, and native code has asked for its address. "
    "Pass that code the tensor's .data, or register it as a custom op with torch.library."
)


@dataclass
class _Source:
    """Kept on the storage, which all aliases of a stand-in share."""

    fetch: Fetch
    layout: tuple[Any, ...]


class _Bare(Tensor):
    __torch_function__ = disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, *_: Any, **__: Any) -> NoReturn:  # type: ignore[override]
        raise AssertionError("Only its empty storage is used.")


def make_stand_in(cls: type[T], shape: Sequence[int], strides: Sequence[int], fetch: Fetch, **options: Any) -> T:
    """`cls` has a `__torch_dispatch__`. If `fetch` refers to the result, only `fill` or `lose` lets that be freed."""
    _register_kernels()
    _intercept_torchscript()
    tensor = Tensor._make_wrapper_subclass(cls, shape, strides, _extra_dispatch_keys=_KEYS, **options)  # type: ignore[call-arg]
    storage = storage_of(tensor)
    vars(storage)["_speed_source"] = _Source(fetch, (shape, tuple(strides), 0))
    hide_address(storage, _NO_ADDRESS)
    return tensor


def vacate(tensor: Tensor, shape: Sequence[int], strides: Sequence[int], fetch: Fetch, **options: Any) -> None:
    """Make an ordinary tensor a stand-in, and let go of its memory."""
    with torch.inference_mode(False), as_they_are():
        tensor.data = make_stand_in(_Bare, shape, strides, fetch, **options)


def fill(tensor: Tensor, values: Tensor) -> None:
    """Undo `vacate`. Aliases of the stand-in become aliases of `values` when they are used."""
    with as_they_are():
        if (source := _source_of(tensor)) is not None:
            alias = values.data
            source.fetch = lambda: alias
        tensor.data = values


def lose(tensor: Tensor, reason: str) -> None:
    """Make every use of a stand-in's values an error."""

    def refuse() -> NoReturn:
        raise RuntimeError(reason)

    if (source := _source_of(tensor)) is not None:
        source.fetch = refuse


def materialize(tensor: Tensor) -> None:
    """Give a stand-in, or any alias of one, its values."""
    if (source := _source_of(tensor)) is None:
        return
    values = source.fetch()
    with as_they_are():
        if _source_of(tensor) is source:
            if layout_of(tensor) != source.layout:
                values = laid_out(values, layout_of(tensor))
            tensor.data = values


def materialize_all(tree: Any, kind: type[Tensor] = Tensor) -> None:
    for leaf in tree_leaves(tree):
        if isinstance(leaf, kind):
            materialize(leaf)


def is_stand_in(tensor: Tensor) -> bool:
    return dispatch_keys(tensor).has(_KEY)


@contextmanager
def as_they_are() -> Iterator[None]:
    """In this block no stand-in gets its values, so only views and metadata may be asked of one."""
    with DisableTorchFunction(), ExcludeDispatchKeyGuard(_KEYS):
        yield


def layout_of(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.stride(), tensor.storage_offset()


def laid_out(values: Tensor, layout: tuple[Any, ...]) -> Tensor:
    """The view of `values` that has this layout within them."""
    shape, strides, offset = layout
    return values.as_strided(shape, strides, values.storage_offset() + offset)


def storage_of(tensor: Tensor) -> torch.UntypedStorage:
    with DisableTorchFunction():
        return tensor.untyped_storage()


def has_aliases(tensor: Tensor) -> bool:
    """Whether anything else looks at the tensor's memory: a view, a NumPy array, or a storage that is kept."""
    storage = storage_of(tensor)
    # The tensor and the storage's Python object each use the memory.
    return use_count(storage) > 2 or sys.getrefcount(storage) > _references_to_a_new_storage()


@functools.cache
def _references_to_a_new_storage() -> int:
    """It depends on the versions of torch and Python."""
    tensor = torch.empty(1, device="cpu")
    storage = storage_of(tensor)
    return sys.getrefcount(storage)


def _source_of(tensor: Tensor) -> _Source | None:
    return getattr(storage_of(tensor), "_speed_source", None) if is_stand_in(tensor) else None


def explain(error: BaseException | None) -> str | None:
    """Our message for torch's error about a stand-in's address. Builds without CUDA can't raise it themselves."""
    return _NO_ADDRESS if "Cannot access data pointer of Storage that is invalid" in str(error) else None


def _run(op: Any, *args: Any, **kwargs: Any) -> Any:
    materialize_all((args, kwargs))
    with DisableTorchFunction():
        return (lookup_op(op) if isinstance(op, str) else op)(*args, **kwargs)


@functools.cache
def _register_kernels() -> list[torch.library.Library]:
    aten, others = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
    others.fallback(_run, _KEY_NAME)
    # torch can't call a fallback in Python under a dispatch mode, or beside a subclass that has `__torch_dispatch__`.
    for name in (name for name in dispatch_get_all_op_names() if name.startswith("aten::")):
        aten.m.impl(name, _KEY_NAME, functools.partial(_run, name), False)  # type: ignore[union-attr]
    return [aten, others]


@functools.cache
def _intercept_torchscript() -> None:
    """Its fused kernels and `torch.jit.save` read memory without running an op, so it is given no stand-in."""

    def materializing(function: Callable[..., Any], inputs: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            materialize_all(inputs(args, kwargs))
            return function(*args, **kwargs)

        return call

    for kind in ScriptFunction, ScriptMethod:
        kind.__call__ = materializing(kind.__call__, lambda args, kwargs: (args[1:], kwargs))  # type: ignore[method-assign]
    # A module that was scripted earlier may hold parameters that have become stand-ins since.
    for name in "save", "save_to_buffer":
        save = getattr(ScriptModule, name)
        setattr(ScriptModule, name, materializing(save, lambda args, _: _parameters_in(args[0])))
    jit_recursive.create_script_module_impl = materializing(
        jit_recursive.create_script_module_impl, lambda args, _: [*vars(args[0]).values()]
    )


def _parameters_in(module: Any) -> list[Any]:
    own = [value for _, value in ScriptParameterDict(module).items()]
    return [own, *(_parameters_in(child) for _, child in ScriptModuleDict(module).items())]

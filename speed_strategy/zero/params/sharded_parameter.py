"""The parameter class that guards a sharded weight, and `gathered`, which lifts the guard for a while.

Ops that are known only to read the weight get a view of the gathered bucket. For anything else the bucket is unsharded.
A view of the weight is a stand-in too, so it never shows a gathered copy that has gone out of date.
"""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from speed_strategy._compat import (
    DisableTorchFunctionSubclass,
    OpOverload,
    tree_flatten,
    tree_leaves,
    tree_unflatten,
)
from speed_strategy.ops.core.stand_ins import as_they_are, laid_out, layout_of, materialize, storage_of
from speed_strategy.zero.params.handle import ShardHandle
from speed_strategy.zero.params.split_parameter import (
    WEIGHT_POSITION,
    WIDENED,
    WITHOUT_VALUES,
    SplitParameter,
    is_transformed,
    linear,
    name_of,
    unobserved,
    use_value,
)


def _spellings(*names: str) -> frozenset[Any]:
    return frozenset(getattr(space, name) for name in names for space in (torch, Tensor) if hasattr(space, name))


_CAST_BY_AUTOCAST = _spellings("matmul", "__matmul__", "__rmatmul__", "mm", "bmm", "addmm", "baddbmm") | (
    WEIGHT_POSITION.keys() - {F.embedding}
)
_READING = (
    _CAST_BY_AUTOCAST
    | _spellings("einsum", "add", "sub", "mul", "div", "__rsub__", "index_select", "gather")
    | {F.embedding, F.embedding_bag, F.layer_norm, F.rms_norm, F.bilinear, F.multi_head_attention_forward}
)
# These may return an alias. In a training step with gradients on, code that calls them is computing.
_VIEWING = {Tensor.T.__get__, Tensor.mT.__get__} | _spellings(  # type: ignore[attr-defined]
    "t", "transpose", "permute", "view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "expand", "narrow",
    "__getitem__", "chunk", "split", "unbind", "to", "float", "type_as", "contiguous",
)  # fmt: skip
# If one of these returns an alias, it has read no values.
_ONLY_VIEWS_THEN = _VIEWING | _spellings("einsum", "detach", "movedim", "select", "view_as", "expand_as", "diagonal")
# A `ShardedView` gets gathered values for any op that only reads. These names are ops although aten lacks them, and
# those in `_NO_OPS` are not although aten has them.
_OPERATORS = {f"__{name}__" for name in ("pow", "rpow", "rdiv", "truediv", "neg", "eq", "ne", "lt", "le", "gt", "ge")}
_IN_PLACE_OPERATORS = {"__setitem__", "__iadd__", "__isub__", "__imul__", "__idiv__"}
_NO_OPS = {"backward", "grad", "retain_grad", "record_stream", "storage_offset", "is_set_to", "is_pinned", "tolist"}


class ShardedParameter(SplitParameter):
    _split: ShardHandle

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func is F.linear and not kwargs and (output := linear(*args)) is not None:
            return output
        if func not in WITHOUT_VALUES and (result := _on_gathered(func, args, kwargs or {})) is not NotImplemented:
            return result
        return super().__torch_function__(func, types, args, kwargs)


class ShardedView(Tensor):
    """Once it is used for more than reading, it is an ordinary view of the full weight."""

    _split: ShardHandle

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in WITHOUT_VALUES:
            with DisableTorchFunctionSubclass():
                return func(*args, **kwargs)
        if (result := _on_gathered(func, args, kwargs)) is not NotImplemented:
            return result
        for view in (leaf for leaf in tree_leaves((args, kwargs)) if type(leaf) is ShardedView):
            materialize(view)
            view.__class__ = Tensor  # type: ignore[assignment]
            vars(view).pop("_split", None)
        return func(*args, **kwargs)


_GUARDED = (ShardedParameter, ShardedView)


def _on_gathered(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Run the call on gathered values. Returns NotImplemented if it needs the weights to be unsharded."""
    # The ordinary step's calls skip `tree_flatten`, whose cost they would notice.
    leaves, tree = (args, None) if func in _CAST_BY_AUTOCAST and not kwargs else tree_flatten((args, kwargs))
    handles: dict[int, Any] = {
        i: getattr(leaf, "_split", None) for i, leaf in enumerate(leaves) if type(leaf) in _GUARDED
    }
    for index, handle in handles.items():
        if handle is None or handle.owner.unsharded:
            return NotImplemented
        reads = func in _READING or (func in _VIEWING and handle.gatherer.training and torch.is_grad_enabled())
        reads = reads or (type(leaves[index]) is ShardedView and _is_pure_op(func, args, kwargs))
        if not reads or not _can_serve(func, kwargs, handle):
            with unobserved():
                handle.gatherer.before_unsharding(name_of(func))
            return NotImplemented
    if not handles:
        return NotImplemented
    used = [_use(func, leaf, handles[index]) if index in handles else leaf for index, leaf in enumerate(leaves)]
    if tree is None:
        return func(*used)
    given, named = tree_unflatten(used, tree)
    result = func(*given, **named)
    dense = [each for each in tree_leaves(result) if type(each) is Tensor and each.layout is torch.strided]
    for index, handle in handles.items():
        if views := [each for each in dense if not each.is_nested and storage_of(each) is storage_of(used[index])]:
            only_views = func in _ONLY_VIEWS_THEN and views[0].dtype == handle.info.dtype
            return _as_views(func, args, kwargs, handle) if only_views else NotImplemented
    return result


def _as_views(func: Any, args: Any, kwargs: dict[str, Any], handle: ShardHandle) -> Any:
    with as_they_are():
        result = func(*args, **kwargs)
    for view in (leaf for leaf in tree_leaves(result) if type(leaf) is Tensor):
        vars(view)["_split"] = handle
        view.__class__ = ShardedView
    return result


def _can_serve(func: Any, kwargs: dict[str, Any], handle: ShardHandle) -> bool:
    if not handle.can_be_gathered():
        return False
    if is_transformed() or kwargs.get("out") is not None or kwargs.get("max_norm") is not None or kwargs.get("sparse"):
        return False
    if not handle.is_split or _dtype_for(func, handle) == handle.half.dtype:
        return True
    return func in WIDENED and not handle.info.param.requires_grad


def _is_pure_op(func: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    """Whether this is one of torch's ops, or a custom one, that writes to no sharded weight and keeps none."""
    if isinstance(op := getattr(func, "default", func), OpOverload):
        return op.namespace != "c10d" and all(argument.alias_info is None for argument in op._schema.arguments)
    name = getattr(func, "__name__", "")
    if name in _OPERATORS or name in _NO_OPS or kwargs.get("inplace"):
        return name in _OPERATORS
    if name.endswith("_") and not (args and isinstance(args[0], Tensor) and type(args[0]) not in _GUARDED):
        return False
    return name in _IN_PLACE_OPERATORS or getattr(F, name, None) is func or _is_aten(name)


@functools.cache
def _is_aten(name: str) -> bool:
    return not name.startswith("__") and hasattr(torch.ops.aten, name)


def _dtype_for(func: Any, handle: ShardHandle) -> torch.dtype:
    device = handle.info.device.type
    casts = func in _CAST_BY_AUTOCAST or (func is F.embedding and handle.embeds and handle.is_split)
    if casts and torch.is_autocast_enabled(device) and handle.info.dtype != torch.float64:
        return torch.get_autocast_dtype(device)
    return handle.info.dtype


def _use(func: Any, guarded: Tensor, handle: ShardHandle) -> Tensor:
    value = handle.value(_dtype_for(func, handle))
    with DisableTorchFunctionSubclass():
        if guarded is handle.info.param:
            return use_value(guarded, value, handle.take_gradient)
        return use_value(guarded, laid_out(value, layout_of(guarded)), None)


@contextmanager
def gathered(module: nn.Module) -> Iterator[None]:
    """Give `module` its full weights at stage 3, to read, write or generate with. At other stages it does nothing.

    It is no collective: one rank may do it alone. As under DDP, make the same writes on every rank.
    """
    if not isinstance(module, nn.Module):
        raise TypeError(f"gathered needs a torch.nn.Module, but got {type(module).__name__}.")
    handles = (getattr(param, "_split", None) for param in module.parameters())
    owners = {handle.owner: handle.gatherer for handle in handles if isinstance(handle, ShardHandle)}
    for weights in owners:
        weights.holds += 1
    try:
        for weights in owners:
            weights.unshard()
        yield
    finally:
        for weights in owners:
            weights.holds -= 1
        for gatherer in set(owners.values()):
            gatherer.reshard()

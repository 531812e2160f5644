"""What compiled code knows of the engine's weights, and how it gets their values."""

from dataclasses import dataclass
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn

from speed_strategy._compat import DisableTorchFunctionSubclass
from speed_strategy.ops.core.stand_ins import laid_out, layout_of, materialize
from speed_strategy.zero.params.handle import ShardHandle
from speed_strategy.zero.params.sharded_parameter import ShardedView
from speed_strategy.zero.params.split_parameter import SplitParameter, is_transformed, restore, use_value
from speed_strategy.zero.plan import Plan


@dataclass
class Known:
    param: Tensor
    # Whether it is split or sharded, although user code may have made it an ordinary parameter for now.
    guarded: bool
    # The dtype in which `F.embedding` may take it under autocast.
    embeds_in: torch.dtype | None
    # A graph is cut where its weights' section changes. None is for a weight that is too small to matter.
    section: int | None


_known: WeakValueDictionary[int, Known] = WeakValueDictionary()


class KnownWeights:
    """Makes one plan's weights known, until `forget`."""

    def __init__(self, model: nn.Module, plan: Plan, embeds_in: torch.dtype | None, reduces: bool) -> None:
        self._model = model
        self._weights = {
            id(param): Known(
                param,
                guarded=bucket.split or bucket.sharded,
                embeds_in=embeds_in if bucket.split else None,
                section=plan.sections.get(param) if reduces else None,
            )
            for bucket in plan.buckets
            for param in bucket.params.values()
        }
        _known.update(self._weights)
        self._have_guards_checked()

    def forget(self) -> None:
        for key in self._weights:
            _known.pop(key, None)
        self._have_guards_checked()

    def _have_guards_checked(self) -> None:
        """Dynamo skips the guards on a module's parameters for as long as the dict that holds them is unchanged."""
        for module in self._model.modules():
            if isinstance(module._parameters, dict):
                module._parameters[""] = None
                del module._parameters[""]


def known(tensor: Any) -> Known | None:
    """A view of a sharded weight counts as that weight."""
    if type(tensor) is ShardedView:
        tensor = tensor._split.info.param
    return _known.get(id(tensor))


def signature(value: Any) -> tuple[Any, ...] | None:
    """All that a graph assumes of a guarded weight, or None for anything else. It is the same sharded and unsharded."""
    entry = known(value)
    if not (isinstance(value, SplitParameter | ShardedView) if entry is None else entry.guarded):
        return None
    embeds_in = None if entry is None else entry.embeds_in
    with DisableTorchFunctionSubclass():
        return value.shape, value.stride(), value.dtype, value.device, value.requires_grad, embeds_in


def value_of(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """An ordinary tensor with the weight's values in this dtype, to be read only. Its gradient goes to the weight."""
    split = getattr(weight, "_split", None)
    if split is None or is_transformed():
        return in_full(weight, dtype)
    if not isinstance(split, ShardHandle):
        if dtype != split.half.dtype:
            return in_full(weight, dtype)
        split.await_update()
        with DisableTorchFunctionSubclass():
            return use_value(weight, split.half, split.take_gradient)
    if split.owner.unsharded or not split.gatherer.serves_here:
        return in_full(weight, dtype)
    value = split.value(dtype)
    with DisableTorchFunctionSubclass():
        if weight is not split.info.param:
            return use_value(weight, laid_out(value, layout_of(weight)), None)
        # A split weight's gradient travels in the dtype of its half, which would round any other.
        as_held = dtype == split.half.dtype or not split.is_split
        return use_value(weight, value, split.take_gradient if as_held else None)


def in_full(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """Unshard the weight. In its own dtype the result is a view, which keeps it from being resharded."""
    restore(weight, "compiled code")
    materialize(weight)
    with DisableTorchFunctionSubclass():
        return weight.view_as(weight).to(dtype)

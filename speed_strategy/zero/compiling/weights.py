"""What compiled code knows of the engine's weights, and how it gets their values."""

from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn

from speed_strategy._compat import DisableTorchFunctionSubclass
from speed_strategy.ops.core.stand_ins import laid_out, layout_of, materialize
from speed_strategy.ops.experts.stacks import find_stacks
from speed_strategy.zero.params.frozen import FrozenSplits
from speed_strategy.zero.params.handle import ShardHandle
from speed_strategy.zero.params.sharded_parameter import ShardedView
from speed_strategy.zero.params.split_parameter import guard_hooks, is_transformed, restore, use_value
from speed_strategy.zero.plan import Plan


@dataclass
class Known:
    """A weight as it is planned. User code may have made it an ordinary parameter for now."""

    param: Tensor
    name: str
    sharded: bool
    # The dtype that it is split to, if it is, and whether `F.embedding` may take it in that.
    half: torch.dtype | None
    embeds: bool
    # A graph is cut where its weights' section changes. None is for a weight that is too small to matter.
    section: int | None
    # Whether it is a stack of experts, which compiled code multiplies in fp32.
    stacked: bool = False
    # The modules' tables of parameters that have it, each with its key.
    places: list[tuple[Any, str]] = field(default_factory=list)


_known: WeakValueDictionary[int, Known] = WeakValueDictionary()


class KnownWeights:
    """Makes one plan's weights known, until `forget`."""

    def __init__(
        self, model: nn.Module, plan: Plan, frozen: FrozenSplits, half: torch.dtype | None, embeds: bool, reduces: bool
    ) -> None:
        found = ((module, stacks) for module in model.modules() if (stacks := find_stacks(module)) is not None)
        stacked = {module._parameters.get(name) for module, stacks in found for name in stacks.names}
        self._weights = {
            id(param): Known(
                param,
                name,
                bucket.sharded,
                half=half if bucket.split else None,
                embeds=embeds and bucket.split,
                section=plan.sections.get(param) if reduces else None,
                stacked=param in stacked,
            )
            for bucket in plan.buckets
            for name, param in bucket.params.items()
        }
        for info in (weight.info for weight in frozen.weights):
            self._weights[id(info.param)] = Known(info.param, info.name, False, half, embeds, None)
        self.any_guarded = bool(frozen.weights) or any(bucket.sharded or bucket.split for bucket in plan.buckets)
        self.until_forgotten = ExitStack()
        _known.update(self._weights)
        for table in (module._parameters for module in model.modules() if isinstance(module._parameters, dict)):
            for key, param in table.items():
                if (entry := self._weights.get(id(param))) is not None:
                    entry.places.append((table, key))

    def forget(self) -> None:
        for key, entry in self._weights.items():
            _have_guards_checked(entry.param)
            _known.pop(key, None)
        self.until_forgotten.close()


def _have_guards_checked(param: Tensor) -> None:
    """Dynamo skips its guards on a module's parameters for as long as the dict that holds them is unchanged."""
    for table, key in entry.places if (entry := known(param)) else ():
        if table.get(key) is param:
            table.update([(key, None), (key, param)])  # One call, so that no other thread sees the None.


guard_hooks.append(_have_guards_checked)


def known(tensor: Any) -> Known | None:
    """A view of a sharded weight counts as that weight."""
    if type(tensor) is ShardedView:
        tensor = tensor._split.info.param
    return _known.get(id(tensor))


def signature(value: Any) -> tuple[Any, ...] | None:
    """All that a graph assumes of a guarded weight, or None for anything else. It is the same sharded and unsharded."""
    entry = known(value)
    if entry is None or not (entry.sharded or entry.half):
        return None
    planned = entry.sharded, entry.section is None, entry.embeds and entry.half
    with DisableTorchFunctionSubclass():
        return value.shape, value.stride(), value.dtype, value.device, value.requires_grad, planned


def value_of(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """An ordinary tensor with the weight's values in this dtype, to be read only. Its gradient goes to the weight."""
    split = getattr(weight, "_split", None)
    if split is None or is_transformed():
        return in_full(weight, dtype)
    is_sharded = isinstance(split, ShardHandle)
    if split.lossless and dtype == weight.dtype and not weight.requires_grad:
        return split.half.to(dtype)
    # As in eager mode, a split weight is restored for any other dtype, so that its gradient doesn't travel in 16 bits.
    # But a mixture is nearly all experts, so stage 3 gathers their exact values for each use.
    gathers_exact = is_sharded and (not split.is_split or ((entry := known(weight)) is not None and entry.stacked))
    if dtype != split.half.dtype and not gathers_exact:
        return in_full(weight, dtype)
    if not is_sharded:
        split.await_update()
        with DisableTorchFunctionSubclass():
            return use_value(weight, split.half, split.take_gradient)
    if split.owner.unsharded or not split.gatherer.serves_here:
        return in_full(weight, dtype)
    value = split.value(dtype)
    with DisableTorchFunctionSubclass():
        if weight is not split.info.param:
            return use_value(weight, laid_out(value, layout_of(weight)), None)
        return use_value(weight, value, split.take_gradient)


def in_full(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """Unshard the weight. In its own dtype the result is a view, which keeps it from being resharded."""
    restore(weight, "compiled code")
    materialize(weight)
    with DisableTorchFunctionSubclass():
        return weight.view_as(weight).to(dtype)

"""The guard on a weight that is sharded.

Ops that are known only to read it get a view of the gathered bucket. For anything else the bucket is lent whole.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_map_only

from speed_strategy.zero.gatherer import Gatherer
from speed_strategy.zero.saved_weights import mark
from speed_strategy.zero.schedule import in_backward
from speed_strategy.zero.slot import Slot
from speed_strategy.zero.split_parameter import (
    WEIGHT_POSITION,
    WITHOUT_VALUES,
    Split,
    SplitParameter,
    is_transformed,
    unobserved,
    use_value,
)

if TYPE_CHECKING:
    from speed_strategy.zero.sharded_weights import ShardedWeights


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


@dataclass
class Shard(Split):
    """Here `half` has only the strides and dtype of the gathered weight."""

    slot: Slot
    owner: "ShardedWeights"
    gatherer: Gatherer

    def value(self, dtype: torch.dtype) -> Tensor:
        """The weight in this dtype, without a graph. Autograd won't keep it: see `saved_weights`."""
        if dtype == self.half.dtype:
            return self.slot.view_in(self.gatherer.buffer(self.owner))
        value = (self.read() if self.is_split else self.value(self.half.dtype)).to(dtype)
        mark(value, [self.slot])
        return value

    @property
    def is_split(self) -> bool:
        return self.half.dtype != self.slot.dtype


class _View(Tensor):
    """A view of gathered weights. The gatherer must notice a write to it, so its `data` shares its version counter."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @property  # type: ignore[misc]
    def data(self) -> Tensor:  # type: ignore[override]
        return self.detach()


class ShardedParameter(SplitParameter):
    _split: Shard

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func not in WITHOUT_VALUES:
            shards = {i: arg._split for i, arg in enumerate(args) if type(arg) is ShardedParameter}
            for shard in shards.values():
                if not _only_reads(func, kwargs or {}, shard):
                    with unobserved():
                        shard.gatherer.reclaim()
                    break
            else:
                if shards:
                    used = [_use(func, shards[i]) if i in shards else arg for i, arg in enumerate(args)]
                    result = func(*used, **kwargs or {})
                    return tree_map_only(Tensor, lambda t: t.as_subclass(_View), result) if func in _VIEWING else result
        return super().__torch_function__(func, types, args, kwargs)


def guard_shard(shard: Shard) -> None:
    slot = shard.slot
    with torch.inference_mode(False):
        stand_in = torch.full((), torch.nan, dtype=slot.dtype, device=slot.device)
    mark(stand_in, [slot], stands_in=True)
    slot.param.data = stand_in.expand(slot.shape)
    vars(slot.param)["_split"] = shard
    slot.param.__class__ = ShardedParameter


def _only_reads(func: Any, kwargs: dict[str, Any], shard: Shard) -> bool:
    if func not in _READING and not (func in _VIEWING and shard.gatherer.training and torch.is_grad_enabled()):
        return False
    if is_transformed() or kwargs.get("out") is not None or kwargs.get("max_norm") is not None or kwargs.get("sparse"):
        return False
    # A custom Function that checkpointing is running again: that would save the stand-in behind its weight.
    if not torch._C._is_fwd_grad_enabled() and in_backward():
        return False
    return not shard.is_split or _dtype_for(func, shard) == shard.half.dtype


def _dtype_for(func: Any, shard: Shard) -> torch.dtype:
    device = shard.slot.device.type
    casts = func in _CAST_BY_AUTOCAST or (func is F.embedding and shard.embeds and shard.is_split)
    if casts and torch.is_autocast_enabled(device) and shard.slot.dtype != torch.float64:
        return torch.get_autocast_dtype(device)
    return shard.slot.dtype


def _use(func: Any, shard: Shard) -> Tensor:
    value = shard.value(_dtype_for(func, shard))
    with torch._C.DisableTorchFunctionSubclass():
        return use_value(shard.slot.param, value, shard.take_gradient)

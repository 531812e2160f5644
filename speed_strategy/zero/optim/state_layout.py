"""Says which rank keeps which part of an optimizer's state, and joins the parts into the full state."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from speed_strategy._compat import tree_map_only
from speed_strategy.ops.optim import block_codes
from speed_strategy.zero.layout import ParamInfo, choose_keepers
from speed_strategy.zero.offload.host_memory import HostMemory
from speed_strategy.zero.offload.placement import HOST, FileTensor, Held, load
from speed_strategy.zero.state_dict.lazy_tensor import LazyTensor, copy_of, flat_as

State = dict[str, Any]

# What torch's optimizers keep once for each parameter. A 0-dim parameter's shape can't tell them from the rest.
_SCALARS = ("step", "mu_product", "eta", "mu")
# The state that has a value for each block of a parameter's elements.
_BLOCKED = {moment.name: moment for moment in block_codes.MOMENTS if moment.block > 1}
# The key of a dict that holds a tensor of a shape of its own, so that it isn't taken for a segment.
_AS_IS = "as is"


def is_segment(value: Any) -> bool:
    return isinstance(value, FileTensor) or (isinstance(value, Tensor) and value.ndim > 0)


def unboxed(value: Any) -> Any:
    return value[_AS_IS] if isinstance(value, dict) and _AS_IS in value else value


def moved(value: Any, device: torch.device) -> Any:
    """The value with its tensors on `device`. It must not be a segment."""
    return tree_map_only(Tensor, lambda tensor: tensor.to(device), value)


class StateLayout:
    """State is sharded as its parameter is. If `tensorwise`, one rank, its keeper, has all of a parameter's state.

    Either way, a rank holds the tensors that are shaped like their parameter as flat segments.
    """

    def __init__(self, infos: Sequence[ParamInfo], rank: int, size: int, tensorwise: bool) -> None:
        self.keepers: dict[ParamInfo, int] = {}
        self._rank = rank
        if tensorwise:
            held = [{owner: _length(each.in_parameter) for owner, each in info.segments.items()} for info in infos]
            self.keepers = dict(zip(infos, choose_keepers(held, size), strict=True))

    def holders(self, info: ParamInfo) -> list[int]:
        return [self.keepers[info]] if info in self.keepers else list(info.segments)

    def span(self, info: ParamInfo, name: str) -> slice:
        """This rank's part of one of a parameter's tensors, if it is among the holders."""
        span = slice(0, info.shape.numel()) if info in self.keepers else info.segments[self._rank].in_parameter
        return _BLOCKED[name].span(span) if name in _BLOCKED else span

    def on_meta(self, info: ParamInfo, name: str, dtype: torch.dtype | None = None) -> Tensor:
        if name in _BLOCKED:
            return torch.empty(_BLOCKED[name].numel(info.shape.numel()), dtype=dtype, device="meta")
        return info.on_meta(dtype)

    def form(self, info: ParamInfo, name: str) -> tuple[torch.Size, tuple[int, ...]]:
        """The shape and strides of `on_meta`, without the cost of making it."""
        return (self.on_meta(info, name).shape, (1,)) if name in _BLOCKED else (info.shape, info.strides)

    def shard(self, info: ParamInfo, state: State, copy: bool) -> State:
        """This rank's part of a full state. With `copy`, it shares no memory with that, and depends on no file."""
        local: State = {}
        holds = self._rank in self.holders(info)
        for name, value in state.items():
            is_array = isinstance(value, Tensor) and (value.ndim > 0 or not (info.shape or name in _SCALARS))
            fits = is_array and value.shape == self.on_meta(info, name).shape
            if is_array and not fits and info not in self.keepers:
                raise ValueError(
                    f"The optimizer's {name} for {info.name} has shape {tuple(value.shape)}, but the parameter has "
                    f"shape {tuple(info.shape)}. Either the state is another model's, or the optimizer isn't "
                    "element-wise."
                )
            if holds and fits:
                local[name] = self._segment(info, name, value, copy)
            elif holds:
                value = tree_map_only(Tensor, copy_of, value) if copy else value
                local[name] = {_AS_IS: value} if is_array else value
        return local

    def join(self, info: ParamInfo, name: str, segments: Sequence[Any], device: torch.device) -> Tensor:
        """One full tensor, from the segments of all its holders."""
        like, pieces = self.on_meta(info, name), [load(segment, device) for segment in segments]
        return (torch.cat(pieces) if len(pieces) > 1 else pieces[0]).as_strided(like.shape, like.stride())

    def full(self, info: ParamInfo, parts: Sequence[Mapping[str, Any]], device: torch.device) -> State:
        """The inverse of `shard`. Tensors that are 0-dim in the parts stay where they are."""
        full = {}
        for name, first in parts[0].items():
            if is_segment(first):
                full[name] = self.join(info, name, [part[name] for part in parts], device)
            else:
                full[name] = first if isinstance(first, Tensor) else moved(unboxed(first), device)
        return full

    def _segment(self, info: ParamInfo, name: str, value: Tensor, copy: bool) -> Tensor:
        span, like = self.span(info, name), self.on_meta(info, name)
        if isinstance(value, LazyTensor) and value.stride() == like.stride():
            return value.span(span.start, span.stop)
        segment = flat_as(like, value.full() if isinstance(value, LazyTensor) else value)[span]
        # A segment must not keep the full tensor alive.
        return segment.clone() if copy or len(self.holders(info)) > 1 else segment


def _length(span: slice) -> int:
    return span.stop - span.start


class _Piece(NamedTuple):
    """Describes a tensor. Those with the same name and dtype are gathered together. A 0-dim one has no `numel`."""

    dtype: torch.dtype
    numel: int | None


def full_states(
    infos: Sequence[ParamInfo], shards: Mapping[ParamInfo, State], layout: StateLayout, memory: HostMemory
) -> dict[ParamInfo, State]:
    """The full state of one bucket's parameters at the end of a fit, gathered with a few collectives.

    Concatenating the ranks' segments makes each tensor contiguous.
    """
    rank, outline = memory.ranks.rank, {}
    pieces: dict[tuple[str, torch.dtype], list[Held]] = defaultdict(list)
    for index, info in enumerate(infos):
        entries: dict[str, Any] = {}
        for name, value in shards.get(info, {}).items():
            if is_segment(value):
                entries[name] = _Piece(value.dtype, value.numel())
                pieces[name, value.dtype].append(value)
            elif layout.holders(info)[0] == rank and isinstance(value, Tensor):
                entries[name] = _Piece(value.dtype, None)
                pieces[name, value.dtype].append(value.reshape(1))
            elif layout.holders(info)[0] == rank:
                entries[name] = moved(unboxed(value), HOST)
        outline[index] = entries
    outlines = memory.ranks.group_gather({index: entries for index, entries in outline.items() if entries})
    listed = [(infos[i], *entry) for theirs in outlines for i, entries in theirs.items() for entry in entries.items()]
    kinds = dict.fromkeys((name, value.dtype) for _, name, value in listed if isinstance(value, _Piece))
    gathered = {kind: memory.concatenate(_packed(pieces[kind], kind[1])) for kind in kinds}

    states: dict[ParamInfo, State] = defaultdict(dict)
    starts = dict.fromkeys(kinds, 0)
    for info, name, value in listed:
        if not isinstance(value, _Piece):
            states[info][name] = value
            continue
        start = starts[name, value.dtype]
        starts[name, value.dtype] += 1 if value.numel is None else value.numel
        if name not in states[info]:
            shape, strides = (torch.Size(), ()) if value.numel is None else layout.form(info, name)
            states[info][name] = gathered[name, value.dtype].part(slice(start, start + shape.numel()), shape, strides)
    return states


def _packed(pieces: Sequence[Held], dtype: torch.dtype) -> Tensor:
    if not pieces:
        return torch.empty(0, dtype=dtype, device=HOST)
    device = pieces[0].device if isinstance(pieces[0], Tensor) else HOST
    return torch.cat([load(piece, device) for piece in pieces])

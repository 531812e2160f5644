"""Gathers an optimizer's full state at the end of a fit, with a few collectives for each bucket."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from speed_strategy.zero.layout import ParamInfo
from speed_strategy.zero.offload.host_memory import HostMemory
from speed_strategy.zero.offload.placement import HOST, Held, load
from speed_strategy.zero.optim.state_layout import State, StateLayout, is_segment, moved, unboxed


class _Piece(NamedTuple):
    """Describes a tensor. Those with the same name and dtype are gathered together. A 0-dim one has no `numel`."""

    dtype: torch.dtype
    numel: int | None


def full_states(
    infos: Sequence[ParamInfo], shards: Mapping[ParamInfo, State], layout: StateLayout, memory: HostMemory
) -> dict[ParamInfo, State]:
    """The full state of one bucket's parameters. Concatenating the ranks' segments makes each tensor contiguous."""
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

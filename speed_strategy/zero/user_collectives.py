"""Holds the user's collectives back until all ranks have come to them, for the reason that `schedule` gives.

They are seen in torch's dispatcher, which also has those of the trainers, of SyncBatchNorm and of compiled code.
"""

import functools
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist

from speed_strategy.zero.collectives import Ranks, is_ours

_COLLECTIVES = (
    "allreduce_", "allreduce_coalesced_", "reduce_", "broadcast_", "barrier", "gather_", "scatter_",
    "allgather_", "_allgather_base_", "allgather_coalesced_", "allgather_into_tensor_coalesced_",
    "reduce_scatter_", "_reduce_scatter_base_", "reduce_scatter_tensor_coalesced_", "alltoall_", "alltoall_base_",
)  # fmt: skip
_KEY = torch._C.DispatchKey.BackendSelect

_listeners: list[Callable[[Any, Any], None]] = []
_libraries: list[torch.library.Library] = []


@contextmanager
def meeting_first(ranks: Ranks) -> Iterator[None]:
    if ranks.schedule.votes is None:
        yield
        return
    listener = functools.partial(_meet, ranks, weakref.ref(dist.group.WORLD))
    if not _listeners:
        _libraries.append(library := torch.library.Library("c10d", "IMPL"))
        for op in (getattr(torch.ops.c10d, name).default for name in _COLLECTIVES):
            library.impl(op, _kernel(op), _KEY.name, with_keyset=True)
    _listeners.append(listener)
    try:
        yield
    finally:
        _listeners.remove(listener)
        if not _listeners:
            _libraries.pop()._destroy()


def _kernel(op: Any) -> Callable[..., Any]:
    position = [argument.name for argument in op._schema.arguments].index("process_group")
    below = torch._C._dispatch_keyset_full_after(_KEY)

    @torch.compiler.disable
    def kernel(keys: Any, *args: Any) -> Any:
        if not is_ours(group := dist.ProcessGroup.unbox(args[position])):
            for listener in _listeners:
                listener(keys, group)
        return op.redispatch(keys & below, *args)

    return kernel


def _meet(ranks: Ranks, world: weakref.ref, keys: Any, group: Any) -> None:
    """Only the ranks of a shard group read from each other."""
    schedule, on_device = ranks.schedule, keys.has(getattr(torch._C.DispatchKey, ranks.device.type.upper()))
    if not on_device or not schedule.computing or schedule.votes is None or world() is not dist.group.WORLD:
        return
    first = ranks.world_rank - ranks.rank
    members = [rank - first for rank in dist.get_process_group_ranks(group) if 0 <= rank - first < ranks.size]
    if len(members) == ranks.size:
        schedule.meet_for_user()
    else:
        schedule.votes.handshake([rank for rank in members if rank != ranks.rank])

"""Holds the user's collectives back until all ranks have reached them, to avoid the deadlock that `schedule` describes.

They are intercepted in torch's dispatcher, which also sees those of the trainers, SyncBatchNorm and compiled code.
"""

import functools
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist

from speed_strategy._compat import DispatchKey, dispatch_keyset_full_after
from speed_strategy.zero.comm.groups import ProcessGroups, is_ours

_COLLECTIVES = (
    "allreduce_", "allreduce_coalesced_", "reduce_", "broadcast_", "barrier", "gather_", "scatter_",
    "allgather_", "_allgather_base_", "allgather_coalesced_", "allgather_into_tensor_coalesced_",
    "reduce_scatter_", "_reduce_scatter_base_", "reduce_scatter_tensor_coalesced_", "alltoall_", "alltoall_base_",
)  # fmt: skip
# On a GPU, ranks may queue these in any order, and within an NCCL group that would take in the engine's calls too.
_MESSAGES = ("send", "recv_", "recv_any_source_", "monitored_barrier_")
_KEY = DispatchKey.BackendSelect

_listeners: list[Callable[[Any, Any, bool], None]] = []
_libraries: list[torch.library.Library] = []


@contextmanager
def meeting_first(ranks: ProcessGroups) -> Iterator[None]:
    """Intercept the user's collectives during the block.

    No other thread may be in a c10d op as the block begins or ends, since that changes the dispatcher's table.
    """
    if ranks.schedule.votes is None:
        yield
        return
    listener = functools.partial(_meet, ranks, weakref.ref(dist.group.WORLD))
    if not _listeners:
        _libraries.append(library := torch.library.Library("c10d", "IMPL"))
        for name in (*_COLLECTIVES, *_MESSAGES):
            op = getattr(torch.ops.c10d, name).default
            library.impl(op, _kernel(op, name in _COLLECTIVES), _KEY.name, with_keyset=True)
    _listeners.append(listener)
    try:
        yield
    finally:
        _listeners.remove(listener)
        if not _listeners:
            _libraries.pop()._destroy()


def _kernel(op: Any, collective: bool) -> Callable[..., Any]:
    position = [argument.name for argument in op._schema.arguments].index("process_group")
    below = dispatch_keyset_full_after(_KEY)

    @torch.compiler.disable
    def kernel(keys: Any, *args: Any) -> Any:
        if not is_ours(group := dist.ProcessGroup.unbox(args[position])):
            for listener in _listeners:
                listener(keys, group, collective)
        return op.redispatch(keys & below, *args)

    return kernel


def _meet(ranks: ProcessGroups, world: weakref.ref, keys: Any, group: Any, collective: bool) -> None:
    schedule = ranks.schedule
    if not schedule.computing or schedule.votes is None or world() is not dist.group.WORLD:
        return
    if not keys.has(getattr(DispatchKey, ranks.device.type.upper())):
        # This may block, and another rank may first be waiting for its GPU.
        schedule.catch_up()
    elif collective and group.size() == ranks.world:
        schedule.meet_for_user()
    elif collective:
        schedule.meet_some_for_user([rank for rank in dist.get_process_group_ranks(group) if rank != ranks.world_rank])

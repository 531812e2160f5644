"""Takes over optimizer state that an earlier fit has left sharded, as when Composer fits again with one optimizer."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from speed_strategy._compat import tree_map_only
from speed_strategy.zero.comm.groups import ProcessGroups
from speed_strategy.zero.comm.shard_server import ShardServer
from speed_strategy.zero.layout import ParamInfo
from speed_strategy.zero.offload.placement import HOST
from speed_strategy.zero.optim.state import ShardedState
from speed_strategy.zero.optim.state_layout import State


class _LeftShardedState(Mapping):
    """Gathers one parameter's state at each look-up, and keeps nothing. The new layout may differ from the old."""

    def __init__(self, left_sharded: ShardedState, ranks: ProcessGroups, shard_server: ShardServer) -> None:
        self.shards = dict(left_sharded.current_shards())
        self._ranks, self._shard_server, self._other_entries = ranks, shard_server, left_sharded.other_entries()
        self._left_sharded, self._layout = left_sharded, left_sharded.layout
        self._infos = {info.param: info for info in left_sharded.infos}
        self._keys = {info: shard_server.offer(partial(self._read, info, ranks.rank)) for info in left_sharded.infos}

    def __getitem__(self, key: Any) -> State:
        if (info := self._infos.get(key)) is None:
            return self._other_entries[key]
        full = self._layout.full(info, [self._read(info, rank) for rank in self._layout.holders(info)], HOST)
        return self._left_sharded.give_up(info, tree_map_only(Tensor, Tensor.clone, full))

    def __iter__(self) -> Iterator[Any]:
        return iter([*self._other_entries, *self._infos])

    def __len__(self) -> int:
        return len(self._other_entries) + len(self._infos)

    def _read(self, info: ParamInfo, rank: int) -> State:
        return (
            self.shards.get(info, {}) if rank == self._ranks.rank else self._shard_server.read(self._keys[info], rank)
        )


@contextmanager
def adopting_sharded_state(
    optimizers: Sequence[Optimizer], ranks: ProcessGroups, shard_server: ShardServer
) -> Iterator[None]:
    """Surround the start of a new partition, on all ranks."""
    left_sharded = {
        optimizer: state for optimizer in optimizers if (state := ShardedState.left_sharded_in(optimizer)) is not None
    }
    if not left_sharded:
        yield
        return
    before = {optimizer: optimizer.state for optimizer in left_sharded}
    views = {optimizer: _LeftShardedState(state, ranks, shard_server) for optimizer, state in left_sharded.items()}
    shard_server.publish()
    try:
        for optimizer, view in views.items():
            optimizer.state = view  # type: ignore[assignment]
        yield
        shard_server.wait_for_readers()
    finally:
        for optimizer, view in views.items():
            view.shards.clear()
            if optimizer.state is view:
                optimizer.state = before[optimizer]

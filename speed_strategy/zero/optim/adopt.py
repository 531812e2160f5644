"""Takes up optimizer state that an earlier fit has left sharded. Composer trains on with the same optimizer."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.utils._pytree import tree_map_only

from speed_strategy.zero.comm.groups import Ranks
from speed_strategy.zero.comm.shard_server import Peers
from speed_strategy.zero.layout import Slot
from speed_strategy.zero.offload.placement import HOST
from speed_strategy.zero.optim.state import ShardedState
from speed_strategy.zero.optim.state_layout import State


class _ParkedState(Mapping):
    """Each look-up puts one parameter's state together, and keeps nothing. The new layout may differ from the old."""

    def __init__(self, parked: ShardedState, ranks: Ranks, peers: Peers) -> None:
        self.shards = dict(parked.current_shards())
        self._ranks, self._peers, self._unsharded = ranks, peers, parked.other_entries()
        self._parked, self._layout = parked, parked.layout
        self._slots = {slot.param: slot for slot in parked.slots}
        self._keys = {slot: peers.offer(partial(self._read, slot, ranks.rank)) for slot in parked.slots}

    def __getitem__(self, key: Any) -> State:
        if (slot := self._slots.get(key)) is None:
            return self._unsharded[key]
        whole = self._layout.whole(slot, [self._read(slot, rank) for rank in self._layout.holders(slot)], HOST)
        return self._parked.give_up(slot, tree_map_only(Tensor, Tensor.clone, whole))

    def __iter__(self) -> Iterator[Any]:
        return iter([*self._unsharded, *self._slots])

    def __len__(self) -> int:
        return len(self._unsharded) + len(self._slots)

    def _read(self, slot: Slot, rank: int) -> State:
        return self.shards.get(slot, {}) if rank == self._ranks.rank else self._peers.read(self._keys[slot], rank)


@contextmanager
def unparking(optimizers: Sequence[Optimizer], ranks: Ranks, peers: Peers) -> Iterator[None]:
    """Surround the making of new shards, on all ranks."""
    parked = {optimizer: state for optimizer in optimizers if (state := ShardedState.parked_in(optimizer)) is not None}
    if not parked:
        yield
        return
    before = {optimizer: optimizer.state for optimizer in parked}
    views = {optimizer: _ParkedState(state, ranks, peers) for optimizer, state in parked.items()}
    peers.publish()
    try:
        for optimizer, view in views.items():
            optimizer.state = view  # type: ignore[assignment]
        yield
        peers.wait_for_readers()
    finally:
        for optimizer, view in views.items():
            view.shards.clear()
            if optimizer.state is view:
                optimizer.state = before[optimizer]

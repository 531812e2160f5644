"""A bucket's weights at stage 3: each rank keeps a share, and the whole exists only while it is used."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor
from torch.nn import Parameter

from speed_strategy._logging import notice
from speed_strategy.ops.optim.master_weights import EXTRA_DTYPES, join_master, split_master
from speed_strategy.zero.comm.groups import Ranks
from speed_strategy.zero.comm.shard_server import Peers
from speed_strategy.zero.comm.streams import Transfer
from speed_strategy.zero.layout import Layout, Slot
from speed_strategy.zero.offload import buffer_pool
from speed_strategy.zero.offload.host_memory import HostMemory
from speed_strategy.zero.offload.placement import HOST, Held, Placement, load, store
from speed_strategy.zero.params.prefetch import Gatherer
from speed_strategy.zero.params.saved_weights import mark
from speed_strategy.zero.params.sharded_parameter import Shard, ShardedParameter
from speed_strategy.zero.params.split_parameter import guard, unguard


class ShardedWeights:
    """User code that does more than compute with a weight is lent the bucket, as ordinary whole parameters.

    What it writes there goes into the shares at the next step. Before that, other ranks may still be reading them.
    """

    keeps_place = True

    def __init__(
        self,
        slots: Sequence[Slot],
        layout: Layout,
        ranks: Ranks,
        peers: Peers,
        placement: Placement,
        gatherer: Gatherer,
        unit: int,
    ) -> None:
        self.slots, self.unit = slots, unit
        self.half_dtype: torch.dtype | None = None
        self.lent = True
        # How many `gathered` blocks are open.
        self.holds = 0
        self._layout, self._ranks, self._peers = layout, ranks, peers
        self._placement, self.gatherer = placement, gatherer
        self._share: Held | None = None
        self._extra: Held | None = None
        self.key = peers.offer(lambda: {"share": self._share})
        self._extra_key = peers.offer(lambda: {"share": self._extra})
        self._shards: dict[Slot, Shard] = {}
        self._as_lent: Tensor | None = None
        self._maybe_unchanged = False
        self._lent_anywhere = False
        self._stepped: Sequence[Slot] = ()
        self.on_move: Callable[[], None] = lambda: None
        gatherer.add(self)

    def start(
        self,
        half_dtype: torch.dtype | None,
        embeds: bool,
        take_gradient: Callable[[Slot, Tensor], bool],
        from_first_rank: bool,
    ) -> None:
        """Keep this rank's share and free the rest."""
        self.half_dtype, ranks, placement = half_dtype, self._ranks, self._placement
        dtype = half_dtype or self.slots[0].dtype
        self._share = placement.shares.zeros(self._layout.share_size, dtype)
        if half_dtype is not None:
            self._extra = placement.state.zeros(self._layout.share_size, EXTRA_DTYPES[half_dtype])
        for slot in self.slots:
            if ranks.is_first or not from_first_rank:
                flat = slot.flatten(slot.param.data).to(ranks.device)
            else:
                flat = buffer_pool.empty(slot.shape.numel(), slot.dtype, ranks.device)
            if from_first_rank:
                ranks.broadcast([flat])
            self._keep_share_of(slot, flat)
            self._shards[slot] = Shard(
                half=slot.on_meta(dtype),
                device=slot.device,
                embeds=embeds,
                take_gradient=partial(take_gradient, slot),
                read=partial(self._read_one, slot),
                restore=self.lend,
                slot=slot,
                owner=self,
                gatherer=self.gatherer,
            )
        self._guard(lambda: True)

    @property
    def split_here(self) -> bool:
        return not self.lent

    @property
    def split_everywhere(self) -> bool:
        return not self._lent_anywhere

    @property
    def has_share(self) -> bool:
        return self._share is not None

    def adopt(self, buffer: Tensor) -> None:
        mark(buffer, [*self._shards.values()])

    # Lending

    def lend(self, use: str = "") -> None:
        with self._peers.lock:
            if self.lent:
                return
            self._as_lent = self._fetch_exact()
            with torch.inference_mode(False):
                for slot in self.slots:
                    unguard(slot.param, slot.view_in(self._as_lent).clone())
            self.lent, self._maybe_unchanged = True, True
            self.gatherer.note_lending(self)

    def reclaim(self) -> bool:
        """Shard a lent bucket that is unchanged and unused. False if that may yet become possible."""
        if not self._maybe_unchanged:
            return True
        if not self._unused():
            return False
        as_lent = self._fetch_exact() if self._as_lent is None else self._as_lent
        self._as_lent, self._maybe_unchanged = None, False
        self._guard(lambda: self._unused() and all(_same(s.param.data, s.view_in(as_lent)) for s in self.slots))
        return True

    def forget_lent_values(self) -> None:
        self._as_lent = None

    def pin(self, use: str) -> None:
        notice(f"{use} needs whole weights, so they are no longer sharded: this takes stage 2's memory.", once=use)
        self.lend()
        self.holds += 1

    def restored_here(self) -> bool:
        return self.lent

    def restore_everywhere(self) -> None:
        self._lent_anywhere = True

    def pinned_here(self) -> bool:
        return False

    # A step

    def before_step(self) -> None:
        """The ranks have just agreed, so none is reading the shares."""
        self._as_lent, self._maybe_unchanged = None, False
        for slot in self.slots if self.lent else ():
            slot.require_unchanged()
            self._keep_share_of(slot, slot.flatten(slot.param.data))

    def owned(self, slot: Slot) -> tuple[Held, Held | None]:
        assert slot.segment is not None and self._share is not None
        span = slot.segment.in_share
        return self._share[span], None if self._extra is None else self._extra[span]

    def await_update(self) -> None:
        pass

    def share_update(self, stepped: Sequence[Slot]) -> Transfer:
        self._stepped = stepped
        torch.autograd.graph.increment_version([slot.param for slot in stepped])
        return Transfer()

    def end_step(self, pinned: bool) -> None:
        pass

    def after_step(self) -> None:
        """Every rank has published its shares, or is about to."""
        stepped, self._stepped, self._lent_anywhere = self._stepped, (), False
        if self.lent and self._unused():
            self._guard(self._unused)
        if self.lent and stepped:
            exact = self._fetch_exact()
            for slot in stepped:
                slot.param.data.copy_(slot.view_in(exact))

    # Reading and ending

    def read(self, device: torch.device) -> dict[Slot, Tensor]:
        """Copies of the exact weights, each with memory of its own."""
        with torch.inference_mode(False):
            return {slot: view.to(device, copy=True) for slot, view in self.peek().items()}

    def peek(self) -> dict[Slot, Tensor]:
        """The exact weights, as views of one buffer on the host. No collective is involved."""
        with self._peers.lock:
            exact = self._peers.read_shares(self.key, HOST)
            if self._extra is not None:
                exact = join_master(exact, self._peers.read_shares(self._extra_key, HOST))
        return {slot: slot.view_in(exact) for slot in self.slots}

    def release(self, device: torch.device, memory: HostMemory | None) -> None:
        if memory is not None and not all(self._ranks.from_neighbours(self.lent)):
            assert self._share is not None
            share = load(self._share, self._ranks.device)
            if self._extra is not None:
                share = join_master(share, load(self._extra, share.device))
            whole = memory.concatenate(share)
            if not self.lent:
                self.replace_by({slot: whole.part(slot.span, slot.shape, slot.strides) for slot in self.slots})
        elif not self.lent:
            self.replace_by(self.read(device))

    def replace_by(self, values: dict[Slot, Tensor]) -> None:
        for slot, value in values.items():
            unguard(slot.param, value)
        self.lent, self._as_lent, self._maybe_unchanged = True, None, False

    def free_share(self) -> None:
        self._share = self._extra = None
        self.on_move()

    def _keep_share_of(self, slot: Slot, flat: Tensor) -> None:
        if slot.segment is not None:
            values, (share, extra) = flat[slot.segment.in_parameter], self.owned(slot)
            if self.half_dtype is not None and extra is not None:
                values, rest = split_master(values, self.half_dtype)
                store(extra, rest)
            store(share, values)

    def _fetch_exact(self) -> Tensor:
        fetcher = self.gatherer.fetcher
        keys = (self.key,) if self._extra is None else (self.key, self._extra_key)
        parts = [fetcher.finish(fetch).get() for fetch in [fetcher.start(key) for key in keys]]
        return parts[0] if self._extra is None else join_master(*parts)

    def _read_one(self, slot: Slot) -> Tensor:
        with self._peers.lock, torch.inference_mode(False):
            return (slot.param.data if self.lent else slot.view_in(self._fetch_exact())).clone()

    def _unused(self) -> bool:
        ordinary = all(type(slot.param) in (Parameter, ShardedParameter) for slot in self.slots)
        return ordinary and not self.holds and not any(slot.is_in_use() for slot in self.slots)

    def _guard(self, allowed: Callable[[], bool]) -> None:
        if guard({slot.param: shard for slot, shard in self._shards.items()}, ShardedParameter, allowed):
            self.lent = False
            for slot, shard in self._shards.items():
                mark(slot.param, [shard])


def _same(first: Tensor, second: Tensor) -> bool:
    return (first.dtype, first.device) == (second.dtype, second.device) and torch.equal(first, second)

"""Holds a bucket's weights at stage 3: each rank keeps a shard, and the full weights exist only while they are used."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy
import torch
from torch import Tensor
from torch.nn import Parameter

from speed_strategy.ops.optim.master_weights import REMAINDER_DTYPES, join_master
from speed_strategy.zero.comm.groups import ProcessGroups
from speed_strategy.zero.comm.shard_server import ShardServer
from speed_strategy.zero.comm.streams import AsyncWork
from speed_strategy.zero.layout import Layout, ParamInfo
from speed_strategy.zero.offload import buffer_pool
from speed_strategy.zero.offload.host_memory import HostMemory
from speed_strategy.zero.offload.placement import HOST, Held, Placement, load_master, store_master
from speed_strategy.zero.params.handle import ShardHandle, mark
from speed_strategy.zero.params.prefetch import Gatherer
from speed_strategy.zero.params.replicated import GradientReceiver
from speed_strategy.zero.params.sharded_parameter import ShardedParameter
from speed_strategy.zero.params.split_parameter import guard, unguard


class ShardedWeights:
    """If user code does more than compute with a weight, its bucket is unsharded into ordinary parameters.

    What the code writes there goes into the shards at the next step. Before that, other ranks may still be reading
    them.
    """

    keeps_place = True

    def __init__(
        self,
        infos: Sequence[ParamInfo],
        layout: Layout,
        ranks: ProcessGroups,
        shard_server: ShardServer,
        placement: Placement,
        gatherer: Gatherer,
        unit: int,
    ) -> None:
        self.infos, self.unit = infos, unit
        self.half_dtype: torch.dtype | None = None
        self.unsharded = True
        # How many `gathered` blocks forbid resharding.
        self.holds = 0
        self._layout, self._ranks, self._shard_server = layout, ranks, shard_server
        self._placement, self.gatherer = placement, gatherer
        self._shard: Held | None = None
        self._remainder: Held | None = None
        self.key = shard_server.offer(lambda: {"shard": self._shard})
        self._remainder_key = shard_server.offer(lambda: {"shard": self._remainder})
        self._handles: dict[ParamInfo, ShardHandle] = {}
        # The values as they were unsharded, by which `reshard` tells whether user code has changed them.
        self._reference_copy: Tensor | None = None
        self._maybe_unchanged = False
        self._unsharded_anywhere = False
        self._stepped: Sequence[ParamInfo] = ()
        self.on_move: Callable[[], None] = lambda: None
        gatherer.add(self)

    def start(
        self,
        half_dtype: torch.dtype | None,
        embeds: bool,
        receiver: GradientReceiver,
        from_first_rank: bool,
        keep_frozen: Callable[[Tensor], Held] | None,
    ) -> None:
        """Keep this rank's shard and free the rest. `keep_frozen` takes a frozen bucket's remainder from the host."""
        self.half_dtype, ranks, placement = half_dtype, self._ranks, self._placement
        dtype = half_dtype or self.infos[0].dtype
        self._shard = placement.shards.zeros(self._layout.shard_numel, dtype)
        if half_dtype is not None and keep_frozen is None:
            self._remainder = placement.state.zeros(self._layout.shard_numel, REMAINDER_DTYPES[half_dtype])
        elif half_dtype is not None:
            # Unlike torch's, NumPy's zeros take no memory until they are written.
            self._remainder = torch.from_numpy(numpy.zeros(self._layout.shard_numel, numpy.int32))
        for info in self.infos:
            if ranks.is_first or not from_first_rank:
                flat = info.flatten(info.param.data).to(ranks.device)
            else:
                flat = buffer_pool.empty(info.shape.numel(), info.dtype, ranks.device)
            if from_first_rank:
                ranks.broadcast([flat])
            self._keep_shard_of(info, flat)
            self._handles[info] = ShardHandle(
                half=info.on_meta(dtype),
                device=info.device,
                embeds=embeds,
                take_gradient=partial(receiver.take_half, info),
                gradient_space=partial(receiver.gradient_space, info),
                read=partial(self._read_one, info),
                restore=self.unshard,
                info=info,
                owner=self,
                gatherer=self.gatherer,
            )
        if keep_frozen is not None and isinstance(self._remainder, Tensor):
            self._remainder = keep_frozen(self._remainder)
        self._guard(lambda: True)

    @property
    def split_here(self) -> bool:
        return not self.unsharded

    @property
    def split_everywhere(self) -> bool:
        return not self._unsharded_anywhere

    @property
    def has_shard(self) -> bool:
        return self._shard is not None

    def adopt(self, buffer: Tensor) -> None:
        """Mark a gathered buffer as holding these weights, so that autograd doesn't keep it."""
        mark(buffer, [*self._handles.values()])

    # Unsharding

    def unshard(self, use: str = "") -> None:
        with self._shard_server.lock:
            if self.unsharded:
                return
            self._reference_copy = self._fetch_exact()
            with torch.inference_mode(False):
                for info in self.infos:
                    unguard(info.param, info.view_in(self._reference_copy).clone())
            self.unsharded, self._maybe_unchanged = True, True
            self.gatherer.note_unsharded(self)

    def reshard(self) -> bool:
        """Reshard the bucket if it is unchanged and unused. Returns False if it is worth trying again later."""
        if not self._maybe_unchanged:
            return True
        if not self._unused():
            return False
        reference = self._fetch_exact() if self._reference_copy is None else self._reference_copy
        self._reference_copy, self._maybe_unchanged = None, False
        self._guard(
            lambda: self._unused() and all(_same(info.param.data, info.view_in(reference)) for info in self.infos)
        )
        return True

    def drop_reference_copy(self) -> None:
        self._reference_copy = None

    def restored_here(self) -> bool:
        return self.unsharded

    def restore_everywhere(self) -> None:
        self._unsharded_anywhere = True

    def must_stay_unsharded(self) -> bool:
        return False

    # A step

    def before_step(self) -> None:
        """Store an unsharded bucket's values in the shards. The ranks have just synced, so none is reading them."""
        self._reference_copy, self._maybe_unchanged = None, False
        for info in self.infos if self.unsharded else ():
            info.require_unchanged()
            self._keep_shard_of(info, info.flatten(info.param.data))

    def owned(self, info: ParamInfo) -> tuple[Held, Held | None]:
        assert info.segment is not None and self._shard is not None
        span = info.segment.in_shard
        return self._shard[span], None if self._remainder is None else self._remainder[span]

    def await_update(self) -> None:
        pass

    def distribute_update(self, stepped: Sequence[ParamInfo]) -> AsyncWork:
        self._stepped = stepped
        torch.autograd.graph.increment_version([info.param for info in stepped])
        return AsyncWork()

    def end_step(self, stay_unsharded: bool) -> None:
        pass

    def after_step(self) -> None:
        """Reshard an unsharded bucket, or update its values. Every rank has published its shards, or is about to."""
        stepped, self._stepped, self._unsharded_anywhere = self._stepped, (), False
        if self.unsharded and self._unused():
            self._guard(self._unused)
        if self.unsharded and stepped:
            exact = self._fetch_exact()
            for info in stepped:
                info.param.data.copy_(info.view_in(exact))

    # Reading and ending

    def read(self, device: torch.device) -> dict[ParamInfo, Tensor]:
        """Copies of the exact weights, each with memory of its own."""
        with torch.inference_mode(False):
            return {info: view.to(device, copy=True) for info, view in self.peek().items()}

    def peek(self) -> dict[ParamInfo, Tensor]:
        """The exact weights, as views of one buffer on the host. No collective is involved."""
        with self._shard_server.lock:
            exact = self._shard_server.read_shards(self.key, HOST)
            if self._remainder is not None:
                exact = join_master(exact, self._shard_server.read_shards(self._remainder_key, HOST))
        return {info: info.view_in(exact) for info in self.infos}

    def release(self, device: torch.device, memory: HostMemory | None) -> None:
        if memory is not None and not all(self._ranks.group_gather(self.unsharded)):
            assert self._shard is not None
            full = memory.concatenate(load_master(self._ranks.device, self._shard, self._remainder))
            if not self.unsharded:
                self.replace_by({info: full.part(info.span, info.shape, info.strides) for info in self.infos})
        elif not self.unsharded:
            self.replace_by(self.read(device))

    def replace_by(self, values: dict[ParamInfo, Tensor]) -> None:
        for info, value in values.items():
            unguard(info.param, value)
        self.unsharded, self._reference_copy, self._maybe_unchanged = True, None, False

    def free_shard(self) -> None:
        self._shard = self._remainder = None
        self.on_move()

    def _keep_shard_of(self, info: ParamInfo, flat: Tensor) -> None:
        if info.segment is not None:
            store_master(*self.owned(info), flat[info.segment.in_parameter])

    def _fetch_exact(self) -> Tensor:
        fetcher = self.gatherer.fetcher
        keys = (self.key,) if self._remainder is None else (self.key, self._remainder_key)
        parts = [fetcher.finish(fetch).get() for fetch in [fetcher.start(key) for key in keys]]
        return parts[0] if self._remainder is None else join_master(*parts)

    def _read_one(self, info: ParamInfo) -> Tensor:
        with self._shard_server.lock, torch.inference_mode(False):
            return (info.param.data if self.unsharded else info.view_in(self._fetch_exact())).clone()

    def _unused(self) -> bool:
        ordinary = all(type(info.param) in (Parameter, ShardedParameter) for info in self.infos)
        return ordinary and not self.holds and not any(info.is_in_use() for info in self.infos)

    def _guard(self, allowed: Callable[[], bool]) -> None:
        if guard({info.param: handle for info, handle in self._handles.items()}, ShardedParameter, allowed):
            self.unsharded = False
            for info, handle in self._handles.items():
                mark(info.param, [handle])


def _same(first: Tensor, second: Tensor) -> bool:
    return (first.dtype, first.device) == (second.dtype, second.device) and torch.equal(first, second)

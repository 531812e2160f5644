"""Gathers sharded weights at stage 3: the unit in use, and ahead of time the one that is expected next.

Ranks may run different units, in different orders, or none at all.
"""

from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from speed_strategy.zero.comm.groups import ProcessGroups
from speed_strategy.zero.comm.schedule import Schedule, in_backward
from speed_strategy.zero.comm.shard_server import ShardServer, StateLock
from speed_strategy.zero.comm.streams import Arrival, AsyncWork, beside_compute, current_stream
from speed_strategy.zero.layout import ParamInfo
from speed_strategy.zero.offload.placement import is_on, start_loading
from speed_strategy.zero.params.split_parameter import unobserved
from speed_strategy.zero.profiling import waiting

# How many unsharded buckets keep a copy, by which `reshard` tells whether they have changed. Two, since a loop over
# parameters lets go of one only when it takes the next.
_REFERENCE_COPIES = 2
# The tensor methods that give away a weight's address.
_GIVING_ADDRESSES = ("data_ptr", "const_data_ptr", "untyped_storage", "storage")


@dataclass
class Fetch:
    """A gather under way. Without a `source`, the shards are read from their owners once they are needed."""

    key: int
    source: "Future[Tensor] | _Gather | None"


@dataclass(kw_only=True)
class _Gather(AsyncWork):
    full: Tensor


class Fetcher:
    """Gathers a bucket's shards: point-to-point on CPUs, and on GPUs by all-gathers that a `Schedule` orders."""

    def __init__(self, ranks: ProcessGroups, shard_server: ShardServer) -> None:
        self._ranks, self._shard_server = ranks, shard_server
        # This thread reads the next unit's shards while the current unit computes. `finish` and `drop` wait for it.
        self._worker = ThreadPoolExecutor(1, "speed-strategy-fetch") if ranks.point_to_point else None
        self._units: deque[torch.cuda.Event] = deque()
        if self._worker is None:
            ranks.schedule.start_gather = self._all_gather

    def start(self, key: int) -> Fetch:
        """Fetch what the ranks offer as "shard" under `key`, end to end."""
        self._shard_server.require_connection()
        if self._worker is not None:
            return Fetch(key, self._worker.submit(self._read, key))
        gather = self._ranks.schedule.gather(key)
        assert gather is None or isinstance(gather, _Gather)
        return Fetch(key, gather)

    def finish(self, fetch: Fetch) -> Arrival:
        if isinstance(fetch.source, _Gather):
            return Arrival(fetch.source.full, fetch.source)
        full = self._read(fetch.key) if fetch.source is None else fetch.source.result()
        return Arrival(full, AsyncWork())

    def drop(self, fetch: Fetch) -> None:
        """Wait for a fetch that isn't needed, so that the shard may be overwritten and the buffer reused."""
        if isinstance(fetch.source, _Gather):
            fetch.source.wait()
        elif fetch.source is not None:
            fetch.source.result()

    def begin_unit(self, first: bool) -> None:
        """Wait for the unit before last, or the host would allocate buffers faster than the GPU frees them."""
        if self._ranks.device.type == "cuda":
            if first:
                self._units.clear()
            self._units.append(current_stream(self._ranks.device).record_event())
            if len(self._units) > 1:
                self._units.popleft().synchronize()

    def close(self, together: bool) -> None:
        if self._worker is not None:
            self._worker.shutdown(wait=together)

    def _read(self, key: int) -> Tensor:
        with unobserved(), torch.inference_mode(False):
            return self._shard_server.read_shards(key, self._ranks.device, copy=True)

    def _all_gather(self, key: int) -> _Gather:
        shard, ranks = self._shard_server.offered(key)["shard"], self._ranks
        with unobserved(), torch.inference_mode(False):
            full = torch.empty(ranks.size * shard.numel(), dtype=shard.dtype, device=ranks.device)
            if ranks.size > 1 and is_on(shard, ranks.device):
                return _Gather(ranks.all_gather(full, shard).transfers, full=full.data)
            # An offloaded shard's copy overlaps the unit in use. NCCL's stream waits for it, and the unit for both.
            with beside_compute(ranks.device, "to device") as copied:
                start_loading(full.view(ranks.size, -1)[ranks.rank], shard)
                transfers = ranks.all_gather(full).transfers
            return _Gather([*copied, *transfers], full=full.data)  # With a version counter that starts at zero.


class ShardedBucket(Protocol):
    """What the gatherer and the guards on parameters need of `ShardedWeights`."""

    infos: Sequence[ParamInfo]
    unit: int
    key: int
    unsharded: bool
    holds: int

    @property
    def has_shard(self) -> bool: ...

    def adopt(self, buffer: Tensor) -> None: ...

    def unshard(self) -> None: ...

    def reshard(self) -> bool: ...

    def drop_reference_copy(self) -> None: ...


class Gatherer:
    """Decides which units are gathered. It follows uses of weights, not module calls, so any code may use any weight.

    Memory is freed by dropping references, never under a tensor that someone still holds.
    """

    def __init__(self, fetcher: Fetcher, schedule: Schedule, lock: StateLock, keep: bool) -> None:
        self.fetcher, self._schedule, self._lock = fetcher, schedule, lock
        self.training = False
        self._keep = keep
        self._units: dict[int, list[ShardedBucket]] = defaultdict(list)
        self._resident: dict[int, dict[ShardedBucket, Fetch | Arrival]] = {}
        self._previous: int | None = None
        self._current: int | None = None
        # The unit that followed each pair of units last time. A pair, since backward meets the same units in another
        # order.
        self._successors: dict[tuple[bool, int | None, int | None], int | None] = {}
        self._unsharded: list[ShardedBucket] = []
        self._gave_address = False

    @property
    def serves_here(self) -> bool:
        """Whether this thread may use the gatherer. Others unshard weights, which leaves the units' order alone."""
        return self._schedule.computing

    def add(self, weights: ShardedBucket) -> None:
        self._units[weights.unit].append(weights)

    def buffer(self, weights: ShardedBucket) -> Tensor:
        """The bucket's gathered weights, for reading."""
        if weights.unit != self._current:
            self._move_to(weights.unit)
        fetches = self._resident[weights.unit]
        found = fetches.get(weights)
        if not isinstance(found, Arrival):
            with waiting():
                found = fetches[weights] = self.fetcher.finish(found or self.fetcher.start(weights.key))
            weights.adopt(found.tensor)
        return found.get()

    @contextmanager
    def in_training(self) -> Iterator[None]:
        before, self.training = self.training, True
        try:
            with self._schedule.learning():
                yield
        finally:
            self.training = before

    def reset(self) -> None:
        """End a pass, with no fetch under way and nothing in memory."""
        self._successors[self.training, self._previous, self._current] = None
        self._previous = self._current = None
        for unit in list(self._resident):
            self._evict(unit)

    def note_unsharded(self, weights: ShardedBucket) -> None:
        self._unsharded.append(weights)
        for earlier in self._unsharded[-_REFERENCE_COPIES - 1 : -_REFERENCE_COPIES]:
            earlier.drop_reference_copy()

    def reshard(self) -> None:
        """Reshard the buckets that user code has only read, and has let go of."""
        # In backward, autograd.grad may be waiting for a real gradient of one.
        if self._unsharded and not in_backward() and self.serves_here and self._lock.try_to_acquire():
            try:
                self._unsharded = [weights for weights in self._unsharded if not weights.reshard()]
            finally:
                self._gave_address = False
                self._lock.release()

    def before_unsharding(self, use: str) -> None:
        """Reshard to make room, unless code is collecting addresses, as safetensors does: those must stay valid."""
        self._gave_address |= use in _GIVING_ADDRESSES
        if not self._gave_address:
            self.reshard()

    def _move_to(self, unit: int) -> None:
        self.reshard()
        self.fetcher.begin_unit(first=self._current is None)
        self._successors[self.training, self._previous, self._current] = unit
        self._previous, self._current = self._current, unit
        backward = in_backward()
        expected = self._successors.get((self.training, self._previous, unit), unit - 1 if backward else unit + 1)
        if not (self._keep and self.training):
            unwanted = [other for other in self._resident if other not in (unit, expected)]
        else:
            unwanted = [other for other in self._resident if backward and other == self._previous != expected]
        for other in unwanted:
            self._evict(other)
        for wanted in (unit, expected):
            if wanted is not None and wanted in self._units and wanted not in self._resident:
                self._resident[wanted] = {w: self.fetcher.start(w.key) for w in self._units[wanted] if not w.unsharded}

    def _evict(self, unit: int) -> None:
        for weights, found in self._resident.pop(unit).items():
            if not isinstance(found, Arrival):
                self.fetcher.drop(found)
            elif found.tensor._version:
                raise RuntimeError(
                    f"{weights.infos[0].name} or a weight near it was changed through the copy that autograd had "
                    "saved, and at stage 3 that change would be lost. Change the parameter itself."
                )

"""Replays a trace against the engine's buckets, to size the buffers of gradient reductions and unsharded weights."""

from collections import deque
from collections.abc import Iterator, Sequence
from itertools import groupby

from speed_strategy.config import SpeedConfig
from speed_strategy.memory.holdings import Holdings, SizedBucket
from speed_strategy.memory.trace import TraceEvent
from speed_strategy.memory.workload import Workload
from speed_strategy.zero.comm.groups import all_to_all_pays
from speed_strategy.zero.partition import reductions_in_flight


def unsharded_bytes(events: Sequence[TraceEvent], held: Holdings, keep: bool) -> Iterator[int]:
    """At each event, the bytes of the current and the prefetched unit. With `keep`, they stay until backward."""
    sizes: dict[int, int] = {}
    unit_of: dict[str, int] = {}
    for bucket in (bucket for bucket in held.buckets if bucket.plan.sharded):
        sizes[bucket.plan.unit] = sizes.get(bucket.plan.unit, 0) + bucket.weights
        unit_of |= dict.fromkeys(bucket.plan.params, bucket.plan.unit)
    uses = [[unit_of[name] for name in event.used if name in unit_of] for event in events]
    order = deque(unit for unit, _ in groupby(unit for units in uses for unit in units))
    resident: set[int] = set()
    current = None
    for event, units in zip(events, uses, strict=True):
        for unit in units:
            if unit != current:
                resident = (resident - {current} if event.backward else resident) if keep else set()
                current = order.popleft()
                resident |= {current, order[0] if order else current}
        yield sum(sizes[unit] for unit in resident)


class GradientBuffers:
    """The gradients that the engine has taken from autograd and not yet reduced to shards."""

    def __init__(self, held: Holdings, workload: Workload, config: SpeedConfig) -> None:
        self._held, self._workload, self._config = held, workload, config
        self._sums = workload.accumulates and (bool(config.accumulate_locally) or not held.reduces)
        self._buckets = [bucket for bucket in held.buckets if bucket.plan.trained]
        hosts = (rank // workload.local_ranks for rank in range(held.group))
        self._in_fp32 = self._sums or (workload.device.type != "cpu" and not all_to_all_pays(hosts))

    @property
    def kept(self) -> int:
        """What is still there during the step, and until the next backward pass."""
        if not self._held.reduces:
            return sum(map(self._size, self._buckets))
        # An optimizer that isn't sharded has full tensors in `.grad` as well.
        users = sum(bucket.plan.size * bucket.width for bucket in self._buckets if bucket.plan.optimizer is None)
        return users + sum(map(self._size, self._buckets)) * (self._config.stage == 1)

    def along(self, events: Sequence[TraceEvent]) -> Iterator[int]:
        """Their bytes at each event of the micro-batch that takes most."""
        return self._reduced(events) if self._held.reduces else self._unreduced(events)

    def _unreduced(self, events: Sequence[TraceEvent]) -> Iterator[int]:
        sizes = {name: p.numel() * b.held_width for b in self._buckets for name, p in b.plan.params.items()}
        taken, kept = 0, self.kept
        for event in events:
            yield taken if event.backward and not self._sums else kept
            taken += sizes.get(event.arrived or "", 0)

    def _reduced(self, events: Sequence[TraceEvent]) -> Iterator[int]:
        arriving = {event.arrived for event in events}
        bucket_of = {name: bucket for bucket in self._buckets for name in bucket.plan.params}
        awaited = {bucket: arriving & bucket.plan.params.keys() for bucket in self._buckets}
        always = self.kept
        if self._sums and self._config.stage != 1:
            always += sum(map(self._size, self._buckets))
        filling: set[SizedBucket] = set()
        group = self._held.group
        shared, replicas = self._workload.device.type == "cpu" and group > 1, group < self._workload.world_size
        in_flight = reductions_in_flight(self._held.shards_weights, shared, replicas)
        # In shared memory the other ranks may still be reading one more.
        sent: deque[SizedBucket] = deque(maxlen=in_flight + shared)
        for event in events:
            if (bucket := bucket_of.get(event.arrived or "")) is not None:
                filling.add(bucket)
            # A bucket is filled before the previous one is freed.
            buffers = 0 if self._sums or self._config.stage == 1 else sum(map(self._size, (*filling, *sent)))
            received = [*map(self._received, sent)]
            # A group's sum is then added up with the other replicas'.
            buffers += replicas * sum(b.layout.shard_numel * max(b.width, 4) for b in [*sent][-in_flight:])
            # A CPU rank maps the others' parts while it sums them. At stage 1 it also sends copies.
            yield always + buffers + sum(received[-1:] if shared and self._config.stage != 1 else received)
            if bucket is not None:
                awaited[bucket].discard(event.arrived)
                if not awaited[bucket]:
                    filling.remove(bucket)
                    sent.append(bucket)

    def _size(self, bucket: SizedBucket) -> int:
        return bucket.elements * (bucket.width if self._in_fp32 else bucket.held_width)

    def _received(self, bucket: SizedBucket) -> int:
        """What `ProcessGroups.reduce_scatter` holds of the other ranks' parts."""
        size, group = self._size(bucket), self._held.group
        if self._workload.device.type == "cpu" or group == 1:
            return size - size // group
        return size if size == 2 * bucket.elements else size // group

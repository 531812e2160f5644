"""The most that a rank holds in each phase of a fit.

A trace is replayed against the engine's buckets, to size the buffers of gradient reductions and unsharded weights.
"""

from collections import Counter, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby

from speed_strategy.config import SpeedConfig
from speed_strategy.memory.holdings import Holdings, SizedBucket
from speed_strategy.memory.trace import Trace, TraceEvent, trace
from speed_strategy.memory.workload import Workload
from speed_strategy.zero.comm.groups import all_to_all_pays
from speed_strategy.zero.offload.activations import offloads_activations
from speed_strategy.zero.offload.host_memory import shares_files
from speed_strategy.zero.offload.pipeline import CHUNK_SIZE
from speed_strategy.zero.params.init import ends_sharded
from speed_strategy.zero.partition import reductions_in_flight
from speed_strategy.zero.plan import Mode

# Fitted to benchmarks/estimate.py, for CPU ranks: the matrix libraries' buffers, and the part of the temporaries
# freed between saved activations that glibc fails to use again.
_LIBRARIES, _HOLES = 32 * 2**20, 0.6
# With few activations between them, freed blocks join up. For each byte that the heap holds, holes take at most this.
_MOST_HOLES = 1.5


@dataclass(frozen=True, kw_only=True)
class Footprint:
    """Bytes on one rank. On a CPU the host is the device, and `host` is 0.

    Attributes:
        state: Weights, optimizer state and gradient shards, which are on the device throughout.
        tensors: The most in live tensors during a training step, with activations and what is in transit.
        training: That, and on a CPU what the allocators and libraries hold besides.
        device, host: The most at any time: at the start, in training or validation, or at the end.
        saving: The most in the first rank's host memory while it writes a checkpoint, if that is a single file.
    """

    state: int
    tensors: int
    training: int
    device: int
    host: int
    saving: int
    disk: int
    # What the host holds between steps, and so on the other ranks while the first is saving.
    resting: int


@dataclass(frozen=True)
class Phase:
    """At each event of a trace, what autograd holds, and the bytes that the engine has in transit."""

    events: Sequence[TraceEvent]
    gradients: Sequence[int]
    weights: Sequence[int]

    @property
    def peak(self) -> int:
        live = (event.live for event in self.events)
        return max(map(sum, zip(live, self.gradients, self.weights, strict=True)), default=0)


class Estimator:
    """It traces the model once for each set of weights that is held in 16 bits."""

    def __init__(self, workload: Workload, traces: dict[tuple, Trace] | None = None) -> None:
        """`traces` is a cache, which estimators of the same model and steps may share."""
        self.workload = workload
        self._traces = {} if traces is None else traces

    def refusal(self, config: SpeedConfig) -> str | None:
        return Holdings(self.workload, config).refusal

    def footprint(self, config: SpeedConfig, activations: int = 0) -> Footprint:
        """`activations` are assumed on top of those that are traced."""
        workload = self.workload
        held = Holdings(workload, config)
        traced = self._trace(held, config)
        if traced.restored:
            held = Holdings(workload, config, traced.restored)
            traced = self._trace(held, config)
        gradients = _GradientBuffers(held, workload, config)
        weights = _unsharded_bytes(traced.training, held, config.keep_gathered)
        step = Phase(
            [*traced.training, TraceEvent(_step_temporaries(held), backward=False)],
            [*gradients.along(traced.training), gradients.kept + _all_gather_buffers(held)],
            [*weights, 0],
        )
        reading = [*_unsharded_bytes(traced.validation, held, keep=False)]
        validation = Phase(traced.validation, [gradients.kept] * len(reading), reading)
        combine = _on_cpu if workload.device.type == "cpu" else _on_gpu
        found = combine(held, workload, config, step, validation, activations)
        if config.nvme_path is not None:
            return replace(found, disk=found.disk + traced.offloaded)
        # torch keeps pinned memory once it has had it.
        host, resting, saving = (size + traced.offloaded for size in (found.host, found.resting, found.saving))
        return replace(found, host=host, resting=resting, saving=saving if found.saving else 0)

    def _trace(self, held: Holdings, config: SpeedConfig) -> Trace:
        key: tuple = (
            frozenset(held.split),
            config.fuse,
            config.activation_checkpointing,
            config.units,
            config.param_dtype,
        )
        key += (config.tile_mlps, offloads_activations(config, self.workload.device))
        if key not in self._traces:
            self._traces[key] = trace(self.workload, config, held.split)
        return self._traces[key]


def _on_gpu(
    held: Holdings, workload: Workload, config: SpeedConfig, step: Phase, validation: Phase, assumed: int
) -> Footprint:
    on_disk = config.state_in_file
    training = held.on_device + assumed + step.peak
    # Below stage 3, the full model is on the device before any weight is split.
    starting = 0 if held.shards_weights else held.weights - held.frozen_spared + held.shards
    resting = _offload_buffers(held) * held.offloads_state + held.offloaded * (not on_disk)
    moments = _copied_moments(held, workload, config)
    return Footprint(
        state=held.on_device,
        tensors=training,
        training=training,
        device=max(starting, training, held.on_device + validation.peak),
        host=max(held.weights * _starts_in_memory(held, workload), resting, _at_teardown(held, workload, config)),
        saving=resting + held.weights + moments if _saves_single_file(workload, config) else 0,
        resting=resting,
        disk=held.offloaded * on_disk,
    )


def _on_cpu(
    held: Holdings, workload: Workload, config: SpeedConfig, step: Phase, validation: Phase, assumed: int
) -> Footprint:
    """The engine's pools of buffers and malloc's heap each stay as large as they have been, and share nothing."""
    resting = _LIBRARIES + held.on_device + max(step.gradients) + max(step.weights)
    # A shard on its way to another rank.
    resting += max((b.weights // held.group for b in held.buckets if b.plan.sharded and held.group > 1), default=0)
    resting += _offload_buffers(held) * held.offloads_state
    fullest = max(step.events, key=lambda event: event.in_heap)
    heap, holes = fullest.in_heap, int(min(_HOLES * fullest.freed, _MOST_HOLES * fullest.in_heap))
    training, validating = (
        resting + max((e.live + max(0, heap - e.in_heap) for e in phase.events), default=0)
        for phase in (step, validation)
    )
    training += holes
    shards = held.gradients // held.group * (held.reduces and not held.offloads_shards)
    starting = held.weights * _starts_in_memory(held, workload) + shards
    # Shared memory is given back last.
    ending = _at_teardown(held, workload, config) + max(step.gradients) * (held.group > 1)
    return Footprint(
        state=held.on_device,
        tensors=held.on_device + assumed + step.peak,
        training=training + assumed,
        device=max(_LIBRARIES + starting, training + assumed, validating, _LIBRARIES + ending),
        host=0,
        saving=resting + held.engine_weights + held.moments if _saves_single_file(workload, config) else 0,
        resting=resting,
        disk=held.offloaded,
    )


def _saves_single_file(workload: Workload, config: SpeedConfig) -> bool:
    return workload.saves and config.checkpoint == "single"


def _starts_in_memory(held: Holdings, workload: Workload) -> bool:
    return not (workload.in_files and held.shards_weights)


def _step_temporaries(held: Holdings) -> int:
    """An optimizer's own step has a copy of the gradients, or a temporary of their size."""
    if held.offloads_state:
        return 0
    own = (bucket for bucket in held.buckets if bucket.plan.trained and bucket.mode is not Mode.FUSED)
    return sum(bucket.elements * bucket.width // (1 if bucket.mode is None else held.group) for bucket in own)


def _offload_buffers(held: Holdings) -> int:
    """Three batches of an offloaded step, at up to 18 bytes an element."""
    return 18 * min(3 * CHUNK_SIZE, sum(bucket.layout.shard_numel for bucket in held.buckets if bucket.mode))


def _all_gather_buffers(held: Holdings) -> int:
    """Updated weights that are the user's own tensors are all-gathered through two packed copies."""
    full = [b for b in held.buckets if b.mode and not b.plan.sharded and not b.is_split and held.group > 1]
    sizes = [bucket.weights for bucket in full]
    return max(map(sum, zip(sizes, [*sizes[1:], 0], strict=False)), default=0)


def _copied_moments(held: Holdings, workload: Workload, config: SpeedConfig) -> int:
    """What gathering the optimizers' state adds to the host, where some of it may be already."""
    on_host = not config.state_in_file and (workload.device.type == "cpu" or held.offloads_state)
    return held.moments - held.single_owner_moments * on_host


def _at_teardown(held: Holdings, workload: Workload, config: SpeedConfig) -> int:
    """The end of a fit leaves full weights on the host, and unless it ends sharded, full state and gradients.

    What was sharded is gathered once for the ranks that have a host and a shard group in common.
    """
    on_cpu, on_disk = workload.device.type == "cpu", config.state_in_file
    sharers = min(workload.local_ranks, held.group) if shares_files() else 1
    full = held.weights - held.engine_weights + held.engine_weights // sharers
    if ends_sharded(workload.model, config, held.shards_weights):
        in_files = held.shards_weights and (workload.in_files or config.nvme_path is not None)
        weights = sum(bucket.weights for bucket in held.buckets if bucket.plan.sharded) // held.group
        shards = weights * (not on_disk if held.offloads_shards else on_cpu)
        joining = max((2 * b.elements * b.width for b in held.buckets if b.plan.sharded), default=0)
        return (0 if in_files else full) + shards + joining + held.state * (not on_disk)
    # The state's shards are freed before the gradients are gathered. A last validation has dropped those.
    if any(bucket.plan.trained and bucket.mode is None for bucket in held.buckets):
        sharers = 1
    copied = held.moments // sharers if held.group > 1 else _copied_moments(held, workload, config)
    state = held.moments // held.group * (on_cpu or held.offloads_state) + copied
    gradients = 0 if workload.steps and workload.steps.validation else held.gradients
    return full + max(state, (held.moments + gradients) // sharers) + held.shards * on_cpu


def _unsharded_bytes(events: Sequence[TraceEvent], held: Holdings, keep: bool) -> Iterator[int]:
    """At each event, the bytes of the current and the prefetched unit. With `keep`, they stay until backward."""
    sizes: Counter[int] = Counter()
    unit_of: dict[str, int] = {}
    for bucket in (bucket for bucket in held.buckets if bucket.plan.sharded):
        sizes[bucket.plan.unit] += bucket.weights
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


class _GradientBuffers:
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

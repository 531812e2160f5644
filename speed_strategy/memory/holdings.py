"""What a rank holds throughout a fit under some options, worked out from the plan that the engine would make."""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.optim import Optimizer

from speed_strategy.config import SpeedConfig
from speed_strategy.memory.doubles import double_of, doubled, size_of
from speed_strategy.memory.workload import Workload
from speed_strategy.zero.layout import Layout
from speed_strategy.zero.offload.placement import offloads
from speed_strategy.zero.optim.native_step import step_on
from speed_strategy.zero.optim.registry import is_known, state_bytes
from speed_strategy.zero.params.init import shards_weights
from speed_strategy.zero.partition import require_steppable
from speed_strategy.zero.plan import (
    BucketPlan,
    Mode,
    frozen_to_split,
    looked_up,
    make_plan,
    parameters_of,
    portion,
    shardable,
)

_META = torch.device("meta")
_PROBE_SHAPE = (256, 256)


@dataclass(frozen=True, eq=False)
class SizedBucket:
    """A bucket's plan, and its sizes."""

    plan: BucketPlan
    mode: Mode | None
    layout: Layout
    # Bytes per element, in the user's parameters and in the engine's copy of the weights.
    width: int
    held_width: int

    @property
    def elements(self) -> int:
        return self.layout.size

    @property
    def is_split(self) -> bool:
        return self.held_width < self.width

    @property
    def weights(self) -> int:
        return self.elements * self.held_width


class Holdings:
    """Sizes in bytes. `refusal` is the engine's error message, if it can't step the optimizers under these options."""

    def __init__(self, workload: Workload, config: SpeedConfig, restored: Collection[str] = ()) -> None:
        """`restored` names weights that go back to fp32, and take their buckets with them."""
        model, device = workload.model, workload.device
        self.group = config.shard_size or workload.world_size
        self.shards_weights = shards_weights(config, device, workload.world_size)
        self.reduces = workload.world_size > 1 or self.shards_weights
        self.offloads_state = bool(config.offload_optimizer) and offloads(config, device)
        self.offloads_shards = bool(config.offload_parameters) and offloads(config, device)
        half = None if config.param_dtype == "fp32" else workload.autocast_dtype
        with doubled(model, lambda tensor: torch.empty_like(tensor, device=_META)) as doubles:
            given = workload.optimizers
            optimizers = None if given is None else [double_of(optimizer, doubles) for optimizer in given]
            sharded = set(shardable(model, config) if self.shards_weights else ())
            plan = make_plan(model, optimizers, config, _META, half is not None, sharded, device.type != "cpu")
            # An embedding is split only if that changes none of its values, which an estimate doesn't know.
            left = sharded if config.param_dtype == "bf16" else sharded | looked_up(model)
            frozen = {} if half is None else frozen_to_split(model, config, left)
            frozen = {name: param for name, param in frozen.items() if name not in restored}
        self.refusal: str | None = None
        try:
            require_steppable(plan, sharded, self.offloads_state)
        except ValueError as error:
            self.refusal = str(error)
        self.buckets = [
            self._sized(bucket, plan.modes[bucket.optimizer] if bucket.optimizer else None, restored)
            for bucket in plan.buckets
        ]
        self.split = {name for each in self.buckets if each.is_split for name in each.plan.params} | {*frozen}
        # What the device is spared by frozen weights that aren't sharded, from the start.
        self.frozen_spared = sum(map(size_of, frozen.values())) // 2

        moments: Counter[Tensor] = Counter()
        for optimizer in plan.modes:
            moments.update(_state_bytes(optimizer))
        # Full sizes, as under DDP.
        self.weights = sum(map(size_of, doubles.values()))
        self.moments = moments.total()
        self.gradients = sum(each.plan.size * each.width for each in self.buckets if each.plan.trained)
        # The weights that aren't the user's own tensors, and so are gathered for a checkpoint.
        self.engine_weights = sum(b.plan.size * b.width for b in self.buckets if b.is_split or b.plan.sharded)
        self.engine_weights += 2 * self.frozen_spared
        # A rank's moments of parameters that lie within one shard. Gathering the state doesn't copy those.
        self.single_owner_moments = (
            sum(_single_owner_moments(bucket, moments) for bucket in self.buckets if bucket.mode) // self.group
        )
        held = portion(
            ((b.plan, half if b.is_split else None) for b in self.buckets), moments, self.group, self.reduces
        )
        self.state, self.shards = held.state, held.shards
        self.offloaded = held.offloaded(self.offloads_state, self.offloads_shards)
        self.on_device = self.weights + self.moments - held.spared + held.state + held.shards - self.offloaded
        self.on_device -= self.frozen_spared

    def _sized(self, plan: BucketPlan, mode: Mode | None, restored: Collection[str]) -> SizedBucket:
        width = next(iter(plan.params.values())).itemsize
        layout = Layout([param.numel() for param in plan.params.values()], self.group)
        split = plan.split and plan.params.keys().isdisjoint(restored)
        return SizedBucket(plan, mode, layout, width, 2 if split else width)


def _single_owner_moments(bucket: SizedBucket, moments: Counter[Tensor]) -> int:
    return sum(moments[p] for i, p in enumerate(bucket.plan.params.values()) if len(bucket.layout.owners(i)) == 1)


def _state_bytes(optimizer: Optimizer) -> dict[Tensor, int]:
    """A torch optimizer with no fused kernel is measured by a trial step. An unknown one is assumed to be like Adam."""
    if (known := state_bytes(optimizer)) is not None:
        return known
    params, tensors = parameters_of(optimizer), 2.0
    if is_known(optimizer) and params:
        weight, state = torch.ones(_PROBE_SHAPE, device="cpu"), dict[str, Tensor]()
        optimizer.param_groups = [group | {"capturable": False} for group in optimizer.param_groups]
        step_on(optimizer, {params[0]: (weight, weight.clone(), state)})
        tensors = sum(value.nbytes for value in state.values() if isinstance(value, Tensor)) / weight.nbytes
    return {param: int(tensors * param.nbytes) for param in params}

"""Counts the bytes of weights, gradients and optimizer state that a plan leaves on each rank."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from speed_strategy.ops.optim.master_weights import REMAINDER_DTYPES
from speed_strategy.zero.optim.registry import state_bytes
from speed_strategy.zero.plan import BucketPlan, Plan, parameters_of


class Portion(NamedTuple):
    """Bytes on one rank. `state` and `shards` mean what they do in `Placement`, which may offload them."""

    # The bytes of full weights and moments that DDP would hold on each rank, and that this plan doesn't.
    spared: int
    state: int
    shards: int

    def offloaded(self, state: bool, shards: bool) -> int:
        return self.state * state + self.shards * shards


def portion(
    buckets: Iterable[tuple[BucketPlan, torch.dtype | None]], moments: Mapping[Tensor, int], group: int, reduces: bool
) -> Portion:
    """Each bucket comes with the dtype that its weights are split to, if they are."""
    spared = state = shards = 0
    for bucket, half in buckets:
        width = next(iter(bucket.params.values())).element_size()
        weights = bucket.size * (width if half is None else half.itemsize)
        spared += bucket.size * width - weights * (not bucket.sharded)
        state += 0 if half is None else bucket.size * REMAINDER_DTYPES[half].itemsize
        shards += weights * bucket.sharded + bucket.size * max(width, 4) * (bucket.trained and reduces)
        if bucket.optimizer is not None:
            own = sum(moments.get(param, 0) for param in bucket.params.values())
            spared, state = spared + own, state + own
    return Portion(spared, state // group, shards // group)


def planned_portion(plan: Plan, half: torch.dtype | None, group: int, reduces: bool) -> Portion:
    """An optimizer whose state isn't known is taken to have two moments."""
    moments: dict[Tensor, int] = {}
    for optimizer in plan.modes:
        known = state_bytes(optimizer)
        moments |= {p: 2 * p.numel() * p.element_size() for p in parameters_of(optimizer)} if known is None else known
    return portion(((bucket, half if bucket.split else None) for bucket in plan.buckets), moments, group, reduces)

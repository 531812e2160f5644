"""One model and its optimizers, laid out over the ranks."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from speed_strategy.config import SpeedConfig
from speed_strategy.zero.agreement import Agreement
from speed_strategy.zero.bucket import Bucket
from speed_strategy.zero.collectives import Ranks
from speed_strategy.zero.gradients import Gradients
from speed_strategy.zero.notices import notice
from speed_strategy.zero.optimizer_state import ShardedState
from speed_strategy.zero.peers import Peers
from speed_strategy.zero.plan import Mode, make_plan, parameters_of, sharded_mode
from speed_strategy.zero.reducer import Reducer
from speed_strategy.zero.sharded_optimizer import ShardedOptimizer
from speed_strategy.zero.weights import Weights


class Partition:
    """Valid while the same parameters are trained by the same optimizers. The engine makes a new one otherwise."""

    def __init__(
        self,
        model: nn.Module,
        optimizers: Sequence[Optimizer],
        config: SpeedConfig,
        half_dtype: torch.dtype | None,
        ranks: Ranks,
        peers: Peers,
    ) -> None:
        self.plan = plan = make_plan(model, optimizers, config, ranks.device, split=half_dtype is not None)
        self.buckets = [Bucket(bucket, config, ranks, peers) for bucket in plan.buckets]
        require_same(ranks, [
            f"trains {slot.name} (strides {slot.strides}) in bucket {index}"
            for index, bucket in enumerate(self.buckets)
            for slot in bucket.slots
        ])  # fmt: skip
        slots = sum(len(bucket.slots) for bucket in self.buckets)
        self.agreement = Agreement(ranks, width=3 * slots + 3 * len(self.buckets) + 1)
        self.reducer = Reducer(self.buckets, list(plan.sparse.values()), ranks, self.agreement)
        self.sharded = {
            optimizer: ShardedOptimizer(
                optimizer, [b for b in self.buckets if b.optimizer is optimizer], self.reducer, ranks, peers
            )
            for optimizer, mode in plan.modes.items()
            if mode is not Mode.REPLICATED
        }
        for optimizer, reason in plan.reasons.items():
            if ranks.size > 1:
                message = f"{type(optimizer).__name__} keeps its whole state on every rank, as under DDP: {reason}."
                notice(message, once=message)
        for bucket, planned in zip(self.buckets, plan.buckets, strict=True):
            if half_dtype is not None and planned.split:
                bucket.weights.start_splitting(half_dtype, config.param_dtype == "bf16", self.reducer.take_half)
        self._signature = self._sign(optimizers)

    def outdated(self, optimizers: Sequence[Optimizer]) -> bool:
        return any(param.requires_grad for param in self.plan.frozen) or self._sign(optimizers) != self._signature

    def release(self, device: torch.device, wait_for_readers: Callable[[], None] | None) -> None:
        """Leave an ordinary model and ordinary optimizers. With a barrier, shares are freed as that goes on."""
        self.reducer.close()
        stages: list[Sequence[Weights | ShardedState | Gradients]] = [
            [bucket.weights for bucket in self.buckets],
            [sharded.state for sharded in self.sharded.values()],
            [bucket.gradients for bucket in self.buckets],
        ]
        for holders in stages:
            for holder in holders:
                holder.release(device)
            if wait_for_readers is not None:
                wait_for_readers()
                for holder in holders:
                    holder.free_share()

    def _sign(self, optimizers: Sequence[Optimizer]) -> list[Any]:
        with torch._C.DisableTorchFunctionSubclass():
            return [(o, [*map(id, parameters_of(o))], o in self.sharded and sharded_mode(o)) for o in optimizers]


def require_same(ranks: Ranks, facts: list[str]) -> None:
    """Raise on all ranks unless they state the same facts about their models."""
    first, *others = ranks.host_gather(facts)
    for rank, theirs in enumerate(others, start=1):
        for ours, other in zip([*first, "has nothing more"], [*theirs, "has nothing more"], strict=False):
            if ours != other:
                raise RuntimeError(
                    f"The ranks have different models: rank 0 {ours}, but rank {rank} {other}. "
                    "Build the same model and optimizers on every rank."
                )

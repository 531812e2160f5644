"""A partition is one model and its optimizers, sharded over the ranks."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from speed_strategy._compat import DisableTorchFunctionSubclass
from speed_strategy._logging import notice
from speed_strategy.config import SpeedConfig
from speed_strategy.zero.bucket import Bucket
from speed_strategy.zero.comm.control import ControlAllReduce
from speed_strategy.zero.comm.groups import ProcessGroups
from speed_strategy.zero.comm.shard_server import ShardServer
from speed_strategy.zero.compiling import KnownWeights, prepare_dynamo
from speed_strategy.zero.grads.gradients import Gradients
from speed_strategy.zero.grads.lazy_grad import settle
from speed_strategy.zero.grads.reducer import Reducer
from speed_strategy.zero.offload import buffer_pool
from speed_strategy.zero.offload.host_memory import HostMemory
from speed_strategy.zero.offload.placement import HOST, Placement
from speed_strategy.zero.optim.registry import is_known
from speed_strategy.zero.optim.sharded_optimizer import ShardedOptimizer
from speed_strategy.zero.optim.state import ShardedState
from speed_strategy.zero.params.frozen import FrozenSplits
from speed_strategy.zero.params.prefetch import Fetcher, Gatherer
from speed_strategy.zero.params.replicated import Weights
from speed_strategy.zero.params.sharded import ShardedWeights
from speed_strategy.zero.plan import Mode, Plan, make_plan, parameters_of, planned_portion, sharded_mode, sharing_memory


@dataclass
class Sharding:
    """The parameters that stage 3 shards, and the fetcher that gathers them."""

    params: set[nn.Parameter]
    fetcher: Fetcher


class Partition:
    """Valid while the same parameters are trained by the same optimizers. The engine makes a new one otherwise."""

    def __init__(
        self,
        model: nn.Module,
        optimizers: Sequence[Optimizer] | None,
        config: SpeedConfig,
        half_dtype: torch.dtype | None,
        ranks: ProcessGroups,
        shard_server: ShardServer,
        sharding: Sharding | None,
        frozen: FrozenSplits,
    ) -> None:
        self.frozen = frozen
        frozen.release_trained()
        sharded_params = sharding.params if sharding else set()
        splits, on_gpu = half_dtype is not None, ranks.device.type != "cpu"
        self.plan = plan = make_plan(model, optimizers, config, ranks.device, splits, sharded_params, on_gpu)
        self.reduces = ranks.world > 1 or sharding is not None
        offloaded = planned_portion(plan, half_dtype, ranks.size, self.reduces).offloaded(
            True, bool(config.offload_parameters)
        )
        self.placement = Placement(config, ranks.device, offloaded)
        require_steppable(plan, sharded_params, self.placement.offloads_state)
        if ranks.size > 1 or self.placement.offloads_state:
            _explain_replication(plan)
        self.gatherer = (
            Gatherer(sharding.fetcher, ranks.schedule, shard_server.lock, config.keep_gathered) if sharding else None
        )
        self.all_buckets = [Bucket(b, config, ranks, shard_server, self.placement, self.gatherer) for b in plan.buckets]
        self.buckets = [bucket for bucket in self.all_buckets if bucket.trained]
        self.sharded_weights = [b.weights for b in self.all_buckets if isinstance(b.weights, ShardedWeights)]
        require_same(ranks, [f"holds its linear weights in {half_dtype or 'their own dtype'}"])
        require_same(ranks, [
            f"{'trains' if bucket.trained else 'shards'} {info.name} (strides {info.strides}) in bucket {index}"
            for index, bucket in enumerate(self.all_buckets)
            for info in bucket.infos
        ])  # fmt: skip
        trained = sum(len(bucket.infos) for bucket in self.buckets)
        self.control = ControlAllReduce(ranks, width=3 * trained + 3 * len(self.buckets) + 2)
        in_flight = reductions_in_flight(sharding is not None, ranks.shares_memory, ranks.replicas is not None)
        sparse, stores = list(plan.sparse.values()), self.placement.stores
        self.reducer = Reducer(self.buckets, sparse, ranks, shard_server, self.control, stores, in_flight)
        self._config, self._half_dtype = config, half_dtype
        self.known = KnownWeights(model, plan, frozen, half_dtype, config.param_dtype == "bf16", self.reduces)
        prepare_dynamo(self.known)
        self._stepped = [info for bucket in self.buckets if bucket.optimizer is not None for info in bucket.infos]
        self._addresses: list[int] = []
        self.sharded: dict[Optimizer, ShardedOptimizer] = {}
        self._optimizers, self._ranks, self._shard_server = optimizers or [], ranks, shard_server

    def start(self, from_first_rank: bool) -> None:
        """Change the model and the optimizers. If this fails halfway, `release` undoes what was done."""
        half_dtype, embeds = self._half_dtype, self._config.param_dtype == "bf16"
        planned = list(zip(self.all_buckets, self.plan.buckets, strict=True))
        for bucket, plan in planned:
            if isinstance(bucket.weights, ShardedWeights):
                dtype = half_dtype if plan.split else None
                keep_frozen = None if bucket.trained else self.frozen.keep_remainder
                bucket.weights.start(dtype, embeds, self.reducer, from_first_rank, keep_frozen)
        # After sharding has moved parameters to the device, which gives them new accumulators.
        self.reducer.attach()
        for info in (info for bucket in self.all_buckets for info in bucket.infos):
            info.count_references()
        for bucket, plan in planned:
            if isinstance(bucket.weights, Weights) and plan.split and half_dtype is not None:
                bucket.weights.start_splitting(half_dtype, embeds, self.reducer)
        for optimizer in (optimizer for optimizer, mode in self.plan.modes.items() if mode is not Mode.REPLICATED):
            buckets = [bucket for bucket in self.buckets if bucket.optimizer is optimizer]
            self.sharded[optimizer] = ShardedOptimizer(
                optimizer,
                self.plan.modes[optimizer],
                buckets,
                self.reducer,
                self._ranks,
                self._shard_server,
                self.placement,
            )
        self._signature = self._sign(self._optimizers)
        self._shard_server.publish()
        buffer_pool.trim()

    def outdated(self, optimizers: Sequence[Optimizer]) -> bool:
        with DisableTorchFunctionSubclass():
            unfrozen = any(map(attrgetter("requires_grad"), self.plan.frozen))
        return unfrozen or self._sign(optimizers) != self._signature

    def has_new_ties(self) -> bool:
        """Whether user code has made sharded optimizers' parameters share memory, as by assigning `.data`."""
        ordinary = [info.param for info in self._stepped if type(info.param) is nn.Parameter]
        if (addresses := [*map(torch.Tensor.data_ptr, ordinary)]) == self._addresses:
            return False
        if sharing_memory({info.name: info.param for info in self._stepped if type(info.param) is nn.Parameter}):
            return True
        self._addresses = addresses
        return False

    def rest(self) -> None:
        """Finish all fetches of other ranks' shards, and free the weights that can be gathered again."""
        if self.gatherer is not None:
            self.gatherer.reset()
            self.gatherer.reshard()

    def before_writing(self) -> None:
        """Prepare to write the shards. The ranks have just passed a sync point, so none is reading them."""
        # This rank's GPU may still be copying offloaded shards.
        if self.placement.offloads_shards and self._ranks.device.type == "cuda":
            torch.cuda.current_stream(self._ranks.device).synchronize()
        for weights in self.sharded_weights:
            weights.before_step()

    def leave_sharded(self) -> None:
        """Drop the gradients, and leave the optimizers' state sharded for good."""
        for bucket in self.buckets:
            bucket.gradients.drop()
            bucket.gradients.free_shard()
        while self.sharded:
            self.sharded.popitem()[1].state.leave_sharded()

    def release(self, to_host: bool, wait_for_readers: Callable[[], None] | None) -> None:
        """Leave an ordinary model and ordinary optimizers. Given `wait_for_readers`, free the shards on the way."""
        self.reducer.close()
        self.known.forget()
        together = wait_for_readers is not None and self._ranks.size > 1
        memory = HostMemory(self._ranks) if together and to_host else None
        # A gradient that user code has read is on the device, and can't be put in `.grad` once its weight has left.
        for bucket in self.buckets:
            settle(bucket.gradients.items)
        stages: list[Sequence[Weights | ShardedWeights | ShardedState | Gradients]] = [
            [bucket.weights for bucket in self.all_buckets],
            [sharded.state for sharded in self.sharded.values()],
            [bucket.gradients for bucket in self.buckets],
        ]
        for holders in stages:
            buffer_pool.trim()
            for holder in holders:
                with torch.inference_mode(False):
                    holder.release(HOST if to_host else self._ranks.device, memory)
            if wait_for_readers is not None:
                wait_for_readers()
                for holder in holders:
                    holder.free_shard()

    def _sign(self, optimizers: Sequence[Optimizer]) -> list[Any]:
        """A value that changes when an optimizer's parameters or its mode do."""
        with DisableTorchFunctionSubclass():
            return [
                (o, [*map(id, parameters_of(o))], o in self.sharded and sharded_mode(o, self._config))
                for o in optimizers
            ]


def reductions_in_flight(shards_weights: bool, shares_memory: bool, replicas: bool) -> int:
    """How many gradient reductions may be under way at once.

    Stage 3 is chosen to save memory, and one reduction still overlaps the next unit's backward. In shared memory a
    reduction has arrived as soon as it is sent, so a second gains nothing. But replicas must wait for each other at the
    same bucket, which they couldn't do if only some shard groups shared memory.
    """
    return 1 if shards_weights or (shares_memory and not replicas) else 2


def require_steppable(plan: Plan, sharded: set[nn.Parameter], offloads: bool) -> None:
    for optimizer in (optimizer for optimizer in plan.modes if offloads and optimizer not in plan.reasons):
        if not is_known(optimizer):
            raise ValueError(
                f"Offloading calls an optimizer's step once for each parameter, which {type(optimizer).__name__} may "
                "count as several steps. Use one of torch's optimizers, or no offload."
            )
    for optimizer, reason in plan.reasons.items():
        name = type(optimizer).__name__
        sparse = [param in set(plan.sparse.values()) for param in parameters_of(optimizer)]
        if not all(sparse) and (offloads or not sharded.isdisjoint(parameters_of(optimizer))):
            way_out = "Give the sparse embeddings an optimizer of their own, or" if any(sparse) else "Otherwise"
            raise ValueError(
                f"{'Offloading' if offloads else 'Stage 3'} steps each parameter in pieces, which {name} doesn't "
                f"allow: {reason}. {way_out} use stage 2 without offload, which keeps its state unsharded."
            )


def _explain_replication(plan: Plan) -> None:
    for optimizer, reason in plan.reasons.items():
        if set(plan.sparse.values()).issuperset(parameters_of(optimizer)):
            reason = "its gradients are sparse"
        message = f"{type(optimizer).__name__} keeps its full state on every rank, as under DDP: {reason}."
        notice(message, once=message)


def require_same(ranks: ProcessGroups, facts: list[str]) -> None:
    """Raise on all ranks unless they state the same facts about their models."""
    first, *others = ranks.host_gather(facts)
    for rank, theirs in enumerate(others, start=1):
        for ours, other in zip([*first, "has nothing more"], [*theirs, "has nothing more"], strict=False):
            if ours != other:
                raise RuntimeError(
                    f"The ranks have different models: rank 0 {ours}, but rank {rank} {other}. "
                    "Use the same model, optimizers and precision on every rank."
                )

"""The engine of one fit. It partitions a model and its optimizers, reduces gradients in backward, and steps shards.

`Partition` holds the tensors and `ProcessGroups` the connections. This class puts their calls in order.
"""

import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from datetime import timedelta
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from speed_strategy._compat import execution_engine
from speed_strategy.config import SpeedConfig
from speed_strategy.zero.activation_checkpointing import Recomputed, recompute
from speed_strategy.zero.comm.control import SyncPoint, UnevenPasses, out_of_step
from speed_strategy.zero.comm.groups import ProcessGroups
from speed_strategy.zero.comm.shard_server import ShardServer
from speed_strategy.zero.comm.user_collectives import meeting_first
from speed_strategy.zero.cpu_runtime import CpuRuntime
from speed_strategy.zero.failure import Failure, RollCall
from speed_strategy.zero.graphs import GraphedBlocks
from speed_strategy.zero.interrupts import Interrupts, run_users
from speed_strategy.zero.join import copy_gradients
from speed_strategy.zero.offload import buffer_pool
from speed_strategy.zero.offload.activations import ActivationOffload, ActivationStore, offloads_activations
from speed_strategy.zero.offload.mmap_weights import MmapWeights
from speed_strategy.zero.optim.adopt import adopting_sharded_state
from speed_strategy.zero.optim.native_step import step_without_hooks
from speed_strategy.zero.optim.replicated import Replicated
from speed_strategy.zero.optim.sharded_optimizer import ShardedOptimizer
from speed_strategy.zero.optim.skips import SkipMonitor
from speed_strategy.zero.optim.step_patch import StepPatch
from speed_strategy.zero.params.frozen import FrozenSplits
from speed_strategy.zero.params.handle import saving_references
from speed_strategy.zero.params.init import choose_sharded, ends_sharded, shards_weights, start
from speed_strategy.zero.params.prefetch import Fetcher
from speed_strategy.zero.partition import Partition, Sharding
from speed_strategy.zero.profiling import label
from speed_strategy.zero.salvage import Damage, release_alone
from speed_strategy.zero.state_dict.full import full_state_dict, release_to_files


class Engine:
    """Lives for one fit. Call `start`, make the optimizers, then call `partition_for`; `close` undoes everything."""

    def __init__(
        self,
        model: nn.Module,
        config: SpeedConfig,
        *,
        device: torch.device,
        world_size: int,
        autocast_dtype: torch.dtype | None,
        timeout: timedelta,
        around_closure: Callable[[], AbstractContextManager] = nullcontext,
    ) -> None:
        """`around_closure` is for a trainer that has no other way to learn that an optimizer's closure has failed."""
        self.model = model
        self.config = config
        self.optimizers: Sequence[Optimizer] = ()
        self._around_closure = around_closure
        # False while this rank runs a batch only to keep in step with the others.
        self.counts_gradients = True
        # Whether the latest backward pass was one that more were to follow.
        self._accumulating = False
        # Whether user code on this rank has run a pass that reduces, since the ranks were last about to step.
        self._has_run_own_pass = False
        self.skips = SkipMonitor(config.max_skipped_steps)
        self.ranks = ProcessGroups(device, world_size, timeout, config.shard_size)
        self._watching = ExitStack()
        self._watching.enter_context(meeting_first(self.ranks))
        self.cpu_runtime = CpuRuntime(self.ranks)
        self._autocast_dtype = autocast_dtype
        self._half_dtype = None if config.param_dtype == "fp32" else autocast_dtype
        self._frozen = FrozenSplits(config, device, self._half_dtype, world_size)
        self._replicated = Replicated(self.ranks, self.skips)
        self.shard_server = ShardServer(self.ranks)
        self._roll_call = RollCall(self.ranks, self.shard_server)
        self.interrupts = Interrupts()
        self._watching.callback(self.interrupts.close)
        # How the run has failed, and what the model has lost by it.
        self.failure: Failure | None = None
        self.damage: Damage | None = None
        self._updating = False
        self._partition: Partition | None = None
        self._patches: list[StepPatch] = []
        self._fetcher = Fetcher(self.ranks, self.shard_server) if shards_weights(config, device, world_size) else None
        self.recomputed: list[Recomputed] = []
        self.activations: ActivationOffload | None = None
        self.graphs: GraphedBlocks | None = None
        self._in_files = self._partitioned_before = False
        # How many backward passes this rank has run or joined.
        self.passes = 0
        self.ranks.schedule.start()

    def __reduce__(self) -> Any:
        """A copy of whatever refers to the engine has none."""
        return type(None), ()

    @property
    def partition(self) -> Partition:
        assert self._partition is not None
        return self._partition

    @property
    def may_not_fit(self) -> bool:
        """Whether the full weights may be too large for the device."""
        return self._fetcher is not None and self._is_large()

    def start(self, move_model: Callable[[], object], broadcast: bool = True) -> None:
        """Put the model on its device, and if asked, give it the weights and buffers of rank 0."""
        self.cpu_runtime.prepare(self.model, self.config, self._autocast_dtype)
        self._in_files = start(self.model, self.config, self.ranks, move_model, broadcast, self._frozen)
        self.recomputed = recompute(self.model, self.config)
        if offloads_activations(self.config, self.ranks.device):
            self.activations = ActivationOffload(ActivationStore(self.ranks.device, self.config.nvme_path))

    def partition_for(self, optimizers: Sequence[Optimizer] | None) -> None:
        """None is for evaluation alone."""
        self.optimizers = optimizers or ()
        sharding, from_first_rank = None, self._in_files and not self._partitioned_before
        if self._fetcher is not None:
            params = choose_sharded(self.model, self.config, self.ranks, synchronised=not from_first_rank)
            sharding = Sharding(params, self._fetcher)
        self._partitioned_before = True
        self._partition = Partition(
            self.model, optimizers, self.config, self._half_dtype, self.ranks, self.shard_server, sharding, self._frozen
        )
        with adopting_sharded_state(self.optimizers, self.ranks, self.shard_server):
            self._partition.start(from_first_rank)
        for optimizer in self.optimizers:
            sharded = optimizer in self._partition.sharded
            step = self._step_sharded if sharded else partial(self._replicated.step, optimizer.step)
            self._patches.append(StepPatch(optimizer, step, sharded))
        if self.config.cuda_graphs and self.optimizers and self.graphs is None:
            self.graphs = GraphedBlocks(self.model, self.config, self.ranks.device, sharding is not None)

    def agree(self, point: SyncPoint, values: Iterable[int]) -> list[int]:
        """The highest of each over the ranks, which must all be at this point. It doesn't wait for a GPU."""
        return self.partition.control.highest(point, values)[0]

    @contextmanager
    def forward(self) -> Iterator[None]:
        """Surround a training step's forward pass."""
        self._frozen.before_forward(self.passes)
        for recomputed in self.recomputed:
            recomputed.stay_installed()
        offloading = self.activations.saving(saving_references()) if self.activations else nullcontext()
        if (gatherer := self.partition.gatherer) is None:
            with label("forward"), offloading:
                yield
            return
        if not gatherer.training:
            gatherer.reset()
        with label("forward"), gatherer.in_training(), saving_references(), offloading:
            yield

    def reduce_after(self, outputs: Iterable[Tensor], last: bool) -> list[RemovableHandle]:
        """Take the gradients of any backward pass that goes through one of these tensors, before it goes further."""
        return [out.register_hook(lambda _: self.reduce_this_pass(last)) for out in outputs if out.requires_grad]

    def reduce_this_pass(self, last: bool) -> None:
        """Take the gradients of the backward pass that is calling this from a hook."""
        if self._partition is not None and not self.partition.reducer.active:
            self._begin_pass(last)
            # From the loss, so that it runs after the outermost pass and not after a nested, reentrant one.
            execution_engine.queue_callback(self.partition.reducer.finish)

    @contextmanager
    def backward(self, losses: Iterable[Tensor], last: bool) -> Iterator[None]:
        """Surround the backward pass from these. `last` is false if more micro-batches follow before the step."""
        passes, hooks = self.passes, self.reduce_after(losses, last)
        gatherer = self.partition.gatherer
        try:
            with label("backward"), gatherer.in_training() if gatherer else nullcontext():
                yield
                self.partition.rest()
        except BaseException:
            self.partition.reducer.abandon()
            raise
        finally:
            for hook in hooks:
                hook.remove()
        if self.passes == passes:  # The user's code made its gradients in some other way.
            self._begin_pass(last)
            self.partition.reducer.finish()

    def join(self, point: SyncPoint, optimizer: Optimizer | None, has_loss: bool = True) -> bool:
        """Contribute zero to the backward passes that only other ranks run. Returns whether any rank `has_loss`."""
        index = next((index for index, known in enumerate(self.optimizers) if known is optimizer), -1)
        joined = False
        while True:
            facts = [index, -index, has_loss, joined, self._accumulating]
            try:
                highest, negated_lowest, any_loss, any_joined, accumulating = self.agree(point, facts)
                break
            except UnevenPasses as uneven:
                last = uneven.last
            self._copy_gradients(joined := True)
            ran_own = self._has_run_own_pass
            with self.backward([], last):
                pass
            self._has_run_own_pass = ran_own
        if highest != -negated_lowest:
            raise out_of_step(f"at optimizer {-negated_lowest}", f"at optimizer {highest}")
        if any_joined:
            self._copy_gradients(joined)
        if point in (SyncPoint.BEFORE_STEP, SyncPoint.LAST_PASS_DONE):
            self._has_run_own_pass = False
        if accumulating and optimizer is not None and self.shards(optimizer):
            # No rank has run the pass that reduces, and each would step its shard with its own sum.
            with self.backward([], last=True):
                pass
        return bool(any_loss)

    def sharded(self, optimizer: Optimizer) -> ShardedOptimizer | None:
        """None for an optimizer that sees full gradients and keeps full state, and so needs no help."""
        if self.partition.outdated(self.optimizers):
            self.catch_up()
        return self.partition.sharded.get(optimizer)

    def catch_up(self) -> None:
        """Follow what user code has changed. All ranks call this together, so none is still reading shards after it."""
        with self.shard_server.lock:
            self.partition.rest()
            self._catch_up(SyncPoint.CHANGE, lambda _: [])

    def shards(self, optimizer: Optimizer) -> bool:
        return self._partition is not None and optimizer in self._partition.sharded

    def model_state_dict(self, wrapper: nn.Module | None = None) -> dict[str, Any]:
        """The `state_dict()` of the model or its `wrapper`, with split and sharded weights as exact copies on the host.

        Only the first rank gets their values. The others get stand-ins.
        """
        model = self.model if wrapper is None else wrapper
        with self.shard_server.lock:
            return full_state_dict(model, self.partition, self.ranks.is_first, self._mmap_for_weights())

    def fail(self, position: int = 0) -> Failure:
        """Stop the other ranks, and learn how they are. If state is lost, this makes the model an ordinary one.

        Ranks have failed together only if they give the same `position`.
        """
        if self.failure is None:
            self.interrupts.forget()
            # First, since giving up a pass may wait for the other ranks.
            self._roll_call.announce(position)
            if self._partition is not None:
                self._partition.reducer.abandon()
            self.failure = self._roll_call.take(torn=self._updating and self.ranks.size > 1)
            if not self.failure.is_intact:
                self._release_alone(self.failure)
        return self.failure

    def close(self, failed: bool) -> None:
        """Leave an ordinary model and ordinary optimizers, with what was sharded on the host."""
        with self._closing(failed):
            if not failed:
                self._release_together()
        if not failed:
            self.skips.finish()

    def leave(self, failed: bool) -> None:
        """In place of `close`, as the process exits: serve the other ranks until they end, and gather nothing."""
        # User code may have destroyed the process groups, and another rank may have died.
        with suppress(RuntimeError, ValueError), self._closing(failed, exiting=True):
            if self._partition is not None and not failed:
                self._partition.control.highest(SyncPoint.CLOSE)
                self.shard_server.wait_for_readers()
        if self.failure is None:
            self.skips.finish()

    @contextmanager
    def _closing(self, failed: bool, exiting: bool = False) -> Iterator[None]:
        """The block is the ordinary end of a run, which may fail too."""
        self.cpu_runtime.restore(failed, self._roll_call.failed_first)
        if self.graphs is not None and not exiting:
            self.graphs.remove()
        while self.recomputed:
            self.recomputed.pop().remove()
        if self.activations is not None:
            self.activations.store.close(wait=not failed)
            self.activations = None
        buffer_pool.empty_pool()
        with self._watching:
            try:
                yield
            except Exception:
                failed = True
                raise
            finally:
                if exiting:
                    self._partition = None
                if failed:
                    self._release_alone(self.fail())
                self._disconnect(everyone=not failed or (self._roll_call.leave() and self.fail().is_intact))
                buffer_pool.empty_pool()

    def _disconnect(self, everyone: bool) -> None:
        """Groups can be closed only if `everyone` does so."""
        self.shard_server.disconnect()
        if self._fetcher is not None:
            self._fetcher.close(together=everyone)
        # After a failure, a rank that came too late may not know that all have come.
        with suppress(RuntimeError) if self.failure is not None else nullcontext():
            if everyone:
                self.shard_server.close()
                self.ranks.close()

    def _is_large(self) -> bool:
        return ends_sharded(self.model, self.config, self._fetcher is not None)

    def _mmap_for_weights(self) -> MmapWeights | None:
        """Where full weights go if they may not fit in memory."""
        may_not_fit = self._is_large() and (self._in_files or self.config.nvme_path is not None)
        return MmapWeights(self.config) if may_not_fit else None

    def _release_together(self) -> None:
        with self.shard_server.lock:
            if (partition := self._partition) is not None:
                partition.rest()
                partition.control.highest(SyncPoint.CLOSE)
                if self._is_large():
                    partition.leave_sharded()
                if partition.sharded_weights and (mmap := self._mmap_for_weights()) is not None:
                    release_to_files(partition.sharded_weights, mmap, self.ranks)
                del partition
            self._release(to_host=True)
        self._frozen.release()

    def _release_alone(self, failure: Failure) -> None:
        self._remove_patches()
        self._frozen.release()
        partition, self._partition = self._partition, None
        if partition is not None:
            with self.shard_server.lock:
                self.damage = release_alone(
                    partition, self.shard_server, self.ranks, failure, self._is_large(), self._mmap_for_weights()
                )
            if self.damage is not None:
                warnings.warn(f"The model in memory {self.damage}. Resume from the last checkpoint.", stacklevel=2)

    def _release(self, to_host: bool) -> None:
        self._remove_patches()
        if self._partition is not None:
            self._partition.release(to_host, self.shard_server.wait_for_readers)
        self.shard_server.wait_for_readers()
        self.shard_server.withdraw_offers()
        self.ranks.schedule.forget_runs()
        self._partition = None

    def _remove_patches(self) -> None:
        while self._patches:
            self._patches.pop().remove()

    def _catch_up(self, point: SyncPoint, survey: Callable[[Partition], list[list[int]]]) -> list[list[int]]:
        """Follow what user code has done to the model or the optimizers, on any rank. Returns the agreed survey."""
        partition = self.partition
        in_vain = partition.reducer.sent_in_vain
        changed = partition.outdated(self.optimizers) or (point is SyncPoint.STEP and partition.has_new_ties())
        verdicts = self.skips.arrived() if point is SyncPoint.STEP else 0
        (outdated, most, negated_fewest, negated_verdicts), restored, *agreed = partition.control.highest(
            point,
            [changed, in_vain, -in_vain, -verdicts],
            [bucket.weights.restored_here() for bucket in partition.buckets],
            *survey(partition),
        )
        partition.reducer.recover(-negated_fewest, most)
        if outdated:
            partition.rest()
            partition.control.highest(SyncPoint.CHANGE)
            del partition
            self._release(to_host=False)
            self.partition_for(self.optimizers)
            return self._catch_up(point, survey)
        for bucket, anywhere in zip(partition.buckets, restored, strict=True):
            if anywhere:
                bucket.weights.restore_everywhere()
        self.skips.read(-negated_verdicts)
        return agreed

    @torch.no_grad()
    def _begin_pass(self, last: bool) -> None:
        with self.shard_server.lock:
            self._begin_reducer(last)
        self.passes += 1
        self._accumulating = not last
        self._has_run_own_pass |= last
        if not self.counts_gradients:
            self.partition.reducer.discard()

    def _copy_gradients(self, joined: bool) -> None:
        copy_gradients(
            self.partition,
            self.ranks,
            joined=joined,
            accumulating=self._accumulating,
            has_run_own_pass=self._has_run_own_pass,
        )

    def _begin_reducer(self, last: bool) -> None:
        if self.partition.reduces and (last or not self.config.accumulate_locally):
            point = SyncPoint.BACKWARD_START if last else SyncPoint.MICRO_BACKWARD_START
            survey = None
            while survey is None:
                try:
                    survey = self._catch_up(point, lambda partition: partition.reducer.survey())
                except UnevenPasses:
                    self._copy_gradients(joined=False)
            self.partition.reducer.begin(True, last, survey)
        else:
            self.partition.reducer.begin(False, last, self.partition.reducer.survey(reduces=False))

    def _step_sharded(self, optimizer: Optimizer, closure: Callable[[], Any] | None = None) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad(), self._around_closure():
                loss = run_users(closure)
        with self.shard_server.lock:
            self._update(optimizer)
        return loss

    def _update(self, optimizer: Optimizer) -> None:
        self.partition.rest()
        survey = self._catch_up(
            SyncPoint.STEP, lambda p: p.sharded[optimizer].survey() if optimizer in p.sharded else []
        )
        if optimizer in self.partition.sharded:
            self._updating = True
            self.partition.before_writing()
            skipped, scaled = self.partition.sharded[optimizer].step(survey)
            for weights in self.partition.sharded_weights:
                weights.after_step()
            self._updating = False
            self.skips.record(optimizer, skipped, scaled)
        elif self._replicated.finite(optimizer):  # The closure gave it a parameter that can't be sharded.
            step_without_hooks(optimizer)

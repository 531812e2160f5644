"""`Runtime`: the life of a run, from the choice of a stage to its end.

A fit makes these calls, in this order:

    choose_stage, start, partition, report
    for each micro-batch: sync_buffers, forward, backward
    for each step: sharded (to clip), and then the optimizer's own step, or scaled_step
    stop, after `fail` if the fit has raised on several ranks
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor, nn
from torch.amp import GradScaler
from torch.optim import Optimizer

from speed_strategy.config import SpeedConfig
from speed_strategy.fusion import FusionReport, fuse_for
from speed_strategy.memory.choosing import StageChooser
from speed_strategy.memory.workload import Workload
from speed_strategy.ranks import gather_objects
from speed_strategy.runtime.passes import differentiable
from speed_strategy.runtime.report import describe
from speed_strategy.sequence_parallel import SequenceParallel
from speed_strategy.zero.comm.control import SyncPoint
from speed_strategy.zero.comm.groups import ProcessGroups
from speed_strategy.zero.engine import Engine
from speed_strategy.zero.failure import Failure
from speed_strategy.zero.offload.mmap_weights import MmapWeights, is_mapped
from speed_strategy.zero.optim import grad_scaler
from speed_strategy.zero.optim.sharded_optimizer import ShardedOptimizer
from speed_strategy.zero.optim.state import ShardedState
from speed_strategy.zero.params import init
from speed_strategy.zero.plan import frozen_to_split, ignored_names
from speed_strategy.zero.salvage import Damage

M = TypeVar("M", bound=nn.Module)


@dataclass(frozen=True, kw_only=True)
class TrainerInfo:
    """What a trainer has decided about a run."""

    device: torch.device
    rank: int
    world_size: int
    # By the trainer's own name, for messages.
    precision: str
    # None unless the precision is a mixed one.
    autocast_dtype: torch.dtype | None
    timeout: timedelta


class SyncsBuffers(Protocol):
    """What stands where DDP would. The flag has DDP's name and meaning."""

    require_forward_param_sync: bool


def build_in_files(config: SpeedConfig, make_model: Callable[[], M], initialises: bool) -> M:
    """Build a model with its large weights in mapped files, before there is a trainer. Meta tensors get values."""
    mmap = MmapWeights(config)
    with mmap.building():
        model = make_model()
    if not isinstance(model, nn.Module):
        raise TypeError(f"build needs a function that returns the model, but it returned {type(model).__name__}.")
    init.give_values(model, mmap, initialises)
    return model


def _synced_buffers(model: nn.Module) -> Iterable[Tensor]:
    """The buffers that DDP would broadcast. User code may add or replace one at any time."""
    if (ignored := ignored_names(model)) or type(model).named_buffers is not nn.Module.named_buffers:
        return [buffer for name, buffer in model.named_buffers() if name not in ignored]
    # `named_buffers` takes ten times as long, since it passes each module up through a generator for each level.
    modules, seen = [model], {id(model), id(None)}
    for module in modules:
        for child in module._modules.values():
            if id(child) not in seen:
                seen.add(id(child))
                modules.append(child)  # type: ignore[arg-type]
    return {id(each): each for module in modules for each in module._buffers.values() if each is not None}.values()


class Runtime:
    """It lives as long as its strategy or trainer, and has an engine from `start` to `stop`.

    In between runs the model is an ordinary one. All ranks make each call together, unless it says otherwise.
    """

    def __init__(self, config: SpeedConfig, trainer_info: Callable[[], TrainerInfo]) -> None:
        """`trainer_info` is asked at each use, since ranks start later, and a fit may change the precision."""
        self.config = config
        self.trainer_info = trainer_info
        self.engine: Engine | None = None
        # How the run has failed, and what the model has lost by it. They outlast the run, since user code may save
        # after it has caught the error.
        self.failure: Failure | None = None
        self.damage: Damage | None = None
        # Whether user code decides on each backward pass, so that ranks may run different numbers of them.
        self.passes_may_differ = False
        self._chooser: StageChooser | None = None
        self._fusion = FusionReport()
        self._sequences: SequenceParallel | None = None

    def __getstate__(self) -> dict[str, Any]:
        """A copy has the plain model, with nothing to undo."""
        return vars(self) | {"engine": None, "_chooser": None, "_fusion": FusionReport(), "_sequences": None}

    @property
    def _engine(self) -> Engine:
        assert self.engine is not None
        return self.engine

    @property
    def partitioned(self) -> Engine | None:
        """The engine, if it has partitioned the model. A trainer has it do so at once, and a script later."""
        return self.engine

    # Building a model that may not fit in memory

    @property
    def may_shard_weights(self) -> bool:
        trainer = self.trainer_info()
        return init.shards_weights(self.config, trainer.device, trainer.world_size)

    def building(self) -> AbstractContextManager:
        """If weights will be sharded, those that the block makes are kept in mapped files until then."""
        return MmapWeights(self.config).building() if self.may_shard_weights else nullcontext()

    def moves_model(self, model: nn.Module) -> bool:
        """Whether the trainer must leave it to `start` to move the model: it has no values yet, or may not fit."""
        mixed = self.trainer_info().autocast_dtype is not None and self.config.param_dtype != "fp32"
        if mixed and frozen_to_split(model, self.config, ()):
            return True
        dense = (param for param in model.parameters() if type(param) is nn.Parameter and not param.is_sparse)
        return bool(init.meta_tensors(model)) or (self.may_shard_weights and any(map(is_mapped, dense)))

    def broadcast_model(self, model: nn.Module) -> None:
        """Give every rank the weights and buffers of rank 0 now, for a trainer whose DDP does so before any run."""
        trainer = self.trainer_info()
        with closing(ProcessGroups(trainer.device, trainer.world_size, trainer.timeout)) as ranks:
            init.start(model, self.config, ranks, move=lambda: None, broadcast=True)

    # Starting and ending

    def reset(self) -> None:
        """Call before a run that has nothing to do with the last one."""
        self.failure = self.damage = self._chooser = None

    def choose_stage(
        self, model: nn.Module, optimizers: Sequence[Optimizer] | None, *, accumulates: bool, saves: bool
    ) -> SpeedConfig:
        """The options, with stage="auto" resolved.

        `optimizers` is None for evaluation. If it is empty they don't exist yet, and the result is a guess.
        """
        if self.config.stage != "auto":
            return self.config
        trainer = self.trainer_info()
        workload = Workload(
            model=model,
            optimizers=optimizers,
            device=trainer.device,
            world_size=trainer.world_size,
            autocast_dtype=trainer.autocast_dtype,
            accumulates=accumulates,
            saves=saves,
        )
        chooser = self._chooser = self._chooser or StageChooser(self.config, self.gather)
        return chooser.choose(workload) if optimizers or optimizers is None else chooser.guess(workload)

    def lacks_weights(self, config: SpeedConfig) -> bool:
        """Whether stage="auto" has chosen not to shard weights that are in files, where only rank 0 has values."""
        trainer = self.trainer_info()
        in_files = self._chooser is not None and self._chooser.in_files
        return in_files and not init.shards_weights(config, trainer.device, trainer.world_size)

    def start(
        self,
        model: nn.Module,
        config: SpeedConfig,
        move_model: Callable[[], object],
        *,
        broadcast: bool = True,
        around_closure: Callable[[], AbstractContextManager] = nullcontext,
    ) -> None:
        """Put the model on its device, give it rank 0's weights if asked, and fuse it. On an error, call `stop`."""
        trainer = self.trainer_info()
        self.passes_may_differ = False
        self.engine = Engine(
            model,
            config,
            device=trainer.device,
            world_size=trainer.world_size,
            autocast_dtype=trainer.autocast_dtype,
            timeout=trainer.timeout,
            around_closure=around_closure,
        )
        self.engine.start(move_model, broadcast)
        self._fusion = fuse_for(model, config, trainer.device, mixed=trainer.autocast_dtype is not None)

    def partition(self, optimizers: Sequence[Optimizer] | None, scaler: GradScaler | None = None) -> list[Optimizer]:
        """Shard the model for these optimizers, or for evaluation if they are None.

        Returns those that stay unsharded. An earlier fit may have left their state on the host.
        """
        engine = self._engine
        engine.partition_for(optimizers)
        # Its probe runs the model, whose weights may only now have reached the device.
        if (size := engine.config.sequence_parallel) > 1 and self._sequences is None:
            self._sequences = SequenceParallel(engine.model, engine.ranks, size, self.trainer_info().autocast_dtype)
            engine.partition.rest()
        if scaler is not None:
            grad_scaler.forget_step(scaler)
        return [optimizer for optimizer in optimizers or () if not self._engine.shards(optimizer)]

    def replace_optimizers(self, optimizers: Sequence[Optimizer]) -> None:
        """The engine partitions anew at the next point at which all ranks meet."""
        if self.engine is not None:
            self.engine.optimizers = optimizers

    def report(self, accumulates: bool, notes: Sequence[str] = ()) -> list[str]:
        """The lines to print at the start of a fit."""
        choice = self._chooser.explanation if self._chooser else []
        layout = describe(self._engine, self.trainer_info().precision, accumulates)
        split = [self._sequences.describe()] if self._sequences else []
        return [*choice, *layout, *split, *notes, *self._fusion.lines()]

    @property
    def is_running(self) -> bool:
        return self.engine is not None

    @property
    def sigint_handler(self) -> object:
        """The run's handler for Ctrl-C, which must not be put back once the run has stopped."""
        return None if self.engine is None else self.engine.interrupts

    def fail(self, position: int) -> None:
        """One rank may call this alone: it stops the others. Ranks that give one `position` have failed together."""
        self.failure, self.damage = self._engine.fail(position), self._engine.damage

    @property
    def is_on_its_own(self) -> bool:
        """Whether a failure has left the ranks at different points, so that this one must run no collective."""
        return self.damage is not None or (self.failure is not None and not self.failure.together)

    def stop(self, failed: bool = False) -> bool:
        """Leave an ordinary model and optimizers, with what was sharded on the host.

        Returns whether the model may go back to the device: it fits there, and has lost nothing.
        """
        engine, self.engine = self.engine, None
        fusion, self._fusion = self._fusion, FusionReport()
        sequences, self._sequences = self._sequences, None
        if sequences is not None:
            sequences.undo()
        fusion.undo()
        if engine is None:
            return False
        try:
            engine.close(failed)
        finally:
            self.failure, self.damage = engine.failure, engine.damage
        return not engine.may_not_fit and engine.damage is None

    @staticmethod
    def is_left_sharded(optimizer: Optimizer) -> bool:
        """Whether its state has stayed sharded after a fit, because it is too large for one rank."""
        return ShardedState.left_sharded_in(optimizer) is not None

    # Forward and backward

    def sync_buffers(self, wrapper: SyncsBuffers, will_reduce: bool, model: nn.Module | None = None) -> None:
        """DDP's rule: a forward pass takes rank 0's buffers if the one before it led to a reduction.

        `model` is the part that the wrapper holds, if the run has several.
        """
        engine = self._engine
        if wrapper.require_forward_param_sync and engine.config.broadcast_buffers and engine.ranks.world > 1:
            model = engine.model if model is None else model
            # Through `.data`, since an earlier forward pass may have saved a buffer for its backward pass.
            if buffers := [buffer.data for buffer in _synced_buffers(model)]:
                self._broadcast_buffers(buffers)
        wrapper.require_forward_param_sync = will_reduce

    def _broadcast_buffers(self, buffers: list[Tensor]) -> None:
        self._engine.ranks.broadcast(buffers)

    def forward(self, manual: bool = False) -> AbstractContextManager[None]:
        """Surround a training step's forward pass. In a `manual` step, user code runs backward as often as it likes."""
        self.passes_may_differ = manual and self._engine.ranks.world > 1
        return self._engine.forward()

    def backward(self, losses: Iterable[Tensor], last: bool) -> AbstractContextManager[None]:
        """Surround the backward pass from these. `last` is false if more micro-batches follow before the step."""
        return self._engine.backward(losses, last)

    def reduce_after(self, output: Any, last: bool) -> None:
        """Take the gradients of any backward pass through a model's `output`, which the trainer won't announce."""
        self._engine.reduce_after(differentiable(output), last)

    def join(
        self, point: SyncPoint, optimizer: Optimizer | None, scaler: GradScaler | None = None, has_loss: bool = True
    ) -> bool:
        """Contribute zero to the backward passes that only other ranks run. Returns whether any rank `has_loss`."""
        if scaler is not None:
            grad_scaler.make_scale(scaler, self._engine.ranks.device)
        return self._engine.join(point, optimizer, has_loss)

    # Unscaling, clipping and stepping

    def shards(self, optimizer: Optimizer) -> bool:
        return self.engine is not None and self.engine.shards(optimizer)

    def sharded(self, optimizer: Optimizer, scaler: GradScaler | None = None) -> ShardedOptimizer | None:
        """What clips the optimizer's gradients on their shards. With a `scaler` they are first unscaled, once a step.

        None if the optimizer sees full gradients, so that the trainer's own code serves.
        """
        if (engine := self.partitioned) is None:
            return None
        if self.passes_may_differ:
            engine.join(SyncPoint.CLIP, optimizer)
        sharded = engine.sharded(optimizer)
        if sharded is not None and scaler is not None and not grad_scaler.is_unscaled(scaler, optimizer):
            grad_scaler.unscale(scaler, sharded, engine.ranks.device)
        return sharded

    def scaled_step(
        self, optimizer: Optimizer, scaler: GradScaler, step: Callable[[], Any], trainers_step: Callable[[], Any]
    ) -> Any:
        """Step under a loss scale, and update the scale.

        `step` ends in `optimizer.step`, which skips itself after an overflow. `trainers_step` is the trainer's own way,
        through the scaler, and serves an optimizer that isn't sharded.
        """
        if self.sharded(optimizer, scaler) is None:
            with self.counting_skips(optimizer, scaler):
                return trainers_step()
        output = step()
        scaler.update()
        return output

    @contextmanager
    def counting_skips(self, optimizer: Optimizer, scaler: GradScaler) -> Iterator[None]:
        """Surround `scaler.update`. A scaler skips an unsharded optimizer's step without the engine hearing of it."""
        scale = scaler.get_scale()
        yield
        if scaler.get_scale() < scale and not getattr(optimizer, "_step_supports_amp_scaling", False):
            self._engine.skips.record(optimizer, torch.tensor(True), scaled=True)

    # Keeping the ranks in step. Only `gather` may wait for a GPU, and only it works between runs.

    def gather(self, value: Any) -> list[Any]:
        return gather_objects(self.trainer_info().world_size, value)

    def agree(self, point: SyncPoint, values: Iterable[int]) -> list[int]:
        """The highest of each value over the ranks, which must all be at this point."""
        return self._engine.agree(point, values)

    def total(self, counts: list[int]) -> list[int]:
        """The sum of each count over the ranks' batches. One that a rank has only borrowed counts for nothing."""
        own = counts if self._engine.counts_gradients else [0] * len(counts)
        return [sum(column) for column in zip(*self._engine.ranks.host_gather(own), strict=True)]

    def defer_interrupts(self, while_true: Callable[[], bool]) -> None:
        """Put Ctrl-C off while the trainer is sure to call `agree_to_stop` soon."""
        self._engine.interrupts.will_be_agreed = while_true

    def agree_to_stop(self, point: SyncPoint, reasons: Sequence[int]) -> list[int]:
        """Like `agree`, but if any rank has put off a Ctrl-C, all raise it here."""
        interrupts = self._engine.interrupts
        *agreed, interrupted = self.agree(point, [*reasons, interrupts.pending])
        if interrupted:
            interrupts.forget()
            raise KeyboardInterrupt
        return agreed

    def start_batch(self, batch: Any, fetched: bool, more: bool) -> tuple[Any, bool]:
        """The batch to run, and whether any rank has `more`. Raises StopIteration if none has `fetched` one.

        A rank whose `batch` is None borrows another's, and its gradients are dropped until `end_batch`. So it runs the
        same hooks, collectives and steps as the others, whatever user code does.
        """
        engine = self._engine
        facts = [fetched, more, batch is None, -1 if batch is None else engine.ranks.world_rank]
        any_fetched, any_more, any_lacks, source = engine.agree(SyncPoint.BATCH_START, facts)
        if not any_fetched:
            raise StopIteration
        engine.counts_gradients = batch is not None
        if any_lacks and source >= 0:
            borrowed = engine.ranks.host_broadcast(batch, source)
            batch = borrowed if batch is None else batch
        return batch, bool(any_more)

    def end_batch(self) -> None:
        self._engine.counts_gradients = True

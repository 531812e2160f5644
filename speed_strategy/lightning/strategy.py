"""`Trainer(strategy="speed")`."""

import os
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, Literal

import lightning.pytorch as pl
import torch
from lightning.fabric.plugins import CheckpointIO, ClusterEnvironment
from lightning.fabric.plugins.collectives.torch_collective import default_pg_timeout
from lightning.fabric.utilities.optimizer import _optimizers_to_device
from lightning.pytorch.accelerators import Accelerator
from lightning.pytorch.plugins.precision import MixedPrecision, Precision
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities.rank_zero import rank_zero_info
from lightning.pytorch.utilities.types import STEP_OUTPUT
from torch import Tensor
from torch.optim import Optimizer

from speed_strategy.config import SpeedConfig
from speed_strategy.deepspeed_config import ConfigLike, configure
from speed_strategy.deepspeed_config.connectors import settle_precision
from speed_strategy.fusion import FusionReport, fuse_for
from speed_strategy.hosts import environment
from speed_strategy.lightning import launching, loops, precision
from speed_strategy.lightning.deepspeed import TrainerSettings
from speed_strategy.lightning.failures import FailingStrategy
from speed_strategy.memory.choosing import StageChooser
from speed_strategy.memory.workload import Workload
from speed_strategy.runtime.grad_scaler import make_scale
from speed_strategy.runtime.report import describe
from speed_strategy.signatures import listing_options
from speed_strategy.strategy_checks import check_launching, check_run, usable_backend, usable_start_method
from speed_strategy.zero.comm.control import SyncPoint
from speed_strategy.zero.engine import Engine
from speed_strategy.zero.interrupts import Interrupts
from speed_strategy.zero.join import await_gradients
from speed_strategy.zero.optim.state import ShardedState


class SpeedStrategy(FailingStrategy, launching.LaunchingStrategy):
    """Trains what `DDPStrategy` trains, to the same result, with ZeRO partitioning and fused kernels.

    `options` are the fields of `SpeedConfig`, such as `stage`. The other keywords are `DDPStrategy`'s.
    `find_unused_parameters` has no effect, since unused parameters always work.
    `config` is a DeepSpeed config, and `DeepSpeedStrategy`'s keywords work too: see docs/deepspeed.md.
    """

    strategy_name = "speed"

    @listing_options
    def __init__(
        self,
        *,
        accelerator: Accelerator | None = None,
        parallel_devices: list[torch.device] | None = None,
        cluster_environment: ClusterEnvironment | None = None,
        checkpoint_io: CheckpointIO | None = None,
        precision_plugin: Precision | None = None,
        process_group_backend: str | None = None,
        timeout: timedelta = default_pg_timeout,
        start_method: Literal["popen", "spawn", "fork", "forkserver"] = "popen",
        find_unused_parameters: bool = True,
        config: ConfigLike | None = None,
        **options: Any,
    ) -> None:
        self.config, self._deepspeed = configure(options, config, SpeedStrategy.__init__.__kwdefaults__ or ())
        check_launching(timeout, start_method)
        self._settings = TrainerSettings(self._deepspeed)
        self._engine: Engine | None = None
        self._fusion = FusionReport()
        self._failed = self._skipped = False
        self._last_micro_batch = True
        self._buffers_due = True
        super().__init__(
            accelerator=accelerator,
            parallel_devices=parallel_devices,
            cluster_environment=cluster_environment,
            checkpoint_io=checkpoint_io,
            precision_plugin=precision_plugin,
            process_group_backend=usable_backend(process_group_backend),
            timeout=timeout,
            start_method=usable_start_method(start_method),
        )

    def __getstate__(self) -> dict[str, Any]:
        """A copy has the plain model, with nothing to undo."""
        state = super().__getstate__() | {"_fusion": FusionReport()}
        # One rank can't read a state that has stayed sharded, and `test` may yet send the trainer to workers.
        if self.world_size > 1 and any(map(ShardedState.left_sharded_in, self._optimizers)):
            state |= {"_optimizers": [], "lr_scheduler_configs": []}
        return state

    @property
    def precision_plugin(self) -> Precision:
        return super().precision_plugin

    @precision_plugin.setter
    def precision_plugin(self, plugin: Precision | None) -> None:
        self._precision_plugin = None if plugin is None else precision.adapt(plugin)

    @property
    def optimizers(self) -> list[Optimizer]:
        return self._optimizers

    @optimizers.setter
    def optimizers(self, optimizers: list[Optimizer]) -> None:
        DDPStrategy.optimizers.fset(self, optimizers)  # type: ignore[attr-defined]
        if self._engine is not None:
            self._engine.optimizers = optimizers

    # Starting and ending

    def _configure_launcher(self) -> None:
        # The Trainer's constructor calls this once it has chosen the rest, which is before any rank starts.
        self.precision_plugin = settle_precision(
            self._deepspeed.precision, self.precision_plugin, MixedPrecision, self.root_device, "the Trainer"
        )
        check_run(self.config, self.root_device, self.precision_plugin.precision, self.num_processes * self.num_nodes)
        self._check_checkpoint_io()
        assert self.cluster_environment is not None
        external = self.cluster_environment.creates_processes_externally
        if self._start_method == "popen" and launching.in_notebook() and not external and hasattr(os, "fork"):
            self._start_method = "fork"
        if self.is_alone:
            self._declare_one_device()
        elif launching.in_notebook() and not external and not hasattr(os, "fork"):
            raise RuntimeError(
                "A notebook starts several ranks by forking, which Windows can't. Set devices=1, or run a script."
            )
        elif self._start_method == "fork":
            self._launcher = launching.ForkingLauncher(self, start_method="fork")
        else:
            super()._configure_launcher()

    def connect(self, model: pl.LightningModule) -> None:
        super().connect(model)
        self._settings.before_checks(model)

    def setup_environment(self) -> None:
        if self.lightning_module is not None:
            self._settings.before_run(self.lightning_module.trainer, self.num_processes * self.num_nodes)
        super().setup_environment()

    def setup_optimizers(self, trainer: pl.Trainer) -> None:
        with self._settings.configuring_optimizers(trainer.lightning_module):
            super().setup_optimizers(trainer)

    def on_train_start(self) -> None:
        assert self.lightning_module is not None
        self._settings.at_train_start(self.lightning_module.trainer)

    def setup_distributed(self) -> None:
        if self.world_size > 1:
            super().setup_distributed()
            if self.lightning_module is not None:
                loops.take_over(self.lightning_module.trainer)

    def setup(self, trainer: pl.Trainer) -> None:
        fitting = trainer.state.fn == TrainerFn.FITTING
        assert self.accelerator is not None and self.model is not None
        self.accelerator.setup(trainer)
        if fitting and self._layer_sync:
            self.model = self._layer_sync.apply(self.model)
        self.precision_plugin.convert_module(self.model)
        self._failed, self._buffers_due = False, True
        self._watch_for_failure()
        chooser = StageChooser(self.config, self._gather) if self.config.stage == "auto" else None
        if chooser is None:
            engine = self._start(self.config)
        else:
            # Optimizers are made once the model is in place, and may overturn this choice.
            engine = self._start((chooser.guess if fitting else chooser.choose)(self._workload(trainer, None)))
        if fitting:
            self.setup_optimizers(trainer)
        if (
            fitting
            and chooser
            and (config := chooser.choose(self._workload(trainer, self.optimizers))) != engine.config
        ):
            self._stop()
            engine = self._start(config)
        self.setup_precision_plugin()
        engine.partition_for(self.optimizers if fitting else None)
        # An earlier fit has left their state on the host. The engine has placed that of the sharded ones.
        _optimizers_to_device([o for o in engine.optimizers if not engine.shards(o)], self.root_device)
        self._start_checkpoints(engine, trainer, fitting)
        if fitting:
            self._announce(engine, trainer, chooser.explanation if chooser else [])

    def _workload(self, trainer: pl.Trainer, optimizers: list[Optimizer] | None) -> Workload:
        assert self.model is not None
        return Workload(
            model=self.model,
            optimizers=optimizers,
            device=self.root_device,
            world_size=self.world_size,
            autocast_dtype=precision.autocast_dtype(self.precision_plugin),
            accumulates=trainer.accumulate_grad_batches > 1 or not trainer.lightning_module.automatic_optimization,
            saves=trainer.state.fn == TrainerFn.FITTING and bool(trainer.checkpoint_callbacks),
        )

    def _start(self, config: SpeedConfig) -> Engine:
        assert self.model is not None
        engine = Engine(
            self.model,
            config,
            device=self.root_device,
            world_size=self.world_size,
            autocast_dtype=precision.autocast_dtype(self.precision_plugin),
            timeout=self._timeout or default_pg_timeout,
        )
        self._use(engine)
        engine.start(self.model_to_device)
        self._fusion = fuse_for(self.model, config, self.root_device)
        return engine

    def _announce(self, engine: Engine, trainer: pl.Trainer, choice: list[str]) -> None:
        lines = choice + describe(engine, self.precision_plugin.precision, trainer.accumulate_grad_batches > 1)
        lines += self._deepspeed.report()
        lines += self._fusion.lines()
        rank_zero_info("\n".join(f"speed: {line}" for line in lines))

    def on_exception(self, exception: BaseException) -> None:
        self._failed = True

    def teardown(self) -> None:
        try:
            self._release()
        finally:
            environment.restore()
            self._end_checkpoints()

    def _stop(self) -> None:
        self._fusion.undo()
        engine = self._engine
        self._use(None)
        if engine is None:
            return
        try:
            engine.close(self._failed)
        finally:
            self._failure, self.damage = engine.failure, engine.damage
            # Lightning is about to put back the handlers that it found, and the engine's was among them.
            handlers = self._module.trainer._signal_connector._original_handlers
            if isinstance(handlers.get(signal.SIGINT), Interrupts):
                handlers[signal.SIGINT] = signal.default_int_handler

    def _release(self) -> None:
        self._stop()
        # Lightning would gather a state that has stayed sharded, to move it to the host.
        optimizers, self._optimizers = (
            self._optimizers,
            [o for o in self._optimizers if not ShardedState.left_sharded_in(o)],
        )
        try:
            super().teardown()
        finally:
            self._optimizers = optimizers

    def _use(self, engine: Engine | None) -> None:
        self._engine = engine
        if isinstance(self.precision_plugin, precision.Precision):
            self.precision_plugin.engine = engine

    # Steps

    def training_step(self, *args: Any, **kwargs: Any) -> STEP_OUTPUT:
        assert self.lightning_module is not None and self._engine is not None
        automatic, several = self.lightning_module.automatic_optimization, self.world_size > 1
        self._engine.passes_may_differ = several and not automatic
        self._before_forward(self._last_micro_batch and automatic)
        with self._engine.forward():
            output = super().training_step(*args, **kwargs)
        if self._engine.passes_may_differ:
            await_gradients(self._engine, SyncPoint.LAST_PASS_DONE, None)
        self._skipped = output is None and automatic and several
        # Backward from this loss takes part in the other ranks' reductions, and adds nothing to them.
        return torch.zeros((), device=self.root_device, requires_grad=True) if self._skipped else output

    def optimizer_step(self, optimizer: Optimizer, closure: Callable[[], Any], *args: Any, **kwargs: Any) -> Any:
        engine, scaler = self._engine, getattr(self.precision_plugin, "scaler", None)
        if engine is None or self.world_size == 1 or not (engine.passes_may_differ or scaler is not None):
            return super().optimizer_step(optimizer, closure, *args, **kwargs)
        if scaler is not None and engine.passes_may_differ:
            make_scale(scaler, self.root_device)

        def with_the_others() -> Any:
            loss = closure()
            # A scaler leaves out the step if there is no loss, which all ranks must do or none.
            return loss if await_gradients(engine, SyncPoint.BEFORE_STEP, optimizer, not self._skipped) else None

        return super().optimizer_step(optimizer, with_the_others, *args, **kwargs)

    def validation_step(self, *args: Any, **kwargs: Any) -> STEP_OUTPUT:
        assert self.lightning_module is not None
        if self.lightning_module.trainer.state.fn == TrainerFn.FITTING:
            self._before_forward(torch.is_grad_enabled())
        return super().validation_step(*args, **kwargs)

    def _before_forward(self, will_reduce: bool) -> None:
        """DDP's rule: a forward pass takes rank 0's buffers if the one before it led to a reduction."""
        if self._engine is not None and self._buffers_due:
            self._engine.broadcast_buffers()
        self._buffers_due = will_reduce

    @contextmanager
    def block_backward_sync(self) -> Iterator[None]:
        before, self._last_micro_batch = self._last_micro_batch, False
        try:
            yield
        finally:
            self._last_micro_batch = before

    def backward(self, closure_loss: Tensor, optimizer: Optimizer | None, *args: Any, **kwargs: Any) -> Tensor:
        module, plugin = self.lightning_module, self.precision_plugin
        assert module is not None and self._engine is not None
        closure_loss = plugin.pre_backward(closure_loss, module)
        with self._engine.backward([closure_loss], self._last_micro_batch):
            plugin.backward(closure_loss, module, optimizer, *args, **kwargs)
        return plugin.post_backward(closure_loss, module)

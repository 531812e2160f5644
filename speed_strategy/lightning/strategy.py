"""`Trainer(strategy="speed")`."""

import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor
from torch.optim import Optimizer

from speed_strategy.config import listing_options
from speed_strategy.deepspeed_config import ConfigLike
from speed_strategy.hosts import environment
from speed_strategy.runtime import Checkpoints, Runtime, SyncPoint, TrainerInfo

from . import _compat, precision
from ._compat import pl
from .checkpoints import CheckpointingStrategy
from .deepspeed import TrainerSettings


class SpeedStrategy(CheckpointingStrategy):
    """Trains what `DDPStrategy` trains, to the same result, with ZeRO partitioning and fused kernels.

    `options` are the fields of `SpeedConfig`, such as `stage`. The other keywords are `DDPStrategy`'s.
    `find_unused_parameters` has no effect, since unused parameters always work.
    `config` is a DeepSpeed config, and `DeepSpeedStrategy`'s keywords work too: see docs/guides/deepspeed.md.
    """

    strategy_name = "speed"

    @listing_options
    def __init__(
        self,
        *,
        accelerator: pl.accelerators.Accelerator | None = None,
        parallel_devices: list[torch.device] | None = None,
        cluster_environment: pl.plugins.ClusterEnvironment | None = None,
        checkpoint_io: pl.plugins.CheckpointIO | None = None,
        precision_plugin: pl.plugins.Precision | None = None,
        process_group_backend: str | None = None,
        timeout: timedelta = _compat.fabric.default_timeout,
        start_method: Literal["popen", "spawn", "fork", "forkserver"] = "popen",
        find_unused_parameters: bool = True,
        config: ConfigLike | None = None,
        **options: Any,
    ) -> None:
        super().__init__(
            options,
            config,
            SpeedStrategy.__init__.__kwdefaults__ or (),
            accelerator=accelerator,
            parallel_devices=parallel_devices,
            cluster_environment=cluster_environment,
            checkpoint_io=checkpoint_io,
            precision_plugin=precision_plugin,
            process_group_backend=process_group_backend,
            timeout=timeout,
            start_method=start_method,
        )
        self.runtime = Runtime(self.config, self._trainer_info)
        self.checkpoints = Checkpoints(self.runtime)
        self.require_forward_param_sync = self._last_micro_batch = True
        self.has_skipped_batch = self._failed = False
        self._settings = TrainerSettings(self._deepspeed)
        self._reset()

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        # One rank can't read a state that has stayed sharded, and `test` may yet send the trainer to workers.
        if self.world_size > 1 and any(map(self.runtime.is_left_sharded, self._optimizers)):
            state |= {"_optimizers": [], "lr_scheduler_configs": []}
        return state

    def _trainer_info(self) -> TrainerInfo:
        return self._info_for(self.precision_plugin, isinstance(self.precision_plugin, pl.plugins.MixedPrecision))

    @property
    def precision_plugin(self) -> pl.plugins.Precision:
        return super().precision_plugin

    @precision_plugin.setter
    def precision_plugin(self, plugin: pl.plugins.Precision | None) -> None:
        self._precision_plugin = None if plugin is None else precision.adapt(plugin)

    @property
    def optimizers(self) -> list[Optimizer]:
        return self._optimizers

    @optimizers.setter
    def optimizers(self, optimizers: list[Optimizer]) -> None:
        pl.strategies.DDPStrategy.optimizers.fset(self, optimizers)  # type: ignore[attr-defined]
        self.runtime.replace_optimizers(optimizers)

    @property
    def _scaler(self) -> torch.amp.GradScaler | None:
        return getattr(self.precision_plugin, "scaler", None)

    # Starting and ending

    def _configure_launcher(self) -> None:
        # The Trainer's constructor calls this once it has chosen the rest, which is before any rank starts.
        self.precision_plugin = self._settle_precision(self.precision_plugin, pl.plugins.MixedPrecision, "the Trainer")
        self._check_run(self.precision_plugin.precision)
        super()._configure_launcher()

    def connect(self, model: pl.LightningModule) -> None:
        super().connect(model)
        self._settings.before_checks(model)

    def setup_environment(self) -> None:
        self.runtime.reset()
        if self.lightning_module is not None:
            self._settings.before_run(self.lightning_module.trainer, self.replicas)
        super().setup_environment()

    def setup(self, trainer: pl.Trainer) -> None:
        runtime, fitting = self.runtime, trainer.state.fn == pl.trainer.states.TrainerFn.FITTING
        assert self.accelerator is not None and self.model is not None
        self.accelerator.setup(trainer)
        if fitting and self._layer_sync:
            self.model = self._layer_sync.apply(self.model)
        self.precision_plugin.convert_module(self.model)
        self._failed, self.require_forward_param_sync = False, True
        if self.world_size > 1:
            self._until_teardown.enter_context(_compat.wrapping_interrupt(self._on_interrupt))
        self._hand_to_plugin(runtime)
        accumulates = trainer.accumulate_grad_batches > 1
        choose_stage = partial(
            runtime.choose_stage,
            self.model,
            accumulates=accumulates or not trainer.lightning_module.automatic_optimization,
            saves=fitting and bool(trainer.checkpoint_callbacks),
        )
        runtime.start(self.model, guess := choose_stage([] if fitting else None), self.model_to_device)
        if fitting:
            # Optimizers are made once the model is in place, and may overturn the choice of stage="auto".
            self.setup_optimizers(trainer)
            if (config := choose_stage(self.optimizers)) != guess:
                self._stop()
                runtime.start(self.model, config, self.model_to_device)
        self.setup_precision_plugin()
        unsharded = runtime.partition(self.optimizers if fitting else None, self._scaler)
        _compat.fabric.optimizers_to_device(unsharded, self.root_device)
        self._start_checkpoints(fitting)
        if fitting:
            lines = runtime.report(accumulates, self._deepspeed.report())
            pl.utilities.rank_zero_info("\n".join(f"speed: {line}" for line in lines))

    def setup_optimizers(self, trainer: pl.Trainer) -> None:
        with self._settings.configuring_optimizers(trainer.lightning_module):
            super().setup_optimizers(trainer)

    def on_train_start(self) -> None:
        self._settings.at_train_start(self._module.trainer)

    def teardown(self) -> None:
        try:
            self._hand_to_plugin(None)
            self._stop()
            self._tear_down_stock()
        finally:
            environment.restore()
            self._end_checkpoints()

    def _stop(self) -> None:
        ours = self.runtime.sigint_handler
        try:
            self.runtime.stop(self._failed)
        finally:
            # Lightning is about to put back the handlers that it found, and the run's may be among them.
            if ours and (handlers := _compat.handlers_to_restore(self._module.trainer)).get(signal.SIGINT) is ours:
                handlers[signal.SIGINT] = signal.default_int_handler

    def _tear_down_stock(self) -> None:
        # Lightning would gather a state that has stayed sharded, to move it to the host.
        optimizers = self._optimizers
        self._optimizers = [optimizer for optimizer in optimizers if not self.runtime.is_left_sharded(optimizer)]
        try:
            super().teardown()
        finally:
            self._optimizers = optimizers

    def _hand_to_plugin(self, runtime: Runtime | None) -> None:
        if isinstance(self.precision_plugin, precision.Precision):
            self.precision_plugin.runtime = runtime

    # After an exception, `save_on_exception` must still write. Unless all ranks have failed at one step, each may now
    # make other calls, so none is a collective any more.

    def on_exception(self, exception: BaseException) -> None:
        self._failed = True

    def _on_interrupt(self, stock: Callable[..., None], trainer: pl.Trainer, exception: BaseException) -> None:
        """Lightning has no hook before the callbacks hear of an exception, and no teardown if one of them raises."""
        if trainer.strategy is not self or not self.runtime.is_running:
            stock(trainer, exception)
            return
        # Lightning's metrics depend on the phase, and computing them may be a collective.
        phase = 2 * trainer.training + _compat.is_between_loops(trainer)
        self.runtime.fail(4 * trainer.global_step + phase)
        if self.runtime.is_on_its_own:
            _compat.forget_metrics(trainer)
        try:
            stock(trainer, exception)
        except BaseException:
            self.on_exception(exception)
            _compat.tear_down(trainer)
            raise

    def barrier(self, *args: Any, **kwargs: Any) -> None:
        if not self.runtime.is_on_its_own:
            super().barrier(*args, **kwargs)

    def broadcast(self, obj: Any, src: int = 0) -> Any:
        return obj if self.runtime.is_on_its_own else super().broadcast(obj, src)

    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        return decision if self.runtime.is_on_its_own else super().reduce_boolean_decision(decision, all)

    # Steps

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        runtime = self.runtime
        automatic, several = self._module.automatic_optimization, self.world_size > 1
        runtime.sync_buffers(self, will_reduce=self._last_micro_batch and automatic)
        with runtime.forward(manual=not automatic):
            output = super().training_step(*args, **kwargs)
        if runtime.passes_may_differ:
            runtime.join(SyncPoint.LAST_PASS_DONE, None)
        self.has_skipped_batch = output is None and automatic and several
        # Backward from this loss takes part in the other ranks' reductions, and adds nothing to them.
        return torch.zeros((), device=self.root_device, requires_grad=True) if self.has_skipped_batch else output

    def validation_step(self, *args: Any, **kwargs: Any) -> Any:
        if self._module.trainer.state.fn == pl.trainer.states.TrainerFn.FITTING and self.runtime.is_running:
            self.runtime.sync_buffers(self, will_reduce=torch.is_grad_enabled())
        return super().validation_step(*args, **kwargs)

    @contextmanager
    def block_backward_sync(self) -> Iterator[None]:
        before, self._last_micro_batch = self._last_micro_batch, False
        try:
            yield
        finally:
            self._last_micro_batch = before

    def backward(self, closure_loss: Tensor, optimizer: Optimizer | None, *args: Any, **kwargs: Any) -> Tensor:
        module, plugin = self._module, self.precision_plugin
        closure_loss = plugin.pre_backward(closure_loss, module)
        with self.runtime.backward([closure_loss], self._last_micro_batch):
            plugin.backward(closure_loss, module, optimizer, *args, **kwargs)
        return plugin.post_backward(closure_loss, module)

    def optimizer_step(self, optimizer: Optimizer, closure: Callable[[], Any], *args: Any, **kwargs: Any) -> Any:
        runtime, scaler = self.runtime, self._scaler
        if not runtime.is_running or self.world_size == 1 or not (runtime.passes_may_differ or scaler is not None):
            return super().optimizer_step(optimizer, closure, *args, **kwargs)

        def with_the_others() -> Any:
            loss = closure()
            # A scaler leaves out the step if there is no loss, which all ranks must do or none.
            return loss if runtime.join(SyncPoint.BEFORE_STEP, optimizer, scaler, not self.has_skipped_batch) else None

        return super().optimizer_step(optimizer, with_the_others, *args, **kwargs)


_compat.install(SpeedStrategy)

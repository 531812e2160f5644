"""`Fabric(strategy="speed")`."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from datetime import timedelta
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.amp import GradScaler
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from speed_strategy.deepspeed_config import ConfigLike
from speed_strategy.hosts import environment
from speed_strategy.runtime import Checkpoints, ScriptRuntime, SyncPoint, TrainerInfo, at_exit, parameters_of

from . import _compat, deepspeed
from ._compat import lf
from .checkpoints import CheckpointingStrategy
from .wrapper import SpeedModule


class SpeedStrategy(CheckpointingStrategy):
    """Trains what Fabric's `DDPStrategy` trains, to the same result, with ZeRO partitioning and fused kernels.

    `options` are the fields of `SpeedConfig`, such as `stage`. The other keywords are `DDPStrategy`'s.
    `find_unused_parameters` has no effect, since unused parameters always work.
    `config` is a DeepSpeed config, and `DeepSpeedStrategy`'s keywords work too: see docs/guides/deepspeed.md.
    """

    _cancel_exit: Callable[[], None] | None = None

    def __init__(
        self,
        *,
        accelerator: lf.accelerators.Accelerator | None = None,
        parallel_devices: list[torch.device] | None = None,
        cluster_environment: lf.plugins.ClusterEnvironment | None = None,
        checkpoint_io: lf.plugins.CheckpointIO | None = None,
        precision: lf.plugins.Precision | None = None,
        process_group_backend: str | None = None,
        timeout: timedelta = _compat.default_timeout,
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
            precision=precision,
            process_group_backend=process_group_backend,
            timeout=timeout,
            start_method=start_method,
        )
        if not self.config.save_frozen:
            raise ValueError("save_frozen=False is for the Trainer. Leave weights out with fabric.save(filter=...).")
        self._backward_sync_control = _NoSync()
        self._new_runtime()

    def __getstate__(self) -> dict[str, Any]:
        """A copy of a model or an optimizer that was set up has a copy of the strategy, which has set nothing up."""
        return vars(self) | {"_cancel_exit": None}

    def _new_runtime(self) -> None:
        self.runtime = ScriptRuntime(self.config, self._trainer_info, _compat.optimizers_to_device)
        self.checkpoints = Checkpoints(self.runtime)

    def _trainer_info(self) -> TrainerInfo:
        return self._info_for(self.precision, isinstance(self.precision, lf.plugins.MixedPrecision))

    # Starting and ending

    def _configure_launcher(self) -> None:
        # Fabric's constructor calls this once it has chosen the rest, which is before any rank starts.
        self.precision = self._settle_precision(self.precision, lf.plugins.MixedPrecision, "Fabric")
        self._check_run(self.precision.precision)
        deepspeed.check_loop(self._deepspeed, self.replicas)
        super()._configure_launcher()

    def module_init_context(self, empty_init: bool | None = None) -> AbstractContextManager:
        if self.runtime.may_shard_weights:
            return self._in_files(bool(empty_init))
        return super().module_init_context(empty_init)

    @contextmanager
    def _in_files(self, empty: bool) -> Iterator[None]:
        with _compat.EmptyInit(enabled=empty), self.precision.module_init_context(), self.runtime.building():
            yield

    def module_to_device(self, module: nn.Module) -> None:
        if not self.runtime.moves_model(module):
            super().module_to_device(module)

    def configure_optimizers(
        self, model: nn.Module | Optimizer, total_steps: int | None = None
    ) -> tuple[Optimizer, LRScheduler | None]:
        """The DeepSpeed config's optimizer for `model`, and its scheduler. Pass an optimizer to schedule that one."""
        return deepspeed.make_optimizer(self._deepspeed, model, total_steps)

    def setup_module_and_optimizers(self, module: nn.Module, optimizers: list[Optimizer], scheduler: Any = None) -> Any:
        self._add(module, optimizers)
        return self._wrap(module), optimizers, scheduler

    def setup_module(self, module: nn.Module) -> Any:
        self._add(module, [])
        return self._wrap(module)

    def setup_optimizer(self, optimizer: Optimizer) -> Optimizer:
        self._add(None, [optimizer])
        return optimizer

    def _add(self, module: nn.Module | None, optimizers: Sequence[Optimizer]) -> None:
        for optimizer in optimizers:
            deepspeed.check_optimizer(self._deepspeed, optimizer)
        if self._cancel_exit is None:
            self._cancel_exit = at_exit(self._leave)
            self.checkpoints.start_background()
        self.runtime.add(module, optimizers)
        if any(map(self.runtime.steps, optimizers)):
            lines = self.runtime.report(accumulates=False, notes=self._deepspeed.report())
            lf.utilities.rank_zero.rank_zero_info("\n".join(f"speed: {line}" for line in lines))

    def _wrap(self, module: nn.Module) -> nn.Module:
        """Around a wrapper, Fabric refuses methods such as `generate` that it allows on one device."""
        if self.world_size == 1 and not self.runtime.may_shard_weights:
            return module
        return SpeedModule(module, self.runtime, several_ranks=self.world_size > 1)

    def teardown(self) -> None:
        """Leave ordinary models and optimizers. A script needn't call this; if it does, it must on all ranks."""
        runtime, checkpoints, cancel_exit, self._cancel_exit = self.runtime, self.checkpoints, self._cancel_exit, None
        # The models that were set up keep the old runtime, and so have no part in a later run.
        self._new_runtime()
        environment.restore()
        if cancel_exit is not None:
            cancel_exit()
        runtime.close()
        checkpoints.stop_background()
        super().teardown()

    def _leave(self, failed: bool) -> None:
        self._has_left = True
        try:
            self.checkpoints.finish()
        finally:
            self.runtime.leave(failed)

    # Steps

    def optimizer_step(self, optimizer: Any, **kwargs: Any) -> Any:
        stock_step = super().optimizer_step
        if not self.runtime.steps(optimizer):
            return stock_step(optimizer, **kwargs)
        if (closure := kwargs.get("closure")) is None:
            self._before_step(optimizer)
        else:
            kwargs["closure"] = partial(self._run_closure, closure, optimizer)
        if (scaler := self._scaler) is None or kwargs:  # The scaler explains that it takes no closure.
            output = stock_step(optimizer, **kwargs)
        else:
            output = self.runtime.scaled_step(optimizer, scaler, optimizer.step, partial(stock_step, optimizer))
        self.runtime.ensure_partitioned()
        return output

    def _run_closure(self, closure: Callable[..., Any], optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        loss = closure(*args, **kwargs)
        self._before_step(optimizer)
        return loss

    def _before_step(self, optimizer: Optimizer) -> None:
        if norm := self._deepspeed.clipping:
            self._clip_by_norm(nn.Module(), optimizer, norm, 2.0, error_if_nonfinite=False)
        self._join(SyncPoint.BEFORE_STEP, optimizer)

    def _join(self, point: SyncPoint, optimizer: Optimizer) -> None:
        if self.world_size > 1 and self.runtime.steps(optimizer):
            self.runtime.join(point, optimizer, self._scaler)

    def clip_gradients_norm(
        self,
        module: nn.Module,
        optimizer: Optimizer,
        max_norm: float,
        norm_type: float = 2.0,
        error_if_nonfinite: bool = True,
    ) -> Tensor:
        self._deepspeed.check_clipping(None, "your loop calls clip_gradients too")
        return self._clip_by_norm(module, optimizer, max_norm, norm_type, error_if_nonfinite)

    def _clip_by_norm(
        self, module: nn.Module, optimizer: Optimizer, max_norm: float, norm_type: float, error_if_nonfinite: bool
    ) -> Tensor:
        self._join(SyncPoint.CLIP, optimizer)
        if float(norm_type) != 2 or (sharded := self._unscaled(optimizer)) is None:
            return super().clip_gradients_norm(module, optimizer, max_norm, norm_type, error_if_nonfinite)
        norm = sharded.clip_by_norm(max_norm).to(parameters_of(optimizer)[0].dtype)
        if error_if_nonfinite and not norm.isfinite():
            raise RuntimeError(
                "The total norm of the gradients is non-finite, so they cannot be clipped. With "
                "error_if_nonfinite=False, such a step is skipped."
            )
        return norm

    def clip_gradients_value(self, module: nn.Module, optimizer: Optimizer, clip_val: float) -> None:
        self._deepspeed.check_clipping(None, "your loop calls clip_gradients too")
        self._join(SyncPoint.CLIP, optimizer)
        if (sharded := self._unscaled(optimizer)) is None:
            super().clip_gradients_value(module, optimizer, clip_val)
        else:
            sharded.clip_by_value(clip_val)

    @property
    def _scaler(self) -> GradScaler | None:
        return self.precision.scaler if type(self.precision) is lf.plugins.MixedPrecision else None

    def _unscaled(self, optimizer: Optimizer) -> Any:
        """What clips on the shards. None where the precision plugin has to work on `.grad`, which is slower."""
        kind, hooks = type(self.precision), ("unscale_gradients", "main_params")
        is_stock = all(getattr(kind, hook) is getattr(lf.plugins.Precision, hook) for hook in hooks)
        return self.runtime.sharded(optimizer, self._scaler) if is_stock or kind is lf.plugins.MixedPrecision else None


class _NoSync(_compat.BackwardSyncControl):
    def no_backward_sync(self, module: nn.Module, enabled: bool) -> AbstractContextManager:
        return module.no_sync() if enabled and isinstance(module, SpeedModule) else nullcontext()


_compat.install(SpeedStrategy)

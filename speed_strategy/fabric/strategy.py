"""`Fabric(strategy="speed")`."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from datetime import timedelta
from functools import partial
from typing import Any, Literal

import torch
from lightning.fabric.accelerators import Accelerator
from lightning.fabric.plugins import CheckpointIO, ClusterEnvironment, MixedPrecision, Precision
from lightning.fabric.plugins.collectives.torch_collective import default_pg_timeout
from lightning.fabric.strategies.strategy import _BackwardSyncControl
from lightning.fabric.utilities.init import _EmptyInit
from lightning.fabric.utilities.rank_zero import rank_zero_info
from torch import Tensor, nn
from torch.amp import GradScaler
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from speed_strategy.checkpoint.builder import gather_objects, require_own_files
from speed_strategy.checkpoint.sharded.background import Background
from speed_strategy.deepspeed_config import ConfigLike, configure
from speed_strategy.deepspeed_config.connectors import settle_precision
from speed_strategy.fabric import deepspeed
from speed_strategy.fabric.checkpoints import CheckpointingStrategy
from speed_strategy.fabric.exiting import at_exit
from speed_strategy.fabric.models import Models
from speed_strategy.fabric.wrapper import SpeedModule
from speed_strategy.hosts import environment
from speed_strategy.memory.choosing import StageChooser
from speed_strategy.memory.workload import Workload
from speed_strategy.runtime import grad_scaler
from speed_strategy.runtime.report import describe
from speed_strategy.strategy_checks import check_launching, check_run, usable_backend, usable_start_method
from speed_strategy.zero.comm.control import SyncPoint
from speed_strategy.zero.engine import Engine
from speed_strategy.zero.offload.mmap_weights import is_mapped
from speed_strategy.zero.optim.sharded_optimizer import ShardedOptimizer
from speed_strategy.zero.params.init import meta_tensors
from speed_strategy.zero.plan import parameters_of


class SpeedStrategy(CheckpointingStrategy):
    """Trains what Fabric's `DDPStrategy` trains, to the same result, with ZeRO partitioning and fused kernels.

    `options` are the fields of `SpeedConfig`, such as `stage`. The other keywords are `DDPStrategy`'s.
    `find_unused_parameters` has no effect, since unused parameters always work.
    `config` is a DeepSpeed config, and `DeepSpeedStrategy`'s keywords work too: see docs/deepspeed.md.
    """

    _cancel_exit: Callable[[], None] | None = None
    _chooser: StageChooser | None = None

    def __init__(
        self,
        *,
        accelerator: Accelerator | None = None,
        parallel_devices: list[torch.device] | None = None,
        cluster_environment: ClusterEnvironment | None = None,
        checkpoint_io: CheckpointIO | None = None,
        precision: Precision | None = None,
        process_group_backend: str | None = None,
        timeout: timedelta = default_pg_timeout,
        start_method: Literal["popen", "spawn", "fork", "forkserver"] = "popen",
        find_unused_parameters: bool = True,
        config: ConfigLike | None = None,
        **options: Any,
    ) -> None:
        self.config, self._deepspeed = configure(options, config, SpeedStrategy.__init__.__kwdefaults__ or ())
        if not self.config.save_frozen:
            raise ValueError("save_frozen=False is for the Trainer. Leave weights out with fabric.save(filter=...).")
        check_launching(timeout, start_method)
        super().__init__(
            accelerator=accelerator,
            parallel_devices=parallel_devices,
            cluster_environment=cluster_environment,
            checkpoint_io=checkpoint_io,
            precision=precision,
            process_group_backend=usable_backend(process_group_backend),
            timeout=timeout,
            start_method=usable_start_method(start_method),
        )
        self._backward_sync_control = _NoSync()  # type: ignore[assignment]

    def __getstate__(self) -> dict[str, Any]:
        """A copy of a model or an optimizer that was set up has a copy of the strategy, which has set nothing up."""
        return vars(self) | dict.fromkeys(("_models", "_background", "_cancel_exit"))

    # Starting and ending

    def _configure_launcher(self) -> None:
        # Fabric's constructor calls this once it has chosen the rest, which is before any rank starts.
        self.precision = settle_precision(
            self._deepspeed.precision, self.precision, MixedPrecision, self.root_device, "Fabric"
        )
        deepspeed.check_loop(self._deepspeed, self.num_processes * self.num_nodes)
        check_run(self.config, self.root_device, self.precision.precision, self.num_processes * self.num_nodes)
        require_own_files(self.config, None if self._has_own_io() else self.checkpoint_io)
        super()._configure_launcher()

    def module_init_context(self, empty_init: bool | None = None) -> AbstractContextManager:
        return super().module_init_context(empty_init) if self._mmap() is None else self._in_files(bool(empty_init))

    @contextmanager
    def _in_files(self, empty: bool) -> Iterator[None]:
        with _EmptyInit(enabled=empty), self.precision.module_init_context(), self._building():
            yield

    def module_to_device(self, module: nn.Module) -> None:
        """The engine moves a model that has no values yet, or that may not fit."""
        dense = (param for param in module.parameters() if type(param) is nn.Parameter and not param.is_sparse)
        if not meta_tensors(module) and (self._mmap() is None or not any(map(is_mapped, dense))):
            super().module_to_device(module)

    def configure_optimizers(
        self, model: nn.Module | Optimizer, total_steps: int | None = None
    ) -> tuple[Optimizer, LRScheduler | None]:
        """The DeepSpeed config's optimizer for `model`, and its scheduler. Pass an optimizer to schedule that one."""
        return deepspeed.make_optimizer(self._deepspeed, model, total_steps)

    def setup_module_and_optimizers(self, module: nn.Module, optimizers: list[Optimizer], scheduler: Any = None) -> Any:
        return self._wrap(module, self._add(module, optimizers)), optimizers, scheduler

    def setup_module(self, module: nn.Module) -> Any:
        return self._wrap(module, self._add(module, []))

    def setup_optimizer(self, optimizer: Optimizer) -> Optimizer:
        self._add(None, [optimizer])
        return optimizer

    def _add(self, module: nn.Module | None, optimizers: Sequence[Optimizer]) -> Models:
        for optimizer in optimizers:
            deepspeed.check_optimizer(self._deepspeed, optimizer)
        if self._models is None:
            gather = partial(gather_objects, self.world_size)
            self._chooser = StageChooser(self.config, gather) if self.config.stage == "auto" else None
            self._models = Models(self._make_engine, gather, chooses_stage=self._chooser is not None)
            self._cancel_exit = at_exit(self._leave)
            if self.config.background_save:
                self._background = Background(self.world_size, self._timeout or default_pg_timeout)
        models = self._models
        models.add(module, optimizers)
        # Sharding waits for the optimizers or the first forward pass, since doing it again gathers the weights.
        if (engine := models.engine) is not None and (optimizers or self._mmap() is None):
            models.partition()
            if not set(optimizers).isdisjoint(engine.optimizers):
                lines = [*self._chooser.explanation] if self._chooser else []
                lines += describe(engine, self.precision.precision, accumulating=False) + self._deepspeed.report()
                lines += models.fusion.lines()
                rank_zero_info("\n".join(f"speed: {line}" for line in lines))
        return models

    def _make_engine(self, model: nn.Module, optimizers: Sequence[Optimizer]) -> Engine:
        mixed = isinstance(self.precision, MixedPrecision)
        half = torch.bfloat16 if self.precision.precision == "bf16-mixed" else torch.float16
        config = self.config
        if self._chooser is not None:
            # A script says nothing beforehand of accumulating or saving, so both are allowed for.
            workload = Workload(
                model=model,
                optimizers=optimizers,
                device=self.root_device,
                world_size=self.world_size,
                autocast_dtype=half if mixed else None,
                accumulates=True,
            )
            config = self._chooser.choose(workload) if optimizers else self._chooser.guess(workload)
        return Engine(
            model,
            config,
            device=self.root_device,
            world_size=self.world_size,
            autocast_dtype=half if mixed else None,
            timeout=self._timeout or default_pg_timeout,
        )

    def _wrap(self, module: nn.Module, models: Models) -> nn.Module:
        """Around a wrapper, Fabric refuses methods such as `generate` that it allows on one device."""
        if self.world_size == 1 and self._mmap() is None:
            return module
        return SpeedModule(module, models, several_ranks=self.world_size > 1)

    def teardown(self) -> None:
        """Leave ordinary models and optimizers. A script needn't call this; if it does, it must on all ranks."""
        models, background, cancel_exit = self._models, self._background, self._cancel_exit
        self._models = self._background = self._cancel_exit = None
        environment.restore()
        if models is not None and cancel_exit is not None:
            cancel_exit()
            models.close()
        if background is not None:
            background.close()
        super().teardown()

    def _leave(self, failed: bool) -> None:
        self._has_left = True
        try:
            if self._background is not None:
                self._background.finish()
        finally:
            if self._models is not None and self._models.engine is not None:
                self._models.engine.leave(failed)

    # Steps

    def optimizer_step(self, optimizer: Any, **kwargs: Any) -> Any:
        engine, scaler = self._engine, self._scaler
        if engine is None or self._models is None or optimizer not in engine.optimizers:
            return super().optimizer_step(optimizer, **kwargs)
        if (closure := kwargs.get("closure")) is None:
            self._before_step(optimizer)
        else:
            kwargs["closure"] = partial(self._run_closure, closure, optimizer)
        if scaler is None or kwargs:  # The scaler explains that it takes no closure.
            output = super().optimizer_step(optimizer, **kwargs)
        elif self._unscaled(optimizer) is not None:
            output = optimizer.step()
            scaler.update()
        else:
            scale = scaler.get_scale()
            output = super().optimizer_step(optimizer)
            grad_scaler.report_skip(engine, optimizer, scaler, scale)
        self._models.partition()
        return output

    def _run_closure(self, closure: Callable[..., Any], optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        loss = closure(*args, **kwargs)
        self._before_step(optimizer)
        return loss

    def _before_step(self, optimizer: Optimizer) -> None:
        if norm := self._deepspeed.clipping:
            self._clip_by_norm(nn.Module(), optimizer, norm, 2.0, error_if_nonfinite=False)
        self._await_gradients(SyncPoint.BEFORE_STEP, optimizer)

    def _await_gradients(self, point: SyncPoint, optimizer: Optimizer) -> None:
        engine = self._engine
        if self.world_size == 1 or self._models is None or engine is None or optimizer not in engine.optimizers:
            return
        if (scaler := self._scaler) is not None:
            grad_scaler.make_scale(scaler, self.root_device)
        self._models.partition().join_the_others(point, optimizer)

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
        self._await_gradients(SyncPoint.CLIP, optimizer)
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
        self._await_gradients(SyncPoint.CLIP, optimizer)
        if (sharded := self._unscaled(optimizer)) is None:
            super().clip_gradients_value(module, optimizer, clip_val)
        else:
            sharded.clip_by_value(clip_val)

    @property
    def _scaler(self) -> GradScaler | None:
        return self.precision.scaler if type(self.precision) is MixedPrecision else None

    def _unscaled(self, optimizer: Optimizer) -> ShardedOptimizer | None:
        """None where the precision plugin has to work on `.grad`, which is right but slower."""
        engine, scaler, kind = self._engine, self._scaler, type(self.precision)
        hooks = ("unscale_gradients", "main_params")
        plain = kind is MixedPrecision or all(getattr(kind, hook) is getattr(Precision, hook) for hook in hooks)
        if engine is None or not plain or (sharded := engine.sharded(optimizer)) is None:
            return None
        if scaler is not None and id(optimizer) not in scaler._per_optimizer_states:
            grad_scaler.unscale(scaler, sharded, engine.ranks.device)
        return sharded


class _NoSync(_BackwardSyncControl):
    def no_backward_sync(self, module: nn.Module, enabled: bool) -> AbstractContextManager:
        return module.no_sync() if enabled and isinstance(module, SpeedModule) else nullcontext()

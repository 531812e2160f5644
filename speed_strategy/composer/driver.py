"""Calls the engine at Composer's events."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext
from datetime import timedelta
from functools import partial
from typing import Any

import torch
from composer.algorithms import GradientClipping
from composer.callbacks import CheckpointSaver
from composer.core import Callback, Precision
from composer.loggers import Logger
from composer.utils import dist
from torch import Tensor
from torch.nn import Parameter
from torch.optim import Optimizer

from speed_strategy._compat import tree_leaves
from speed_strategy._logging import notice
from speed_strategy.checkpoint.builder import gather_objects
from speed_strategy.composer import optimizers, refusals
from speed_strategy.composer.clipping import clipping_shards
from speed_strategy.composer.scaling import scaling_shards
from speed_strategy.composer.state import SpeedState
from speed_strategy.composer.wrapper import SpeedDataParallel
from speed_strategy.config import SpeedConfig
from speed_strategy.fusion import FusionReport, fuse_for
from speed_strategy.hosts import environment
from speed_strategy.hosts.interfaces import gloo_variables
from speed_strategy.hosts.launchers import composer_variables
from speed_strategy.memory.choosing import StageChooser
from speed_strategy.memory.workload import Workload
from speed_strategy.overrides import overriding
from speed_strategy.runtime.report import describe
from speed_strategy.zero.comm.groups import ProcessGroups
from speed_strategy.zero.engine import Engine
from speed_strategy.zero.offload.mmap_weights import PagingOut
from speed_strategy.zero.params import init

_AUTOCAST = {Precision.AMP_BF16: torch.bfloat16, Precision.AMP_FP16: torch.float16}


class SpeedDriver(Callback):
    """The last of the callbacks, which run after all algorithms: so `Speed` may stand anywhere in their list.

    An engine lives for one call of `fit`, `eval` or `predict`. In between, the model is an ordinary one.
    """

    def __init__(
        self, config: SpeedConfig, timeout: timedelta | None, algorithm_name: str, before_surgery: set[Parameter]
    ) -> None:
        self.algorithm_name = algorithm_name
        self.engine: Engine | None = None
        # An optimizer whose whole state waits off the device.
        self.state_on_host: Optimizer | None = None
        self._config, self._timeout = config, timeout
        self._before_surgery = before_surgery
        # The event that ends the engine in use.
        self._until = ""
        self._changes = ExitStack()
        self._pass = ExitStack()

    def __getstate__(self) -> dict[str, Any]:
        """A copy of the state has no engine, and so nothing to undo."""
        return vars(self) | {"engine": None, "_until": "", "_changes": ExitStack(), "_pass": ExitStack()}

    def writing_weights(self) -> AbstractContextManager:
        return PagingOut() if self._config.stage in (3, "auto") and not self.engine else nullcontext()

    # Starting and ending

    def before_load(self, state: SpeedState, logger: Logger) -> None:
        optimizers.drop(state.optimizers, self._before_surgery - set(state.model.parameters()))
        self._before_surgery = set()

    def after_load(self, state: SpeedState, logger: Logger) -> None:
        refusals.check_state(state, self._config)
        if dist.get_world_size() > 1:
            # Now and never again, as under DDP: later, each rank has batch statistics of its own.
            with closing(ProcessGroups(state.device._device, dist.get_world_size(), self._timeout_for(state))) as ranks:
                init.start(state.model, self._config, ranks, move=lambda: None, broadcast=True)
            state.forestall_ddp()
        environment.restore()

    def fit_start(self, state: SpeedState, logger: Logger) -> None:
        self._stop(state)  # If an earlier call has raised, which Composer tells no one.
        refusals.check_state(state, self._config)
        self._start(state, until="fit_end")

    def fit_end(self, state: SpeedState, logger: Logger) -> None:
        # Composer is about to do this. Closing would first put the gradients together.
        state.optimizers[0].zero_grad()
        self._stop(state)

    def eval_standalone_start(self, state: SpeedState, logger: Logger) -> None:
        self._start_if_idle(state, "eval_standalone_end")

    def eval_standalone_end(self, state: SpeedState, logger: Logger) -> None:
        self._stop_at(state, "eval_standalone_end")

    def eval_before_all(self, state: SpeedState, logger: Logger) -> None:
        """A fit's last evaluation may come after FIT_END."""
        self._start_if_idle(state, "eval_after_all")

    def eval_after_all(self, state: SpeedState, logger: Logger) -> None:
        self._stop_at(state, "eval_after_all")

    def predict_start(self, state: SpeedState, logger: Logger) -> None:
        self._start_if_idle(state, "predict_end")

    def predict_end(self, state: SpeedState, logger: Logger) -> None:
        self._stop_at(state, "predict_end")

    def close(self, state: SpeedState, logger: Logger) -> None:
        self._stop(state, failed=True)

    def _timeout_for(self, state: SpeedState) -> timedelta:
        return self._timeout or _trainer_timeout(state.device._device)

    def _start_if_idle(self, state: SpeedState, until: str) -> None:
        if self.engine is None:
            self._start(state, until)

    def _stop_at(self, state: SpeedState, event: str) -> None:
        if self._until == event:
            self._stop(state)

    # Composer starts evaluation under no_grad, where the engine could not find autograd's accumulators.
    @torch.enable_grad()
    def _start(self, state: SpeedState, until: str) -> None:
        model, device = state.bare_model, state.device._device
        config, explanation, unsent = self._config, [], False
        if config.stage == "auto":
            chooser = StageChooser(config, partial(gather_objects, dist.get_world_size()))
            config, explanation = chooser.choose(_workload(state, until == "fit_end")), chooser.explanation
            refusals.check_state(state, config)
            # Only the first rank has the values of weights in files, and only sharding would send them.
            unsent = chooser.in_files and not init.shards_weights(config, device, dist.get_world_size())
        engine = self.engine = Engine(
            model,
            config,
            device=device,
            world_size=dist.get_world_size(),
            autocast_dtype=_AUTOCAST.get(state.precision),
            timeout=self._timeout_for(state),
        )
        self._until, engine.around_closure = until, self._ending_passes
        self._changes.enter_context(environment.setting(**gloo_variables(), **composer_variables()))
        try:
            engine.start(partial(state.device.module_to_device, model), broadcast=unsent)
            fusion = fuse_for(model, config, device)
            self._changes.callback(fusion.undo)
            if isinstance(state.model, SpeedDataParallel):
                self._changes.enter_context(overriding(state.model, engine=engine))
            if until == "fit_end":
                self._prepare_to_train(state, engine)
                _announce(state, engine, fusion, explanation)
            else:
                engine.partition_for(None)
        except BaseException:
            self._stop(state, failed=True)
            raise

    def _prepare_to_train(self, state: SpeedState, engine: Engine) -> None:
        engine.partition_for(state.optimizers)
        (optimizer,), waiting, self.state_on_host = state.optimizers, self.state_on_host, None
        if waiting is not None and not engine.shards(waiting):
            waiting.load_state_dict(waiting.state_dict())  # This moves it to the parameters.
        if state.precision == Precision.AMP_FP16:
            self._changes.enter_context(scaling_shards(state.scaler, optimizer, engine))
        for algorithm in state.algorithms:
            if type(algorithm) is GradientClipping:
                self._changes.enter_context(clipping_shards(algorithm, engine))

    def _stop(self, state: SpeedState, failed: bool = False) -> None:
        engine, self.engine, self._until = self.engine, None, ""
        if engine is None:
            return
        self._abandon_pass(RuntimeError("The run has ended."))
        self._changes.close()
        self.state_on_host = next((o for o in engine.optimizers if engine.shards(o)), self.state_on_host)
        engine.close(failed)
        if not engine.may_not_fit and engine.damage is None:
            state.device.module_to_device(engine.model)

    # A micro-batch

    def before_forward(self, state: SpeedState, logger: Logger) -> None:
        assert self.engine is not None
        self._pass.enter_context(self.engine.forward())
        if isinstance(state.model, SpeedDataParallel):
            self._pass.enter_context(overriding(state.model, in_micro_batch=True))

    def before_backward(self, state: SpeedState, logger: Logger) -> None:
        assert self.engine is not None
        self._pass.close()
        losses = [loss for loss in tree_leaves(state.loss) if isinstance(loss, Tensor)]
        self._pass.enter_context(self.engine.backward(losses, getattr(state.model, "require_backward_grad_sync", True)))

    def after_backward(self, state: SpeedState, logger: Logger) -> None:
        self._pass.close()

    @contextmanager
    def _ending_passes(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self._abandon_pass(error)
            raise

    def _abandon_pass(self, error: BaseException) -> None:
        self._pass.__exit__(type(error), error, error.__traceback__)


def _trainer_timeout(device: torch.device) -> timedelta:
    """The Trainer's `dist_timeout`, which only its process group remembers."""
    if dist.get_world_size() == 1:
        return torch.distributed.default_pg_timeout
    return torch.distributed.group.WORLD._get_backend(device).options._timeout  # type: ignore[union-attr]


def _accumulates(state: SpeedState) -> bool:
    return state.device_train_microbatch_size < (getattr(state.dataloader, "batch_size", None) or 0)


def _workload(state: SpeedState, trains: bool) -> Workload:
    return Workload(
        model=state.bare_model,
        optimizers=state.optimizers if trains else None,
        device=state.device._device,
        world_size=dist.get_world_size(),
        autocast_dtype=_AUTOCAST.get(state.precision),
        accumulates=trains and _accumulates(state),
        saves=trains and any(isinstance(callback, CheckpointSaver) for callback in state.callbacks),
    )


def _announce(state: SpeedState, engine: Engine, fusion: FusionReport, choice: list[str]) -> None:
    lines = choice + describe(engine, state.precision.value, _accumulates(state))
    lines += fusion.lines()
    for line in lines:
        notice(line)

"""Calls the runtime at Composer's events."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from composer.algorithms import GradientClipping
from composer.callbacks import CheckpointSaver
from composer.core import Callback, Precision, State
from composer.loggers import Logger
from composer.utils import dist
from torch import Tensor
from torch.nn import Parameter

from speed_strategy._compat import tree_leaves
from speed_strategy._logging import notice
from speed_strategy.composer import optimizers, refusals
from speed_strategy.composer.sequence_groups import dividing_by_group
from speed_strategy.composer.state import SpeedState
from speed_strategy.composer.wrapper import SpeedDataParallel
from speed_strategy.hosts import environment
from speed_strategy.hosts.launchers import composer_variables
from speed_strategy.hosts.rendezvous import gloo_variables
from speed_strategy.overrides import overriding


class SpeedDriver(Callback):
    """The last of the callbacks, which run after all algorithms: so `Speed` may stand anywhere in their list.

    A run is one call of `fit`, `eval` or `predict`. In between, the model is an ordinary one.
    """

    def __init__(self, before_surgery: set[Parameter]) -> None:
        self._before_surgery = before_surgery
        # The event that ends the run.
        self._until = ""
        self._changes = ExitStack()
        self._training = ExitStack()
        self._evaluation = ExitStack()
        self._pass = ExitStack()

    def __getstate__(self) -> dict[str, Any]:
        """A copy of the state has no run, and so nothing to undo."""
        stacks = "_changes", "_training", "_evaluation", "_pass"
        return vars(self) | {"_until": ""} | {name: ExitStack() for name in stacks}

    # Starting and ending

    def before_load(self, state: SpeedState, logger: Logger) -> None:
        optimizers.drop(state.optimizers, self._before_surgery - set(state.model.parameters()))
        self._before_surgery = set()

    def after_load(self, state: SpeedState, logger: Logger) -> None:
        refusals.check_state(state, state.runtime.config)
        if dist.get_world_size() > 1:
            # Now and never again, as under DDP: later, each rank has batch statistics of its own.
            state.runtime.broadcast_model(state.model)
            state.forestall_ddp()
        environment.restore()

    def divide_data(self, state: State) -> None:
        """Call before anything at FIT_START reads the sampler or the epoch's length, as curricula and schedules do."""
        self._training.enter_context(dividing_by_group(state, evaluates=False))

    def fit_start(self, state: SpeedState, logger: Logger) -> None:
        self._stop(state)  # If an earlier call has raised, which Composer tells no one.
        refusals.check_state(state, state.runtime.config)
        self._start(state, until="fit_end")

    def fit_end(self, state: SpeedState, logger: Logger) -> None:
        # Composer is about to do this. Closing would first put the gradients together.
        state.optimizers[0].zero_grad()
        self._training.close()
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

    def eval_start(self, state: SpeedState, logger: Logger) -> None:
        self._evaluation.enter_context(dividing_by_group(state, evaluates=True))

    def eval_end(self, state: SpeedState, logger: Logger) -> None:
        self._evaluation.close()

    def predict_start(self, state: SpeedState, logger: Logger) -> None:
        self._start_if_idle(state, "predict_end")

    def predict_end(self, state: SpeedState, logger: Logger) -> None:
        self._stop_at(state, "predict_end")

    def close(self, state: SpeedState, logger: Logger) -> None:
        self._training.close()
        self._stop(state, failed=True)

    def _start_if_idle(self, state: SpeedState, until: str) -> None:
        if not self._until:
            self._start(state, until)

    def _stop_at(self, state: SpeedState, event: str) -> None:
        if self._until == event:
            self._stop(state)

    # Composer starts evaluation under no_grad, where the engine could not find autograd's accumulators.
    @torch.enable_grad()
    def _start(self, state: SpeedState, until: str) -> None:
        runtime, model, trains = state.runtime, state.bare_model, until == "fit_end"
        runtime.reset()
        config = runtime.choose_stage(
            model,
            state.optimizers if trains else None,
            accumulates=trains and _accumulates(state),
            saves=trains and any(isinstance(callback, CheckpointSaver) for callback in state.callbacks),
        )
        if runtime.config.stage == "auto":
            refusals.check_state(state, config)
        self._until = until
        self._changes.enter_context(environment.setting(**gloo_variables(), **composer_variables()))
        try:
            move, unsent = partial(state.device.module_to_device, model), runtime.lacks_weights(config)
            runtime.start(model, config, move, broadcast=unsent, around_closure=self._ending_passes)
            if isinstance(state.model, SpeedDataParallel):
                self._changes.enter_context(overriding(state.model, runtime=runtime))
            self._prepare_to_train(state) if trains else runtime.partition(None)
        except BaseException:
            self._stop(state, failed=True)
            raise

    def _prepare_to_train(self, state: SpeedState) -> None:
        runtime, scaler = state.runtime, state.scaler if state.precision == Precision.AMP_FP16 else None
        runtime.partition(state.optimizers, scaler)
        (optimizer,), waiting, state.optimizer_on_host = state.optimizers, state.optimizer_on_host, None
        if waiting is not None and not runtime.shards(waiting):
            waiting.load_state_dict(waiting.state_dict())  # This moves it to the parameters.
        if scaler is not None:
            self._changes.enter_context(optimizers.scaling_shards(scaler, optimizer, runtime, self._ending_passes))
        for algorithm in state.algorithms:
            if type(algorithm) is GradientClipping:
                self._changes.enter_context(optimizers.clipping_shards(algorithm, runtime))
        for line in runtime.report(_accumulates(state)):
            notice(line)

    def _stop(self, state: SpeedState, failed: bool = False) -> None:
        until, self._until = self._until, ""
        if not until:
            return
        self._abandon_pass(RuntimeError("The run has ended."))
        self._evaluation.close()
        self._changes.close()
        state.optimizer_on_host = next(filter(state.runtime.shards, state.optimizers), state.optimizer_on_host)
        if state.runtime.stop(failed):
            state.device.module_to_device(state.bare_model)

    # A micro-batch

    def before_forward(self, state: SpeedState, logger: Logger) -> None:
        self._pass.enter_context(state.runtime.forward())
        if isinstance(state.model, SpeedDataParallel):
            self._pass.enter_context(overriding(state.model, in_micro_batch=True))

    def before_backward(self, state: SpeedState, logger: Logger) -> None:
        self._pass.close()
        losses = [loss for loss in tree_leaves(state.loss) if isinstance(loss, Tensor)]
        last = getattr(state.model, "require_backward_grad_sync", True)
        self._pass.enter_context(state.runtime.backward(losses, last))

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


def _accumulates(state: SpeedState) -> bool:
    return state.device_train_microbatch_size < (getattr(state.dataloader, "batch_size", None) or 0)

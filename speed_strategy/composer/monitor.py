"""The monitor as an algorithm."""

import torch
from composer.core import Algorithm, Callback, Event, State
from composer.loggers import Logger
from composer.utils import dist

from speed_strategy.composer.sequence_groups import group_size
from speed_strategy.composer.state import SpeedState
from speed_strategy.monitor.meter import MonitorOptions
from speed_strategy.monitor.timeline import Phase

_DTYPES = {"amp_bf16": torch.bfloat16, "amp_fp16": torch.float16, "amp_fp8": torch.bfloat16}


class Monitor(MonitorOptions, Algorithm):
    """Logs tokens a second, model FLOP utilisation, peak memory, and where a step's time goes."""

    def __repr__(self) -> str:
        return "Monitor()"

    def match(self, event: Event, state: State) -> bool:
        if event == Event.BATCH_END and self._meter:
            # Before any callback can ask for the reading. `apply` would log a trace of itself at every step.
            self._enter(None)
            self._meter.end_step(int(state.timestamp.batch))
        return event == Event.BEFORE_LOAD

    def apply(self, event: Event, state: State, logger: Logger) -> None:
        state.callbacks.append(_Follower(self))


class _Follower(Callback):
    """The last callback: it sees an event once `Speed` has ended its reductions, and savers have saved."""

    def __init__(self, monitor: Monitor) -> None:
        self._monitor = monitor

    def fit_start(self, state: State, logger: Logger) -> None:
        self._monitor._start(
            logger.log_metrics,
            model=state.model,
            device=state.device.tensor_to_device(torch.empty(0)).device,
            dtype=_DTYPES.get(state.precision.value, torch.float32),
            world_size=dist.get_world_size(),
            copies=group_size(state),
        )

    def epoch_start(self, state: State, logger: Logger) -> None:
        self._monitor._enter(Phase.DATA)

    def batch_start(self, state: State, logger: Logger) -> None:
        self._monitor._enter(Phase.DATA)  # The batch has yet to be split, and moved to the device.
        if meter := self._monitor._meter:
            meter.count(state.batch)

    def before_forward(self, state: State, logger: Logger) -> None:
        self._monitor._enter(Phase.FORWARD)

    def before_backward(self, state: State, logger: Logger) -> None:
        self._monitor._enter(Phase.BACKWARD)
        if (meter := self._monitor._meter) and dist.get_world_size() > 1 and not isinstance(state, SpeedState):
            meter.expect_ddp_wait(state.loss)

    def after_backward(self, state: State, logger: Logger) -> None:
        self._monitor._enter(Phase.OPTIMIZER)

    def batch_checkpoint(self, state: State, logger: Logger) -> None:
        self._monitor._enter(Phase.DATA)

    def eval_before_all(self, state: State, logger: Logger) -> None:
        self._monitor._enter(None)

    def epoch_end(self, state: State, logger: Logger) -> None:
        self._monitor._enter(None)

    def fit_end(self, state: State, logger: Logger) -> None:
        self._monitor.read()
        self._monitor._stop()

    def close(self, state: State, logger: Logger) -> None:
        self._monitor._stop()

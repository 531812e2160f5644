"""`ShardedEMA` for Composer."""

from typing import Any

from composer.callbacks import CheckpointSaver
from composer.core import Algorithm, Event, State
from composer.loggers import Logger

from speed_strategy.composer.state import SpeedState
from speed_strategy.runtime import AVERAGE, TRAINING, Average, EMAOptions

_SAVING = (Event.BATCH_CHECKPOINT, Event.EPOCH_CHECKPOINT, Event.ITERATION_CHECKPOINT)
_AVERAGED = (Event.EVAL_START, Event.PREDICT_START, Event.FIT_END)
_TRAINED = (Event.ITERATION_START, Event.EPOCH_START, Event.BATCH_START, Event.EPOCH_END, Event.ITERATION_END)
_OTHERS = (Event.INIT, Event.AFTER_BACKWARD, Event.BATCH_END)


class ShardedEMA(EMAOptions, Algorithm):
    """Evaluates, saves and ends a fit with a moving average of the weights, of which each rank keeps its shard."""

    _average: Average | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_average": None}

    def match(self, event: Event, state: State) -> bool:
        if event in _SAVING:
            savers = (callback for callback in state.callbacks if isinstance(callback, CheckpointSaver))
            return any(saver.save_interval(state, event) for saver in savers)
        return event in (*_AVERAGED, *_TRAINED, *_OTHERS)

    def apply(self, event: Event, state: State, logger: Logger) -> None:
        if event == Event.INIT:
            if state.fsdp_config is not None or state.tp_config is not None:
                raise ValueError(
                    "ShardedEMA can't reach the weights that parallelism_config shards. Use Speed(stage=3)."
                )
            self._average = self._new_average(
                state.model, lambda: state.runtime if isinstance(state, SpeedState) else None
            )
        assert self._average is not None
        if event in _TRAINED:
            self._average.put_in_model(TRAINING)
        elif event in (*_AVERAGED, *_SAVING):
            self._average.put_in_model(AVERAGE)
        elif event == Event.AFTER_BACKWARD and self._average.count:
            self._average.admit()
        elif event == Event.BATCH_END and self._is_due(int(state.timestamp.batch) - 1):
            self._average.update(self.decay)

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | ({} if self._average is None else self._average.state_dict())

    def load_state_dict(self, state: dict[str, Any]) -> None:
        assert self._average is not None
        self._average.load_state_dict(state)

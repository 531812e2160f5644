"""`LossPruning` for Composer."""

from contextlib import ExitStack
from typing import Any

from composer.algorithms import CutMix, MixUp, SelectiveBackprop
from composer.core import Event, State, TimeUnit
from composer.loggers import Logger
from composer.models import ComposerModel
from composer.utils import dist

from speed_strategy.composer.data_algorithms import DataAlgorithm
from speed_strategy.data.pruning.options import LossPruningOptions, require_whole_samples
from speed_strategy.data.pruning.table import LossTable
from speed_strategy.data.pruning.weighting import WeightedBatch
from speed_strategy.overrides import overriding

_EVENTS = (
    Event.INIT,
    Event.FIT_START,
    Event.BEFORE_TRAIN_BATCH,
    Event.BEFORE_FORWARD,
    Event.BEFORE_LOSS,
    Event.AFTER_BACKWARD,
    Event.AFTER_TRAIN_BATCH,
    Event.BATCH_END,
)


class LossPruning(LossPruningOptions, DataAlgorithm):
    """Leaves out some of the samples that are already learnt, and weights the rest."""

    _state: Any = None
    _batch: WeightedBatch | None = None

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_state": None, "_batch": None}

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | self.table.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.load_losses(state)

    def match(self, event: Event, state: State) -> bool:
        return event in _EVENTS or super().match(event, state)

    def apply(self, event: Event, state: State, logger: Logger) -> None:
        if event == Event.INIT:
            _refuse_mixing(state)
            self.forget()
            self._state = state
        elif event == Event.FIT_START and not int(state.timestamp.batch):
            # As after fit(reset_time=True). Another algorithm may have attached the loader already.
            self.table = LossTable(len(self.table))
        if super().match(event, state):
            super().apply(event, state, logger)
        if event == Event.BEFORE_TRAIN_BATCH:
            require_whole_samples(self.feed)
            self._batch = self._weighted_batch(self.feed, is_cut=True)
        elif event == Event.BATCH_END:
            # No event tells all ranks that a checkpoint is coming, and one rank alone may call `state_dict`.
            # Composer has just waited for the device and the other ranks itself.
            self.table.merge(dist.get_world_size())
        elif self._batch:
            self._follow(self._batch, event, state)

    def _follow(self, batch: WeightedBatch, event: Event, state: State) -> None:
        if event == Event.BEFORE_FORWARD:
            _with_batch_in_hand(state.model, "forward", batch)
        elif event == Event.BEFORE_LOSS:
            model = next(module for module in state.model.modules() if isinstance(module, ComposerModel))
            _with_batch_in_hand(model, "loss", batch, weighs=state.batch)
        elif event == Event.AFTER_BACKWARD:
            batch.end_micro_batch()
        elif event == Event.AFTER_TRAIN_BATCH:
            self._batch = None
            batch.end()

    def _world_size(self) -> int:
        return dist.get_world_size()

    def _max_epochs(self) -> int | None:
        duration = self._state.max_duration
        return duration.value if duration.unit == TimeUnit.EPOCH else None

    def _share_done(self, steps: int) -> float:
        state = self._state
        if state.max_duration.unit == TimeUnit.EPOCH:
            # Composer counts only whole epochs.
            return steps / (state.max_duration.value * int(state.dataloader_len))
        return float(state.get_elapsed_duration())


def _with_batch_in_hand(owner: Any, name: str, batch: WeightedBatch, weighs: Any = None) -> None:
    """For the method's next call. A pair of events wouldn't do, since an algorithm doesn't hear of an exception."""
    method, undo = getattr(owner, name), ExitStack()

    def call(*args: Any, **kwargs: Any) -> Any:
        undo.close()
        with batch.in_hand():
            result = method(*args, **kwargs)
        return result if weighs is None else batch.weigh(result, weighs)

    undo.enter_context(overriding(owner, **{name: call}))


def _refuse_mixing(state: State) -> None:
    for algorithm in state.algorithms:
        if isinstance(algorithm, CutMix | MixUp | SelectiveBackprop):
            raise ValueError(
                f"LossPruning needs each sample's own loss, but {type(algorithm).__name__} mixes or drops the samples "
                "of a batch. Keep one of them."
            )

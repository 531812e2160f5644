"""`Packing` for Composer."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from composer.core import Callback, Event, State, get_precision_context
from composer.loggers import Logger
from composer.models import ComposerModel
from composer.utils import dist, ensure_tuple

from speed_strategy.composer._compat import around_micro_batches
from speed_strategy.composer.data_algorithms import DataAlgorithm
from speed_strategy.data.batches import sequences
from speed_strategy.data.packing.options import Packer, PackingOptions
from speed_strategy.sequence_parallel import running_whole

_EVENTS = (Event.FIT_START, Event.BEFORE_TRAIN_BATCH, Event.FIT_END)


class _CloseWithTrainer(Callback):
    """An algorithm doesn't hear of a fit that fails, but a callback hears of the Trainer's end."""

    def __init__(self, packer: Packer) -> None:
        self._packer = packer

    def close(self, state: State, logger: Logger) -> None:
        self._packer.close()


class Packing(PackingOptions, DataAlgorithm):
    """Puts several whole samples in each row, and keeps them apart."""

    _next_row = 0

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_packer": None}

    def match(self, event: Event, state: State) -> bool:
        return event in _EVENTS or super().match(event, state)

    def apply(self, event: Event, state: State, logger: Logger) -> None:
        if super().match(event, state):
            super().apply(event, state, logger)
        if event in (Event.FIT_START, Event.FIT_END):
            self._close_packer()
            state.callbacks[:] = [each for each in state.callbacks if not isinstance(each, _CloseWithTrainer)]
        if event == Event.FIT_START:
            model = next(module for module in state.model.modules() if isinstance(module, ComposerModel))
            device = state.device.tensor_to_device(torch.empty(0)).device
            self._packer = Packer(
                self.row_length, model, partial(_loss_of, state, model), device, dist.get_world_size()
            )
            state.callbacks.append(_CloseWithTrainer(self._packer))
            self._packer.changes.enter_context(around_micro_batches(partial(self._with_rows, self._packer, state)))
        elif event == Event.BEFORE_TRAIN_BATCH:
            self._next_row = 0

    def _with_rows(self, packer: Packer, state: State, train: Callable[..., Any], *args: Any) -> Any:
        """Events would leave the rows in hand after a failure, and whatever then ran would be taken to be packed."""
        first, tokens = self._next_row, sequences(state.batch)
        self._next_row += 0 if tokens is None else len(tokens)
        packer.take_up(slice(first, self._next_row))
        try:
            losses = train(*args)
            packer.check_loss()
        except BaseException:
            packer.close()
            raise
        packer.put_down()
        return losses


def _loss_of(state: State, model: ComposerModel, batch: Any) -> Any:
    batch = state.device.batch_to_device(batch)
    with running_whole(), get_precision_context(state.precision, state.precision_config):
        loss = model.loss(model(batch), batch)
    if isinstance(loss, Mapping) and "total" in loss:
        return loss["total"]
    return sum(part.mean() for part in ensure_tuple(loss))

"""`TokenDropping` for Composer."""

import torch
from composer.core import Algorithm, Callback, Event, State
from composer.loggers import Logger
from composer.utils import dist

from speed_strategy.composer.sequence_groups import group_size
from speed_strategy.data.token_dropping import TokenDropper, TokenDroppingOptions, require_whole_sequences

_EVENTS = (
    Event.FIT_START,
    Event.BEFORE_TRAIN_BATCH,
    Event.BEFORE_FORWARD,
    Event.BATCH_END,
    Event.EVAL_START,
    Event.PREDICT_START,
    Event.FIT_END,
)


class _DetachOnClose(Callback):
    """An algorithm doesn't hear of a fit that fails, but a callback hears of the Trainer's end."""

    def __init__(self, dropper: TokenDropper) -> None:
        # Not the dropper itself, which may serve another Trainer by the time this one is collected.
        self._layers = list(dropper.layers)

    def close(self, state: State, logger: Logger) -> None:
        for layer in self._layers:
            layer.remove()


class TokenDropping(TokenDroppingOptions, Algorithm):
    """In training, shows the middle blocks of a transformer only some of each sequence's tokens."""

    def match(self, event: Event, state: State) -> bool:
        return event in _EVENTS

    def apply(self, event: Event, state: State, logger: Logger) -> None:
        if event == Event.FIT_START:
            require_whole_sequences(group_size(state))
            if not int(state.timestamp.batch):
                # A new Trainer, or fit(reset_time=True).
                self._dropper.resume(0)
            device = state.device.tensor_to_device(torch.empty(0)).device
            copies = state.tp_config.tensor_parallel_degree if state.tp_config else 1
            self._dropper.attach(state.model, device, dist.get_global_rank() // copies, copies)
            state.callbacks.append(_DetachOnClose(self._dropper))
        elif event == Event.BEFORE_TRAIN_BATCH:
            # Composer starts a batch again when it runs out of memory.
            self._dropper.restart_step()
        elif event == Event.BEFORE_FORWARD:
            self._dropper.begin_micro_batch(int(state.timestamp.batch) + 1)
        elif event == Event.BATCH_END:
            self._dropper.pause()
            logger.log_metrics({name: int(value) for name, value in self._dropper.end_step().items()})
        elif event == Event.FIT_END:
            self._dropper.detach()
            state.callbacks[:] = [callback for callback in state.callbacks if not isinstance(callback, _DetachOnClose)]
        else:
            self._dropper.pause()

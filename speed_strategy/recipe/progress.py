"""Progress as plain lines, which read the same on a terminal and in a log file."""

import time
from datetime import timedelta

import torch

from speed_strategy.recipe.training_data import TrainingData

_LINES_PER_RUN = 15
_MOST_STEPS_PER_LINE = 20


class Progress:
    """Loss and speed, over the steps since the line before.

    The clock runs in training steps only: validating and saving don't lower the speed.
    """

    def __init__(self, max_steps: int, data: TrainingData, prints: bool) -> None:
        self._max_steps, self._data, self._prints = max_steps, data, prints
        self._line_start = self._seconds = 0.0
        self._line_step = self._tokens = 0

    @property
    def tokens_per_second(self) -> float:
        return _rate(self._tokens, self._seconds)

    def start_epoch(self, step: int) -> None:
        self._line_start, self._line_step = time.perf_counter(), step

    def is_due(self, step: int, ends_epoch: bool) -> bool:
        interval = min(max(self._max_steps // _LINES_PER_RUN, 1), _MOST_STEPS_PER_LINE)
        return not self._tokens or step % interval == 0 or ends_epoch

    def print_loss(self, step: int, loss: float, lr: float, device: torch.device) -> None:
        """All ranks must call this."""
        tokens = self._data.settle_tokens(device)
        now = time.perf_counter()
        seconds = now - self._line_start
        speed = _rate(tokens, seconds)
        left = timedelta(seconds=round((self._max_steps - step) * seconds / (step - self._line_step)))
        self._seconds += seconds
        self._tokens += tokens
        self._line_step, self._line_start = step, now
        parts = [f"loss {loss:6.3f}", f"lr {lr:.2e}", *self._data.describe(step), f"{speed:9,.0f} tokens/s"]
        self._print(step, "  ".join([*parts, f"{left} left"]))

    def print_perplexity(self, step: int, perplexity: float) -> None:
        self._print(step, f"validation perplexity {perplexity:.2f}")

    def _print(self, step: int, text: str) -> None:
        if self._prints:
            print(f"step {step:>{len(str(self._max_steps))}}/{self._max_steps}  {text}", flush=True)


def _rate(tokens: int, seconds: float) -> float:
    # A coarse clock may not have moved.
    return tokens / max(seconds, 1e-9)

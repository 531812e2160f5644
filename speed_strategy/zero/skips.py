"""Reports steps that were skipped for non-finite gradients, and ends a run that no longer gets anywhere."""

from collections import deque
from itertools import takewhile

import torch
from torch import Tensor
from torch.optim import Optimizer

from speed_strategy.zero.notices import notice


class SkipMonitor:
    """A GPU's verdict is read in a later step, once it has arrived, so that no step waits for it."""

    def __init__(self, limit: int) -> None:
        self.total = 0
        self._limit = limit
        self._steps = 0
        self._streaks: dict[Optimizer, int] = {}
        self._pending: deque[tuple[Optimizer, Tensor, torch.cuda.Event]] = deque()

    def record(self, optimizer: Optimizer, skipped: Tensor) -> None:
        if skipped.is_cuda:
            on_host = torch.empty((), dtype=skipped.dtype, device="cpu", pin_memory=True)
            on_host.copy_(skipped, non_blocking=True)
            self._pending.append((optimizer, on_host, torch.cuda.current_stream(skipped.device).record_event()))
        else:
            self._count(optimizer, bool(skipped))

    def arrived(self) -> int:
        """How many verdicts can be read without waiting."""
        return len([*takewhile(lambda verdict: verdict[2].query(), self._pending)])

    def read(self, count: int) -> None:
        """Give all ranks the same count, so that they stop at the same step."""
        for optimizer, skipped, _ in [self._pending.popleft() for _ in range(count)]:
            self._count(optimizer, bool(skipped))

    def flush(self) -> None:
        for _, _, copied in self._pending:
            copied.synchronize()
        self.read(len(self._pending))

    def _count(self, optimizer: Optimizer, skipped: bool) -> None:
        self._steps += 1
        streak = self._streaks[optimizer] = self._streaks.get(optimizer, 0) + 1 if skipped else 0
        if not streak:
            return
        self.total += 1
        if streak >= self._limit:
            raise FloatingPointError(
                f"The gradients were not finite in {streak} optimizer steps in a row, so training has stopped. The "
                "weights are those of the last good step. Look for NaN in the data or the loss, or lower the "
                "learning rate; max_skipped_steps sets this limit. If TorchScript or a C++ extension reads weights, "
                'pass param_dtype="fp32" and a stage below 3.'
            )
        notice(f"skipped optimizer step {self._steps}, whose gradients were not finite ({self.total} skipped so far).")

"""Reports steps that were skipped for non-finite gradients, and ends a run that no longer gets anywhere."""

import torch
from torch import Tensor
from torch.optim import Optimizer

from speed_strategy.zero.notices import notice


class SkipMonitor:
    """A GPU's verdict is read one step late, when it has long arrived, so that no step waits for it."""

    def __init__(self, limit: int) -> None:
        self.total = 0
        self._limit = limit
        self._steps = 0
        self._streaks: dict[Optimizer, int] = {}
        self._pending: tuple[Optimizer, Tensor, torch.cuda.Event | None] | None = None

    def record(self, optimizer: Optimizer, skipped: Tensor) -> None:
        self.flush()
        if skipped.is_cuda:
            on_host = torch.empty((), dtype=skipped.dtype, device="cpu", pin_memory=True)
            on_host.copy_(skipped, non_blocking=True)
            self._pending = optimizer, on_host, torch.cuda.current_stream(skipped.device).record_event()
        else:
            self._pending = optimizer, skipped, None
            self.flush()

    def flush(self) -> None:
        if self._pending is None:
            return
        (optimizer, skipped, copied), self._pending = self._pending, None
        if copied is not None:
            copied.synchronize()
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

"""Reports steps that were skipped for non-finite gradients, and stops a run that skips too many."""

from collections import defaultdict, deque
from dataclasses import dataclass, field
from itertools import takewhile

import torch
from torch import Tensor
from torch.optim import Optimizer

from speed_strategy._logging import notice
from speed_strategy.zero.comm.streams import current_stream

# Skips count towards the limit within a window of this many times `limit` steps.
_WINDOW = 4
_ADVICE = (
    "The weights are those of the last good step. Look for NaN in the data or the loss, or lower the learning rate; "
    "max_skipped_steps sets this limit."
)


@dataclass
class _History:
    """One optimizer's steps. A loss scaler skips some by design, as under DDP, so its skips count only in a row."""

    steps: int = 0
    streak: int = 0
    skipped: int = 0
    recent: deque[int] = field(default_factory=deque)


class SkipMonitor:
    """Counts skipped steps. A GPU's flag is read in a later step, once it has arrived, so that no step waits for it."""

    def __init__(self, limit: int) -> None:
        self.total = 0
        self._limit = limit
        self._steps = 0
        self._histories: dict[Optimizer, _History] = defaultdict(_History)
        self._pending: deque[tuple[Optimizer, Tensor, torch.cuda.Event, bool]] = deque()

    def record(self, optimizer: Optimizer, skipped: Tensor, scaled: bool = False) -> None:
        if skipped.is_cuda:
            on_host = torch.empty((), dtype=skipped.dtype, device="cpu", pin_memory=True)
            on_host.copy_(skipped, non_blocking=True)
            copied = current_stream(skipped.device).record_event()
            self._pending.append((optimizer, on_host, copied, scaled))
        else:
            self._count(optimizer, bool(skipped), scaled)

    def arrived(self) -> int:
        """How many flags can be read without waiting."""
        return len([*takewhile(lambda verdict: verdict[2].query(), self._pending)])

    def read(self, count: int) -> None:
        """Read this many flags. Give all ranks the same count, so that they stop at the same step."""
        for optimizer, skipped, _, scaled in [self._pending.popleft() for _ in range(count)]:
            self._count(optimizer, bool(skipped), scaled)

    def flush(self) -> None:
        for _, _, copied, _ in self._pending:
            copied.synchronize()
        self.read(len(self._pending))

    def finish(self) -> None:
        """A run may be too short to reach the limit, and still have learnt next to nothing."""
        self.flush()
        for history in self._histories.values():
            if 2 * history.skipped > history.steps and 10 * history.skipped >= self._limit:
                raise _stopped(f"{history.skipped} of this run's {history.steps} optimizer steps")

    def _count(self, optimizer: Optimizer, skipped: bool, scaled: bool) -> None:
        history = self._histories[optimizer]
        self._steps += 1
        history.steps += 1
        history.streak = history.streak + 1 if skipped else 0
        if not skipped:
            return
        self.total += 1
        if history.streak >= self._limit:
            raise _stopped(f"{history.streak} optimizer steps in a row")
        if not scaled:
            history.skipped += 1
            history.recent.append(history.steps)
            while history.steps - history.recent[0] >= _WINDOW * self._limit:
                history.recent.popleft()
            if len(history.recent) >= self._limit:
                raise _stopped(f"{self._limit} of the last {history.steps - history.recent[0] + 1} optimizer steps")
        notice(f"skipped optimizer step {self._steps}, whose gradients were not finite ({self.total} skipped so far).")


def _stopped(steps: str) -> FloatingPointError:
    return FloatingPointError(f"The gradients were not finite in {steps}, so training has stopped. {_ADVICE}")

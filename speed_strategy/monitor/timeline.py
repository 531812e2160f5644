"""Splits time into phases: the host's time on the CPU, and the compute stream's on a GPU."""

import time
from collections import deque
from enum import Enum
from typing import Any

import torch


class Phase(Enum):
    DATA = "data"
    FORWARD = "forward"
    BACKWARD = "backward"
    COMMUNICATION = "communication"
    OPTIMIZER = "optimizer"


class HostEvent:
    """A CUDA event's interface, for work that is done when the call returns."""

    def __init__(self) -> None:
        self._time = time.perf_counter()

    def query(self) -> bool:
        return True

    def synchronize(self) -> None:
        pass

    def elapsed_time(self, later: "HostEvent") -> float:
        return 1000 * (later._time - self._time)


class Clock:
    def __init__(self, device: torch.device) -> None:
        # Always time the compute stream, whichever is current later: a side stream's waits don't delay the step.
        self._stream = torch.cuda.current_stream(device) if device.type == "cuda" else None

    def now(self) -> Any:
        if self._stream is None:
            return HostEvent()
        return self._stream.record_event(torch.cuda.Event(enable_timing=True))


class Timeline:
    """Each mark ends one phase and begins another. Time in the phase None isn't counted."""

    def __init__(self) -> None:
        self.seconds = {phase.value: 0.0 for phase in Phase}
        self._marks: deque[tuple[Phase | None, Any]] = deque()

    def mark(self, phase: Phase | None, event: Any) -> None:
        self._marks.append((phase, event))

    def void_since_batch(self) -> None:
        """Discard the time since the last batch ended."""
        for index in reversed(range(len(self._marks))):
            if self._marks[index][0] not in (None, Phase.DATA, Phase.COMMUNICATION):
                break
            self._marks[index] = None, self._marks[index][1]

    def add_up(self) -> None:
        """Add the phases that the device has finished to `seconds`. This never waits for the device."""
        while len(self._marks) > 1 and self._marks[1][1].query():
            phase, start = self._marks.popleft()
            if phase is not None:
                self.seconds[phase.value] += start.elapsed_time(self._marks[0][1]) / 1000

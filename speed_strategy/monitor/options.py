"""The monitor's arguments and results, which are the same under both trainers."""

import math
from collections.abc import Callable
from typing import Any

from torch import Tensor

from speed_strategy.monitor.meter import Meter
from speed_strategy.monitor.reading import Reading
from speed_strategy.monitor.timeline import Phase


class MonitorOptions:
    """The base class of both trainers' monitors.

    Args:
        every_n_steps: The steps that a reading covers. With None, only `read` and the end of a fit take one.
        count_tokens: Gives the tokens in one of this rank's batches, as a number or a tensor.
        flops_per_token: Of the forward and backward pass, in place of the estimate.
        peak_flops: What one rank's device can do in a second, in place of the listed or measured figure.

    Attributes:
        latest: The last reading that has come in.
    """

    def __init__(
        self,
        *,
        every_n_steps: int | None = 20,
        count_tokens: Callable[[Any], int | Tensor] | None = None,
        flops_per_token: float | None = None,
        peak_flops: float | None = None,
    ) -> None:
        super().__init__()
        if every_n_steps is not None and not (type(every_n_steps) is int and every_n_steps >= 1):
            raise ValueError(f"every_n_steps must be a whole number from 1, or None, but is {every_n_steps!r}.")
        if count_tokens is not None and not callable(count_tokens):
            raise TypeError(f"count_tokens must be a function of a batch, but is {count_tokens!r}.")
        for name, value in (("flops_per_token", flops_per_token), ("peak_flops", peak_flops)):
            if value is not None and not (isinstance(value, int | float) and 0 < value < math.inf):
                raise ValueError(f"{name} must be a number above 0, or None, but is {value!r}.")
        self._options: dict[str, Any] = {
            "every_n_steps": every_n_steps,
            "count_tokens": count_tokens,
            "flops_per_token": flops_per_token,
            "peak_flops": peak_flops,
        }
        self._meter: Meter | None = None
        self.latest: Reading | None = None

    def read(self) -> Reading | None:
        """End the current reading, wait for the device, and return it. All ranks must call this."""
        if self._meter is not None:
            self._meter.read()
        return self.latest

    def _start(self, log: Callable[[dict[str, float], int], None], **run: Any) -> None:
        def report(reading: Reading) -> None:
            self.latest = reading
            log({f"speed/{name}": value for name, value in reading.metrics().items()}, reading.step)

        self._stop()
        self._meter = Meter(report=report, **run, **self._options)

    def _enter(self, phase: Phase | None) -> None:
        if self._meter is not None:
            self._meter.enter(phase)

    def _stop(self) -> None:
        if self._meter is not None:
            self._meter.close()
        self._meter = None

    def __getstate__(self) -> dict[str, Any]:
        """A DataLoader's workers may be sent the trainer."""
        return vars(self) | {"_meter": None}

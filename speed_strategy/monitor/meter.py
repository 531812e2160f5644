"""Follows a fit's steps and makes readings of them, without making the host wait for the device."""

import math
import sys
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import psutil
import torch
import torch.distributed as dist
from torch import Tensor, nn

from speed_strategy._compat import execution_engine, tree_leaves
from speed_strategy.data import batches
from speed_strategy.monitor.flops import ModelFlops, device_peak
from speed_strategy.monitor.reading import Reading
from speed_strategy.monitor.timeline import Clock, Phase, Timeline
from speed_strategy.zero import profiling


@dataclass
class _Interval:
    """The steps that one reading covers."""

    timeline: Timeline = field(default_factory=Timeline)
    last_step: int = 0
    steps: int = 0
    tokens: int | Tensor = 0
    # Their ratio is the length of the sequence that the average position is in.
    positions: int = 0
    squared_lengths: int = 0


class Meter:
    def __init__(
        self,
        *,
        model: nn.Module,
        device: torch.device,
        dtype: torch.dtype,
        world_size: int,
        report: Callable[[Reading], None],
        every_n_steps: int | None,
        count_tokens: Callable[[Any], int | Tensor] | None,
        flops_per_token: float | None,
        peak_flops: float | None,
        copies: int = 1,
    ) -> None:
        """`copies` ranks take each batch."""
        self._copies = copies
        self._model, self._device, self._world_size, self._report = model, device, world_size, report
        self._every_n_steps, self._count_tokens = every_n_steps, count_tokens or _count_tokens
        self._flops_per_token, self._peak_flops = flops_per_token, peak_flops or device_peak(device, dtype)
        self._model_flops: ModelFlops | None = None
        self._clock = Clock(device)
        self._phase: Phase | None = None
        self._interval = _Interval()
        # Intervals that have ended on the host, each with all ranks' figures and the event that marks their arrival.
        self._ended: deque[tuple[_Interval, Tensor, Any]] = deque()
        self._observing = ExitStack()
        self._observing.enter_context(profiling.observing(self._waiting))

    def close(self) -> None:
        self._observing.close()

    def enter(self, phase: Phase | None) -> None:
        """Start timing a phase. None stops the clock, for work that is not part of a step."""
        if phase is not self._phase:
            self._phase = phase
            self._interval.timeline.mark(phase, self._clock.now())

    def stop_since_batch(self) -> None:
        """Stop the clock as of the last batch's end, for work that turns out not to be part of a step."""
        self._interval.timeline.void_since_batch()
        self.enter(None)

    @contextmanager
    def _waiting(self) -> Iterator[None]:
        before = self._phase
        self.enter(before and Phase.COMMUNICATION)
        try:
            yield
        finally:
            self.enter(before)

    def expect_ddp_wait(self, loss: Any) -> None:
        """DDP waits for its reductions in a callback at the end of backward. One that is queued earlier runs first."""

        def queue(_: Tensor) -> None:
            execution_engine.queue_callback(lambda: self.enter(self._phase and Phase.COMMUNICATION))

        for leaf in tree_leaves(loss):
            if isinstance(leaf, Tensor) and leaf.grad_fn is not None:
                leaf.register_hook(queue)

    def count(self, batch: Any) -> None:
        interval = self._interval
        interval.tokens = interval.tokens + self._count_tokens(batch)
        if (ids := _token_ids(batch)) is not None:
            interval.positions += ids.shape[0] * ids.shape[1]
            interval.squared_lengths += ids.shape[0] * ids.shape[1] ** 2

    def end_step(self, step: int) -> None:
        """All ranks must call this, with the number of steps that are now done."""
        self._interval.last_step = step
        self._interval.steps += 1
        self._interval.timeline.add_up()
        if self._every_n_steps and step % self._every_n_steps == 0:
            self._end_interval()
        self._report_finished()

    def read(self) -> None:
        if self._interval.steps:
            self._end_interval()
        if self._ended:
            self._ended[-1][2].synchronize()
        self._report_finished()

    def _end_interval(self) -> None:
        interval, phase = self._interval, self._phase
        self.enter(None)
        # A row for each rank. `fill_` takes a number without a copy from the host, which would wait.
        figures = torch.zeros(self._world_size, 3, dtype=torch.int64, device=self._device)
        own = figures[dist.get_rank() if self._world_size > 1 else 0]
        for column, value in enumerate((interval.tokens, peak_memory(self._device), int(self._peak_flops or 0))):
            own[column].fill_(value)
        if self._world_size > 1:
            dist.all_reduce(figures)
        self._ended.append((interval, figures.to("cpu", non_blocking=self._device.type == "cuda"), self._clock.now()))
        self._interval = _Interval()
        self.enter(phase)

    def _report_finished(self) -> None:
        while self._ended and self._ended[0][2].query():
            interval, figures, _ = self._ended.popleft()
            interval.timeline.add_up()
            tokens, memory, peaks = figures.T.tolist()
            self._model_flops = self._model_flops or ModelFlops(self._model)
            length = interval.squared_lengths / max(interval.positions, 1)
            reading = Reading(
                step=interval.last_step,
                steps=interval.steps,
                tokens=sum(tokens) // self._copies,
                seconds=interval.timeline.seconds,
                peak_memory=max(memory),
                flops_per_token=self._flops_per_token or self._model_flops.per_token(length),
                peak_flops=sum(peaks) if all(peaks) else None,
            )
            self._report(reading)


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


def peak_memory(device: torch.device) -> int:
    """In bytes: what torch has allocated on a GPU, or else the process's resident memory."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    import resource  # Windows lacks it.

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def _token_ids(batch: Any) -> Tensor | None:
    found = batches.sequences(batch)
    return found if found is not None and found.ndim == 2 and not found.is_floating_point() else None


def _count_tokens(batch: Any) -> int | Tensor:
    """A count on the device stays there. In a batch without token ids, each sample is one token."""
    if (ids := _token_ids(batch)) is not None:
        mask = batches.padding_mask(batch, ids)
        return ids.numel() if mask is None else mask.sum()
    return next((len(value) for _, value in batches.entries(batch) if isinstance(value, Tensor) and value.ndim), 0)

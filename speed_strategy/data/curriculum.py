"""Draws only samples that are easy enough for the step."""

import bisect
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from speed_strategy.data.analysis import checksum
from speed_strategy.data.order import (
    Analysis,
    Cursor,
    Draw,
    Samples,
    checked_analysis,
    count_at_percentile,
    shuffle_keys,
)
from speed_strategy.data.schedule import Schedule, ScheduleLike, checked_count

# Consecutive admitted samples: the number of their pass over the data, their shuffle keys and their ids.
Run = tuple[int, np.ndarray, np.ndarray]


class CurriculumOptions:
    def __init__(
        self,
        analysis: Analysis,
        *,
        by_percentile: Mapping[str, ScheduleLike] | None = None,
        by_value: Mapping[str, ScheduleLike] | None = None,
        seed: int = 0,
    ) -> None:
        """A sample is admitted if it is within the limit of every metric.

        Args:
            analysis: The analyzer's folder, or a dict from each metric's name to its values.
            by_percentile: For each metric, the percentage of the samples to admit, lowest values first.
            by_value: For each metric, the highest value to admit.
            seed: Decides the order.
        """
        self.analysis = checked_analysis(analysis)
        self.by_percentile = _schedules("by_percentile", by_percentile)
        self.by_value = _schedules("by_value", by_value)
        self.seed = checked_count("seed", seed, least=0)
        if not self.by_percentile and not self.by_value:
            raise ValueError("Curriculum has no metric. Give by_percentile or by_value, as {metric name: schedule}.")
        if both := self.by_percentile.keys() & self.by_value.keys():
            raise ValueError(f"Metric {min(both)!r} is in both by_percentile and by_value. Keep one.")
        for name, schedule in self.by_percentile.items():
            _check_percentile(name, highest := max(schedule.values or [schedule.end or 0]))
            if 0 < highest <= 1:
                warnings.warn(
                    f"The percentile of {name!r} only goes up to {highest}, so {100 - highest:g}% of the samples will "
                    "never be trained on. Percentiles run from 0 to 100.",
                    stacklevel=2,
                )

    def difficulties(self, step: int) -> dict[str, float]:
        return {name: schedule(step) for name, schedule in (self.by_percentile | self.by_value).items()}


def _schedules(option: str, given: Any) -> dict[str, Schedule]:
    given = {} if given is None else given
    if not isinstance(given, Mapping) or not all(isinstance(s, Mapping) or callable(s) for s in given.values()):
        raise TypeError(
            f"{option} must be a dict from a metric's name to its schedule, such as "
            f"{{'seqlen': {{'start': 10, 'end': 100, 'steps': 1000}}}}, but is {given!r}."
        )
    return {name: Schedule.of(schedule) for name, schedule in given.items()}


def _check_percentile(name: str, percentile: float) -> None:
    if percentile > 100:
        raise ValueError(f"The percentile of {name!r} goes up to {percentile}, past 100. Did you mean by_value?")


class _Ranking:
    """One metric's samples from easy to hard, so that a difficulty admits the first so many."""

    def __init__(self, name: str, values: np.ndarray, by_percentile: bool) -> None:
        self.name, self.values, self.by_percentile = name, values, by_percentile
        # The files' own order would split ties in a way that depends on who wrote them.
        dtype = np.min_scalar_type(len(values))
        self.order = np.argsort(values, kind="stable").astype(dtype)
        self.places = np.empty_like(self.order)
        self.places[self.order] = np.arange(len(values), dtype=dtype)

    def count(self, difficulty: float) -> int:
        if not self.by_percentile:
            return bisect.bisect_right(self.order, difficulty, key=lambda sample: self.values[sample].item())
        _check_percentile(self.name, difficulty)
        return count_at_percentile(difficulty, len(self.order))


class CurriculumOrder:
    """Goes through shuffled passes over the whole dataset, and skips what is too hard when its turn comes.

    So no sample repeats within a pass, and one that a step newly admits can be drawn in that very step.
    """

    def __init__(
        self,
        options: CurriculumOptions,
        samples: Samples,
        batch_size: int,
        keys: Callable[..., np.ndarray] = shuffle_keys,
    ) -> None:
        """`keys(ids, seed, lap)` gives each sample a distinct number, by which that pass is sorted."""
        self._options, self._batch_size, self._keys_of = options, batch_size, keys
        self._rankings = [
            _Ranking(name, samples.values(options.analysis, name), name in options.by_percentile)
            for name in options.by_percentile | options.by_value
        ]
        self.identity = f"curriculum of {len(self._rankings[0].order)} samples, seed {options.seed}"
        self.checksum = sum(checksum(ranking.order) for ranking in self._rankings)
        # Only candidates are shuffled: the samples within `_bounds`, which are never below the step's counts.
        self._bounds = self._counts_before = [0] * len(self._rankings)
        self._lap = -1
        self._ids = self._keys = np.empty(0, np.uint64)
        # A table can empty the pool long after the start, which is better learnt now.
        schedules = (options.by_percentile | options.by_value).values()
        for step in sorted({1, *(last + 1 for schedule in schedules for last in schedule.until or ())}):
            if not len(self._within(self._counts(step))):
                raise self._empty_pool(step)

    def draw(self, cursor: Cursor, step: int, num_batches: int) -> Draw:
        wanted, runs = num_batches * self._batch_size, []
        stream = self.admitted(cursor, step)
        while wanted > 0:
            runs.append(next(stream))
            wanted -= len(runs[-1][2])
        ids, cursor = take(runs, num_batches * self._batch_size)
        return Draw(np.split(ids, num_batches), cursor)

    def admitted(self, cursor: Cursor, step: int) -> Iterator[Run]:
        """The samples that `step` admits, from `cursor` on, without end."""
        counts = self._counts(step)
        lap, offset = cursor
        while True:
            self._shuffle(lap, counts)
            start, size, found = int(self._keys.searchsorted(np.uint64(offset))), 256, False
            while start < len(self._ids):
                keys, ids = self._keys[start : start + size], self._ids[start : start + size]
                if (easy := self._admits(ids, counts)).any():
                    found = True
                    yield lap, keys[easy], ids[easy]
                start, size = start + size, 2 * size
            if not found and not offset:
                raise self._empty_pool(step)
            lap, offset = lap + 1, 0

    def _counts(self, step: int) -> list[int]:
        difficulties = self._options.difficulties(step)
        return [ranking.count(difficulties[ranking.name]) for ranking in self._rankings]

    def _admits(self, ids: np.ndarray, counts: list[int]) -> np.ndarray:
        checks = [ranking.places[ids] < count for ranking, count in zip(self._rankings, counts, strict=True)]
        return np.logical_and.reduce(checks)

    def _within(self, counts: list[int]) -> np.ndarray:
        tightest = counts.index(min(counts))
        ids = self._rankings[tightest].order[: counts[tightest]]
        return ids[self._admits(ids, counts)]

    def _shuffle(self, lap: int, counts: list[int]) -> None:
        if lap == self._lap and all(count <= bound for count, bound in zip(counts, self._bounds, strict=True)):
            return
        # A pool that grows gets room to double, or each step would sort it anew.
        room = 1 if counts == self._counts_before else 2
        bounds = [min(room * count, len(self._rankings[0].order)) for count in counts]
        ids = self._ids if bounds == self._bounds else self._within(bounds)
        keys = self._keys_of(ids, self._options.seed, lap)
        order = keys.argsort()
        self._ids, self._keys = ids[order], keys[order]
        self._lap, self._bounds, self._counts_before = lap, bounds, counts

    def _empty_pool(self, step: int) -> ValueError:
        difficulties = self._options.difficulties(step)
        limits = [
            f"{ranking.name!r} up to percentile {difficulties[ranking.name]} admits {count:,}"
            if ranking.by_percentile
            else f"{ranking.name!r} up to {difficulties[ranking.name]} admits {count:,} "
            f"(its lowest value is {ranking.values[ranking.order[0]]})"
            for ranking, count in zip(self._rankings, self._counts(step), strict=True)
        ]
        overlap = ", and no sample is in all of these" if all(self._counts(step)) else ""
        return ValueError(
            f"The curriculum's pool is empty at step {step}: {'; '.join(limits)}{overlap}. Raise the difficulty there."
        )


def take(runs: list[Run], count: int) -> tuple[np.ndarray, Cursor]:
    """The first `count` samples of `runs`, and the position after them."""
    ids = np.concatenate([ids for _, _, ids in runs])[:count].astype(np.int64)
    for lap, keys, _ in runs:
        if count <= len(keys):
            return ids, Cursor(lap, int(keys[count - 1]) + 1)
        count -= len(keys)
    raise AssertionError("The runs are too short.")

"""Keeps or weights samples by their metrics."""

import math
from collections.abc import Callable, Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np

from speed_strategy.data.fingerprint import to_numpy
from speed_strategy.data.order import Analysis, Samples, checked_analysis, count_at_percentile, shuffle_keys
from speed_strategy.data.schedule import checked_count

Limits = float | Sequence[float | None]
Weight = float | Callable[[np.ndarray], Any]

# Of the samples that it is drawn from. A longer pass is a mistake, and its ids might not fit in memory.
_MOST_GROWTH = 100


class SelectOptions:
    def __init__(
        self,
        analysis: Analysis,
        *,
        by_value: Mapping[str, Limits] | None = None,
        by_percentile: Mapping[str, Limits] | None = None,
        weights: Mapping[str, Weight] | None = None,
        seed: int = 0,
    ) -> None:
        """A sample is kept if it is within all the limits. Each is the highest to keep, or `[lowest, highest]`.

        Args:
            analysis: The analyzer's folder, or a dict from each metric's name to its values.
            by_value: For each metric, the limits of its value.
            by_percentile: For each metric, the limits as percentages of the dataset, lowest values first.
            weights: For each metric, a function of its values, or a power to raise them to. The product is how often
                a sample comes in a pass, on average.
            seed: Decides the order, and which samples a pass has where their weights aren't whole.
        """
        self.analysis, self.seed = checked_analysis(analysis), checked_count("seed", seed, least=0)
        self.by_value = _ranges("by_value", by_value, -math.inf, math.inf)
        self.by_percentile = _ranges("by_percentile", by_percentile, 0, 100)
        self.weights = dict(_by_metric("weights", weights))
        for name, weight in self.weights.items():
            if not callable(weight) and not (_is_number(weight) and math.isfinite(weight)):
                raise TypeError(f"The weight of {name!r} must be a power or a function of its values, not {weight!r}.")
        if not (self.by_value or self.by_percentile or self.weights):
            raise ValueError("Select has no metric. Give by_value, by_percentile or weights, as {metric name: ...}.")

    @property
    def metrics(self) -> list[str]:
        return list(self.by_value | self.by_percentile | self.weights)

    def frequencies(self, samples: Samples) -> np.ndarray:
        """How often each sample comes in a pass, on average. Without `weights`, whether it does."""
        kept = np.ones(len(samples), bool)
        for name, (low, high) in self.by_value.items():
            values = samples.values(self.analysis, name)
            kept &= (low <= values) & (values <= high)
        for name, limits in self.by_percentile.items():
            ids = np.arange(len(samples))
            # Equal values fall on either side at random, since a dataset's own order is often by source or class.
            order = np.lexsort([shuffle_keys(ids, self.seed), samples.values(self.analysis, name)])
            start, end = (count_at_percentile(limit, len(ids)) for limit in limits)
            kept[order[:start]] = kept[order[end:]] = False
        if not self.weights or not kept.any():
            return kept
        frequencies, places = kept.astype(np.float64), np.flatnonzero(kept)
        for name, weight in self.weights.items():
            frequencies[places] *= _weights(name, weight, samples.at(places), self.analysis)
        if (growth := frequencies.mean()) > _MOST_GROWTH:
            raise ValueError(
                f"Select's weights would make a pass {growth:,.0f} times as long as the data, and the limit is "
                f"{_MOST_GROWTH}. A weight is how often a sample comes in a pass, so scale them down in a function."
            )
        return frequencies

    def draw(self, frequencies: np.ndarray, number: int, fixed_total: bool = True) -> np.ndarray:
        """The places of pass `number`'s samples. A frequency is rounded up or down at random, and so may the total."""
        if frequencies.dtype == bool or not (total := frequencies.sum()):
            return np.flatnonzero(frequencies)
        rng = np.random.default_rng([self.seed, number])
        counts = frequencies.astype(np.int64)
        # Systematic sampling: evenly spaced points along the fractions, which lie end to end in a random order.
        order = rng.permutation(len(counts))
        ends = (frequencies - counts)[order].cumsum()
        size = max(round(total), 1) if fixed_total else int(total + rng.random())
        if extra := size - int(counts.sum()):
            points = (np.arange(extra) + rng.random()) * (ends[-1] / extra)
            np.add.at(counts, order[ends.searchsorted(points, "right")], 1)
        return np.repeat(np.arange(len(counts)), counts)


def _weights(name: str, weight: Weight, samples: Samples, analysis: Analysis) -> np.ndarray:
    values = samples.values(analysis, name).astype(np.float64)
    with np.errstate(all="ignore"):
        weights = to_numpy(weight(values)) if callable(weight) else values**weight
    if weights.shape != values.shape or weights.dtype.kind not in "biuf":
        raise ValueError(
            f"Select's function for {name!r} gets an array of {len(values):,} values and must return a number for "
            f"each, but returned {weights.dtype}{list(weights.shape)}."
        )
    if len(bad := np.flatnonzero(~np.isfinite(weights) | (weights < 0))):
        raise ValueError(
            f"Select gives {samples.name(bad[0])} the weight {weights[bad[0]]}, since its {name!r} is "
            f"{values[bad[0]]:g}. Give a function whose results are finite and not negative, or leave such samples out."
        )
    return weights


def _by_metric(option: str, given: Any) -> Mapping[str, Any]:
    if not isinstance(given, Mapping | None):
        raise TypeError(f"{option} must be a dict with a metric's name as each key, but is {given!r}.")
    return given or {}


def _is_number(value: Any) -> bool:
    return isinstance(value, Real) and not math.isnan(value)


def _ranges(option: str, given: Any, least: float, most: float) -> dict[str, tuple[float, float]]:
    ranges = {}
    for name, limits in _by_metric(option, given).items():
        pair = list(limits) if isinstance(limits, Sequence) and not isinstance(limits, str) else [None, limits]
        if len(pair) != 2 or pair == [None, None] or not all(end is None or _is_number(end) for end in pair):
            raise TypeError(f"{option} for {name!r} must be the highest to keep, or [lowest, highest], not {limits!r}.")
        low, high = least if pair[0] is None else pair[0], most if pair[1] is None else pair[1]
        if not least <= low <= high <= most:
            bounds = ", from 0 to 100" * (least == 0)
            raise ValueError(f"{option} for {name!r} is {limits!r}. Give the lowest and then the highest{bounds}.")
        ranges[name] = low, high
    return ranges

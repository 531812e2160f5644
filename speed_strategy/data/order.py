"""What every order of samples is made from: metric values, shuffling, and a position to go on from."""

import copy
import math
import os
from collections.abc import Mapping
from fractions import Fraction
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import DataLoader, Subset

from speed_strategy.config import unknown_name_message
from speed_strategy.data.analysis import Metric, open_metric, require_finite
from speed_strategy.data.fingerprint import is_made_of_arrays, to_numpy
from speed_strategy.data.loaders import call_in_worker

Analysis = str | os.PathLike[str] | Mapping[str, Any]


class Cursor(NamedTuple):
    """A position in an endless series of shuffled passes, or laps. It is the same at any world size and batch size."""

    lap: int = 0
    offset: int = 0


class Draw(NamedTuple):
    """One optimizer step's micro-batches of sample ids, for all ranks, and the position after them."""

    batches: list[np.ndarray]
    cursor: Cursor


def mix(values: np.ndarray) -> np.ndarray:
    """SplitMix64's output function, which is one-to-one, and after which each bit depends on all."""
    values = (values ^ values >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ values >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return values ^ values >> np.uint64(31)


def shuffle_keys(ids: np.ndarray, *entropy: int) -> np.ndarray:
    """A distinct random number for each id. Sorting by them shuffles any subset as it would lie in the whole set."""
    keys = ids.astype(np.uint64)
    for salt in np.random.SeedSequence(entropy).generate_state(2, np.uint64):
        keys = mix(keys + salt)
    return keys


def count_at_percentile(percentile: float, total: int) -> int:
    # As a binary float, 0.1 is a little more than it says, and would count one sample more.
    return max(0, math.ceil(Fraction(str(percentile)) * total / 100))


def checked_analysis(analysis: Any) -> Analysis:
    if not isinstance(analysis, str | os.PathLike | Mapping):
        raise TypeError(
            f"analysis must be the analyzer's folder, or a dict from each metric's name to its values, but is of type "
            f"{type(analysis).__name__}."
        )
    return analysis


class Samples:
    """A dataset's samples, or some of them, each at a place. A metric is opened and checked only once for all."""

    def __init__(self, data: Any) -> None:
        self._data = data
        self._ids: np.ndarray | None = None
        self._opened: dict[tuple[int, str], np.ndarray] = {}

    def __len__(self) -> int:
        if self._ids is not None:
            return len(self._ids)
        dataset: Any = self._data.dataset if isinstance(self._data, DataLoader) else self._data
        return len(dataset)

    def at(self, places: np.ndarray) -> "Samples":
        some = copy.copy(self)
        some._ids = self.ids(places)
        return some

    def ids(self, places: Any) -> Any:
        """The indices in the dataset."""
        return places if self._ids is None else self._ids[places]

    def name(self, place: Any) -> str:
        return f"sample {self.ids(place)}"

    def values(self, analysis: Analysis, name: str) -> np.ndarray:
        if (key := (id(analysis), name)) not in self._opened:
            self._opened[key] = self._all_values(analysis, name)
        return self._opened[key] if self._ids is None else self._opened[key][self._ids]

    def _all_values(self, analysis: Analysis, name: str) -> np.ndarray:
        return metric_values(analysis, name, self._data)


def metric_values(analysis: Analysis, name: str, data: Any) -> np.ndarray:
    """The metric's value for each sample of a dataset or DataLoader, which may have a `Subset` of what was analysed."""
    dataset = data.dataset if isinstance(data, DataLoader) else data
    metric = None if isinstance(analysis, Mapping) else open_metric(analysis, name)
    values = metric.values if metric else given_values(analysis, name)
    levels, find = _levels(dataset), partial(_analysed_level, metric, name, len(values))
    has_workers = isinstance(data, DataLoader) and data.num_workers > 0
    if has_workers and metric and metric.fingerprint and not is_made_of_arrays(levels[-1]):
        analysed = call_in_worker(data, find)
    else:
        analysed = find(dataset)
    for subset in reversed(levels[:analysed]):
        values = values[np.asarray(subset.indices, np.int64)]
    return values


def _levels(dataset: Any) -> list[Any]:
    """The dataset, what it is a `Subset` of, and so on."""
    return [dataset, *_levels(dataset.dataset)] if isinstance(dataset, Subset) else [dataset]


def _analysed_level(metric: Metric | None, name: str, count: int, dataset: Any) -> int:
    *subsets, base = _levels(dataset)
    fingerprint = metric and metric.fingerprint
    for level, subset in enumerate(subsets):
        # A Subset of full length was itself analysed, unless the fingerprint says otherwise.
        if len(subset) == count and not (fingerprint and fingerprint.difference(subset)):
            return level
    if metric:
        metric.check(base)
    elif len(base) != count:
        raise ValueError(
            f"Metric {name!r} is of a different dataset: it has {count:,} values, and this dataset has "
            f"{len(base):,} samples."
        )
    return len(subsets)


def given_values(analysis: Any, name: str) -> np.ndarray:
    if name not in analysis:
        raise ValueError(unknown_name_message("metric", name, analysis))
    if callable(analysis[name]):
        raise ValueError(
            f"Metric {name!r} is a function, which is for an IterableDataset. For a dataset with indices, give its "
            "values, or the folder of a DataAnalyzer."
        )
    values = to_numpy(analysis[name])
    if values.ndim != 1 or values.dtype.kind not in "biuf":
        raise ValueError(f"Metric {name!r} needs one number a sample, but is {values.dtype}{list(values.shape)}.")
    require_finite(values, name)
    return values

"""What every order of samples is made from: metric values, shuffling, and a position to go on from."""

import os
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import Subset

from speed_strategy.config import unknown_name_message
from speed_strategy.data.analysis import open_metric, require_finite
from speed_strategy.data.fingerprint import to_numpy

Analysis = str | os.PathLike[str] | Mapping[str, Any]


class Cursor(NamedTuple):
    """A position in an endless series of shuffled passes. It means the same at any world size and batch size."""

    lap: int = 0
    offset: int = 0


class Draw(NamedTuple):
    """One optimizer step's micro-batches of sample ids, for all ranks, and the position after them."""

    batches: list[np.ndarray]
    cursor: Cursor


def shuffle_keys(ids: np.ndarray, *entropy: int) -> np.ndarray:
    """A distinct random number for each id. Sorting by them shuffles any subset as it would lie in the whole set."""
    keys = ids.astype(np.uint64)
    for salt in np.random.SeedSequence(entropy).generate_state(2, np.uint64):
        # SplitMix64's output function, which is one-to-one.
        keys += salt
        for shift, factor in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1):
            keys ^= keys >> np.uint64(shift)
            keys *= np.uint64(factor)
    return keys


def checked_analysis(analysis: Any) -> Analysis:
    if not isinstance(analysis, str | os.PathLike | Mapping):
        raise TypeError(
            f"analysis must be the analyzer's folder, or a dict from each metric's name to its values, but is of type "
            f"{type(analysis).__name__}."
        )
    return analysis


def metric_values(analysis: Analysis, name: str, dataset: Any) -> np.ndarray:
    """The metric's value for each sample of `dataset`, which may be a `Subset` of the one that was analysed."""
    metric = None if isinstance(analysis, Mapping) else open_metric(analysis, name)
    values = metric.values if metric else _given_values(analysis, name)
    fingerprint, subsets = metric and metric.fingerprint, []
    while isinstance(dataset, Subset):
        # A Subset of full length was itself analysed, unless the fingerprint says otherwise.
        if len(dataset) == len(values) and not (fingerprint and fingerprint.difference(dataset)):
            break
        subsets.append(np.asarray(dataset.indices, np.int64))
        dataset = dataset.dataset
    if metric:
        metric.check(dataset)
    elif len(dataset) != len(values):
        raise ValueError(
            f"Metric {name!r} is of a different dataset: it has {len(values):,} values, and this dataset has "
            f"{len(dataset):,} samples."
        )
    for indices in reversed(subsets):
        values = values[indices]
    return values


def _given_values(analysis: Any, name: str) -> np.ndarray:
    if name not in analysis:
        raise ValueError(unknown_name_message("metric", name, analysis))
    values = to_numpy(analysis[name])
    if values.ndim != 1 or values.dtype.kind not in "biuf":
        raise ValueError(f"Metric {name!r} needs one number a sample, but is {values.dtype}{list(values.shape)}.")
    require_finite(values, name)
    return values

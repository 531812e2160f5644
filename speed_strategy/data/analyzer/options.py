"""Checks the analyzer's arguments, and turns DeepSpeed's parallel lists into one description for each metric."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np
import torch
from torch.utils.data import IterableDataset

from speed_strategy.config import unknown_name_message
from speed_strategy.data.analysis import metric_folder, require_finite
from speed_strategy.data.fingerprint import to_numpy
from speed_strategy.data.metrics import BUILT_IN, TokenCounts, TokenMetric

PER_SAMPLE = "single_value_per_sample"
ACCUMULATED = "accumulate_value_over_samples"


@dataclass(frozen=True, kw_only=True)
class MetricSpec:
    """`integer` is whether the user declared an integer dtype."""

    name: str
    function: Callable[[Any], Any]
    accumulates: bool
    integer: bool

    def checked(self, returned: Any, start: int, stop: int) -> np.ndarray:
        """What the function returned for samples `start` to `stop`, as a new flat array of int64 or float64."""
        result = to_numpy(returned)
        where = f"for samples {start} to {stop - 1}"
        if result.dtype.kind not in "biuf":
            raise ValueError(f"Metric {self.name!r} must return numbers, but returned {returned!r:.60} {where}.")
        if self.integer and result.dtype.kind == "f":
            raise ValueError(f"Metric {self.name!r} returned {result.dtype}, but metric_dtypes says it is an integer.")
        if result.dtype == np.uint64 and result.max(initial=0) >= 2**63:
            raise ValueError(f"Metric {self.name!r} is {result.max()} {where}, beyond int64. Return floats.")
        if not self.accumulates:
            if result.size != stop - start or result.shape[:1] not in ((), (result.size,)):
                raise ValueError(
                    f"Metric {self.name!r} must return one value for each sample, but returned shape "
                    f"{list(result.shape)} {where}. To sum arrays, use the type 'accumulate_value_over_samples'."
                )
            require_finite(result.reshape(-1), self.name, start)
        elif result.dtype.kind == "f" and not np.isfinite(result).all():
            fault = "NaN" if np.isnan(result).any() else "infinite"
            raise ValueError(f"Metric {self.name!r} is {fault} {where}. Make it finite, or take those samples out.")
        return result.astype(np.float64 if result.dtype.kind == "f" else np.int64).reshape(-1)


def read_metric_lists(
    names: Sequence[str], functions: Sequence[Any], types: Sequence[str], dtypes: Sequence[Any]
) -> list[MetricSpec]:
    """All but `names` may be empty."""
    if isinstance(names, str) or not names:
        raise ValueError(f"metric_names must be a list of at least one name, such as ['seqlen'], but is {names!r}.")
    columns = []
    for key, given in {"metric_functions": functions, "metric_types": types, "metric_dtypes": dtypes}.items():
        if not isinstance(given, list | tuple) or len(given) not in (0, len(names)):
            raise ValueError(f"{key} must be a list with an entry for each of {list(names)}, but is {given!r}.")
        columns.append(given or [None] * len(names))
    specs = [_spec(*row) for row in zip(names, *columns, strict=True)]
    # Many file systems ignore case.
    if len({name.casefold() for name in names}) < len(names):
        raise ValueError(f"Two of {list(names)} would share a folder. Give each metric a name of its own.")
    return specs


def count_samples(dataset: Any, what: str = "dataset") -> int:
    if isinstance(dataset, IterableDataset | str) or not (
        hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
    ):
        raise TypeError(
            f"The analyzer finds samples by position, but was given a {type(dataset).__name__}. "
            "Give it a dataset with __len__ and __getitem__."
        )
    if isinstance(dataset, Mapping) and len(dataset) and 0 not in dataset:
        raise TypeError(
            f"The analyzer finds samples by position, but was given a {type(dataset).__name__} with keys such as "
            f"{next(iter(dataset))!r}. Give it one of the entries, or a dataset with a dict for each sample."
        )
    if not len(dataset):
        raise ValueError(f"The {what} is empty, so there is nothing to analyse.")
    return len(dataset)


def require_integer(key: str, value: Any, least: int, below: int | None = None) -> None:
    if not isinstance(value, Integral) or int(value) < least or (below is not None and int(value) >= below):
        limit = "" if below is None else f" to {below - 1}"
        raise ValueError(f"{key} must be a whole number from {least}{limit}, but is {value!r}.")


def _spec(name: str, function: Any, kind: str | None, dtype: Any) -> MetricSpec:
    metric_folder(".", name)
    if function is None:
        if name not in BUILT_IN:
            unknown = unknown_name_message("built-in metric", name, BUILT_IN)
            raise ValueError(f"{unknown} Any other needs an entry in metric_functions, such as ModelLoss(model).")
        function = BUILT_IN[name]()
    if not callable(function) or isinstance(function, type):
        raise TypeError(f"The function of metric {name!r} must take a batch, but is {function!r}.")
    natural = ACCUMULATED if isinstance(function, TokenCounts) else PER_SAMPLE
    if kind not in (None, PER_SAMPLE, ACCUMULATED):
        raise ValueError(unknown_name_message("metric type", str(kind), [PER_SAMPLE, ACCUMULATED]))
    if isinstance(function, TokenMetric) and kind not in (None, natural):
        raise ValueError(f"Metric {name!r} is a {type(function).__name__}, whose type is {natural!r}, not {kind!r}.")
    if isinstance(dtype, torch.dtype):
        integer = not dtype.is_floating_point
    else:
        integer = dtype is not None and np.dtype(dtype).kind in "biu"
    return MetricSpec(name=name, function=function, accumulates=(kind or natural) == ACCUMULATED, integer=integer)

"""One metric's partial results: checked batch by batch, stored shard by shard, and joined at the end."""

import os
import shutil
import zipfile
from collections.abc import Iterable
from dataclasses import dataclass
from functools import reduce
from pathlib import Path
from typing import Any

import numpy as np

from speed_strategy.data.analysis import require_finite
from speed_strategy.data.analyzer.options import MetricSpec
from speed_strategy.data.fingerprint import to_numpy
from speed_strategy.data.metrics import TokenCounts

ShardArrays = dict[str, np.ndarray]


@dataclass(frozen=True, kw_only=True)
class MetricJob(MetricSpec):
    """The computation of one metric. Here a shard is a range of consecutive samples, whose result is one file.

    Attributes:
        source: A hash of what the result depends on, as far as that is known.
        folder: Where its shards are.
    """

    source: str
    folder: Path

    def evaluate(self, batch: Any, start: int, stop: int) -> np.ndarray:
        """The result for samples `start` to `stop`, as a new flat array of int64 or float64."""
        returned = self.function(batch)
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

    def join(self, results: Iterable[np.ndarray]) -> np.ndarray:
        return reduce(self._add, results) if self.accumulates else np.concatenate(list(results))

    def save(self, number: int, shard: ShardArrays) -> None:
        """Write atomically, so that a shard's file exists only once it is complete."""
        self.folder.mkdir(parents=True, exist_ok=True)
        partial = self.folder / f"{number}.{os.getpid()}.partial"
        with open(partial, "wb") as file:
            np.savez(file, **shard)  # type: ignore[arg-type]
        partial.replace(self._path(number))

    def load(self, number: int) -> ShardArrays | None:
        """None if it is missing, or damaged, as a power cut may leave it."""
        try:
            with open(self._path(number), "rb") as file, np.load(file) as arrays:
                return dict(arrays)
        except (FileNotFoundError, EOFError, ValueError, zipfile.BadZipFile):
            return None

    def discard(self, numbers: Iterable[int]) -> None:
        for number in numbers:
            self._path(number).unlink(missing_ok=True)

    def clean_up(self) -> None:
        """Remove these shards, and what earlier runs of other settings left when they were killed."""
        for pattern in ("unfinished-*", "shards-*"):
            for leftover in self.folder.parent.glob(pattern):
                shutil.rmtree(leftover, ignore_errors=True)

    def _path(self, number: int) -> Path:
        return self.folder / f"{number}.npz"

    def _add(self, total: np.ndarray, more: np.ndarray) -> np.ndarray:
        if len(total) != len(more):
            if not isinstance(self.function, TokenCounts):
                raise ValueError(
                    f"Metric {self.name!r} is summed over batches, so it must return arrays of one size, "
                    f"but returned {len(total)} elements and then {len(more)}."
                )
            size = max(len(total), len(more))
            total, more = (np.pad(counts, (0, size - len(counts))) for counts in (total, more))
        with np.errstate(over="ignore"):
            result = total + more
        # An integer sum has wrapped if its sign is that of neither term.
        overflowed = np.isinf(result) if result.dtype.kind == "f" else (total ^ result) & (more ^ result) < 0
        if overflowed.any():
            raise ValueError(f"The sum of metric {self.name!r} overflows {result.dtype}. Scale the metric down.")
        return result

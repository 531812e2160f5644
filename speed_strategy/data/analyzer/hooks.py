"""An analysis with DeepSpeed's hooks. Each replaces one step, so the other steps keep DeepSpeed's state and files."""

import csv
from array import array
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import torch

from speed_strategy.data.analysis import StrPath, metric_folder, open_rows, replacing_results, write_metric, write_total
from speed_strategy.data.analyzer.batches import Batches, ids_in
from speed_strategy.data.analyzer.options import ACCUMULATED, PER_SAMPLE, MetricSpec, read_metric_lists
from speed_strategy.data.analyzer.workers import Advance
from speed_strategy.data.fingerprint import Fingerprint, to_numpy
from speed_strategy.data.rows import IndexedDataset, write_rows

Hook = Callable[..., Any] | None
Results = list[dict[str, Any]]
_MOST_IDS_HELD = 100


@dataclass(kw_only=True)
class HookedAnalysis:
    """A part is the range of samples of one worker's thread. Its state is the user's, so it can't be resumed."""

    batches: Batches
    batch_size: int
    num_workers: int
    num_threads: int
    save_path: StrPath
    ids: np.ndarray | None
    names: Sequence[str]
    functions: Sequence[Any]
    types: Sequence[str]
    dtypes: Sequence[Any]
    init: Hook
    update: Hook
    finalize: Hook
    reduce: Hook

    def __post_init__(self) -> None:
        for key, given, needed in (
            ("metric_functions", self.functions, not self.update),
            ("metric_types", self.types, not (self.init and self.update and self.finalize and self.reduce)),
            ("metric_dtypes", self.dtypes, not self.init),
        ):
            if needed and (len(given) != len(self.names) or any(entry is None for entry in given)):
                raise ValueError(
                    f"With custom_map_* or custom_reduce, {key} needs an entry for each of {self.names!r}, as it does "
                    "in DeepSpeed. Analyse built-in metrics with another DataAnalyzer that has no hooks."
                )
        self._specs: list[MetricSpec] = []
        if not self.update:
            self._specs = read_metric_lists(self.names, self.functions, self.types, self.dtypes)

    def part(self, worker: int, thread: int) -> range:
        start, stop = np.linspace(0, len(self.batches.dataset), self.num_workers + 1, dtype=int)[worker : worker + 2]
        return range(*np.linspace(start, stop, self.num_threads + 1, dtype=int)[thread : thread + 2])

    def map_part(self, worker: int, thread: int, source: str, advance: Advance) -> None:
        stamp = self._stamp(worker, thread)
        stamp.parent.mkdir(parents=True, exist_ok=True)
        stamp.write_text("unfinished", encoding="utf-8")
        if self.init:
            results = self.init(thread, self.names, self.types, self.dtypes, self.save_path, worker)
        else:
            results = self._init(worker, thread)
        part = self.part(worker, thread)
        for start in part[:: self.batch_size]:
            stop = min(start + self.batch_size, part.stop)
            batch = self.batches.collated(start, stop)
            if self.update:
                self.update(batch, self.types, self.dtypes, self.functions, results, start)
            else:
                self._update(batch, results, start, stop)
            advance(stop - start)
        (self.finalize or _finalize)(self.types, self.dtypes, results)
        stamp.write_text(source, encoding="utf-8")

    def reduce_parts(self, fingerprint: Fingerprint, source: str, num_threads_reduce: int) -> None:
        parts = [each for each in product(range(self.num_workers), range(self.num_threads)) if self.part(*each)]
        for each in parts:
            # With no stamp, the files may be from DeepSpeed's own run_map.
            if (stamp := self._stamp(*each)).exists() and stamp.read_text(encoding="utf-8") != source:
                raise _unfinished(*each, "has not finished with this dataset")
        if self.reduce:
            counts = self.num_workers, self.num_threads, num_threads_reduce
            with replacing_results(self.save_path):
                self.reduce(self.batches.dataset, self.names, self.types, self.save_path, *counts)
            return
        for name, kind in zip(self.names, self.types, strict=True):
            if kind == PER_SAMPLE:
                values, ids = map(np.concatenate, zip(*(self._read_part(name, *each) for each in parts), strict=True))
                write_metric(self.save_path, name, values, ids=ids, fingerprint=fingerprint)
            elif kind == ACCUMULATED:
                totals = (self._rows(name, *each, "metric_value")[0].numpy() for each in parts)
                write_total(self.save_path, name, np.asarray(sum(totals)))

    def _stamp(self, worker: int, thread: int) -> Path:
        return Path(self.save_path, ".mapped", f"worker{worker}_thread{thread}")

    def _prefix(self, name: str, worker: int, thread: int) -> Path:
        return metric_folder(self.save_path, name) / f"worker{worker}_thread{thread}" / name

    def _init(self, worker: int, thread: int) -> Results:
        results: Results = []
        for name, kind, dtype in zip(self.names, self.types, self.dtypes, strict=True):
            prefix = self._prefix(name, worker, thread)
            prefix.parent.mkdir(parents=True, exist_ok=True)
            # The lists of ids are appended to.
            for path in prefix.parent.glob("*_metric_to_sample_*.csv"):
                path.unlink()
            if kind == PER_SAMPLE:
                result = {
                    "sample_to_metric_fname": f"{prefix}_sample_to_metric",
                    "sample_to_metric_builder": _Builder(dtype),
                    "metric_to_sample_fname": f"{prefix}_metric_to_sample",
                    "metric_to_sample_dict": defaultdict(list),
                }
                results.append(result)
            elif kind == ACCUMULATED:
                results.append({"metric_value": None, "metric_value_fname": f"{prefix}_metric_value"})
        return results

    def _update(self, batch: Any, results: Results, start: int, stop: int) -> None:
        ids = ids_in(batch, stop - start)
        if ids is None:
            ids = np.arange(start, stop) if self.ids is None else self.ids[start:stop]
        for spec, result in zip(self._specs, results, strict=False):
            returned = spec.function(batch)
            values = spec.checked(returned, start, stop)
            if spec.accumulates:
                total, more = result["metric_value"], torch.from_numpy(values).view(to_numpy(returned).shape)
                result["metric_value"] = more if total is None else total + more
                continue
            for row, value, sample in zip(torch.from_numpy(values), values.tolist(), ids.tolist(), strict=True):
                result["sample_to_metric_builder"].add_item(row.reshape(1))
                result["metric_to_sample_dict"][value].append(sample)
            _write_ids(result, set(values.tolist()), _MOST_IDS_HELD)

    def _rows(self, name: str, worker: int, thread: int, suffix: str) -> IndexedDataset:
        try:
            return open_rows(Path(f"{self._prefix(name, worker, thread)}_{suffix}"))
        except FileNotFoundError as error:
            raise _unfinished(worker, thread, f"has left no {suffix} file for {name!r}") from error

    def _read_part(self, name: str, worker: int, thread: int) -> tuple[np.ndarray, np.ndarray]:
        """The value and the id at each position."""
        values, count = self._rows(name, worker, thread, "sample_to_metric").flat.copy(), len(self.part(worker, thread))
        if len(values) != count:
            raise _unfinished(worker, thread, f"has left {len(values):,} values of {name!r} for {count:,} samples")
        listed = array("q")
        for value, expected in zip(*np.unique(values, return_counts=True), strict=True):
            path = Path(f"{self._prefix(name, worker, thread)}_metric_to_sample_{value}.csv")
            text = path.read_text(encoding="utf-8") if path.exists() else ""
            if len(cells := text.replace(",", " ").split()) != expected:
                raise _unfinished(worker, thread, f"has left {len(cells):,} ids in {path} for {expected:,} samples")
            listed.extend(map(int, cells))
        ids = np.empty(count, np.int64)
        ids[np.argsort(values, kind="stable")] = listed
        return values, ids


class _Builder:
    """Has the methods that hooks call on DeepSpeed's MMapIndexedDatasetBuilder."""

    def __init__(self, dtype: Any) -> None:
        dtype = to_numpy(torch.empty(0, dtype=dtype)).dtype if isinstance(dtype, torch.dtype) else np.dtype(dtype)
        self._dtype = np.dtype({"f": "<f8", "b": "u1"}.get(dtype.kind, dtype))
        self._content, self._lengths = bytearray(), array("i")

    def add_item(self, item: Any) -> None:
        row = to_numpy(item)
        stored = row.astype(self._dtype)
        if not np.array_equal(stored, row):
            raise ValueError(f"A metric has the value {row}, which {self._dtype} can't hold. Change metric_dtypes.")
        self._content += stored.tobytes()
        self._lengths.append(row.size)

    add_item_numpy = add_item

    def add_items(self, items: Iterable[Any]) -> None:
        for item in items:
            self.add_item(item)

    def end_document(self) -> None:
        """Nothing reads an analysis by document."""

    def finalize(self, index_file: StrPath) -> None:
        flat = np.frombuffer(self._content, self._dtype)
        write_rows(str(index_file).removesuffix(".idx"), flat, np.asarray(self._lengths))


def _finalize(types: Sequence[str], dtypes: Sequence[Any], results: Results) -> None:
    for number, kind in enumerate(types):
        if kind == PER_SAMPLE:
            result = results[number]
            builder, prefix = result["sample_to_metric_builder"], result["sample_to_metric_fname"]
            _write_ids(result, list(result["metric_to_sample_dict"]), 0)
        elif kind == ACCUMULATED and (total := results[number]["metric_value"]) is not None:
            builder, prefix = _Builder(dtypes[number] if dtypes else total.dtype), results[number]["metric_value_fname"]
            builder.add_item(total)
        else:
            continue
        builder.end_document()
        builder.finalize(f"{prefix}.idx")


def _write_ids(result: dict[str, Any], values: Iterable[Any], most_held: int) -> None:
    held = result["metric_to_sample_dict"]
    for value in values:
        if len(held[value]) > most_held:
            with open(f"{result['metric_to_sample_fname']}_{value}.csv", "a", encoding="utf-8", newline="") as file:
                csv.writer(file).writerow(held[value])
            held[value] = []


def _unfinished(worker: int, thread: int, fault: str) -> RuntimeError:
    return RuntimeError(
        f"Thread {thread} of worker {worker} {fault}. Each must finish run_map with the same dataset, num_workers and "
        "num_threads. Unless there is a custom_reduce, the map's hooks must write the files that DeepSpeed's steps do."
    )

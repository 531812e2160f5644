"""The analyzer's pass over the data: each metric's results are checked by batch, stored by shard and then joined."""

import os
import shutil
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import reduce
from pathlib import Path
from typing import Any

import numpy as np

from speed_strategy.data.analyzer.batches import Batches, ids_in
from speed_strategy.data.analyzer.options import MetricSpec
from speed_strategy.data.analyzer.workers import Advance
from speed_strategy.data.duplicates.minhash import PIECE_TOKENS, Sketch
from speed_strategy.data.metrics import Comparison, Similarity, TokenCounts, Tokens

ShardArrays = dict[str, np.ndarray]
_FEWEST_SHARDS = 64
_LARGEST_SHARD = 1 << 16
_SKETCH = "sketch"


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
        """A comparison's values are known only in the reduce. Until then, its results are the samples' digests."""
        returned = self.function.digests(batch) if isinstance(self.function, Comparison) else self.function(batch)
        return self.checked(returned, start, stop)

    def join(self, results: Iterable[np.ndarray]) -> np.ndarray:
        return reduce(self._add, results) if self.accumulates else np.concatenate(list(results))

    @contextmanager
    def writing(self, number: int) -> Iterator["_ShardWriter"]:
        """Write atomically, so that a shard's file exists only once it is complete."""
        self.folder.mkdir(parents=True, exist_ok=True)
        partial = self.folder / f"{number}.{os.getpid()}.partial"
        try:
            with zipfile.ZipFile(partial, "w") as archive:
                yield _ShardWriter(self, archive)
            partial.replace(self._path(number))
        finally:
            partial.unlink(missing_ok=True)

    def load(self, number: int) -> ShardArrays | None:
        """All but the sketches. None if the shard is missing, or damaged, as a power cut may leave it."""
        try:
            with open(self._path(number), "rb") as file, np.load(file) as arrays:
                kept = {name: arrays[name] for name in arrays if not name.startswith(_SKETCH)}
                return kept if len(kept) == len(arrays) or arrays.zip.testzip() is None else None
        except (FileNotFoundError, EOFError, ValueError, zipfile.BadZipFile):
            return None

    def sketches(self, numbers: Iterable[int]) -> Iterator[Sketch]:
        for number in numbers:
            with np.load(self._path(number)) as arrays:
                for piece in range(sum(name.startswith(_SKETCH) for name in arrays) // len(Sketch._fields)):
                    yield Sketch(*(arrays[f"{_SKETCH}-{piece}-{field}"] for field in Sketch._fields))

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


class _ShardWriter:
    """Values wait for the shard's end. Sketches are as large as the data, so they are written as they are made."""

    def __init__(self, job: MetricJob, archive: zipfile.ZipFile) -> None:
        self.job, self._archive = job, archive
        self._results: list[np.ndarray] = []
        self._waiting: list[Tokens] = []
        self._waiting_tokens = self._pieces = 0

    def add(self, batch: Any, start: int, stop: int) -> None:
        job, kept = self.job, self._results
        result = job.evaluate(batch, start, stop)
        kept.append(job.join([kept.pop(), result]) if job.accumulates and kept else result)
        if isinstance(job.function, Similarity):
            # A sketch takes hundreds of NumPy calls, so small batches share one. The next metric may write to this one.
            tokens = Tokens.of_batch(batch, job.function.pad_id)
            self._waiting.append(Tokens(tokens.flat.copy(), tokens.lengths))
            self._waiting_tokens += len(tokens.flat) + len(tokens)
            if self._waiting_tokens >= PIECE_TOKENS:
                self._write_sketches(job.function)

    def finish(self, ids: np.ndarray | None) -> None:
        if self._waiting and isinstance(self.job.function, Similarity):
            self._write_sketches(self.job.function)
        self._write("result", self.job.join(self._results))
        self._write("source", np.array(self.job.source))
        if ids is not None and not self.job.accumulates:
            self._write("ids", ids)

    def _write_sketches(self, metric: Similarity) -> None:
        flats, lengths = zip(*((tokens.flat, tokens.lengths) for tokens in self._waiting), strict=True)
        self._waiting, self._waiting_tokens = [], 0
        for sketch in metric.minhash.sketches(np.concatenate(flats), np.concatenate(lengths)):
            for field, array in sketch._asdict().items():
                self._write(f"{_SKETCH}-{self._pieces}-{field}", array)
            self._pieces += 1

    def _write(self, name: str, array: np.ndarray) -> None:
        with self._archive.open(f"{name}.npy", "w", force_zip64=True) as member:
            np.save(member, array)


@dataclass(frozen=True, kw_only=True)
class Mapper:
    """Shards are whole batches and don't depend on the number of workers, so any number can finish another's run."""

    batches: Batches
    batch_size: int
    samples: int

    @property
    def shards(self) -> range:
        return range(-(-self.samples // self._shard_size))

    def positions(self, number: int) -> range:
        return range(number * self._shard_size, min((number + 1) * self._shard_size, self.samples))

    def compute(self, work: Sequence[tuple[int, list[MetricJob]]], advance: Advance) -> None:
        for number, jobs in work:
            self._compute_shard(number, jobs, advance)

    def gather(self, job: MetricJob) -> tuple[np.ndarray, np.ndarray | None]:
        """The whole dataset's result, and the ids if the batches gave any."""
        ids = []

        def results() -> Iterator[np.ndarray]:
            for number in self.shards:
                if (shard := job.load(number)) is None:
                    positions = self.positions(number)
                    raise RuntimeError(
                        f"Metric {job.name!r} has no result for samples {positions[0]} to {positions[-1]}: a worker "
                        "has died or is not done. Each must finish run_map, with the same dataset, metrics and "
                        "batch_size, and a save_path that all share. Finished shards are kept."
                    )
                ids.append(shard.get("ids"))
                yield shard["result"]

        return job.join(results()), _join_ids(ids)

    def _compute_shard(self, number: int, jobs: Sequence[MetricJob], advance: Advance) -> None:
        positions = self.positions(number)
        with ExitStack() as stack:
            writers = [stack.enter_context(job.writing(number)) for job in jobs]
            batch_ids = []
            for start in range(0, len(positions), self.batch_size):
                batch = positions[start : start + self.batch_size]
                batch_ids.append(self._evaluate(writers, batch))
                advance(len(batch))
            all_ids = _join_ids(batch_ids)
            for writer in writers:
                writer.finish(all_ids)

    @property
    def _shard_size(self) -> int:
        return max(1, even_shard_size(self.samples) // self.batch_size) * self.batch_size

    def _evaluate(self, writers: Sequence[_ShardWriter], batch: range) -> np.ndarray | None:
        """Returns the batch's ids. A collate_fn may be what gives them, so it runs even if no metric needs it."""
        readers = [self.batches.reader_for(writer.job.function) for writer in writers]
        numbering = readers[0] if self.batches.collate_fn is None else self.batches.collated
        read = {reader: reader(batch.start, batch.stop) for reader in dict.fromkeys([numbering, *readers])}
        ids = ids_in(read[numbering], len(batch))
        for writer, reader in zip(writers, readers, strict=True):
            writer.add(read[reader], batch.start, batch.stop)
        return ids


def even_shard_size(samples: int) -> int:
    return min(-(-samples // _FEWEST_SHARDS), _LARGEST_SHARD)


def _join_ids(parts: Sequence[np.ndarray | None]) -> np.ndarray | None:
    given = [part for part in parts if part is not None]
    if 0 < len(given) < len(parts):
        raise ValueError("Only some batches have an 'index', so two samples could get one id. Give it to all or none.")
    return np.concatenate(given) if given else None

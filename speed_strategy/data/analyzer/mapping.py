"""The analyzer's pass over the data: which shards there are, which are left, and computing one."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from speed_strategy.data.analyzer.batches import Batches, ids_in
from speed_strategy.data.analyzer.shards import MetricJob
from speed_strategy.data.analyzer.workers import Advance
from speed_strategy.data.metrics import TokenMetric

_FEWEST_SHARDS = 64
_LARGEST_SHARD = 1 << 16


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
        results: list[list[np.ndarray]] = [[] for _ in jobs]
        batch_ids = []
        for start in range(0, len(positions), self.batch_size):
            batch = positions[start : start + self.batch_size]
            values, ids = self._evaluate(jobs, batch)
            batch_ids.append(ids)
            for job, kept, value in zip(jobs, results, values, strict=True):
                kept.append(job.join([kept.pop(), value]) if job.accumulates and kept else value)
            advance(len(batch))
        all_ids = _join_ids(batch_ids)
        for job, kept in zip(jobs, results, strict=True):
            shard = {"result": job.join(kept), "source": np.array(job.source)}
            job.save(number, shard if all_ids is None or job.accumulates else shard | {"ids": all_ids})

    @property
    def _shard_size(self) -> int:
        return max(1, even_shard_size(self.samples) // self.batch_size) * self.batch_size

    def _evaluate(self, jobs: Sequence[MetricJob], batch: range) -> tuple[list[np.ndarray], np.ndarray | None]:
        start, stop = batch.start, batch.stop
        read: dict[bool, Any] = {}
        results, ids = [], None
        for job in jobs:
            uncollated = self.batches.collate_fn is None and isinstance(job.function, TokenMetric)
            if uncollated not in read:
                read[uncollated] = (self.batches.tokens if uncollated else self.batches.collated)(start, stop)
                ids = ids_in(read[uncollated], len(batch))
            results.append(job.evaluate(read[uncollated], start, stop))
        return results, ids


def even_shard_size(samples: int) -> int:
    return min(-(-samples // _FEWEST_SHARDS), _LARGEST_SHARD)


def _join_ids(parts: Sequence[np.ndarray | None]) -> np.ndarray | None:
    given = [part for part in parts if part is not None]
    if 0 < len(given) < len(parts):
        raise ValueError("Only some batches have an 'index', so two samples could get one id. Give it to all or none.")
    return np.concatenate(given) if given else None

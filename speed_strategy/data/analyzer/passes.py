"""Computes metrics over a dataset, once, into files that DeepSpeed also reads."""

import hashlib
import warnings
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import KW_ONLY, dataclass, replace
from functools import cached_property, partial
from itertools import chain
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch.distributed as dist
from filelock import FileLock
from tqdm import tqdm

from speed_strategy.data.analysis import StrPath, metric_folder, open_total, stored_source, write_metric, write_total
from speed_strategy.data.analyzer.batches import Batches, as_sample_ids
from speed_strategy.data.analyzer.hooks import Hook, HookedAnalysis
from speed_strategy.data.analyzer.mapping import Mapper, MetricJob, even_shard_size
from speed_strategy.data.analyzer.options import count_samples, read_metric_lists, require_integer
from speed_strategy.data.analyzer.workers import Advance, Task, on_all_ranks, run_in_processes
from speed_strategy.data.duplicates.minhash import Sketch
from speed_strategy.data.fingerprint import Fingerprint, file_stamp, hash_arrays, hash_stream, is_made_of_arrays
from speed_strategy.data.metrics import (
    Comparison,
    ExactDuplicate,
    TokenCounts,
    TokenMetric,
    ValidationOverlap,
    VocabularyRarity,
)
from speed_strategy.data.rows import IndexedDataset

_BUILT_IN_BATCH = 1024
# They may be images.
_WHOLE_SAMPLES_BATCH = 32
_COUNTS = "token_counts"
_HOOKS = ("custom_map_init", "custom_map_update", "custom_map_finalize", "custom_reduce")


@dataclass(eq=False, repr=False)
class DataAnalyzer:
    """Takes the arguments of DeepSpeed's class of this name. docs/guides/analysis.md describes each one."""

    dataset: Any
    num_workers: int = 1
    worker_id: int = 0
    num_threads: int = 1
    num_threads_reduce: int = 1
    specific_threads: Sequence[int] = ()
    batch_size: int | None = None
    metric_names: Sequence[str] = ()
    metric_functions: Sequence[Callable[[Any], Any] | None] = ()
    metric_types: Sequence[str] = ()
    metric_dtypes: Sequence[Any] = ()
    save_path: StrPath = "./"
    collate_fn: Callable[[list[Any]], Any] | None = None
    custom_map_init: Hook = None
    custom_map_update: Hook = None
    custom_map_finalize: Hook = None
    custom_reduce: Hook = None
    sample_indices: Any = None
    _: KW_ONLY
    validation: Any = None
    reuse: bool | None = None
    progress: bool = True

    def __post_init__(self) -> None:
        samples = count_samples(self.dataset)
        hooks = {key: getattr(self, key) for key in _HOOKS if getattr(self, key) is not None}
        for key, hook in hooks.items():
            if not callable(hook):
                raise TypeError(f"{key} must be a function, but is {hook!r:.60}.")
        lists = self.metric_names, self.metric_functions, self.metric_types, self.metric_dtypes
        self._specs = [] if hooks else read_metric_lists(*lists)
        built_in = not hooks and all(isinstance(spec.function, TokenMetric) for spec in self._specs)
        default = min(_BUILT_IN_BATCH, even_shard_size(samples)) if built_in and self.collate_fn is None else 1
        reads_whole = any(isinstance(spec.function, ExactDuplicate) for spec in self._specs)
        if reads_whole and type(self.dataset) is not IndexedDataset:
            default = min(default, _WHOLE_SAMPLES_BATCH)
        batch_size = default if self.batch_size is None else self.batch_size
        require_integer("batch_size", batch_size, 1)
        require_integer("num_workers", self.num_workers, 1)
        require_integer("num_threads", self.num_threads, 1)
        require_integer("worker_id", self.worker_id, 0, below=self.num_workers)
        for thread in self.specific_threads:
            require_integer("Each of specific_threads", thread, 0, below=self.num_threads)
        self._ids = (
            None if self.sample_indices is None else as_sample_ids(self.sample_indices, samples, "sample_indices")
        )
        self._mapper = Mapper(batches=Batches(self.dataset, self.collate_fn), batch_size=batch_size, samples=samples)
        # Both check their arguments.
        _ = self._validations, self._hooked

    # Properties, since stored pickles lack these two.
    @cached_property
    def _validations(self) -> dict[str, Mapper]:
        return {
            spec.name: self._validation_mapper(spec.name, spec.function)
            for spec in self._specs
            if isinstance(spec.function, ValidationOverlap)
        }

    @cached_property
    def _hooked(self) -> HookedAnalysis | None:
        return self._hooked_analysis() if any(getattr(self, key) is not None for key in _HOOKS) else None

    def run_map(self) -> None:
        """Compute those of this worker's shards that aren't finished."""
        fingerprint = self._fingerprint()
        jobs = self._remaining(self._jobs(fingerprint), fingerprint)
        self._count_alone(jobs)
        self._map(jobs, fingerprint)

    def run_reduce(self) -> None:
        """Join all workers' shards into the result. One process calls this, after all have run `run_map`."""
        fingerprint = self._fingerprint()
        jobs = self._remaining(self._jobs(fingerprint), fingerprint)
        # With a result and no shards, this is a second call.
        jobs = [job for job in jobs if job.folder.exists() or stored_source(self.save_path, job.name) != job.source]
        self._reduce(jobs, fingerprint)

    def run_map_reduce(self, comm_group: Any = None) -> list[str]:
        """Do both, and return the names of the metrics that had no result to reuse.

        With `comm_group` or several workers, all ranks call this and share the work. Otherwise no group is used.
        """
        if comm_group is None and self.num_workers == 1:
            return self._run_alone()
        if not dist.is_available() or not dist.is_initialized():
            raise RuntimeError(
                f"With num_workers={self.num_workers}, run_map_reduce needs a process group. Without one, call run_map "
                "for each worker_id and then run_reduce, or use num_threads for the processes of one machine."
            )
        return self._run_on_ranks(comm_group)

    def _run_alone(self) -> list[str]:
        fingerprint = self._fingerprint()
        jobs = self._remaining(self._jobs(fingerprint), fingerprint)
        with ExitStack() as locks:
            # Every rank of a job may come here. Those that wait then find the result, where it can be reused.
            for folder in [Path(self.save_path)] if self._hooked else sorted(job.folder.parent for job in jobs):
                folder.mkdir(parents=True, exist_ok=True)
                locks.enter_context(FileLock(folder / ".lock"))
            jobs = self._remaining(jobs, fingerprint)
            self._count_alone(jobs)
            self._map(jobs, fingerprint)
            self._reduce(jobs, fingerprint)
        return list(self.metric_names) if self._hooked else [job.name for job in jobs]

    def _run_on_ranks(self, group: Any) -> list[str]:
        size = dist.get_world_size(group)
        if self.num_workers not in (1, size):
            raise ValueError(f"num_workers is {self.num_workers}, but the process group has {size} ranks. Use {size}.")
        worker = replace(self, num_workers=size, worker_id=dist.get_rank(group))
        fingerprint: Any = None
        jobs: list[MetricJob] = []

        def plan() -> tuple[list[str], list[str]]:
            nonlocal fingerprint, jobs
            fingerprint = self._fingerprint()
            jobs = self._jobs(fingerprint)
            if self._hooked:
                return [_hash(fingerprint)], list(self.metric_names)
            return [job.folder.name for job in jobs], [job.name for job in self._remaining(jobs, fingerprint)]

        plans = on_all_ranks(plan, group)
        keys, names = plans[0]
        if others := [rank for rank, (other, _) in enumerate(plans) if other != keys]:
            raise ValueError(
                f"Ranks 0 and {others[0]} have different datasets, metrics or batch sizes. "
                "Give every rank the whole dataset: the analyzer divides it among them."
            )
        jobs = [job for job in jobs if job.name in names]
        for job in filter(_lacks_counts, jobs):
            self._counter(job)._run_on_ranks(group)
        on_all_ranks(lambda: worker._map(jobs, fingerprint), group)
        on_all_ranks(lambda: worker._reduce(jobs, fingerprint) if worker.worker_id == 0 else None, group)
        return names

    def _hooked_analysis(self) -> HookedAnalysis:
        return HookedAnalysis(
            batches=self._mapper.batches,
            batch_size=self._mapper.batch_size,
            num_workers=self.num_workers,
            num_threads=self.num_threads,
            save_path=self.save_path,
            ids=self._ids,
            names=self.metric_names,
            functions=self.metric_functions,
            types=self.metric_types,
            dtypes=self.metric_dtypes,
            init=self.custom_map_init,
            update=self.custom_map_update,
            finalize=self.custom_map_finalize,
            reduce=self.custom_reduce,
        )

    def _validation_mapper(self, name: str, metric: ValidationOverlap) -> Mapper:
        dataset = self.validation if metric.validation is None else metric.validation
        if dataset is None:
            raise ValueError(f"Metric {name!r} needs samples to compare with. Give DataAnalyzer validation=dataset.")
        samples = count_samples(dataset, "validation dataset")
        return replace(self._mapper, batches=Batches(dataset, self.collate_fn), samples=samples)

    def _fingerprint(self) -> Fingerprint:
        if is_made_of_arrays(self.dataset):
            return Fingerprint.of(self.dataset)
        return self._reading(partial(_fingerprint_of, self.dataset))

    def _reading(self, task: Task) -> Any:
        """With processes, this one reads no sample: they would all share a file that the dataset opened for it."""
        return task(lambda _: None) if self.num_threads == 1 else run_in_processes([task], lambda _: None)[0]

    def _jobs(self, fingerprint: Fingerprint) -> list[MetricJob]:
        data = fingerprint, self._ids is not None and hash_arrays(self._ids), self.collate_fn is None
        jobs = []
        for spec in self._specs:
            settings = spec.function.settings() if isinstance(spec.function, TokenMetric) else None
            key = _hash(data, settings, spec.accumulates)
            if mapper := self._validations.get(spec.name):
                # All of it, whatever `reuse` says: training checks its own dataset against an analysis, but not this.
                key = _hash(key, self._reading(partial(_hash_all, mapper, spec.function)))
            # Each machine may have its own copy of the files, so their times can't be in the shared folder's name.
            folder = metric_folder(self.save_path, spec.name) / f"shards-{_hash(key, self._mapper.batch_size)}"
            jobs.append(MetricJob(**vars(spec), source=_hash(key, file_stamp(self.dataset)), folder=folder))
        return jobs

    def _remaining(self, jobs: list[MetricJob], fingerprint: Fingerprint) -> list[MetricJob]:
        finished = {job.name for job in jobs if stored_source(self.save_path, job.name) == job.source}
        return [job for job in jobs if not (job.name in finished and self._may_reuse(job, fingerprint))]

    def _may_reuse(self, job: MetricJob, fingerprint: Fingerprint) -> bool:
        """By default, reuse only if nothing can have changed unnoticed: no user code runs, and all data is hashed."""
        if self.reuse is not None:
            return self.reuse
        known = fingerprint.content is not None or file_stamp(self.dataset) is not None
        ours = isinstance(job.function, TokenMetric) and not job.function.runs_user_code()
        return known and ours and self.collate_fn is None

    def _counter(self, job: MetricJob) -> "DataAnalyzer":
        """The pass that comes before vocabulary rarity. Its result lies within that metric's folder."""
        counts = TokenCounts(pad_id=cast(TokenMetric, job.function).pad_id)
        lists: Any = {"metric_names": [_COUNTS], "metric_functions": [counts], "metric_types": (), "metric_dtypes": ()}
        return replace(self, save_path=job.folder.parent, specific_threads=(), **lists)

    def _count_alone(self, jobs: list[MetricJob]) -> None:
        for job in filter(_lacks_counts, jobs):
            if self.num_workers > 1:
                raise ValueError(
                    f"Metric {job.name!r} needs the whole dataset's token counts, which one run_map of several can't "
                    "wait for. Analyse 'token_counts' first and give VocabularyRarity(open_total(...)) the result, "
                    "or call run_map_reduce on a process group."
                )
            self._counter(job)._run_alone()

    def _map(self, jobs: list[MetricJob], fingerprint: Fingerprint) -> None:
        if self._hooked:
            self._map_parts(self._hooked, fingerprint)
            return
        jobs = [_with_counts(job) if _lacks_counts(job) else job for job in jobs]
        for job in jobs:
            if mapper := self._validations.get(job.name):
                self._map_shards(mapper, [_on_validation(job)], fingerprint, "validation samples")
        self._map_shards(self._mapper, jobs, fingerprint, ", ".join(job.name for job in jobs))

    def _map_parts(self, hooked: HookedAnalysis, fingerprint: Fingerprint) -> None:
        threads = self.specific_threads or range(self.num_threads)
        tasks = [partial(hooked.map_part, self.worker_id, thread, _hash(fingerprint)) for thread in threads]
        total = sum(len(hooked.part(self.worker_id, thread)) for thread in threads)
        with self._bar(", ".join(map(str, self.metric_names)), total, 0) as bar:
            self._run(tasks, bar.update)

    def _map_shards(self, mapper: Mapper, jobs: list[MetricJob], fingerprint: Fingerprint, title: str) -> None:
        shards, workers = mapper.shards, self.num_workers
        assigned = shards[len(shards) * self.worker_id // workers : len(shards) * (self.worker_id + 1) // workers]
        threads = self.specific_threads or range(self.num_threads)
        mine = [number for number in assigned if number % self.num_threads in threads]
        work: dict[int, list[MetricJob]] = {}
        for job in jobs:
            if not self._may_reuse(job, fingerprint):
                if self.reuse is None and any(map(job.load, mine)):
                    warnings.warn(
                        f"The unfinished analysis of {job.name!r} starts again, since your code or data may have "
                        "changed. If they haven't, reuse=True keeps the finished shards.",
                        stacklevel=2,
                    )
                job.discard(mine)
            for number in mine:
                shard = job.load(number)
                if shard is None or not (self.reuse or shard.get("source") == job.source):
                    job.discard([number])
                    work.setdefault(number, []).append(job)
        if not work:
            return
        total, left = (sum(len(mapper.positions(number)) for number in numbers) for numbers in (mine, work))
        with self._bar(title, total, total - left) as bar:
            queue = sorted(work.items())
            tasks = [partial(mapper.compute, queue[start :: len(threads)]) for start in range(len(threads))]
            self._run(tasks[: len(queue)], bar.update)

    def _bar(self, title: str, total: int, done: int) -> tqdm:
        hidden = not self.progress or (self.worker_id > 0 and dist.is_available() and dist.is_initialized())
        return tqdm(desc=title, total=total, initial=done, unit=" samples", mininterval=0.5, disable=hidden)

    def _run(self, tasks: Sequence[Task], advance: Advance) -> None:
        """With processes, no metric ever runs in this one: if it took a GPU, they could not."""
        if self.num_threads == 1:
            tasks[0](advance)
        else:
            run_in_processes(tasks, advance)

    def _reduce(self, jobs: list[MetricJob], fingerprint: Fingerprint) -> None:
        if self._hooked:
            self._hooked.reduce_parts(fingerprint, _hash(fingerprint), self.num_threads_reduce)
        for job in jobs:
            result, ids = self._mapper.gather(job)
            if isinstance(job.function, Comparison):
                result = self._compare(job, job.function, result)
            if job.accumulates:
                write_total(self.save_path, job.name, result, source=job.source)
            else:
                ids = self._ids if ids is None else ids
                write_metric(self.save_path, job.name, result, ids=ids, fingerprint=fingerprint, source=job.source)
        # Only now: a kill before this would have the metrics that can't be reused computed again.
        for job in jobs:
            job.clean_up()

    def _compare(self, job: MetricJob, metric: Comparison, digests: np.ndarray) -> np.ndarray:
        sketches: Iterable[Sketch] = job.sketches(self._mapper.shards)
        if mapper := self._validations.get(job.name):
            other = _on_validation(job)
            digests = np.concatenate([mapper.gather(other)[0], digests])
            sketches = chain(other.sketches(mapper.shards), sketches)
        # Of a fixed name, so that the next run overwrites what a kill leaves. It goes with the shards.
        scratch = job.folder / "index"
        scratch.mkdir(exist_ok=True)
        return metric.compare(digests, sketches, scratch, mapper.samples if mapper else 0)


def _on_validation(job: MetricJob) -> MetricJob:
    return replace(job, folder=job.folder / "validation")


def _hash_all(mapper: Mapper, metric: Any, _: Advance) -> str:
    read, size = mapper.batches.reader_for(metric), mapper.batch_size
    batches = (read(start, min(start + size, mapper.samples)) for start in range(0, mapper.samples, size))
    return hash_stream(map(metric.digests, batches))


def _fingerprint_of(dataset: Any, _: Advance) -> Fingerprint:
    return Fingerprint.of(dataset)


def _lacks_counts(job: MetricJob) -> bool:
    return isinstance(job.function, VocabularyRarity) and job.function.costs is None


def _with_counts(job: MetricJob) -> MetricJob:
    counts = open_total(job.folder.parent, _COUNTS)
    return replace(job, function=VocabularyRarity(counts, pad_id=cast(TokenMetric, job.function).pad_id))


def _hash(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:16]

"""Batches of an `IterableDataset`. The ranks pool a window of its samples, which is then ordered like a dataset."""

import copy
import pickle
import warnings
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from itertools import chain, islice
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import BatchSampler, DataLoader

from speed_strategy.config import unknown_name_message
from speed_strategy.data.analysis import checksum
from speed_strategy.data.batches import entries, map_entries
from speed_strategy.data.batching import spread
from speed_strategy.data.fingerprint import hash_stream
from speed_strategy.data.order import Analysis, Samples, given_values
from speed_strategy.data.progress import Progress
from speed_strategy.data.sources.base import Choosers, Planned, Ranks, Source

# Most counts of ranks times workers divide it, so a stream that they take in turns has the same windows under each.
WINDOW = 3360

_Metric = Callable[[Any], Any]


class _Read(NamedTuple):
    """A sample as bytes, since each tensor from a worker would hold a file open."""

    hash: int
    values: list[Any]
    pickled: bytes


class _Pack(NamedTuple):
    """`after` is the position in the stream once it has been trained on."""

    samples: list[bytes]
    lengths: list[int]
    after: dict[str, Any]


class StreamSource(Source):
    """A pass is an epoch. `progress.offset` counts the samples taken from the window that `progress.chosen` names."""

    def __init__(self, choosers: Choosers, progress: Progress, ranks: Ranks, loader: DataLoader) -> None:
        super().__init__(choosers, progress, ranks)
        self._metrics = _metric_functions(choosers, type(loader.dataset).__name__)
        if type(loader).__iter__ is not DataLoader.__iter__:
            raise ValueError(
                f"{choosers.name} reads a stream's samples one by one, but a {type(loader).__name__} may do more with "
                "what it loads. Use a torch DataLoader."
            )
        self._original, self._loader = loader, copy.copy(loader)
        vars(self._loader).update(
            batch_sampler=BatchSampler(loader.sampler, 1, drop_last=False),
            collate_fn=partial(_read, list(self._metrics.values())),
            generator=torch.Generator(),
            pin_memory=False,
            in_order=True,
            _iterator=None,
        )
        self._delivered: deque[Planned] = deque()
        self._batch_size = 1 if choosers.budget else loader.batch_size or 1
        self._drops_last = loader.drop_last and not (choosers.budget or choosers.packing)
        one = _Window([_Read(0, [1] * len(self._metrics), b"")], list(self._metrics))
        self.identity = f"a stream in {choosers.order(one, 1, False).settings}"
        ranks.require_alike(self.identity)

    def batches(self, count: int | None, accumulation: int, epoch: int) -> Iterator[Any]:
        """A trainer can't know the epoch's end without fetching ahead, so `take` lags behind."""
        self._adopt_position()
        self._delivered.clear()
        ranks, step, packs = self.ranks, self._progress.step, self._packs(epoch)
        wanted = accumulation * ranks.replicas * self._batch_size
        while (taken := list(islice(packs, wanted))) and not (self._drops_last and len(taken) < wanted):
            step += 1
            samples = [sample for pack in taken for sample in pack.samples]
            lengths = np.array([length for pack in taken for length in pack.lengths])
            places, edges = np.arange(len(samples)), np.cumsum([0, *(len(pack.samples) for pack in taken)])
            batches = spread(places, edges, accumulation * ranks.replicas, places)
            for own in batches[ranks.replica :: ranks.replicas]:
                plan = step, sum(map(len, batches)), taken[-1].after, own, None, lengths[own] if len(lengths) else None
                self._delivered.append(Planned(*plan))
                yield self._original.collate_fn([pickle.loads(samples[place]) for place in own])

    def take(self) -> Planned:
        return self._delivered.popleft()

    def _packs(self, epoch: int) -> Iterator[_Pack]:
        progress, select = self._progress, self._choosers.select
        stored = progress.chosen if progress.lap == epoch else {}
        first, skipped = stored.get("window", 0), progress.offset if stored else 0
        reader = _Reader(self._open(epoch), self.ranks)
        for number in range(first):
            reader.skip(number)
        number = first
        while reads := reader.window(number):
            window, lap = _Window(reads, list(self._metrics)), epoch << 32 | number
            chosen = {"window": number, "checksum": checksum(np.array([read.hash for read in reads], np.uint64))}
            if number == first and stored and stored != chosen:
                warnings.warn(
                    "The stream has other samples at the checkpoint's position than it had, so the rest of this epoch "
                    "may repeat or miss some. To resume exactly, seed it, and divide it among the ranks by turns.",
                    stacklevel=2,
                )
            kept = window.at(select.draw(select.frequencies(window), lap)) if select else window
            if len(kept):
                order, offset = self._choosers.order(kept, self._batch_size, drop_last=False), 0
                for places in order.packs(lap):
                    offset += len(places)
                    reader.read_ahead(number + 1, offset / len(kept))
                    if number > first or offset > skipped:
                        lengths = [] if order.lengths is None else order.lengths[places].tolist()
                        after = {"lap": epoch, "offset": offset, "chosen": chosen}
                        yield _Pack([reads[place].pickled for place in kept.ids(places)], lengths, after)
            number += 1

    def _open(self, epoch: int) -> Iterator[_Read]:
        # A trainer skips the user's hook that would call this, when it resumes within an epoch.
        if hasattr(self._loader.dataset, "set_epoch"):
            self._loader.dataset.set_epoch(epoch)
        seeds = np.random.SeedSequence([torch.initial_seed(), self._choosers.seed, epoch, self.ranks.replica])
        self._loader.generator.manual_seed(int(seeds.generate_state(1)[0]))  # type: ignore[union-attr]
        return iter(self._loader)

    def close(self) -> None:
        self._loader._iterator = None


class _Reader:
    """Each rank reads its turns of a window. Where all have the same stream, it passes over those of the others."""

    def __init__(self, stream: Iterator[_Read], ranks: Ranks) -> None:
        self._ranks, self._ahead = ranks, list[_Read]()
        start = list(islice(stream, -(-WINDOW // ranks.replicas)))
        self._stream = chain(start, stream)
        if len(set(ranks.by_replica(tuple(read.hash for read in start)))) == 1:
            self._stream = islice(self._stream, ranks.replica, None, ranks.replicas)

    def read_ahead(self, number: int, part: float) -> None:
        """A little with each batch, so that the workers load while the model trains."""
        turns = range(self._ranks.replica, (number + 1) * WINDOW, self._ranks.replicas)
        share = len(turns) - len(range(turns.start, number * WINDOW, turns.step))
        self._ahead += islice(self._stream, max(int(share * part) - len(self._ahead), 0))

    def skip(self, number: int) -> None:
        self.read_ahead(number, 1)
        self._ahead = []

    def window(self, number: int) -> list[_Read]:
        """All ranks' samples, in an order that doesn't depend on who read them."""
        self.read_ahead(number, 1)
        parts, self._ahead = self._ranks.by_replica(self._ahead), []
        return sorted(chain(*parts), key=lambda read: read.hash)


class _Window(Samples):
    def __init__(self, reads: list[_Read], metrics: list[str]) -> None:
        super().__init__(reads)
        self._columns = {name: [read.values[index] for read in reads] for index, name in enumerate(metrics)}

    def _all_values(self, analysis: Analysis, name: str) -> np.ndarray:
        return given_values(self._columns, name)

    def name(self, place: Any) -> str:
        return "one in the stream"


def _read(metrics: list[_Metric], samples: list[Any]) -> _Read:
    (sample,) = samples
    # A view would be pickled with all of its base.
    owned = map_entries(sample, lambda _, value: value.clone() if isinstance(value, torch.Tensor) else value)
    values = [np.asarray(metric(sample)).tolist() for metric in metrics]
    # A tensor's pickle has its address in it.
    leaves = (
        leaf if torch.is_tensor(leaf) else np.frombuffer(pickle.dumps(leaf, 4), "u1") for _, leaf in entries(sample)
    )
    return _Read(int(hash_stream(leaves), 16), values, pickle.dumps(owned))


def _metric_functions(choosers: Choosers, stream: str) -> dict[str, _Metric]:
    select, by_length = choosers.select, choosers.budget or choosers.packing
    refused = {"Curriculum": choosers.curriculum, "LossPruning": choosers.pruning}
    for name, technique in (refused | {"Select's by_percentile": select and select.by_percentile}).items():
        if technique:
            raise ValueError(f"{name} needs a dataset with indices, but {stream} is an IterableDataset.")
    functions: dict[str, _Metric] = {}
    wanted = [(by_length.analysis, by_length.metric)] if by_length else []
    for analysis, name in wanted + ([(select.analysis, name) for name in select.metrics] if select else []):
        if isinstance(analysis, Mapping) and name not in analysis:
            raise ValueError(unknown_name_message("metric", name, analysis))
        if not isinstance(analysis, Mapping) or not callable(analysis[name]):
            raise ValueError(
                f"{stream} is an IterableDataset, whose samples have no indices to look {name!r} up by. In place of "
                "the analysis, give a dict with a function of a sample, as in {'seqlen': len}."
            )
        functions.setdefault(name, analysis[name])
    return functions

"""Batches of an `IterableDataset`. The ranks pool a window of its samples, which is then ordered like a dataset."""

import copy
import io
import pickle
import warnings
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from itertools import chain, islice
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch.utils.data import BatchSampler, DataLoader

from speed_strategy.config import unknown_name_message
from speed_strategy.data.analysis import checksum
from speed_strategy.data.batching import spread
from speed_strategy.data.fingerprint import hash_arrays, to_numpy
from speed_strategy.data.order import Analysis, Samples, given_values
from speed_strategy.data.progress import Progress
from speed_strategy.data.sources.base import Choosers, OwnRandomness, Planned, Ranks, Source

# Most counts of ranks times workers divide it, so a stream that they take in turns has the same windows under each.
WINDOW = 3360
# Streams are told apart by at least this part of a window, since a few samples might be equal by chance.
_MOST_PARTS = 32
# In windows. On an endless stream, limits that keep nothing would look like a hang.
_PATIENCE = 30

_CHANGED = (
    "The stream has other samples at the checkpoint's position than it had, so the rest of this epoch may repeat or "
    "miss some. To resume exactly, seed it, and divide it among the ranks by turns."
)

_Metric = Callable[[Any], Any]


class _Read(NamedTuple):
    """A sample as bytes, since each tensor from a worker would hold a file open."""

    hash: int
    pickled: bytes
    values: tuple[Any, ...] = ()


class _Pack(NamedTuple):
    """`after` is the position in the stream once it has been trained on."""

    samples: list[bytes]
    lengths: list[int]
    after: dict[str, Any]


class StreamSource(Source):
    """A pass is an epoch. `progress.chosen` names that epoch and a window, of which `progress.offset` are taken."""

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
            collate_fn=_read,
            generator=torch.Generator(),
            pin_memory=False,
            in_order=True,
            _iterator=None,
        )
        if loader.num_workers:
            # It counts batches, which are single samples now. With few, the workers would idle during a step.
            self._loader.prefetch_factor = -(-WINDOW // (ranks.replicas * loader.num_workers))
            if hasattr(loader.dataset, "set_epoch"):
                # Workers that stay would keep the dataset of their first epoch, which is another after a resume.
                vars(self._loader).update(persistent_workers=False)
        self._initial_seed = torch.initial_seed()
        self._delivered: deque[Planned] = deque()
        self._batch_size = 1 if choosers.budget else loader.batch_size or 1
        self._drops_last = loader.drop_last and not (choosers.budget or choosers.packing)
        one = _Window([_Read(0, b"", (1,) * len(self._metrics))], list(self._metrics))
        self.identity = f"a stream in {choosers.order(one, 1, False).settings}"
        ranks.require_alike(self.identity)

    def batches(self, count: int | None, accumulation: int, epoch: int) -> Iterator[Any]:
        """A trainer can't know the epoch's end without fetching ahead, so `take` lags behind."""
        self._adopt_position()
        self._delivered.clear()
        ranks, step, packs = self.ranks, self._progress.step, self._packs(epoch)
        wanted, has_steps = (
            accumulation * ranks.replicas * self._batch_size,
            self._progress.chosen.get("epoch") == epoch,
        )
        while taken := list(islice(packs, wanted)):
            if self._drops_last and len(taken) < wanted and has_steps:
                return
            step, has_steps = step + 1, True
            samples = [sample for pack in taken for sample in pack.samples]
            lengths = np.array([length for pack in taken for length in pack.lengths])
            places, edges = np.arange(len(samples)), np.cumsum([0, *(len(pack.samples) for pack in taken)])
            batches = spread(places, edges, accumulation * ranks.replicas, places)
            for own in batches[ranks.replica :: ranks.replicas]:
                plan = step, sum(map(len, batches)), taken[-1].after, own, None, lengths[own] if len(lengths) else None
                self._delivered.append(Planned(*plan))
                yield self._original.collate_fn([pickle.loads(samples[place]) for place in own])

    def _adopt_position(self) -> None:
        progress = self._progress
        if "window" in progress.chosen and progress.order != self.identity:
            warnings.warn(
                f"The order of samples was that of: {progress.order}. It is now that of: {self.identity}. The stream "
                f"goes on from the start of its window, so up to {WINDOW:,} samples repeat.",
                stacklevel=2,
            )
            progress.order, progress.offset = self.identity, 0
        super()._adopt_position()

    def take(self) -> Planned:
        return self._delivered.popleft()

    def carry_into(self, epoch: int) -> None:
        if self._progress.chosen:
            self._progress.chosen = self._progress.chosen | {"epoch": epoch}

    def _packs(self, epoch: int) -> Iterator[_Pack]:
        progress, select = self._progress, self._choosers.select
        stored = progress.chosen if progress.chosen.get("epoch") == epoch else {}
        lap = progress.lap + epoch - progress.chosen["epoch"] if progress.chosen else epoch
        first, skipped = stored.get("window", 0), progress.offset if stored else 0
        reader = _Reader(partial(self._open, lap), self.ranks, OwnRandomness(self._choosers.seed, lap))
        for number in range(first):
            reader.skip(number)
        number, has_kept = first, bool(stored)
        while reads := reader.window(number, self._measured):
            window, key = _Window(reads, list(self._metrics)), lap << 32 | number
            hashes = np.array([read.hash for read in reads], np.uint64)
            chosen = {"epoch": epoch, "window": number, "checksum": checksum(hashes)}
            if number == first and stored and stored != chosen:
                warnings.warn(_CHANGED, stacklevel=2)
            kept = window.at(select.draw(select.frequencies(window), key, fixed_total=False)) if select else window
            if len(kept):
                order, offset, has_kept = self._choosers.order(kept, self._batch_size, drop_last=False), 0, True
                for index, places in enumerate(order.packs(key), 1):
                    offset += len(places)
                    if not index % self._batch_size:
                        reader.read_ahead(number + 1, offset / len(kept))
                    if number > first or offset > skipped:
                        lengths = [] if order.lengths is None else order.lengths[places].tolist()
                        after = {"lap": lap, "offset": offset, "chosen": chosen}
                        yield _Pack([reads[place].pickled for place in kept.ids(places)], lengths, after)
            number += 1
            if number == _PATIENCE and not has_kept:
                warnings.warn(f"Select has kept none of the stream's first {number * WINDOW:,} samples.", stacklevel=2)
        if stored and number == first:
            warnings.warn(_CHANGED, stacklevel=2)
        # A trainer would go through empty epochs, without end if it counts steps.
        if not has_kept and not progress.step:
            if select and number:
                metrics = ", ".join(map(repr, select.metrics))
                raise ValueError(f"Select keeps none of the stream's samples. Widen its limits on {metrics}.")
            raise ValueError(f"{self._choosers.name} needs samples, but the stream is empty.")

    def _measured(self, read: _Read) -> _Read:
        """Not in the workers, since a lambda can't be sent to one that isn't forked."""
        sample = pickle.loads(read.pickled)
        return read._replace(values=tuple(to_numpy(metric(sample)).tolist() for metric in self._metrics.values()))

    def _open(self, lap: int) -> Iterator[_Read]:
        # A trainer skips the user's hook that would call this, when it resumes within an epoch.
        if hasattr(self._loader.dataset, "set_epoch"):
            self._loader.dataset.set_epoch(lap)
        # Without the rank: a stream may rely on ranks that were seeded alike to shuffle alike, and then divide itself.
        seeds = np.random.SeedSequence([self._initial_seed, self._choosers.seed, lap])
        self._loader.generator.manual_seed(int(seeds.generate_state(1)[0]))  # type: ignore[union-attr]
        return iter(self._loader)

    def close(self) -> None:
        self._loader._iterator = None


class _Reader:
    """Each rank reads its turns of a window. Where some have the same stream, it passes over the others' turns."""

    def __init__(self, open_stream: Callable[[], Iterator[_Read]], ranks: Ranks, own: OwnRandomness) -> None:
        self._ranks, self._ahead, self._randomness = ranks, list[_Read](), own
        with own.in_use():
            start = list(islice(stream := open_stream(), -(-WINDOW // min(ranks.world_size, _MOST_PARTS))))
        starts = ranks.gather(hash(tuple(read.hash for read in start)))
        self._rank, self._readers = dist.get_rank() if len(starts) > 1 else 0, len(starts)
        ours = starts[self._rank]
        self._stream = islice(chain(start, stream), starts[: self._rank].count(ours), None, starts.count(ours))

    def read_ahead(self, number: int, part: float) -> None:
        """A little with each batch, so that the workers load while the model trains."""
        turns = range(self._rank, (number + 1) * WINDOW, self._readers)
        share = len(turns) - len(range(turns.start, number * WINDOW, turns.step))
        if (wanted := int(share * part) - len(self._ahead)) > 0:
            with self._randomness.in_use():
                self._ahead += islice(self._stream, wanted)

    def skip(self, number: int) -> None:
        self.read_ahead(number, 1)
        self._ahead = []

    def window(self, number: int, measured: Callable[[_Read], _Read]) -> list[_Read]:
        """All ranks' samples, in an order that doesn't depend on who read them."""
        self.read_ahead(number, 1)
        parts, self._ahead = self._ranks.gather(list(map(measured, self._ahead))), []
        return sorted(chain(*parts), key=lambda read: read.hash)


class _Window(Samples):
    def __init__(self, reads: list[_Read], metrics: list[str]) -> None:
        super().__init__(reads)
        self._columns = {name: [read.values[index] for read in reads] for index, name in enumerate(metrics)}

    def _all_values(self, analysis: Analysis, name: str) -> np.ndarray:
        return given_values(self._columns, name)

    def name(self, place: Any) -> str:
        return "one in the stream"


class _Pickler(pickle.Pickler):
    """A tensor's own pickle is slow, has its address in it, and has all of a view's base."""

    def reducer_override(self, value: Any) -> Any:
        if type(value) is not torch.Tensor or not value.is_cpu or value.layout != torch.strided:
            return NotImplemented
        content = value.detach().reshape(-1).clone(memory_format=torch.contiguous_format).view(torch.uint8)
        return _tensor, (content.numpy().tobytes(), value.dtype, tuple(value.shape))


def _tensor(content: bytes, dtype: torch.dtype, shape: tuple[int, ...]) -> torch.Tensor:
    return torch.frombuffer(bytearray(content), dtype=dtype).view(shape) if content else torch.empty(shape, dtype=dtype)


def _read(samples: list[Any]) -> _Read:
    (sample,) = samples
    _Pickler(file := io.BytesIO(), 4).dump(sample)
    pickled = file.getvalue()
    return _Read(int(hash_arrays(np.frombuffer(pickled, np.uint8)), 16), pickled)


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

"""A sampler of the user's own says which samples each pass has."""

from collections.abc import Iterator, Sized
from itertools import chain, islice
from typing import Any

import numpy as np
from torch.utils.data import DistributedSampler, RandomSampler, SequentialSampler

from speed_strategy.data.analysis import checksum
from speed_strategy.data.fingerprint import to_numpy
from speed_strategy.data.sources.base import OwnRandomness, Ranks


def is_plain(sampler: Any, count: int) -> bool:
    """Whether it visits all `count` samples evenly, so that nothing is lost by replacing it."""
    if type(sampler) is DistributedSampler:
        return len(sampler.dataset) == count  # type: ignore[arg-type]
    return type(sampler) in (SequentialSampler, RandomSampler) and len(sampler.data_source) == count


class Unbatched:
    """A batch sampler's indices, one by one."""

    def __init__(self, batches: Any) -> None:
        self.batches = batches

    def __iter__(self) -> Iterator[int]:
        return chain.from_iterable(self.batches)


class SamplerDraws:
    """A draw follows from the seed, the pass's number and how the sampler was built, so a resumed run has the same."""

    def __init__(self, sampler: Any, count: int, seed: int, ranks: Ranks) -> None:
        # On several ranks, Lightning has wrapped the user's sampler in one that divides its draw among them.
        self._sampler = getattr(getattr(sampler, "dataset", None), "_sampler", sampler)
        self._is_whole = self._sampler is not sampler
        self._count, self._seed, self._ranks = count, seed, ranks
        self._given = given = sampler.batches if isinstance(sampler, Unbatched) else self._sampler
        self.name = type(given).__name__
        levels: list[Any] = [given, getattr(given, "sampler", None)]
        self._by_epoch = [each for each in levels if hasattr(each, "set_epoch")]
        self._ends, self._size = isinstance(given, Sized), count
        self._endless: Iterator[int] = iter(())
        self._first = self._ids = np.empty(0, np.int64)
        self._number = -1

    @property
    def _is_stateless(self) -> bool:
        return self._ends and (bool(self._by_epoch) or getattr(self._given, "generator", True) is None)

    def continuing(self, earlier: "SamplerDraws | None") -> "SamplerDraws":
        """A sampler that has been drawn from has moved on, so drawing the same passes again would lose samples."""
        is_same = earlier is not None and earlier._given is self._given and earlier._count == self._count
        return earlier if earlier and is_same and not earlier._is_stateless else self

    def draw(self, number: int) -> np.ndarray:
        """All ranks must call this, first for pass 0."""
        if not number and len(self._first):
            return self._first
        if number != self._number:
            # A sampler may have a generator of its own, which a resumed run has to move on.
            for earlier in () if self._is_stateless else range(self._number + 1, number):
                self._own(earlier)
            self._number, self._ids = number, self._checked(self._joined(to_numpy(self._own(number))))
            self._first = self._first if number else self._ids
        return self._ids

    def _own(self, number: int) -> list[Any]:
        with OwnRandomness(self._seed, number).in_use():
            for sampler in self._by_epoch:
                sampler.set_epoch(number)
            if self._ends:
                # Some samplers never end though they have a length, and others understate it a little.
                most = 2 * len(self._sampler) + self._count if isinstance(self._sampler, Sized) else None
                if len(ids := list(islice(rest := iter(self._sampler), most))) != most:
                    return ids
                self._ends, self._size, self._endless = False, len(self._sampler), chain(ids, rest)
            if not (ids := list(islice(self._endless, self._size))):
                self._endless = iter(self._sampler)
            return ids or list(islice(self._endless, self._size))

    def _joined(self, own: np.ndarray) -> np.ndarray:
        """A sampler that gives the ranks different samples has divided the pass among them itself."""
        if own.dtype.kind not in "iuf" or own.ndim != 1 or len(set(self._ranks.gather(checksum(own)))) == 1:
            return own
        if not self._is_whole:
            # Ranks that split a model may or may not have been given the same part.
            parts = list({checksum(part): part for part in self._ranks.gather(own)}.values())
        else:
            parts = self._ranks.by_replica(own)
            if all(np.array_equal(np.sort(part), np.sort(parts[0])) for part in parts):
                return parts[0]
            # As Lightning's wrapper would, each rank takes its turns of its own draw.
            parts = [part[replica :: len(parts)] for replica, part in enumerate(parts)]
        turns = np.concatenate([np.arange(len(part)) for part in parts])
        return np.concatenate([part for part in parts if len(part)] or parts)[turns.argsort(kind="stable")]

    def _checked(self, ids: np.ndarray) -> np.ndarray:
        if not len(ids):
            raise ValueError(f"The DataLoader's {self.name} gave no samples.")
        if ids.ndim != 1 or ids.dtype.kind not in "iu" or ids.min() < 0 or ids.max() >= self._count:
            raise ValueError(
                f"The DataLoader's {self.name} must give indices from 0 to {self._count - 1:,}, by which the samples' "
                f"metrics are found, but gave {ids.dtype}{list(ids.shape)} with others."
            )
        return ids

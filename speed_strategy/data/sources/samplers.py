"""A sampler of the user's own says which samples each pass has."""

import random
from collections.abc import Iterator, Sized
from itertools import chain, islice
from typing import Any

import numpy as np
import torch
from torch.utils.data import DistributedSampler, RandomSampler, SequentialSampler

from speed_strategy.data.analysis import checksum
from speed_strategy.data.fingerprint import random_state_kept, to_numpy
from speed_strategy.data.sources.base import Ranks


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
        own = sampler.batches if isinstance(sampler, Unbatched) else self._sampler
        self.name, self._ends = type(own).__name__, isinstance(own, Sized)
        self._by_epoch = [each for each in (own, getattr(own, "sampler", None)) if hasattr(each, "set_epoch")]
        self._is_stateless = self._ends and (bool(self._by_epoch) or getattr(own, "generator", True) is None)
        self._endless: Iterator[int] = iter(())
        self._number, self._ids = -1, np.empty(0, np.int64)

    def draw(self, number: int) -> np.ndarray:
        """All ranks must call this."""
        if number != self._number:
            # A sampler may have a generator of its own, which a resumed run has to move on.
            for earlier in () if self._is_stateless else range(self._number + 1, number):
                self._own(earlier)
            self._number, self._ids = number, self._checked(self._joined(to_numpy(self._own(number))))
        return self._ids

    def _own(self, number: int) -> list[Any]:
        with random_state_kept():
            seed = int(np.random.SeedSequence([self._seed, number]).generate_state(1)[0])
            for set_seed in random.seed, np.random.seed, torch.default_generator.manual_seed:
                set_seed(seed)
            for sampler in self._by_epoch:
                sampler.set_epoch(number)
            if self._ends:
                return list(self._sampler)
            # It may never end, so a pass takes as many as the dataset has.
            if not (ids := list(islice(self._endless, self._count))):
                self._endless = iter(self._sampler)
            return ids or list(islice(self._endless, self._count))

    def _joined(self, own: np.ndarray) -> np.ndarray:
        """A sampler that gives the ranks different samples has divided the pass among them itself."""
        if own.dtype.kind not in "iuf" or own.ndim != 1 or len(set(self._ranks.gather(checksum(own)))) == 1:
            return own
        parts = self._ranks.by_replica(own)
        if self._is_whole:
            return parts[0]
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

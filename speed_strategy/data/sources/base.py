"""What the two kinds of source have in common."""

import random
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch

from speed_strategy.data.batching import BatchOrder, PlainOrder
from speed_strategy.data.curriculum import CurriculumOptions
from speed_strategy.data.fingerprint import random_state_kept
from speed_strategy.data.order import Samples
from speed_strategy.data.packing.options import PackingOptions
from speed_strategy.data.packing.order import PackingOrder
from speed_strategy.data.progress import Progress
from speed_strategy.data.pruning.options import LossPruningOptions
from speed_strategy.data.select import SelectOptions
from speed_strategy.data.token_budget import BudgetOrder, TokenBudgetOptions
from speed_strategy.ranks import gather_objects

Options = TypeVar("Options")


class Choosers:
    """The techniques that decide which samples a batch has."""

    def __init__(self, techniques: Sequence[Any]) -> None:
        self.select = only(techniques, SelectOptions, "Give one of them all the metrics.")
        self.pruning = only(techniques, LossPruningOptions, "Keep one.")
        self.curriculum = only(techniques, CurriculumOptions, "Give one of them all the metrics.")
        self.budget = only(techniques, TokenBudgetOptions, "Keep one.")
        self.packing = only(techniques, PackingOptions, "Keep one.")
        if self.budget and self.packing:
            raise ValueError("TokenBudget and Packing would both decide how many samples a batch has. Keep one.")
        self.all = [each for each in (self.curriculum, self.budget, self.packing, self.select, self.pruning) if each]

    @property
    def name(self) -> str:
        return type(self.all[0]).__name__.removesuffix("Options")

    @property
    def seed(self) -> int:
        return self.all[0].seed

    def order(self, samples: Samples, batch_size: int, drop_last: bool, shuffles: bool = True) -> BatchOrder:
        if self.budget:
            return BudgetOrder(self.budget, samples)
        if self.packing:
            return PackingOrder(self.packing, samples, batch_size)
        return PlainOrder(len(samples), batch_size, drop_last, self.seed if shuffles else None)


def only(techniques: Sequence[Any], kind: type[Options], remedy: str) -> Options | None:
    found = [technique for technique in techniques if isinstance(technique, kind)]
    if len(found) > 1:
        raise ValueError(f"The trainer has {type(found[0]).__name__} {len(found)} times. {remedy}")
    return found[0] if found else None


@dataclass(frozen=True)
class Ranks:
    """This process is `replica` of the `replicas` that get batches of their own. Ranks that split a model share."""

    replica: int
    replicas: int
    world_size: int

    def gather(self, value: Any) -> list[Any]:
        return gather_objects(self.world_size, value)

    def by_replica(self, value: Any) -> list[Any]:
        values = dict(reversed(self.gather((self.replica, value))))
        return [values[replica] for replica in sorted(values)]

    def require_alike(self, view: str) -> None:
        """Each rank works out the whole order and takes its part. With different inputs, they would overlap or hang."""
        views = self.gather(view)
        if other := next((rank for rank, view in enumerate(views) if view != views[0]), None):
            raise ValueError(
                f"The ranks disagree about the data. Rank 0 has: {views[0]}. Rank {other} has: {views[other]}. "
                "Give every rank the whole dataset and the same options, and seed any random_split."
            )


class OwnRandomness:
    """A seeded state of the global random generators, in which a sampler or a stream draws apart from the training."""

    def __init__(self, *entropy: int) -> None:
        seed = int(np.random.SeedSequence(entropy).generate_state(1)[0])
        self._python, self._numpy = random.Random(seed).getstate(), np.random.RandomState(seed).get_state()
        self._torch = torch.Generator().manual_seed(seed).get_state()

    @contextmanager
    def in_use(self) -> Iterator[None]:
        with random_state_kept():
            random.setstate(self._python)
            np.random.set_state(self._numpy)
            torch.set_rng_state(self._torch)
            yield
            self._python, self._numpy, self._torch = random.getstate(), np.random.get_state(), torch.get_rng_state()


class Planned(NamedTuple):
    """What is known of a batch before it is loaded.

    Attributes:
        step_samples: How many its step has, on all ranks.
        after: The fields of `Progress` that change once that step is finished.
        ids, weights, lengths: For each of its samples, the index, the weight in the loss and the tokens.
    """

    step: int
    step_samples: int
    after: dict[str, Any]
    ids: np.ndarray
    weights: np.ndarray | None
    lengths: np.ndarray | None


class Source:
    """
    Attributes:
        identity: What `Progress` holds a position in.
    """

    identity: str

    def __init__(self, choosers: Choosers, progress: Progress, ranks: Ranks) -> None:
        self._choosers, self._progress, self.ranks = choosers, progress, ranks

    def _adopt_position(self) -> None:
        progress = self._progress
        if progress.order and progress.order != self.identity:
            warnings.warn(
                f"The order of samples was that of: {progress.order}. It is now that of: {self.identity}. "
                "The schedules go on, but with a new pass over the data.",
                stacklevel=2,
            )
            progress.lap, progress.offset, progress.chosen = progress.lap + 1, 0, {}
        progress.order = self.identity

    def batches(self, count: int | None, accumulation: int, epoch: int) -> Iterator[Any]:
        """This rank's next `count` batches or else the epoch's rest, from the step after the last finished one."""
        raise NotImplementedError

    def take(self) -> Planned:
        """For the batch that the trainer is about to train on."""
        raise NotImplementedError

    def steps_left(self, accumulation: int) -> int | None:
        """In this epoch, if that is one pass over the data."""
        return None

    def carry_into(self, epoch: int) -> None:
        """The stopped run's unfinished epoch goes on under this number."""

    def close(self) -> None:
        pass

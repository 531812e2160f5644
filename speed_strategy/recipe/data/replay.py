"""Makes the user's own loader give the same batches after a resume, whatever it shuffles or augments with."""

import itertools
import random
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from lightning.fabric.utilities.data import sized_len

from speed_strategy.data.loaders import StandIn
from speed_strategy.fabric._compat import set_sampler_epoch
from speed_strategy.recipe.errors import RecipeError

_END = object()


class Replayable(StandIn):
    """It seeds the global generators before each batch, which also settles the dropout of that batch's step.

    `place` gives the epoch, and the number of its batches that have been trained on. Those are loaded and dropped.
    """

    def __init__(self, original: Any, seed: int, rank: int, place: Callable[[], tuple[int, int]]) -> None:
        if sized_len(original) == 0:
            raise _no_batches()
        super().__init__(original, 0, self._rest_of_epoch)
        self._seed, self._rank, self._place = seed, rank, place

    def __len__(self) -> int:
        return len(self.original)

    def __getattr__(self, name: str) -> Any:
        # A trainer would have a loader with a state skip the same batches once more.
        if name in ("state_dict", "load_state_dict"):
            raise AttributeError(name)
        return super().__getattr__(name)

    def _rest_of_epoch(self) -> Iterator[Any]:
        epoch, done = self._place()
        set_sampler_epoch(self.original, epoch)
        # A sampler draws its order by the first batch, and all ranks must draw the same one.
        _seed_all(self._seed, epoch)
        batches = iter(self.original)
        for number in itertools.count(1):
            if (batch := next(batches, _END)) is _END:
                if number == 1:  # Or the trainer would go through empty epochs for ever.
                    raise _no_batches()
                return
            if number > done:
                yield batch
            _seed_all(self._seed, epoch, number, self._rank)


def _no_batches() -> RecipeError:
    return RecipeError(
        "train_dataloader gives no batch. It must have some for each rank, and be able to give them in every epoch."
    )


def _seed_all(*entropy: int) -> None:
    seed = int(np.random.SeedSequence(entropy).generate_state(1)[0])
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)

"""Documents to fixed-length sequences, and the share of them that each rank reads."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from speed_strategy.recipe.errors import RecipeError
from speed_strategy.recipe.schema import DataSection
from speed_strategy.recipe.tokenizer import Tokenizer

IGNORED_LABEL = -100


@dataclass(frozen=True)
class Sequences:
    """Token ids, one sequence a row."""

    train: torch.Tensor
    validation: torch.Tensor


def pack(documents: Sequence[str], tokenizer: Tokenizer, data: DataSection) -> Sequences:
    """Join the documents with end tokens, cut them into sequences, and hold out the last ones."""
    tokens = np.concatenate([np.array([*tokenizer.encode(text), tokenizer.end_id], np.int32) for text in documents])
    length = data.sequence_length
    count = len(tokens) // length
    if count < 2:
        raise RecipeError(
            f"{data.path} is too short: it has {len(tokens)} tokens, and one sequence each for training and "
            f"validation takes {2 * length}. Give data.path more text, or lower data.sequence_length."
        )
    rows = torch.from_numpy(tokens[: count * length]).view(count, length)
    held_out = min(max(round(count * data.validation_fraction), 1), count - 1)
    return Sequences(train=rows[:-held_out], validation=rows[-held_out:])


@dataclass(frozen=True, kw_only=True)
class TrainingBatches:
    """One rank's next `count` batches, from position `start` of an endless stream of shuffled passes over `rows`.

    The stream depends on the seed alone, so a run can resume at any position with any number of ranks.
    """

    rows: torch.Tensor
    seed: int
    start: int
    count: int
    batch_size: int
    rank: int
    world_size: int

    def __len__(self) -> int:
        return self.count

    def __iter__(self) -> Iterator[torch.Tensor]:
        stream = self._stream()
        for _ in range(self.count):
            indices = [next(stream) for _ in range(self.batch_size * self.world_size)]
            yield self.rows[indices[self.rank :: self.world_size]].long()

    def _stream(self) -> Iterator[int]:
        epoch, offset = divmod(self.start, len(self.rows))
        while True:
            yield from map(int, np.random.default_rng([self.seed, epoch]).permutation(len(self.rows))[offset:])
            epoch, offset = epoch + 1, 0


@dataclass(frozen=True, kw_only=True)
class ValidationBatches:
    """One rank's inputs and labels. Every row is on exactly one rank, and all ranks have as many batches."""

    rows: torch.Tensor
    batch_size: int
    rank: int
    world_size: int

    def __len__(self) -> int:
        return -(-len(self.rows) // (self.batch_size * self.world_size))

    def __iter__(self) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        for chunk in self.rows.split(self.batch_size * self.world_size):
            ids = chunk[self.rank :: self.world_size].long()
            if len(ids):
                yield ids, ids
            else:
                # A forward pass may run collectives, so a rank that is out of rows runs one that counts for nothing.
                filler = chunk[:1].long()
                yield filler, torch.full_like(filler, IGNORED_LABEL)

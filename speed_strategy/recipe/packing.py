"""Documents to sequences, and the share of them that each rank reads."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

from speed_strategy.recipe.errors import RecipeError
from speed_strategy.recipe.sections import DataSection
from speed_strategy.recipe.tokenizer import Tokenizer

IGNORED_LABEL = -100

# A matrix if all sequences have one length.
Rows = torch.Tensor | list[torch.Tensor]


@dataclass(frozen=True)
class Sequences:
    """Token ids, one sequence a row."""

    train: Rows
    validation: Rows

    def describe(self) -> str:
        return f"{count_tokens(self.train):,} tokens for training and {count_tokens(self.validation):,} for validation"


def pack(documents: Sequence[str], tokenizer: Tokenizer, data: DataSection) -> Sequences:
    """End each document with an end token, cut them into sequences, joined or apart, and hold out the last ones."""
    encoded = [torch.tensor([*tokenizer.encode(text), tokenizer.end_id], dtype=torch.int32) for text in documents]
    length, total = data.sequence_length, count_tokens(encoded)
    rows: Rows
    if data.packing:
        rows = torch.cat(encoded)[: total // length * length].view(-1, length)
        needed = f"one sequence each for training and validation takes {2 * length}"
    else:
        # One token alone has no next one to predict.
        rows = [piece for document in encoded for piece in document.split(length) if len(piece) > 1]
        needed = "training and validation need a sequence each"
    if (count := len(rows)) < 2:
        raise RecipeError(
            f"{data.path} is too short: it has {total} tokens, and {needed}. "
            "Give data.path more text, or lower data.sequence_length."
        )
    held_out = min(max(round(count * data.validation_fraction), 1), count - 1)
    return Sequences(train=rows[:-held_out], validation=rows[-held_out:])


def count_tokens(rows: Rows) -> int:
    return rows.numel() if isinstance(rows, torch.Tensor) else sum(map(len, rows))


def pad(rows: Rows) -> torch.Tensor:
    """The rows as labels, as long as the longest."""
    return pad_sequence(list(rows), batch_first=True, padding_value=IGNORED_LABEL).long()


@dataclass(frozen=True, kw_only=True)
class TrainingBatches:
    """One rank's next `count` batches, from position `start` of an endless stream of shuffled passes over `rows`.

    The stream depends on the seed alone, so a run can resume at any position with any number of ranks.
    """

    rows: Rows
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
            yield pad([self.rows[index] for index in indices[self.rank :: self.world_size]])

    def _stream(self) -> Iterator[int]:
        epoch, offset = divmod(self.start, len(self.rows))
        while True:
            yield from map(int, np.random.default_rng([self.seed, epoch]).permutation(len(self.rows))[offset:])
            epoch, offset = epoch + 1, 0


@dataclass(frozen=True, kw_only=True)
class ValidationBatches:
    """One rank's inputs and labels. Every row is on exactly one rank, and all ranks have as many batches."""

    rows: Rows
    batch_size: int
    rank: int
    world_size: int

    def __len__(self) -> int:
        return -(-len(self.rows) // (self.batch_size * self.world_size))

    def __iter__(self) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        size = self.batch_size * self.world_size
        for start in range(0, len(self.rows), size):
            chunk = self.rows[start : start + size]
            if len(own := chunk[self.rank :: self.world_size]):
                labels = pad(own)
                yield labels.clamp(min=0), labels
            else:
                # A forward pass may run collectives, so a rank that is out of rows runs one that counts for nothing.
                filler = pad(chunk[:1])
                yield filler, torch.full_like(filler, IGNORED_LABEL)

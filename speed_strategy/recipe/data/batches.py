"""Which sequences each rank reads together, so that the model makes of each what it would make of it alone."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch

from speed_strategy.data.token_budget import TokenBudgetOptions
from speed_strategy.recipe.config.schema import Recipe
from speed_strategy.recipe.data.packing import IGNORED_LABEL, Rows, Sample
from speed_strategy.recipe.data.sequences import Sequences

Batch = dict[str, torch.Tensor]


def collate(samples: Sequence[Sample], width: int | None = None) -> Batch:
    """Pad on the right, to `width` or else to the longest."""
    lengths = torch.tensor([len(sample["input_ids"]) for sample in samples])
    columns = torch.arange(width or int(lengths.max()))
    real = columns < lengths[:, None]
    # To the model, each token of padding after packed examples is one more of them. Rotary scaling may go by the
    # highest position, so none is higher than a real one.
    # Its token is one that is trained on anyway. A model may have a zero row for another, whose gradient is NaN.
    padding = {"input_ids": int(samples[0]["input_ids"][0]), "labels": IGNORED_LABEL, "position_ids": 0}
    batch = {"attention_mask": real}
    for key in samples[0]:
        batch[key] = torch.full_like(real, padding[key], dtype=torch.long)
        batch[key][real] = torch.cat([sample[key] for sample in samples])
    return batch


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

    def __iter__(self) -> Iterator[Batch]:
        stream = self._stream()
        for _ in range(self.count):
            indices = [next(stream) for _ in range(self.batch_size * self.world_size)]
            yield collate([self.rows[index] for index in indices[self.rank :: self.world_size]], self.rows.width)

    def _stream(self) -> Iterator[int]:
        epoch, offset = divmod(self.start, len(self.rows))
        while True:
            yield from map(int, np.random.default_rng([self.seed, epoch]).permutation(len(self.rows))[offset:])
            epoch, offset = epoch + 1, 0


@dataclass(frozen=True, kw_only=True)
class ValidationBatches:
    """One rank's batches. Every row is on exactly one rank, and all ranks have as many batches."""

    rows: Rows
    batch_size: int
    rank: int
    world_size: int

    def __len__(self) -> int:
        return -(-len(self.rows) // (self.batch_size * self.world_size))

    def __iter__(self) -> Iterator[Batch]:
        size = self.batch_size * self.world_size
        for start in range(0, len(self.rows), size):
            own = range(start, min(start + size, len(self.rows)))[self.rank :: self.world_size]
            batch = collate([self.rows[index] for index in own or [start]])
            if not own:
                # A forward pass may run collectives, so a rank that is out of rows runs one that counts for nothing.
                batch["labels"].fill_(IGNORED_LABEL)
            yield batch


@dataclass(frozen=True, kw_only=True)
class Traits:
    """
    Attributes:
        adds_loss: Whether the model adds a term to the cross-entropy, such as a router's.
        packs: Whether examples in one row stay apart if positions start again at each.
        needs_mask: Whether padding on the right changes a result unless it is masked.
        pads: Whether it changes none, given the mask if that is needed.
    """

    adds_loss: bool = False
    packs: bool = True
    needs_mask: bool = False
    pads: bool = True

    def inputs(self, batch: Batch, training: bool) -> dict[str, Any]:
        # A mask rules out the fastest attention, and stops transformers from looking for packed examples.
        unused = {"attention_mask": not self.needs_mask, "labels": not (self.adds_loss and training)}
        return {key: value.long() for key, value in batch.items() if not unused.get(key)} | {"use_cache": False}


@dataclass(frozen=True, kw_only=True)
class BatchLayout:
    """How a run's examples share micro-batches.

    Attributes:
        by_length: Why examples are batched by length, one to a row. None if they are batched as the data section says.
        longest_shared: A longer example has a micro-batch to itself. None for no limit.
    """

    traits: Traits = field(default_factory=Traits)
    by_length: str | None = None
    longest_shared: int | None = None

    def arrange(self, sequences: Sequences) -> Sequences:
        if not self.by_length:
            return sequences
        train, validation = (replace(rows, firsts=None, width=None) for rows in (sequences.train, sequences.validation))
        return replace(sequences, train=train, validation=validation)

    def budget(self, recipe: Recipe, rows: Rows) -> TokenBudgetOptions:
        """Unless the recipe has its own, a micro-batch has as many positions as the data section gives it."""
        data = recipe.data
        options: dict[str, Any] = recipe.token_budget or {
            "max_tokens": data.batch_size * data.sequence_length,
            "max_batch_size": None if data.packing else data.batch_size,
        }
        lengths = rows.lengths
        if self.longest_shared is not None:
            lengths = np.where(lengths > self.longest_shared, np.maximum(lengths, options["max_tokens"]), lengths)
        return TokenBudgetOptions({"seqlen": lengths}, **options, seed=recipe.seed)

    def validation_batch_size(self, recipe: Recipe, rows: Rows) -> int:
        data = recipe.data
        if not self.by_length:
            return data.batch_size
        longest = int(rows.lengths.max())
        if self.longest_shared is not None and longest > self.longest_shared:
            return 1
        return data.batch_size * data.sequence_length // longest if data.packing else data.batch_size

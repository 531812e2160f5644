"""Which sequences each rank reads together, so that the model makes of each what it would make of it alone."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from speed_strategy.data.token_budget import TokenBudgetOptions
from speed_strategy.recipe.config.schema import Recipe
from speed_strategy.recipe.data.balancing import Balancing
from speed_strategy.recipe.data.packing import IGNORED_LABEL, Rows, Sample
from speed_strategy.recipe.data.sequences import Sequences
from speed_strategy.recipe.errors import RecipeError

Batch = dict[str, torch.Tensor]
# In a batch of preferences, each token's example: 2n for the chosen one of pair n, and 2n + 1 for the rejected.
SIDE_IDS = "sides"
# Under loss pruning, the place of each token's sequence among this rank's in the step.
PLACES = "places"


def collate(samples: Sequence[Sample], width: int | None = None) -> Batch:
    """Pad on the right, to `width` or else to the longest."""
    lengths = torch.tensor([len(sample["input_ids"]) for sample in samples])
    columns = torch.arange(width or int(lengths.max()))
    real = columns < lengths[:, None]
    padding = _padding(int(samples[0]["input_ids"][0]))
    batch = {"attention_mask": real}
    for key in samples[0]:
        batch[key] = torch.full_like(real, padding[key], dtype=torch.long)
        batch[key][real] = torch.cat([sample[key] for sample in samples])
    return batch


def _padding(token: int) -> dict[str, int]:
    """`token` is one that is trained on anyway. A model may have a zero row for another, whose gradient is NaN."""
    # To the model, each token of padding after packed examples is one more of them. Rotary scaling may go by the
    # highest position, so none is higher than a real one.
    ours = dict.fromkeys((SIDE_IDS, PLACES), -1)
    return {"input_ids": token, "labels": IGNORED_LABEL, "attention_mask": False, "position_ids": 0} | ours


def batch_of(rows: Rows, indices: Sequence[int], width: int | None, row_length: int) -> Batch:
    """A forward pass may run collectives, so without `indices` there is still a batch, of a little padding."""
    samples = [rows[index] for index in indices or [0]]
    if rows.pairs:
        samples = _sides(samples)
    batch = collate(_sharing_rows(samples, row_length) if row_length else samples, width)
    if not indices:
        batch = {key: value[:1, :2].clone() for key, value in batch.items()}
        batch["attention_mask"].fill_(False)
        batch["labels"].fill_(IGNORED_LABEL)
    return batch


def filled(batch: Batch, height: int, width: int) -> Batch:
    """With rows and columns of padding, up to this shape."""
    rows, columns = batch["input_ids"].shape
    if (rows, columns) == (height, width):
        return batch
    padding = _padding(int(batch["input_ids"][0, 0]))
    return {key: F.pad(batch[key], (0, width - columns, 0, height - rows), value=padding[key]) for key in batch}


def restarted(batch: Batch) -> Batch:
    """A document that a reshaped row begins in the middle of counts its positions from there."""
    if (positions := batch.get("position_ids")) is None:
        return batch
    return batch | {"position_ids": positions.minimum(torch.arange(positions.shape[1]))}


def _sides(pairs: Sequence[Sample]) -> list[Sample]:
    sides: list[Sample] = []
    for pair in pairs:
        second = int((pair["position_ids"] == 0).nonzero()[1])
        for part in (slice(second), slice(second, None)):
            ids, labels = pair["input_ids"][part], pair["labels"][part]
            sides.append({"input_ids": ids, "labels": labels, SIDE_IDS: torch.full_like(ids, len(sides))})
    return sides


def _sharing_rows(examples: list[Sample], row_length: int) -> list[Sample]:
    """In the fewest rows of up to `row_length`, which are about equally long."""
    apart = []
    for example in sorted(examples, key=_length, reverse=True):
        positions = torch.arange(_length(example))
        labels = example["labels"].where(positions > 0, IGNORED_LABEL)
        apart.append(example | {"labels": labels, "position_ids": positions})
    for count in range(-(-_length(*apart) // row_length), len(apart)):
        rows: list[list[Sample]] = [[] for _ in range(count)]
        for example in apart:
            min(rows, key=lambda row: _length(*row)).append(example)
        if max(_length(*row) for row in rows) <= row_length:
            return [{key: torch.cat([example[key] for example in row]) for key in row[0]} for row in rows]
    return examples


def _length(*samples: Sample) -> int:
    return sum(len(sample["input_ids"]) for sample in samples)


@dataclass(frozen=True, kw_only=True)
class TrainingBatches:
    """One rank's next `count` batches, from position `start` of an endless stream of shuffled passes over `rows`.

    The stream depends on the seed alone, so a run can resume at any position with any number of ranks.

    Attributes:
        per_step: If given, each step of this many batches stays within one pass, and so the last of a pass is short.
        row_length: Up to which the examples of a batch share rows. 0 if they don't.
    """

    rows: Rows
    seed: int
    start: int
    count: int
    batch_size: int
    rank: int
    world_size: int
    per_step: int | None = None
    row_length: int = 0

    def __len__(self) -> int:
        return self.count

    def __iter__(self) -> Iterator[Batch]:
        stream, place, size = self._stream(), self.start, self.batch_size * self.world_size
        stop = place + self.count * size
        for number in range(self.count):
            if self.per_step and number % self.per_step == 0:
                stop = (place // len(self.rows) + 1) * len(self.rows)
            indices = list(itertools.islice(stream, min(size, stop - place)))
            place += len(indices)
            yield batch_of(self.rows, indices[self.rank :: self.world_size], self.rows.width, self.row_length)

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
    row_length: int = 0

    def __len__(self) -> int:
        return -(-len(self.rows) // (self.batch_size * self.world_size))

    def __iter__(self) -> Iterator[Batch]:
        size = self.batch_size * self.world_size
        for start in range(0, len(self.rows), size):
            own = range(start, min(start + size, len(self.rows)))[self.rank :: self.world_size]
            yield batch_of(self.rows, own, None, self.row_length)


@dataclass(frozen=True, kw_only=True)
class Traits:
    """
    Attributes:
        adds_loss: Whether the model adds a term to the cross-entropy, other than `balancing`.
        balancing: The loss that a mixture of experts is meant to be trained with, besides.
        packs: Whether examples in one row stay apart if positions start again at each.
        needs_mask: Whether padding on the right changes a result unless it is masked.
        pads: Whether it changes none, given the mask if that is needed.
    """

    adds_loss: bool = False
    balancing: Balancing | None = None
    packs: bool = True
    needs_mask: bool = False
    pads: bool = True

    def inputs(self, batch: Batch, training: bool) -> dict[str, Any]:
        # A mask rules out the fastest attention, and stops transformers from looking for packed examples.
        unused = {"attention_mask": not self.needs_mask, "labels": not (self.adds_loss and training)}
        unused |= dict.fromkeys((SIDE_IDS, PLACES), True)
        inputs = {key: value.long() for key, value in batch.items() if not unused.get(key)}
        if self.needs_mask:  # A model may divide by the number of tokens, and a batch may be all padding.
            inputs["attention_mask"] = F.pad(inputs["attention_mask"][:, 1:], (1, 0), value=1)
        return inputs | {"use_cache": False}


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

    def shared_with(self, other: "BatchLayout") -> "BatchLayout":
        """One that also suits a second model, which gets the same batches."""
        ours, theirs = self.traits, other.traits
        traits = replace(ours, packs=ours.packs and theirs.packs, needs_mask=ours.needs_mask or theirs.needs_mask)
        limits = [limit for limit in (self.longest_shared, other.longest_shared) if limit is not None]
        reason = self.by_length or other.by_length
        return BatchLayout(traits=traits, by_length=reason, longest_shared=min(limits, default=None))

    def for_pairs(self) -> "BatchLayout":
        """A pair's examples must be in one micro-batch. If they can't share a row, each gets its own."""
        if self.longest_shared is not None:
            raise RecipeError(
                f"DPO puts a pair's examples in one micro-batch, but {self.by_length}. Lower data.sequence_length, or "
                "choose another model."
            )
        return replace(self, by_length=None)

    def row_length(self, recipe: Recipe) -> int:
        """Up to which a micro-batch's examples share rows, or else 0. Pairs are packed only so."""
        data = recipe.data
        is_wanted = data.padding_free or (data.packing and recipe.objective.name == "dpo")
        return data.sequence_length if is_wanted and self.traits.packs and not self.by_length else 0

    def packs(self, recipe: Recipe, rows: Rows) -> bool:
        """Whether a row may have several examples, which only their positions tell apart."""
        return bool(self.row_length(recipe)) or (rows.width is not None and not self.by_length)

    def arrange(self, sequences: Sequences) -> Sequences:
        if not self.by_length:
            return sequences
        return replace(sequences, train=sequences.train.unpacked(), validation=sequences.validation.unpacked())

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

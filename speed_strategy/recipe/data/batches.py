"""The sequences that each rank reads, as batches."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from speed_strategy.recipe.data.packing import IGNORED_LABEL, Rows, Sample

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

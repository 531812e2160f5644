"""Runs a fit's data techniques together, and counts what it has trained on."""

import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from torch.utils.data import DataLoader, IterableDataset

from speed_strategy.data.batches import Key, count_tokens, padding_mask, sequences
from speed_strategy.data.length_warmup import LengthWarmupOptions
from speed_strategy.data.order import Samples
from speed_strategy.data.progress import Progress
from speed_strategy.data.sources.base import Choosers, Planned, Ranks, Source, only
from speed_strategy.data.sources.indexed import IndexedSource
from speed_strategy.data.sources.stream import StreamSource


class Feed:
    """For each batch a trainer calls `prepare`, then `add` once it is trained on, and `finish_step` after the update.

    Workers load ahead, but the position in `progress` moves only in `finish_step`.
    """

    def __init__(
        self, techniques: Sequence[Any], progress: Progress, rank: int, replicas: int, world_size: int
    ) -> None:
        """`rank` is one of the `replicas` that get batches of their own. Ranks that split a model share theirs."""
        self.choosers = choosers = Choosers(techniques)
        self.curriculum, self.budget, self.packing = choosers.curriculum, choosers.budget, choosers.packing
        self.warmup = only(techniques, LengthWarmupOptions, "Keep one.")
        if self.packing and self.warmup and self.warmup.mode == "reshape":
            raise ValueError('Packing keeps samples whole, which mode="reshape" would cut up. Use mode="truncate".')
        self.progress, self.ranks = progress, Ranks(rank, replicas, world_size)
        self._samples = self._tokens = 0
        self._known: tuple[Any, Samples] | None = None
        self._source: Source | None = None
        self._current: Planned | None = None
        self._warned = False

    @property
    def chooses_samples(self) -> bool:
        return bool(self.choosers.all)

    def attach(self, loader: Any, accumulation: int) -> int | None:
        """Take over the loader's order. Returns this rank's batches in an epoch, in whole steps; None for a stream."""
        start = f"{self.choosers.name} chooses the samples of each batch, so it needs"
        if not isinstance(loader, DataLoader):
            raise ValueError(f"{start} one torch DataLoader to train on, but got a {type(loader).__name__}.")
        if loader.batch_sampler is None:
            raise ValueError(f"{start} a DataLoader that makes batches, but this one has batch_size=None.")
        if hasattr(loader, "load_state_dict"):
            raise ValueError(
                f"{start} to keep the position in the data, which a {type(loader).__name__} does too. Use a torch "
                "DataLoader."
            )
        if isinstance(loader.dataset, IterableDataset):
            self._source = StreamSource(self.choosers, self.progress, self.ranks, loader)
            return None
        if self._known is None or self._known[0] is not loader.dataset:
            self._known = loader.dataset, Samples(loader)
        self._source = source = IndexedSource(self.choosers, self.progress, self.ranks, self._known[1], loader)
        self.ranks = source.ranks
        return source.epoch_length(accumulation)

    def close(self) -> None:
        if self._source:
            self._source.close()

    def batches(self, count: int | None, accumulation: int, epoch: int = 0) -> Iterator[Any]:
        """This rank's next `count` batches, or a stream's rest of `epoch`, after the last finished step."""
        assert self._source is not None
        return self._source.batches(count, accumulation, epoch)

    def place_in_epoch(self, done: int, count: int | None, accumulation: int, unlimited: int | None) -> int:
        """How many of the epoch's `count` batches to skip, for a checkpoint that was saved after `done` batches.

        The result is the start of a step: a checkpoint doesn't hold the gradients of an unfinished one.
        """
        before, self.progress.epoch = self.progress.epoch, [count or 0, accumulation, unlimited or 0]
        if not before or not done:
            place = -(-done // accumulation) * accumulation
            return min(place, count or place)
        steps_done = done // before[1]
        if not count or not before[0]:
            return min(steps_done * accumulation, count or steps_done * accumulation)
        if done >= before[0]:
            return count
        steps, is_changed = -(-count // accumulation), count == unlimited and before != self.progress.epoch
        left = self._source.steps_left(accumulation) if self._source and is_changed else None
        return (steps_done * steps // -(-before[0] // before[1]) if left is None else steps - left) * accumulation

    def carry_into(self, epoch: int) -> None:
        """A trainer that stops within an epoch may count it as ended. A stream would then start again."""
        if self._source:
            self._source.carry_into(epoch)

    @property
    def step(self) -> int:
        """The step of the batch in hand, counted from 1."""
        return self._current.step if self._current else self.progress.step + 1

    @property
    def ids(self) -> np.ndarray:
        """The indices in the dataset of the samples of the batch in hand."""
        assert self._current is not None
        return self._current.ids

    @property
    def weights(self) -> np.ndarray:
        """Those samples' weights in the loss."""
        assert self._current is not None
        return np.ones(len(self.ids), np.float32) if self._current.weights is None else self._current.weights

    @property
    def main_key(self) -> Key:
        return self.warmup.main_key if self.warmup else "input_ids"

    def prepare(self, batch: Any) -> tuple[Any, list[int]]:
        """The batch to train on, and this rank's samples and tokens in it."""
        self._current = current = self._source.take() if self._source else None
        if batch is None:
            return batch, [0, 0]
        key = self.main_key
        full = sequences(batch, key)
        samples = len(current.ids) if current else 0 if full is None else len(full)
        masked = full is not None and padding_mask(batch, full) is not None
        lengths = None if current is None or current.lengths is None else current.lengths.astype(np.int64)
        if self.warmup:
            batch = self.warmup.shorten(batch, self.step)
        if self.packing and lengths is not None:
            lengths = np.minimum(lengths, self.warmup.length(self.step)) if self.warmup else lengths
            return self.packing.pack(batch, lengths), [samples, int(lengths.sum())]
        # A curriculum alone may be of images or features, which have no tokens.
        if full is None or not (self.warmup or self.budget or (full.ndim == 2 and not full.is_floating_point())):
            return batch, [samples, 0]
        tokens = count_tokens(batch, key)
        if self.budget and lengths is not None:
            self._check_budget(full.shape[0] * full.shape[1], self.budget.max_tokens)
            if not masked and len(full) == samples:
                # With no mask to tell, the lengths say what is padding. Samples joined into one row have none.
                tokens = min(tokens, int(np.minimum(lengths, tokens // samples).sum()))
        return batch, [samples, tokens]

    def _check_budget(self, size: int, max_tokens: int) -> None:
        if size > max_tokens and not self._warned:
            self._warned = True
            warnings.warn(
                f"A batch has {size} positions, but max_tokens={max_tokens}: the collate_fn makes samples longer than "
                "their metric says. Pad only to a batch's longest sample, or set pad_to_multiple_of.",
                stacklevel=2,
            )

    def lr_scale(self) -> float:
        if not self.budget or not self._current:
            return 1.0
        return self.budget.lr_scale(self._current.step_samples)

    def add(self, samples: int, tokens: int) -> None:
        """Count a batch towards the step, given the sums over all ranks of what `prepare` returned."""
        self._samples += samples * self.ranks.replicas // self.ranks.world_size
        self._tokens += tokens * self.ranks.replicas // self.ranks.world_size

    def finish_step(self) -> dict[str, float]:
        """Returns what to log."""
        progress = self.progress
        progress.step = self.step
        progress.samples += self._samples
        progress.tokens += self._tokens
        if self._current:
            vars(progress).update(self._current.after)
        logs: dict[str, float] = {"samples": progress.samples, "batch_size": self._samples}
        if progress.tokens:
            logs["tokens"] = progress.tokens
        if self.curriculum:
            logs |= {f"difficulty/{name}": value for name, value in self.curriculum.difficulties(progress.step).items()}
        if self.warmup:
            logs["sequence_length"] = self.warmup.length(progress.step)
        if self.budget and self.budget.lr_scaling:
            logs["lr_scale"] = self.lr_scale()
        self._samples = self._tokens = 0
        return {f"data/{name}": value for name, value in logs.items()}

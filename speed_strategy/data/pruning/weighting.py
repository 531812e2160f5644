"""Weights the losses of the batch in hand, and records them. Nothing here waits for a GPU."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np
import torch
from torch import Tensor

from speed_strategy.data.batches import entries
from speed_strategy.data.pruning.standard_losses import unreduced
from speed_strategy.data.pruning.table import LossTable, Record
from speed_strategy.ops.core.tensors import widened

_IN_HAND: ContextVar["WeightedBatch | None"] = ContextVar("weighted_batch", default=None)
_WAY_OUT = (
    'Compute the loss with reduction="none", with the samples in the batch\'s order along its first axis, and train on '
    "speed_strategy.data.weighted_mean(losses)."
)


@torch.compiler.disable
def weighted_mean(losses: Tensor, mask: Tensor | None = None) -> Tensor:
    """The mean of `losses`. In a training step under `LossPruning`, it records each sample's and applies its weight.

    Args:
        losses: One for each sample, or [rows, ...] with one for each token or pixel.
        mask: Of the same shape, and true where a loss counts, as in `labels != -100`.
    """
    if mask is not None and mask.shape != losses.shape:
        raise ValueError(f"mask has shape {list(mask.shape)}, but must have that of the losses, {list(losses.shape)}.")
    counts = torch.ones_like(losses, dtype=torch.bool) if mask is None else mask != 0
    if (batch := _IN_HAND.get()) is None or not losses.requires_grad:
        return _mean(widened(losses).where(counts, 0.0).sum(), counts)
    return _mean(batch.weighted_sum(losses, counts), counts)


def _mean(total: Tensor, counts: Tensor) -> Tensor:
    return total / (count := counts.sum()).where(count > 0, 1)


def _possible_targets(batch: Any) -> Iterator[Tensor]:
    """A language model's are a row's next tokens. transformers keeps the row's length, and ignores its last place."""
    for _, entry in entries(batch):
        if isinstance(entry, Tensor) and entry.ndim:
            yield entry
            if entry.ndim == 2 and not entry.is_floating_point():
                yield from (entry[:, 1:], entry.roll(-1, 1))


class Tally:
    """The weights of some samples of one step, and the sums of their losses."""

    def __init__(self, table: LossTable, step: int, ids: np.ndarray, weights: np.ndarray) -> None:
        self._table, self._step, self.ids = table, step, ids
        # The last place is padding's.
        self._weights = torch.from_numpy(np.append(weights, 0).astype(np.float32))
        self._sums: Tensor | None = None

    def weighted_sum(self, losses: Tensor, counts: Tensor, places: Tensor) -> Tensor:
        """For each loss, `counts` has its part in a mean, and `places` its sample's place in `ids`, or -1."""
        losses, places = widened(losses).where(counts != 0, 0.0), places % len(self._weights)
        if self._sums is None:
            self._weights = self._weights.to(losses.device, non_blocking=True)
            # A GPU adds in any order, which in float64 doesn't show in the float32 that is kept. Apple's have none.
            self._sums = losses.new_zeros(
                2, len(self._weights), dtype=torch.float32 if losses.is_mps else torch.float64
            )
            self._table.add(Record(np.full(len(self.ids), self._step), self.ids, self._sums[:, :-1]))
        terms = torch.stack([each.detach().flatten().to(self._sums.dtype) for each in (losses, counts)])
        self._sums.index_add_(1, places.flatten(), terms)
        return (losses * self._weights[places]).sum()


class WeightedBatch:
    """One rank's batch, which a trainer may cut into consecutive micro-batches."""

    def __init__(self, tally: Tally, segments: Tensor | None, *, is_cut: bool, compares: bool) -> None:
        """`segments` has each packed token's place among the samples. `compares` lets `weigh` wait for the device."""
        self._tally, self._segments, self._is_cut, self._compares = tally, segments, is_cut, compares
        # Counted in samples, or in packed rows if the losses are of their tokens.
        self._start = self._stop = self._rows = 0
        self._is_trained_on = False

    @contextmanager
    def in_hand(self) -> Iterator[None]:
        token = _IN_HAND.set(self)
        try:
            yield
        finally:
            _IN_HAND.reset(token)

    def weighted_sum(self, losses: Tensor, counts: Tensor) -> Tensor:
        segments = self._segments if losses.ndim > 1 else None
        self._rows = len(self._tally.ids if segments is None else segments)
        self._stop = self._start + (len(losses) if losses.ndim else 0)
        if not losses.ndim or self._stop > self._rows or (self._stop < self._rows and not self._is_cut):
            raise self._mismatch(f"losses of shape {list(losses.shape)}")
        losses, counts = widened(losses).where(counts != 0, 0.0), counts.to(torch.float32)
        if segments is None:
            places = torch.arange(self._start, self._stop, device=losses.device)
            losses, counts = (each.reshape(len(places), -1).sum(1) for each in (losses, counts))
        elif losses.ndim == 2 and segments.shape[1] - losses.shape[1] in (0, 1):
            # Without the last position if the labels were shifted. A token is predicted only from its own sample.
            places = segments[self._start : self._stop, : losses.shape[1]].to(losses.device, non_blocking=True).long()
        else:
            raise self._mismatch(f"losses of shape {list(losses.shape)}")
        total = self._tally.weighted_sum(losses, counts, places)
        total.register_hook(self._note_gradient)
        return total

    def _note_gradient(self, gradient: Tensor) -> None:
        self._is_trained_on = True

    def weigh(self, loss: Any, batch: Any) -> Any:
        """What to train on in place of `loss`, which differs if that is just a standard loss on the batch's targets."""
        if self._stop > self._start or not isinstance(loss, Tensor) or (parts := unreduced(loss)) is None:
            return loss
        for entry in _possible_targets(batch):
            if entry.numel() != parts.target.numel():
                continue
            losses, counts, target = (each.reshape(entry.shape) for each in (parts.losses, parts.counts, parts.target))
            # A step may have sorted or mixed its samples.
            if not self._compares or ((entry.to(target) == target) | (counts == 0)).all():
                total = self.weighted_sum(losses, counts)
                return _mean(total, counts) if parts.is_mean else total
        return loss

    def end_micro_batch(self) -> None:
        """After its backward pass."""
        if self._stop == self._start:
            raise RuntimeError(
                "LossPruning got no loss for each sample in this step. It finds them itself only if the step's loss is "
                "just one of torch's common losses on targets from the batch, uncompiled and without label smoothing. "
                + _WAY_OUT
            )
        if not self._is_trained_on:
            raise RuntimeError(
                "The backward pass didn't go through the result of weighted_mean, so the samples that LossPruning kept "
                "have no weights. Train on that result."
            )
        self._start, self._is_trained_on = self._stop, False

    def end(self) -> None:
        if self._stop != self._rows:
            raise self._mismatch(f"{self._stop} rows of losses over its micro-batches")

    def _mismatch(self, got: str) -> ValueError:
        packed = "" if self._segments is None else f", packed as {list(self._segments.shape)},"
        return ValueError(f"LossPruning's batch has {len(self._tally.ids)} samples{packed} but got {got}. {_WAY_OUT}")

"""The keywords of `LossPruning`, and what it does under any trainer."""

import warnings
from collections.abc import Mapping
from numbers import Real
from typing import Any

import numpy as np

from speed_strategy.data.order import Analysis, checked_analysis, metric_values, shuffle_keys
from speed_strategy.data.pruning.collation import require_order_kept
from speed_strategy.data.pruning.rule import prune
from speed_strategy.data.pruning.table import LossTable
from speed_strategy.data.pruning.weighting import Tally, WeightedBatch
from speed_strategy.data.schedule import checked_count

# So that what a pass keeps is independent of its order, which comes from the same seed and number.
_SALT = 2303_04947
# In so many batches a standard loss's targets are compared with the batch's, which waits for the device.
_COMPARED = 8


class LossPruningOptions:
    def __init__(
        self,
        analysis: Analysis | None = None,
        *,
        keep: float = 0.7,
        anneal: float = 0.125,
        until_step: int | None = None,
        metric: str = "loss",
        seed: int = 0,
    ) -> None:
        """Each pass leaves out a random part of the samples with low losses, and weights the rest of those up.

        Args:
            analysis: The analyzer's folder, or a dict from the metric's name to its values. Without it, the first pass
                is whole.
            keep: The share of the samples in a pass, and of the steps in an epoch.
            anneal: A pass that starts in this last share of the run is whole.
            until_step: In place of `anneal`, a pass that starts after this step is whole.
            metric: The metric that holds the samples' first losses.
            seed: Decides which samples are left out, and the order.
        """
        self.analysis, self.metric = None if analysis is None else checked_analysis(analysis), metric
        self.keep, self.anneal = _checked_share("keep", keep), _checked_share("anneal", anneal)
        if not keep:
            raise ValueError("keep is 0, which would leave nothing to train on. Give a share above 0, such as 0.7.")
        self.until_step = None if until_step is None else checked_count("until_step", until_step, least=0)
        self.seed = checked_count("seed", seed, least=0)
        self.forget()

    @property
    def epoch_share(self) -> float:
        """Without an analysis the first pass is whole, and a run that ended within it would only lose data."""
        epochs = self._max_epochs() if self.analysis is None else None
        return min(max(self.keep, 1 / epochs), 1) if epochs else self.keep

    def forget(self) -> None:
        self.table, self._batches = LossTable(), 0
        self._first_losses: np.ndarray | None = None

    def attach(self, loader: Any) -> None:
        require_order_kept(loader)
        if self.analysis is None:
            self._first_losses = np.broadcast_to(np.float32("nan"), len(loader.dataset))
        else:
            self._first_losses = metric_values(self.analysis, self.metric, loader)
        self._fit_table()

    def load_losses(self, state: Mapping[str, Any]) -> None:
        self.table = LossTable.from_state_dict(state)
        self._fit_table()

    def _fit_table(self) -> None:
        if self._first_losses is None or (count := len(self._first_losses)) == len(self.table):
            return
        if len(self.table):
            warnings.warn(
                f"LossPruning has the losses of {len(self.table):,} samples, but the dataset now has {count:,}. "
                "It starts again without them.",
                stacklevel=2,
            )
        self.table = LossTable(count)

    def choose(self, ids: np.ndarray, number: int, step: int) -> tuple[np.ndarray, np.ndarray]:
        """The positions in `ids` that pass `number` keeps, and their weights in the loss. It starts at `step`."""
        assert self._first_losses is not None
        self.table.merge(self._world_size())
        is_whole = self._share_done(step - 1) >= 1 - self.anneal if self.until_step is None else step > self.until_step
        sizes = self.table.sizes[ids]
        losses = np.where(sizes > 0, self.table.losses[ids], self._first_losses[ids])
        keys = shuffle_keys(np.arange(len(ids)), self.seed, number, _SALT)
        return prune(losses, sizes, 1.0 if is_whole else self.keep, keys)

    def _world_size(self) -> int:
        raise NotImplementedError

    def _max_epochs(self) -> float | None:
        raise NotImplementedError

    def _share_done(self, steps: int) -> float:
        """How much of the run these steps are. 0 if it has no known end."""
        raise NotImplementedError

    def _weighted_batch(self, feed: Any, *, is_cut: bool) -> WeightedBatch:
        self._batches += 1
        tally = Tally(self.table, feed.step, feed.ids, feed.weights)
        segments = feed.packing.segments if feed.packing else None
        return WeightedBatch(tally, segments, is_cut=is_cut, compares=self._batches <= _COMPARED)


def require_whole_samples(feed: Any) -> None:
    if feed.warmup and feed.warmup.mode == "reshape":
        raise ValueError(
            'LossPruning weights the rows of a batch as samples, but mode="reshape" makes several rows of each. '
            'Let the length warm-up use mode="truncate".'
        )


def _checked_share(what: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{what} must be a number from 0 to 1, but is {value!r}.")
    if not 0 <= float(value) <= 1:
        raise ValueError(f"{what} must be a share from 0 to 1, but is {value}.")
    return float(value)

"""Fills each micro-batch up to a number of tokens, padding included."""

import bisect
from itertools import pairwise
from typing import Any

import numpy as np

from speed_strategy.config import unknown_name_message
from speed_strategy.data.analysis import checksum
from speed_strategy.data.curriculum import CurriculumOptions, CurriculumOrder, take
from speed_strategy.data.order import Analysis, Cursor, Draw, checked_analysis, metric_values, shuffle_keys
from speed_strategy.data.schedule import checked_count

_LR_POWERS = {"linear": 1.0, "sqrt": 0.5}
_PRIME = 2**61 - 1


class TokenBudgetOptions:
    def __init__(
        self,
        analysis: Analysis,
        *,
        max_tokens: int,
        metric: str = "seqlen",
        max_batch_size: int | None = None,
        pad_to_multiple_of: int = 1,
        lr_scaling: str | None = None,
        base_batch_size: int | None = None,
        seed: int = 0,
    ) -> None:
        """A batch's samples times its longest sample's length stay within `max_tokens`.

        Args:
            analysis: The analyzer's folder, or a dict from the metric's name to its values.
            max_tokens: The limit for each batch that a rank loads.
            metric: The metric that holds the samples' lengths.
            max_batch_size: The most samples in such a batch.
            pad_to_multiple_of: What the `collate_fn` rounds a batch's length up to.
            lr_scaling: "linear" or "sqrt" scales a step's learning rate by its samples over `base_batch_size`.
            base_batch_size: The samples in a step, over all ranks, that the learning rate was chosen for.
            seed: Decides the order.
        """
        self.analysis, self.metric = checked_analysis(analysis), metric
        self.max_tokens = checked_count("max_tokens", max_tokens)
        self.max_batch_size = None if max_batch_size is None else checked_count("max_batch_size", max_batch_size)
        self.pad_to_multiple_of = checked_count("pad_to_multiple_of", pad_to_multiple_of)
        self.lr_scaling = lr_scaling
        self.base_batch_size = None if base_batch_size is None else checked_count("base_batch_size", base_batch_size)
        self.seed = checked_count("seed", seed, least=0)
        if lr_scaling is not None and lr_scaling not in _LR_POWERS:
            raise ValueError(unknown_name_message("lr_scaling", str(lr_scaling), _LR_POWERS))
        if (lr_scaling is None) != (base_batch_size is None):
            raise ValueError(
                "lr_scaling and base_batch_size go together: give both or neither. base_batch_size is the number of "
                "samples in a step, over all ranks, that the learning rate was chosen for."
            )

    def lr_scale(self, samples: int) -> float:
        if self.lr_scaling is None or self.base_batch_size is None:
            return 1.0
        return (samples / self.base_batch_size) ** _LR_POWERS[self.lr_scaling]


class BudgetOrder:
    """Each pass sorts the samples by length, with ties in a new order, cuts them into packs and shuffles those.

    The packs' sizes depend on the lengths alone, so every pass has as many steps.
    """

    def __init__(self, options: TokenBudgetOptions, data: Any) -> None:
        self._options = options
        values = metric_values(options.analysis, options.metric, data)
        if len(bad := np.flatnonzero((values < 0) | (values != np.floor(values)))):
            raise ValueError(
                f"Metric {options.metric!r} is not a length: it is {values[bad[0]]} for sample {bad[0]}. "
                "Name one that counts tokens, with metric=."
            )
        self.lengths = values
        unit = options.pad_to_multiple_of
        padded = -(-np.maximum(values, 1).astype(np.float64) // unit) * unit
        if len(bad := np.flatnonzero(padded > options.max_tokens)):
            raise ValueError(
                f"max_tokens={options.max_tokens} is too few for {len(bad):,} of the samples: sample {padded.argmax()} "
                f"takes {padded.max():.0f}. Raise max_tokens, shorten them, or leave them out with a Subset."
            )
        self._padded = padded.astype(np.min_scalar_type(options.max_tokens))
        self._sorted_edges = self._edges_of(np.sort(self._padded)[::-1])
        self.identity = (
            f"{len(self._sorted_edges) - 1} packs of {len(values)} samples and {int(padded.sum())} tokens, "
            f"seed {options.seed}"
        )
        self.checksum = checksum(self._padded)
        self._lap = -1
        self._ids = self._edges = np.empty(0, np.int64)

    def steps_left(self, cursor: Cursor, num_batches: int) -> int:
        """The steps left in the cursor's pass, with `num_batches` packs in each step."""
        if not cursor.offset:
            return -(-(len(self._sorted_edges) - 1) // num_batches)
        self._shuffle(cursor.lap)
        return -(-(len(self._edges) - int(self._edges.searchsorted(cursor.offset, "right"))) // num_batches)

    def draw(self, cursor: Cursor, step: int, num_batches: int) -> Draw:
        lap, start = cursor
        self._shuffle(lap)
        total, first = len(self._ids), int(self._edges.searchsorted(start, "right"))
        ends = self._edges[first : first + num_batches].tolist()
        # The pass's last step has too few packs, and splits them. Leave it a sample for each batch, if possible.
        spare = total - (self.steps_left(cursor, num_batches) - 1) * num_batches
        end = min(ends[-1], max(spare, start + num_batches))
        packs = [self._ids[a:b] for a, b in pairwise([start, *(edge for edge in ends if edge < end), end])]
        while len(packs) < num_batches:
            largest = max(range(len(packs)), key=lambda index: len(packs[index]))
            if len(packs[largest]) > 1:
                packs[largest : largest + 1] = np.array_split(packs[largest], 2)
            else:
                # Like DistributedSampler, repeat the pass's first samples, as no rank may go without a batch.
                packs.append(self._ids[[(len(packs) - end + start) % total]])
        return Draw(packs, Cursor(lap, end) if end < total else Cursor(lap + 1, 0))

    def curriculum_order(self, options: CurriculumOptions, data: Any) -> CurriculumOrder:
        """A curriculum that goes pack by pack, so that consecutive samples have similar lengths if it skips few."""
        order = CurriculumOrder(options, data, 1, _PackKeys(self._padded, self._by_length(0), self._sorted_edges))
        order.identity += f", in {self.identity}"
        return order

    def draw_admitted(self, curriculum: CurriculumOrder, cursor: Cursor, step: int, num_batches: int) -> Draw:
        """As many of the curriculum's next samples as fit in `num_batches` packs."""
        runs, samples, tokens, stream = [], 0, 0, curriculum.admitted(cursor, step)
        most = self._options.max_batch_size or self._options.max_tokens
        while tokens <= num_batches * self._options.max_tokens and samples <= num_batches * most:
            runs.append(next(stream))
            samples += len(runs[-1][2])
            tokens += int(self._padded[runs[-1][2]].sum())
        lengths = self._padded[np.concatenate([ids for _, _, ids in runs])]

        def packs_for(count: int) -> int:
            return len(self._edges_of(np.sort(lengths[:count])[::-1])) - 1

        # One more sample needs at most one more pack, so the longest run that fits needs all of them.
        ids, cursor = take(runs, bisect.bisect_right(range(1, len(lengths) + 1), num_batches, key=packs_for))
        ids = self._longest_first(ids)
        return Draw(np.split(ids, self._edges_of(self._padded[ids])[1:-1]), cursor)

    def _by_length(self, lap: int) -> np.ndarray:
        """All samples, longest first, with ties in that pass's order."""
        return self._longest_first(shuffle_keys(np.arange(len(self._padded)), self._options.seed, lap).argsort())

    def _longest_first(self, ids: np.ndarray) -> np.ndarray:
        return ids[self._padded[ids].argsort(kind="stable")[::-1]]

    def _edges_of(self, descending: np.ndarray) -> np.ndarray:
        """Where each pack starts, and where the last one ends. A pack's first sample decides its size."""
        starts, start = [], 0
        for end in [*(np.flatnonzero(descending[1:] != descending[:-1]) + 1).tolist(), len(descending)]:
            if start < end:
                size = self._options.max_tokens // int(descending[start])
                size = min(size, self._options.max_batch_size or size)
                starts.append(np.arange(start, end, size))
                start = int(starts[-1][-1]) + size
        return np.concatenate([*starts, [len(descending)]])

    def _shuffle(self, lap: int) -> None:
        if lap == self._lap:
            return
        samples, sizes = np.arange(len(self._padded)), np.diff(self._sorted_edges)
        ids = self._by_length(lap)
        packs = shuffle_keys(np.arange(len(sizes)), self._options.seed, lap, 1).argsort()
        self._edges = np.concatenate([[0], sizes[packs].cumsum()])
        self._ids = ids[samples + np.repeat(self._sorted_edges[packs] - self._edges[:-1], sizes[packs])]
        self._lap = lap


class _PackKeys:
    """Shuffle keys that keep each pack together. A small pool has many passes, so none may sort the whole dataset."""

    def __init__(self, lengths: np.ndarray, longest_first: np.ndarray, edges: np.ndarray) -> None:
        self._edges = edges
        self._places = np.empty(len(lengths), np.min_scalar_type(len(lengths)))
        self._places[longest_first] = np.arange(len(lengths))
        counts = np.unique(lengths, return_counts=True)[1][::-1]
        self._ties = np.concatenate([[0], counts.cumsum()]).astype(np.uint64)

    def __call__(self, ids: np.ndarray, seed: int, lap: int) -> np.ndarray:
        places = self._places[ids].astype(np.uint64)
        tie = self._ties.searchsorted(places, "right") - 1
        first, count = self._ties[tie], self._ties[tie + 1] - self._ties[tie]
        # Each pass permutes samples of one length anew: a power of a prime shares no factor with their count.
        strides = np.zeros(len(self._ties), np.uint64)
        for index in np.flatnonzero(np.bincount(tie)):
            strides[index] = pow(_PRIME, lap, int(self._ties[index + 1] - self._ties[index]))
        places = first + ((places - first) * strides[tie] + shuffle_keys(tie, seed, lap) % count) % count
        packs = self._edges.searchsorted(places.astype(np.int64), "right")
        bits = np.uint64(len(self._places).bit_length())
        return shuffle_keys(packs, seed, lap, 1) << bits | places

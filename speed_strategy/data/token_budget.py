"""Fills each micro-batch up to a number of tokens, padding included."""

import numpy as np

from speed_strategy.config import unknown_name_message
from speed_strategy.data.batching import LengthOrder, lengths_of, sizes_within
from speed_strategy.data.curriculum import CurriculumOptions, CurriculumOrder
from speed_strategy.data.order import Analysis, Samples, checked_analysis, shuffle_keys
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


class BudgetOrder(LengthOrder):
    """A pack is a batch of samples of like length."""

    def __init__(self, options: TokenBudgetOptions, samples: Samples) -> None:
        self._options, budget, unit = options, options.max_tokens, options.pad_to_multiple_of
        self.lengths = lengths_of(samples, options.analysis, options.metric)
        sizes = sizes_within("max_tokens", budget, self.lengths, samples, unit)
        super().__init__(sizes, 1, options.seed, budget, options.max_batch_size or budget)
        self.identity = (
            f"{self._packs} packs of {len(sizes)} samples and {int(sizes.sum())} tokens, seed {options.seed}"
        )
        self.settings = f"packs of up to {budget} tokens, seed {options.seed}"

    def curriculum_order(self, options: CurriculumOptions, samples: Samples) -> CurriculumOrder:
        """A curriculum that goes pack by pack, so that consecutive samples have similar lengths if it skips few."""
        return CurriculumOrder(options, samples, 1, _PackKeys(self._sizes, self._by_length(0), self._sorted_edges))

    def _cut(self, descending: np.ndarray) -> tuple[slice, np.ndarray]:
        """A pack's first sample decides its size."""
        starts, start = [], 0
        for end in [*(np.flatnonzero(descending[1:] != descending[:-1]) + 1).tolist(), len(descending)]:
            if start < end:
                size = self._options.max_tokens // int(descending[start])
                size = min(size, self._options.max_batch_size or size)
                starts.append(np.arange(start, end, size))
                start = int(starts[-1][-1]) + size
        return slice(None), np.concatenate([*starts, [len(descending)]])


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

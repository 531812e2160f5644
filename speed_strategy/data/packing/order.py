"""Which samples share a row, and which rows a batch."""

import numpy as np

from speed_strategy.data.batching import LengthOrder, lengths_of, sizes_within
from speed_strategy.data.order import Samples
from speed_strategy.data.packing.fit import best_fit
from speed_strategy.data.packing.options import PackingOptions


class PackingOrder(LengthOrder):
    """A pack is a row. A batch's samples come row by row, so filling rows one after another needs no more of them."""

    def __init__(self, options: PackingOptions, samples: Samples, rows: int) -> None:
        self._row_length = length = options.row_length
        self.lengths = lengths_of(samples, options.analysis, options.metric)
        sizes = sizes_within("row_length", length, self.lengths, samples)
        super().__init__(sizes, rows, options.seed, length, length)
        self.settings = f"rows of {length}, seed {options.seed}"
        self.identity = f"{len(sizes)} samples and {int(sizes.sum())} tokens in {self._packs} {self.settings}"

    def _cut(self, descending: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return best_fit(descending, self._row_length)

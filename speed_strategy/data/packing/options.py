"""The keywords of `Packing`."""

from typing import Any

import numpy as np

from speed_strategy.data.order import Analysis, checked_analysis
from speed_strategy.data.schedule import checked_count


class PackingOptions:
    def __init__(self, analysis: Analysis, *, row_length: int, metric: str = "seqlen", seed: int = 0) -> None:
        """The loader's `batch_size` counts rows.

        Args:
            analysis: The analyzer's folder, or a dict from the metric's name to its values.
            row_length: The tokens in a row.
            metric: The metric that holds the samples' lengths.
            seed: Decides the order.
        """
        self.analysis, self.metric = checked_analysis(analysis), metric
        self.row_length = checked_count("row_length", row_length)
        self.seed = checked_count("seed", seed, least=0)

    def pack(self, batch: Any, lengths: np.ndarray) -> Any:
        raise NotImplementedError

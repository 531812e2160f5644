"""The keywords of `LossPruning`."""

from typing import Any

import numpy as np


class LossPruningOptions:
    seed: int
    epoch_share: float

    def attach(self, loader: Any) -> None:
        raise NotImplementedError

    def choose(self, ids: np.ndarray, number: int, step: int) -> tuple[np.ndarray, np.ndarray]:
        """The positions in `ids` that pass `number` keeps, and their weights in the loss. It starts at `step`."""
        raise NotImplementedError

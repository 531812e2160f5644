"""The recipe's `loss_pruning` section."""

from pathlib import Path

from speed_strategy.config import unknown_name_message
from speed_strategy.data.pruning.options import LossPruningOptions

_STARTS = ("first_pass", "analysis")


class SequencePruning(LossPruningOptions):
    """Its samples are the run's sequences. The run sets `ranks`, `last_step` and `epochs`."""

    ranks = last_step = 1
    epochs: float | None = None

    def __init__(
        self,
        analysis: Path,
        *,
        start: str = "first_pass",
        keep: float = 0.7,
        anneal: float = 0.125,
        until_step: int | None = None,
        seed: int = 0,
    ) -> None:
        if start not in _STARTS:
            raise ValueError(unknown_name_message("start", str(start), _STARTS))
        first = analysis if start == "analysis" else None
        super().__init__(first, keep=keep, anneal=anneal, until_step=until_step, seed=seed)

    def _world_size(self) -> int:
        return self.ranks

    def _max_epochs(self) -> float | None:
        return self.epochs

    def _share_done(self, steps: int) -> float:
        return steps / self.last_step

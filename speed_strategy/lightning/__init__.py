"""The adapter for PyTorch Lightning."""

from speed_strategy.lightning.data_callbacks import Curriculum, SequenceLengthWarmup, TokenBudget
from speed_strategy.lightning.strategy import SpeedStrategy

__all__ = ["Curriculum", "SequenceLengthWarmup", "SpeedStrategy", "TokenBudget"]

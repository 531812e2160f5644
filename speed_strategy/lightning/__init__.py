"""The adapter for PyTorch Lightning."""

from speed_strategy.lightning.data_callbacks import Curriculum, SequenceLengthWarmup, TokenBudget
from speed_strategy.lightning.ema import ShardedEMA
from speed_strategy.lightning.monitor import Monitor
from speed_strategy.lightning.strategy import SpeedStrategy
from speed_strategy.lightning.token_dropping import TokenDropping

__all__ = [
    "Curriculum",
    "Monitor",
    "SequenceLengthWarmup",
    "ShardedEMA",
    "SpeedStrategy",
    "TokenBudget",
    "TokenDropping",
]

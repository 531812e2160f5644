"""The adapter for PyTorch Lightning. Its modules import one another relatively: `_standalone` says why."""

from .data_callbacks import Curriculum, SequenceLengthWarmup, TokenBudget
from .ema import ShardedEMA
from .monitor import Monitor
from .strategy import SpeedStrategy
from .token_dropping import TokenDropping

__all__ = [
    "Curriculum",
    "Monitor",
    "SequenceLengthWarmup",
    "ShardedEMA",
    "SpeedStrategy",
    "TokenBudget",
    "TokenDropping",
]

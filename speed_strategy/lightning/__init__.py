"""The adapter for PyTorch Lightning. Its modules import one another relatively: `_standalone` says why."""

from .data_callbacks import Curriculum, Select, SequenceLengthWarmup, TokenBudget
from .ema import ShardedEMA
from .loss_pruning import LossPruning
from .monitor import Monitor
from .packing import Packing
from .strategy import SpeedStrategy
from .token_dropping import TokenDropping

__all__ = [
    "Curriculum",
    "LossPruning",
    "Monitor",
    "Packing",
    "Select",
    "SequenceLengthWarmup",
    "ShardedEMA",
    "SpeedStrategy",
    "TokenBudget",
    "TokenDropping",
]

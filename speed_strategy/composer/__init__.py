"""The adapter for MosaicML's Composer."""

try:
    import composer.core  # noqa: F401
except ModuleNotFoundError as _error:
    if _error.name not in ("composer", "composer.core"):
        raise
    raise ModuleNotFoundError(
        'speed_strategy.composer needs Composer, which isn\'t installed. Run: pip install "speed-strategy[composer]"',
        name="composer",
    ) from None

from speed_strategy.composer.data_algorithms import Curriculum, Select, SequenceLengthWarmup, TokenBudget
from speed_strategy.composer.ema import ShardedEMA
from speed_strategy.composer.loss_pruning import LossPruning
from speed_strategy.composer.monitor import Monitor
from speed_strategy.composer.packing import Packing
from speed_strategy.composer.speed import Speed
from speed_strategy.composer.token_dropping import TokenDropping

__all__ = [
    "Curriculum",
    "LossPruning",
    "Monitor",
    "Packing",
    "Select",
    "SequenceLengthWarmup",
    "ShardedEMA",
    "Speed",
    "TokenBudget",
    "TokenDropping",
]

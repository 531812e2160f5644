"""ZeRO partitioning and fused kernels for PyTorch Lightning. Importing this registers the `speed*` strategy names."""

from lightning.pytorch.strategies import StrategyRegistry as _registry

from speed_strategy.fusion import FusionReport, fuse
from speed_strategy.lightning import SpeedStrategy

SpeedStrategy.register_strategies(_registry)

__all__ = ["FusionReport", "SpeedStrategy", "fuse"]

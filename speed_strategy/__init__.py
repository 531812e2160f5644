"""ZeRO partitioning and fused kernels for PyTorch Lightning. Importing this registers the `speed*` strategy names."""

from lightning.pytorch.strategies import StrategyRegistry as _registry

from speed_strategy.checkpoint.errors import CheckpointError
from speed_strategy.fusion import FusionReport, fuse
from speed_strategy.lightning import SpeedStrategy
from speed_strategy.pretrained import load_safetensors
from speed_strategy.zero.gathering import gathered

SpeedStrategy.register_strategies(_registry)

__all__ = ["CheckpointError", "FusionReport", "SpeedStrategy", "fuse", "gathered", "load_safetensors"]

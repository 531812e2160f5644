"""ZeRO partitioning and fused kernels for Lightning. Importing this registers the `speed*` strategy names."""

from lightning.fabric.strategies import STRATEGY_REGISTRY as _fabric_registry
from lightning.pytorch.strategies import StrategyRegistry as _registry

from speed_strategy import fabric, twins
from speed_strategy.checkpoint.errors import CheckpointError
from speed_strategy.checkpoint.pretrained import load_safetensors
from speed_strategy.fusion import FusionReport, fuse
from speed_strategy.lightning import SpeedStrategy
from speed_strategy.zero.grads.lazy_grad import full_grad
from speed_strategy.zero.params.sharded_parameter import gathered

SpeedStrategy.register_strategies(_registry)
fabric.SpeedStrategy.register_strategies(_fabric_registry)
twins.install()

__all__ = ["CheckpointError", "FusionReport", "SpeedStrategy", "full_grad", "fuse", "gathered", "load_safetensors"]

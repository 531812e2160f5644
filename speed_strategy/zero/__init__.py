"""The ZeRO engine. It knows no trainer: `speed_strategy.runtime` drives it. Start reading at engine.py."""

from speed_strategy.zero.engine import Engine
from speed_strategy.zero.grads.lazy_grad import full_grad
from speed_strategy.zero.params.sharded_parameter import gathered

__all__ = ["Engine", "full_grad", "gathered"]

"""The adapter for Lightning Fabric."""

from speed_strategy.fabric.strategy import SpeedStrategy

__all__ = ["SpeedStrategy"]

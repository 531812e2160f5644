"""The adapter for PyTorch Lightning."""

from speed_strategy.lightning.strategy import SpeedStrategy

__all__ = ["SpeedStrategy"]

"""The adapter for Lightning Fabric. Its modules import one another relatively: `_standalone` says why."""

from .strategy import SpeedStrategy

__all__ = ["SpeedStrategy"]

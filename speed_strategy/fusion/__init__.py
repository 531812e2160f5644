"""Finds the modules of a model that a fused op can run, and swaps their forward."""

from speed_strategy.fusion.report import FusionReport
from speed_strategy.fusion.walk import fuse, fuse_for

__all__ = ["FusionReport", "fuse", "fuse_for"]

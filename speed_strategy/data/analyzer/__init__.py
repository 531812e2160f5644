"""`DataAnalyzer` and its parts. What it writes is read through `speed_strategy.data.analysis`."""

from speed_strategy.data.analyzer.passes import DataAnalyzer

__all__ = ["DataAnalyzer"]

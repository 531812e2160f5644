"""Analyses a dataset once, for the results to drive training. Nothing here knows a trainer."""

from speed_strategy.data.analysis import open_metric, open_total
from speed_strategy.data.rows import IndexedDataset

__all__ = ["IndexedDataset", "open_metric", "open_total"]

"""Analyses a dataset once, for the results to drive training. Nothing here knows a trainer."""

from speed_strategy.data.analysis import open_metric, open_total
from speed_strategy.data.analyzer import DataAnalyzer
from speed_strategy.data.metrics import ModelLoss, SequenceLength, TokenCounts, VocabularyRarity
from speed_strategy.data.rows import IndexedDataset
from speed_strategy.data.schedule import Schedule

__all__ = [
    "DataAnalyzer",
    "IndexedDataset",
    "ModelLoss",
    "Schedule",
    "SequenceLength",
    "TokenCounts",
    "VocabularyRarity",
    "open_metric",
    "open_total",
]

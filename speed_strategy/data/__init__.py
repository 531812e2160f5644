"""Analyses a dataset once, for the results to drive training. Nothing here knows a trainer."""

from speed_strategy.data.analysis import open_metric, open_total
from speed_strategy.data.analyzer import DataAnalyzer
from speed_strategy.data.metrics import (
    ExactDuplicate,
    ModelLoss,
    NearDuplicate,
    SequenceLength,
    TokenCounts,
    ValidationOverlap,
    VocabularyRarity,
)
from speed_strategy.data.packing.in_hand import documents_of, positions_of
from speed_strategy.data.pruning.weighting import weighted_mean
from speed_strategy.data.rows import IndexedDataset
from speed_strategy.data.schedule import Schedule

__all__ = [
    "DataAnalyzer",
    "ExactDuplicate",
    "IndexedDataset",
    "ModelLoss",
    "NearDuplicate",
    "Schedule",
    "SequenceLength",
    "TokenCounts",
    "ValidationOverlap",
    "VocabularyRarity",
    "documents_of",
    "open_metric",
    "open_total",
    "positions_of",
    "weighted_mean",
]

"""Runs the analyzer for a recipe's sections. One rank computes, and the others reuse that."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from transformers import PreTrainedModel

from speed_strategy.data import DataAnalyzer
from speed_strategy.data.analysis import stored_source
from speed_strategy.data.duplicates.minhash import Sketch
from speed_strategy.data.duplicates.search import Index, cluster
from speed_strategy.data.fingerprint import hash_stream
from speed_strategy.data.metrics import BUILT_IN, ModelLoss, Similarity
from speed_strategy.recipe.data.packing import Rows
from speed_strategy.recipe.errors import RecipeError
from speed_strategy.recipe.model.configuration import context_length

CLUSTER = "cluster"


class _Cluster(Similarity):
    """The first sample of this one's cluster of near duplicates."""

    def compare(self, digests: np.ndarray, sketches: Iterable[Sketch], scratch: Path, references: int) -> np.ndarray:
        return cluster(Index(digests, sketches, scratch, self.minhash.bands, len(digests)), self.threshold)


@dataclass(frozen=True)
class Analysis:
    folder: Path
    metrics: Sequence[str]
    computed: Sequence[str]

    def describe(self) -> str:
        states = (f"{name} {'computed' if name in self.computed else 'reused'}" for name in self.metrics)
        return f"Analysis: {', '.join(states)}, in {self.folder}"


def analyze(rows: Rows, metrics: Sequence[str], model: PreTrainedModel, output_dir: str) -> Analysis:
    """Measure the sequences for the curriculum and the token budget."""
    if not metrics:
        return Analysis(Path(), (), ())
    # A folder for each content, so that runs on other data never replace an analysis that this one reads.
    tokens = (rows.corpus.ids[stretch].astype(np.int32) for stretch in rows.take(np.arange(len(rows))).stretches())
    folder = Path(output_dir, "analysis", hash_stream(chain(tokens, [rows.sequence_lengths()])))
    # Only the loss depends on more than the tokens, whose hash is the folder's name.
    left = [name for name in metrics if name == "loss" or stored_source(folder, name) is None]
    return Analysis(folder, metrics, run_analyzer(rows, left, model, folder) if left else ())


def run_analyzer(dataset: Any, metrics: Sequence[str], model: Any, folder: Path, validation: Any = None) -> list[str]:
    """The folder's name must stand for the dataset's contents. Returns the metrics that it didn't have."""
    kinds = BUILT_IN | {CLUSTER: _Cluster}
    functions = [
        ModelLoss(model, context_length=context_length(model.config)) if name == "loss" else kinds[name]()
        for name in metrics
    ]
    try:
        options = {"save_path": folder, "validation": validation, "reuse": True}
        return DataAnalyzer(dataset, metric_names=metrics, metric_functions=functions, **options).run_map_reduce()
    except OSError as error:
        raise RecipeError(
            f"Cannot keep the analysis in {folder}: {error.strerror}. Set output_dir to a writable folder."
        ) from error
    except ValueError as error:
        raise RecipeError(f"The analysis failed: {error}") from error

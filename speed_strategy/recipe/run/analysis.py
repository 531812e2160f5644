"""Measures the training sequences for the curriculum and the token budget, unless an earlier run has."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

import numpy as np
from transformers import PreTrainedModel

from speed_strategy.data import DataAnalyzer
from speed_strategy.data.analysis import stored_source
from speed_strategy.data.fingerprint import hash_stream
from speed_strategy.data.metrics import BUILT_IN, ModelLoss
from speed_strategy.recipe.data.packing import Rows
from speed_strategy.recipe.errors import RecipeError
from speed_strategy.recipe.model.configuration import context_length


@dataclass(frozen=True)
class Analysis:
    folder: Path
    metrics: Sequence[str]
    computed: Sequence[str]

    def describe(self) -> str:
        states = (f"{name} {'computed' if name in self.computed else 'reused'}" for name in self.metrics)
        return f"Analysis: {', '.join(states)}, in {self.folder}"


def analyze(rows: Rows, metrics: Sequence[str], model: PreTrainedModel, output_dir: str) -> Analysis:
    """Every rank may call this: one computes, and the others wait and reuse."""
    if not metrics:
        return Analysis(Path(), (), ())
    # A folder for each content, so that runs on other data never replace an analysis that this one reads.
    tokens = (rows.corpus.ids[stretch].astype(np.int32) for stretch in rows.stretches())
    folder = Path(output_dir, "analysis", hash_stream(chain(tokens, [rows.sequence_lengths()])))
    # Only the loss depends on more than the tokens, whose hash is the folder's name.
    left = [name for name in metrics if name == "loss" or stored_source(folder, name) is None]
    if not left:
        return Analysis(folder, metrics, ())
    functions = [
        ModelLoss(model, context_length=context_length(model.config)) if name == "loss" else BUILT_IN[name]()
        for name in left
    ]
    try:
        analyzer = DataAnalyzer(rows, metric_names=left, metric_functions=functions, save_path=folder, reuse=True)
        return Analysis(folder, metrics, analyzer.run_map_reduce())
    except OSError as error:
        raise RecipeError(
            f"Cannot keep the analysis in {folder}: {error.strerror}. Set output_dir to a writable folder."
        ) from error
    except ValueError as error:
        raise RecipeError(f"The analysis failed: {error}") from error

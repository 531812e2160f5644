"""Scores a trained model on data, as a run's validation does."""

import tempfile
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from tqdm import tqdm

from speed_strategy.data.packing.transformers_models import keep_samples_apart
from speed_strategy.fusion import fuse
from speed_strategy.recipe.config.builtin import NO_TEMPLATE
from speed_strategy.recipe.config.load import recipe_of
from speed_strategy.recipe.config.schema import Recipe
from speed_strategy.recipe.data.batches import BatchLayout, ValidationBatches
from speed_strategy.recipe.data.fingerprint import difference
from speed_strategy.recipe.data.objectives import NextToken
from speed_strategy.recipe.data.packing import Rows
from speed_strategy.recipe.data.sequences import Sequences, load_evaluation, load_sequences
from speed_strategy.recipe.errors import PreferenceData, RecipeError
from speed_strategy.recipe.model.configuration import check_length, context_length
from speed_strategy.recipe.model.probe import choose_layout
from speed_strategy.recipe.model.trained import TrainedModel
from speed_strategy.recipe.run.progress import in_words

# For a model that has no run to take them from.
_LENGTH, _BATCH_SIZE = 2048, 2
# These keys of a run's data section hold for any file.
_OF_THE_MODEL = ("sequence_length", "batch_size", "ignore_fields")


def evaluate(trained: TrainedModel, overrides: Sequence[str], dtype: torch.dtype, device: str) -> list[str]:
    """The lines to print. Without data.path among the `overrides`, a run is scored on its own validation data."""
    for override in overrides:
        if not override.startswith("data.") or override.startswith(("data.tokenizer=", "data.validation_")):
            raise RecipeError(f"`speed eval` takes only keys that describe data.path, and not {override}.")
    # Windows can't delete the token files while they are mapped.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as cache:
        recipe, sequences = _read(trained, overrides, cache)
        model = trained.load(dtype, device).eval()
        layout = choose_layout(recipe, model, sequences)
        fuse(model)
        keep_samples_apart(model)
        held_out, lines = sequences.validation, list(sequences.omitted)
        parts = _sides(held_out) if held_out.pairs else {"": layout.arrange(sequences).validation}
        for label, rows in parts.items():
            metrics, count = _score(model, rows, layout, layout.validation_batch_size(recipe, rows), device)
            shown = [("tokens scored", f"{count:,}"), *in_words(metrics)]
            lines += [f"{label}{name}: {value}".capitalize() for name, value in shown]
        return lines


def _read(trained: TrainedModel, overrides: Sequence[str], cache: str) -> tuple[Recipe, Sequences]:
    is_given = any(override.startswith("data.path=") for override in overrides)
    if not (is_given or trained.recipe):
        raise RecipeError("There is no data to evaluate on. Add data.path=FILE to the command.")
    if not is_given and (others := [each for each in overrides if not each.startswith("data.batch_size=")]):
        raise RecipeError(f"{others[0]} could change which rows the run held out. Leave it out, or add data.path=FILE.")
    limit, own = context_length(trained.config), trained.recipe.get("data", {})
    data: dict[str, Any] = {
        "sequence_length": min(_LENGTH, limit or _LENGTH),
        "batch_size": _BATCH_SIZE,
        "format": "chat",
    }
    data |= {key: own[key] for key in own if not is_given or key in _OF_THE_MODEL or key.endswith("_field")}
    if is_given and own and not trained.template and own["format"] != "chat":
        data["format"] = own["format"]
    # Packing would leave out the end of a text, and let each document see the one before it.
    data.setdefault("packing", False)
    # A run's template is in its checkpoint, and its file may be gone.
    trained.tokenizer.chat_template = trained.template or trained.tokenizer.chat_template
    data |= {"chat_template": NO_TEMPLATE if own.get("chat_template") == NO_TEMPLATE else None, "cache_dir": cache}

    def read(objective: str) -> tuple[Recipe, Sequences]:
        values = {"model": {"pretrained": trained.config.model_type}, "data": dict(data), "trainer": {"max_steps": 1}}
        recipe = recipe_of(values | {"objective": {"name": objective}}, overrides)
        check_length(recipe, trained.config)
        sequences = (load_evaluation if is_given else load_sequences)(recipe, trained.tokenizer)
        if not is_given and trained.data and (change := difference(trained.data, sequences.record())):
            raise RecipeError(
                f"The run's data has changed: {change}. So the rows that it held out aren't known. Add data.path=FILE."
            )
        return recipe, sequences

    if not is_given and trained.recipe.get("objective", {}).get("name") == "dpo":
        return read("dpo")
    try:
        return read("next_token")
    except PreferenceData:
        return read("dpo")


def _sides(pairs: Rows) -> dict[str, Rows]:
    return {
        label: Rows(pairs.corpus, pairs.starts[side::2], pairs.lengths[side::2])
        for side, label in enumerate(("Chosen answers' ", "Rejected answers' "))
    }


@torch.no_grad()
def _score(model: nn.Module, rows: Rows, layout: BatchLayout, size: int, device: str) -> tuple[dict[str, float], int]:
    """The metrics, and the tokens that they are of."""
    if rows.firsts is None:  # The longest come first, so that there is little padding, and a lack of memory shows soon.
        order = rows.lengths.argsort(kind="stable")[::-1]
        rows = replace(rows, starts=rows.starts[order], lengths=rows.lengths[order])
    objective, batches = NextToken(layout.traits), ValidationBatches(rows=rows, batch_size=size, rank=0, world_size=1)
    sums = torch.zeros(len(objective.measured) + 1, dtype=torch.float64, device=device)
    for batch in tqdm(batches, desc="Evaluating", delay=2, leave=False, disable=None):
        sums += objective.sums(model, {key: value.to(device) for key, value in batch.items()})
    return objective.means(sums), int(sums[-1])

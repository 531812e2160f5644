"""A recipe's steps on its largest batch, as the memory estimate runs them."""

from functools import partial
from pathlib import Path

import torch
from torch import nn

from speed_strategy.memory.workload import Steps
from speed_strategy.recipe.config.data import HUB, read_sources
from speed_strategy.recipe.config.schema import Recipe
from speed_strategy.recipe.data.batches import SIDE_IDS, Batch, Traits
from speed_strategy.recipe.data.documents import holds_records
from speed_strategy.recipe.data.objectives import build_objective


def recipe_steps(recipe: Recipe, model: nn.Module, reference: nn.Module | None) -> Steps:
    data, length = recipe.data, recipe.data.sequence_length
    held_out = data.batch_size * (2 if recipe.objective.name == "dpo" else 1)
    rows = max(1, recipe.token_budget["max_tokens"] // length) if recipe.token_budget else held_out
    # Eager attention keeps examples that share a row apart by a mask. No data is read to see if there are any.
    has_records = any(
        source.path.startswith(HUB) or holds_records(Path(source.path))
        for source in read_sources("data.path", data.path)
    )
    is_apart = data.separate_documents or data.format == "chat" or (data.format == "auto" and has_records)
    chats = data.padding_free or (data.packing and is_apart)
    training = partial(_step, recipe, reference, (rows, length), chats, True)
    validation = partial(_step, recipe, reference, (held_out, length), chats, False)
    return Steps(model, f"{rows} sequence{'s' * (rows > 1)} of {length} tokens", training, validation)


def _step(
    recipe: Recipe, reference: nn.Module | None, shape: tuple[int, int], chats: bool, trains: bool, model: nn.Module
) -> torch.Tensor:
    (rows, length), ids = shape, torch.zeros(shape, dtype=torch.long)
    batch: Batch = {"input_ids": ids, "labels": ids}
    if chats:
        batch["position_ids"] = torch.arange(length).repeat(rows, 1) % (length - 1)
    if recipe.objective.name == "dpo":
        batch[SIDE_IDS] = torch.arange(rows)[:, None].expand(shape)
    objective = build_objective(recipe, Traits(), reference)
    return objective.total(model, batch) if trains else objective.sums(model, batch)

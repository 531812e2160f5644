"""A recipe's largest batch, as the memory estimate runs it."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from speed_strategy.memory.workload import Steps
from speed_strategy.recipe.config.schema import Recipe


def recipe_steps(recipe: Recipe, model: nn.Module) -> Steps:
    data, length = recipe.data, recipe.data.sequence_length
    rows = max(1, recipe.token_budget["max_tokens"] // length) if recipe.token_budget else data.batch_size
    # Chats that share a row are kept apart by a mask, which every layer keeps. No data is read to see if there are any.
    chats = data.packing and (data.format == "chat" or (data.format == "auto" and ".json" in str(data.path)))
    training, validation = (partial(_inputs, count, length, chats) for count in (rows, data.batch_size))
    batch = f"{rows} sequence{'s' * (rows > 1)} of {length} tokens"
    return Steps(model, batch, partial(_train, training), partial(_validate, validation))


def _inputs(rows: int, length: int, chats: bool) -> dict[str, Any]:
    inputs = {"input_ids": torch.zeros(rows, length, dtype=torch.long), "use_cache": False}
    return inputs | {"position_ids": torch.arange(length).repeat(rows, 1) % (length - 1)} if chats else inputs


def _train(make_inputs: Callable[[], dict[str, Any]], model: nn.Module) -> Tensor:
    inputs = make_inputs()
    return model(**inputs, labels=inputs["input_ids"]).loss


def _validate(make_inputs: Callable[[], dict[str, Any]], model: nn.Module) -> Tensor:
    logits = model(**make_inputs()).logits
    # As Perplexity does.
    scores = logits[:, :-1].float()
    return scores.reshape(-1, scores.shape[-1]).softmax(1)

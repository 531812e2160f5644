"""A recipe's largest batch, as the memory estimate runs it."""

from functools import partial

import torch
from torch import Tensor, nn

from speed_strategy.memory.steps import Steps
from speed_strategy.recipe.schema import Recipe


def recipe_steps(recipe: Recipe, model: nn.Module) -> Steps:
    rows, length = recipe.data.batch_size, recipe.data.sequence_length
    trained = max(1, recipe.token_budget["max_tokens"] // length) if recipe.token_budget else rows
    batch = f"{trained} sequence{'s' * (trained > 1)} of {length} tokens"
    return Steps(model, batch, partial(_train, (trained, length)), partial(_validate, (rows, length)))


def _train(shape: tuple[int, int], model: nn.Module) -> Tensor:
    ids = torch.zeros(shape, dtype=torch.long)
    return model(input_ids=ids, labels=ids, use_cache=False).loss


def _validate(shape: tuple[int, int], model: nn.Module) -> Tensor:
    ids = torch.zeros(shape, dtype=torch.long)
    logits = model(input_ids=ids, use_cache=False).logits
    # As Perplexity does.
    scores = logits[:, :-1].float()
    return scores.reshape(-1, scores.shape[-1]).softmax(1)

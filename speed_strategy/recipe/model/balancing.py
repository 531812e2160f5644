"""Finds the balancing loss that a mixture of experts adds to its own loss when it is asked for its router's logits."""

import math

import torch
from torch import Tensor
from transformers import PreTrainedModel

from speed_strategy._compat import tree_leaves
from speed_strategy.recipe.data.balancing import Balancing


def find_balancing(model: PreTrainedModel, ids: Tensor) -> Balancing | None:
    """None unless `Balancing`, with numbers from its configuration, gives all that it adds. It changes the model."""
    config = model.config.get_text_config()
    if "output_router_logits" not in config:
        return None
    model.loss_function = lambda *args, **kwargs: torch.zeros(())
    try:
        outputs = model(input_ids=ids, labels=ids, use_cache=False, output_router_logits=True)
    except (IndexError, TypeError, AttributeError):  # A dense model of a mixture's family has no routers to ask.
        return None
    logits = outputs.get("router_logits")
    if not logits or not all(isinstance(each, Tensor) and each.shape[0] == ids.numel() for each in logits):
        return None
    numbers = tree_leaves(config.to_dict())
    coefficients = {number for number in numbers if type(number) in (int, float) and number > 0}
    choices = sorted({number for number in numbers if type(number) is int and 0 < number <= logits[0].shape[-1]})
    for count in choices:
        loss = float(Balancing(1, count).loss(logits, torch.ones_like(ids)))
        if math.isclose(loss, float(outputs.get("aux_loss", 0)), rel_tol=1e-5):
            fitting = (each for each in coefficients if math.isclose(each * loss, float(outputs.loss), rel_tol=1e-5))
            return next((Balancing(coefficient, count) for coefficient in fitting), None)
    return None

"""A recipe's largest batch, as the memory estimate runs it.

MERGED: The model that a recipe trains: whole, spread over the ranks, or without any values.
"""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from speed_strategy.config import SpeedConfig
from speed_strategy.deepspeed_config import configure
from speed_strategy.memory.steps import Steps
from speed_strategy.recipe.config.schema import Recipe
from speed_strategy.recipe.config.techniques import in_section, metrics_of
from speed_strategy.recipe.data.tokenizer import load_tokenizer
from speed_strategy.recipe.model.causal_lm import build_config, build_model, from_config, read_pretrained_config
from speed_strategy.recipe.model.lora.adapters import add_adapters
from speed_strategy.recipe.model.lora.plan import LoraPlan, plan_lora
from speed_strategy.recipe.run.checkpoints import Saved
from speed_strategy.zero.activation_checkpointing import recompute
from speed_strategy.zero.offload.mmap_weights import MmapWeights
from speed_strategy.zero.params.init import give_values
from speed_strategy.zero.units import find_units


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


_ONE_AT_A_TIME = "HF_DEACTIVATE_ASYNC_LOAD"


def build_training_model(
    recipe: Recipe,
    config: PreTrainedConfig,
    speed: Mapping[str, Any] | None,
    is_first: bool,
    lora: LoraPlan | None = None,
    saved: Saved | None = None,
) -> PreTrainedModel:
    """`speed` is the engine's options, or None under DDP."""
    lora = lora or plan_lora(recipe.model, config)
    options = None if speed is None else configure(speed)[0]
    if options is None or options.stage not in (3, "auto"):
        model = _adapted(build_model(recipe.model, config), lora)
    else:
        model = _outside_memory(recipe, config, options, is_first, lora)
    if saved is not None and not lora.options and saved.optimized == len(list(model.parameters())):
        model.requires_grad_(True)  # The optimizer's state has a place for the towers.
    if options is not None:
        _check_blocks(model, options)
        if options.stage == "auto":
            recipe_steps(recipe, model).attach()
    return model


def resumed_config(config: PreTrainedConfig, saved: Saved | None) -> PreTrainedConfig:
    """A run that trained only the text part of a multimodal base goes on with that."""
    text = config.get_text_config()
    return text if saved is not None and saved.model_type == text.model_type != config.model_type else config


def build_meta_model(recipe: Recipe) -> PreTrainedModel:
    """The model on the meta device. It reads neither weights nor data."""
    config = build_config(recipe, read_pretrained_config(recipe.model), load_tokenizer(recipe))
    return _on_meta(config, plan_lora(recipe.model, config))


def _check_blocks(model: PreTrainedModel, options: SpeedConfig) -> None:
    """The engine would refuse the same, but only once the ranks are up."""
    with in_section("speed"):
        find_units(model, options.units)
        for block in recompute(model, options):
            block.remove()


def _outside_memory(
    recipe: Recipe, config: PreTrainedConfig, options: SpeedConfig, is_first: bool, lora: LoraPlan
) -> PreTrainedModel:
    """The first rank has in mapped files the values that any strategy would start from, and later sends them."""
    # Each rank makes sure for itself that an analysis is of these weights.
    if is_first or "loss" in metrics_of(recipe.techniques()):
        with MmapWeights(options).building(), _loading_one_weight_at_a_time():
            return _adapted(build_model(recipe.model, config), lora)
    model = _on_meta(config, lora)
    # Memory that is never written takes no room.
    give_values(model, None, initialises=False)
    return model


def _on_meta(config: PreTrainedConfig, lora: LoraPlan) -> PreTrainedModel:
    with torch.device("meta"):
        return _adapted(from_config(config).train(), lora)


def _adapted(model: PreTrainedModel, lora: LoraPlan) -> PreTrainedModel:
    if lora.options:
        add_adapters(model, lora.options)
    return model


@contextmanager
def _loading_one_weight_at_a_time() -> Iterator[None]:
    """transformers' threads would convert weights to fp32 faster than they are moved to files."""
    was_set = _ONE_AT_A_TIME in os.environ
    os.environ.setdefault(_ONE_AT_A_TIME, "1")
    try:
        yield
    finally:
        if not was_set:
            del os.environ[_ONE_AT_A_TIME]

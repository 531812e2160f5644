"""The model that a recipe trains: in memory, in mapped files for the engine to shard, or on the meta device."""

import os
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from speed_strategy.config import SpeedConfig
from speed_strategy.deepspeed_config import configure
from speed_strategy.hosts.environment import setting
from speed_strategy.memory.workload import Steps
from speed_strategy.recipe.config.model import ModelSection
from speed_strategy.recipe.config.schema import Recipe
from speed_strategy.recipe.config.techniques import in_section, metrics_of
from speed_strategy.recipe.data.tokenizer import load_tokenizer
from speed_strategy.recipe.model.causal_lm import build_model, from_config
from speed_strategy.recipe.model.configuration import build_config, read_pretrained_config
from speed_strategy.recipe.model.lora.adapters import add_adapters
from speed_strategy.recipe.model.lora.plan import LoraPlan, plan_lora
from speed_strategy.recipe.model.probe import probe
from speed_strategy.recipe.model.saved import Saved
from speed_strategy.zero import MmapWeights, find_units, give_values, recompute

# transformers' threads would convert weights to fp32 faster than they are moved to files.
_ONE_AT_A_TIME = "HF_DEACTIVATE_ASYNC_LOAD"
_PROBED_LENGTH = 32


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
        model.requires_grad_(True)  # The run that saved it trained the towers too, so its optimizer state has them.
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


def build_scoring_model(name: str) -> PreTrainedModel:
    """A pretrained model whose loss on each sample is to be measured."""
    section = ModelSection(pretrained=name)
    config: Any = read_pretrained_config(section)
    config.use_cache = False
    model = build_model(section, config)
    if config.model_type not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        # Some multimodal models let a token see those after it, which the probe refuses.
        probe(model, _PROBED_LENGTH)
    return model


def _check_blocks(model: PreTrainedModel, options: SpeedConfig) -> None:
    """The engine would refuse the same, but only once the ranks are up."""
    with in_section("speed"):
        find_units(model, options.units)
        for block in recompute(model, options):
            block.remove()


def _outside_memory(
    recipe: Recipe, config: PreTrainedConfig, options: SpeedConfig, is_first: bool, lora: LoraPlan
) -> PreTrainedModel:
    """The first rank builds the initial weights into mapped files, and later sends each rank its shards."""
    # Each rank makes sure for itself that an analysis is of these weights.
    if is_first or "loss" in metrics_of(recipe.techniques()):
        with MmapWeights(options).building(), setting(**{_ONE_AT_A_TIME: os.environ.get(_ONE_AT_A_TIME, "1")}):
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


def recipe_steps(recipe: Recipe, model: nn.Module) -> Steps:
    """The recipe's largest batch, as the memory estimate runs it."""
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

"""The model that a recipe trains: in memory, in mapped files for the engine to shard, or on the meta device."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from speed_strategy.config import SpeedConfig
from speed_strategy.deepspeed_config import configure
from speed_strategy.recipe.config.model import ModelSection
from speed_strategy.recipe.config.schema import Recipe
from speed_strategy.recipe.config.techniques import in_section, metrics_of, selection_metrics
from speed_strategy.recipe.data.tokenizer import load_tokenizer
from speed_strategy.recipe.errors import RecipeError
from speed_strategy.recipe.model.causal_lm import build_model, from_config
from speed_strategy.recipe.model.configuration import build_config, read_pretrained_config
from speed_strategy.recipe.model.lora.adapters import add_adapters
from speed_strategy.recipe.model.lora.plan import LoraPlan, plan_lora
from speed_strategy.recipe.model.probe import probe
from speed_strategy.recipe.model.quantization.layers import drop_placeholders
from speed_strategy.recipe.model.quantization.loading import Quantization, one_at_a_time, plan_quantization
from speed_strategy.recipe.model.reference import (
    FrozenModel,
    WithoutAdapters,
    blaming_teacher,
    frozen_section,
    remove_dropout,
)
from speed_strategy.recipe.model.saved import Saved
from speed_strategy.zero import MmapWeights, find_units, give_values, recompute

_PROBED_LENGTH = 32

_Finish = Callable[[PreTrainedModel], PreTrainedModel]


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
    # Each rank makes sure for itself that an analysis is of these weights.
    has_values = is_first or "loss" in (*metrics_of(recipe.techniques()), *selection_metrics(recipe.select))
    quantization = _quantization(recipe, config, lora)
    model = _built(recipe.model, config, options, has_values, quantization, partial(_adapted, lora))
    if saved is not None and not lora.options and saved.optimized == len(list(model.parameters())):
        model.requires_grad_(True)  # The run that saved it trained the towers too, so its optimizer state has them.
    if recipe.objective.name == "dpo":
        remove_dropout(model)
    if options is not None:
        _check_blocks(model, options)
    return model


def build_reference(
    recipe: Recipe, config: PreTrainedConfig, student: PreTrainedModel, speed: Mapping[str, Any] | None, is_first: bool
) -> nn.Module | None:
    """What the objective compares the model with, if anything. `config` is from `reference_config`."""
    if (section := frozen_section(recipe)) is None:
        return WithoutAdapters() if recipe.objective.name == "dpo" else None
    options, finish = None if speed is None else configure(speed)[0], partial(_as_teacher, student.config)
    quantization = plan_quantization(section.quantization, config, {})
    if student.device.type == "meta":
        return FrozenModel(_on_meta(config, quantization, finish))
    with blaming_teacher(recipe):
        return FrozenModel(_built(section, config, options, is_first, quantization, finish))


def resumed_config(config: PreTrainedConfig, saved: Saved | None) -> PreTrainedConfig:
    """A run that trained only the text part of a multimodal base goes on with that."""
    text = config.get_text_config()
    return text if saved is not None and saved.model_type == text.model_type != config.model_type else config


def build_meta_model(recipe: Recipe) -> PreTrainedModel:
    """The model on the meta device. It reads neither weights nor data."""
    config = build_config(recipe, read_pretrained_config(recipe.model), load_tokenizer(recipe))
    lora = plan_lora(recipe.model, config)
    return _on_meta(config, _quantization(recipe, config, lora), partial(_adapted, lora))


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


def _quantization(recipe: Recipe, config: PreTrainedConfig, lora: LoraPlan) -> Quantization:
    if recipe.model.quantization and not lora.options and recipe.objective.name != "distill":
        raise RecipeError(
            "model.quantization is for frozen weights, and without model.lora all are trained. "
            "Add model.lora.r=16, or model.quantization=null."
        )
    return plan_quantization(recipe.model.quantization if lora.options else None, config, lora.options)


def _built(
    section: ModelSection,
    config: PreTrainedConfig,
    options: SpeedConfig | None,
    has_values: bool,
    quantization: Quantization,
    finish: _Finish,
) -> PreTrainedModel:
    """At stage 3, the first rank builds the initial weights into mapped files, and later sends each rank its shards."""
    if options is None or options.stage not in (3, "auto"):
        with quantization.loading():
            return finish(build_model(section, config))
    if has_values:
        with quantization.loading(), MmapWeights(options).building(), one_at_a_time():
            return finish(build_model(section, config))
    model = _on_meta(config, quantization, finish)
    # Memory that is never written takes no room.
    give_values(model, None, initialises=False)
    return model


def _on_meta(config: PreTrainedConfig, quantization: Quantization, finish: _Finish) -> PreTrainedModel:
    with torch.device("meta"):
        return finish(quantization.apply(from_config(config).train()))


def _adapted(lora: LoraPlan, model: PreTrainedModel) -> PreTrainedModel:
    if lora.options:
        add_adapters(model, lora.options)
    return model


def _as_teacher(student: PreTrainedConfig, teacher: PreTrainedModel) -> PreTrainedModel:
    """The models of one family often pad their vocabularies to different sizes."""
    if teacher.config.get_text_config().vocab_size > (size := student.get_text_config().vocab_size):
        teacher.resize_token_embeddings(size)
    drop_placeholders(teacher)
    return teacher

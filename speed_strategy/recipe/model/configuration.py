"""A transformers configuration from the recipe's model section or a checkpoint, and the class that it stands for."""

import copy
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import (
    CONFIG_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForMultimodalLM,
    GenerationConfig,
    PreTrainedConfig,
)
from transformers.activations import ACT2FN
from transformers.modeling_rope_utils import RopeParameters
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES,
)

from speed_strategy._transformers_compat import configured_attention, decode_special_floats, set_attention
from speed_strategy.checkpoint.pretrained import as_slices
from speed_strategy.config import unknown_name_message
from speed_strategy.recipe.config.lora import stored_options
from speed_strategy.recipe.config.model import PORTABLE, ModelSection
from speed_strategy.recipe.config.schema import Recipe
from speed_strategy.recipe.data.tokenizer import Tokenizer
from speed_strategy.recipe.errors import RecipeError, at_least, blame, one_of, require
from speed_strategy.recipe.model.attention import choose_attention

FIX_CONFIG = "Correct model.config."
_SIZES = (
    "num_hidden_layers",
    "n_layer",
    "hidden_size",
    "intermediate_size",
    "num_attention_heads",
    "num_key_value_heads",
)
_ACTIVATIONS = ("hidden_act", "hidden_activation", "activation_function")
# An implementation of attention or of experts may be a kernel on the Hub.
_NAMES_CODE = ("implementation", "auto_map", "quantization_config", "custom_")


def auto_class(config: PreTrainedConfig) -> Any:
    """A multimodal base keeps its own class, of which `AutoModelForCausalLM` may build only the text part.

    Returns None for a model that doesn't continue text.
    """
    causal = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(config.model_type)
    is_multimodal = config.model_type in MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES and not config.is_encoder_decoder
    if causal is None:
        return AutoModelForMultimodalLM if is_multimodal else None
    is_another = config.architectures and causal not in config.architectures
    return AutoModelForMultimodalLM if is_multimodal and is_another else AutoModelForCausalLM


def known_config(config: PreTrainedConfig) -> PreTrainedConfig:
    """`AutoModelForCausalLM` builds some text classes only from the multimodal configuration that holds theirs."""
    if auto_class(config) is None:
        for model_type in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.keys() & MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES.keys():
            if (multimodal := CONFIG_MAPPING[model_type]).sub_configs.get("text_config") is type(config):
                attention = configured_attention(config)
                return multimodal(text_config=config, attn_implementation=attention)  # type: ignore[call-arg]
    return config


def from_tensors(tensors: dict[str, Tensor], config: PreTrainedConfig, **options: Any) -> Any:
    """`from_pretrained` for lazy tensors. Its own open files would keep every page that it has read in memory."""
    with torch.device("meta"):  # An auto class insists on a name.
        outline = auto_class(config).from_config(copy.deepcopy(config), trust_remote_code=False)
    own = config if type(outline.config) is type(config) else copy.deepcopy(config.get_text_config())
    if quantized := getattr(config, "quantization_config", None):
        own.quantization_config = quantized
    return type(outline).from_pretrained(None, state_dict=as_slices(tensors), config=own, **options)


def read_pretrained_config(section: ModelSection) -> PreTrainedConfig | None:
    """The pretrained model's own configuration, if the recipe names one."""
    if section.pretrained is None:
        return None
    remedy = "Give a model's name on the Hugging Face Hub, or a folder written by save_pretrained."
    if Path(section.pretrained, "adapter_config.json").is_file():
        remedy = "It holds an adapter. Export the run without --adapter, which merges it into its base."
    with blame(f"Cannot load model.pretrained={section.pretrained}", remedy):
        config = AutoConfig.from_pretrained(section.pretrained, trust_remote_code=False)
    # Its config.json may name a kernel, which transformers would fetch from the Hub.
    set_attention(config, own if (own := configured_attention(config)) in PORTABLE else None)
    if auto_class(known_config(config)) is None:
        raise RecipeError(
            f"model.pretrained={section.pretrained} is a {config.model_type}, which is no causal language model. "
            "Name one that is, such as a GPT-2 or a Llama."
        )
    if section.config.get("model_type", config.model_type) != config.model_type:
        raise RecipeError(
            f"model.pretrained={section.pretrained} is a {config.model_type}, but model.config.model_type is "
            f"{section.config['model_type']!r}. Add model.config=null to take the pretrained model as it is."
        )
    return config


def read_generation_config(pretrained: str | None) -> GenerationConfig | None:
    if pretrained is not None:
        with suppress(OSError):  # Many models have none.
            return GenerationConfig.from_pretrained(pretrained)
    return None


def build_config(recipe: Recipe, pretrained: PreTrainedConfig | None, tokenizer: Tokenizer) -> PreTrainedConfig:
    """Apply model.config to the pretrained configuration, or to the architecture's defaults."""
    options = dict(recipe.model.config)
    model_type = str(options.pop("model_type", pretrained and pretrained.model_type))
    if pretrained is None and model_type not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        message = unknown_name_message("model.config.model_type", model_type, MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
        raise RecipeError(message.partition(" Valid:")[0] + " Any causal language model of transformers will do.")
    with blame(f"model.config does not describe a valid {model_type}", FIX_CONFIG):
        base = pretrained or CONFIG_MAPPING[model_type]()
        _check_keys(options, base, "model.config")
        _check_values(options)
        if pretrained is None:
            end = tokenizer.end_id
            ids = {"vocab_size": tokenizer.vocab_size, "bos_token_id": end, "eos_token_id": end, "pad_token_id": None}
            options = {key: value for key, value in ids.items() if hasattr(base, key)} | options
            config = type(base)(**options)
        else:
            options = {base.attribute_map.get(key, key): value for key, value in options.items()}
            config = type(base).from_dict(_merged(base.to_dict(), options)) if options else base
    _check_sizes(config, recipe, tokenizer)
    choose_attention(recipe, config)
    return config


def stored_config(checkpoint: dict[str, Any]) -> PreTrainedConfig:
    """The configuration of a vetted checkpoint's model."""
    return AutoConfig.for_model(**decode_special_floats(checkpoint["model_config"]))


def context_length(config: PreTrainedConfig) -> int | None:
    """The most tokens that the model takes at once, if it has a limit."""
    limit = getattr(config.get_text_config(), "max_position_embeddings", None)
    return limit if isinstance(limit, int) and limit > 0 else None


def _check_keys(options: dict[str, Any], base: PreTrainedConfig, prefix: str) -> None:
    """transformers stores any keyword that it doesn't know, so a misspelt size would silently keep its default."""
    # The base class's keys choose output formats, dtypes and code to load: those are the runner's business.
    valid = {*base.to_dict(), *base.attribute_map} - set(PreTrainedConfig().to_dict())
    for key, value in options.items():
        one_of(f"key of {prefix}", key, valid)
        current = getattr(base, key, None)
        if isinstance(value, dict) and isinstance(current, PreTrainedConfig):
            _check_keys(value, current, f"{prefix}.{key}")
        elif isinstance(value, dict) and key == "rope_parameters":
            for name in value:
                one_of(f"key of {prefix}.{key}", name, {*RopeParameters.__annotations__, *(current or ())})


def _check_values(options: dict[str, Any]) -> None:
    """Values that transformers accepts, only to fail later without naming the key."""
    for key, value in options.items():
        if key.endswith(("dropout", "pdrop")) and isinstance(value, int | float):
            require(f"model.config.{key}", value, 0 <= value < 1, "at least 0 and below 1")
        if key in _SIZES and isinstance(value, int):
            at_least(f"model.config.{key}", value, 1)
        if key in _ACTIVATIONS and isinstance(value, str):
            one_of(f"model.config.{key}", value, ACT2FN)


def _merged(base: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    merged = dict(base)
    for key, value in changes.items():
        both_nested = isinstance(value, dict) and isinstance(base.get(key), dict)
        merged[key] = _merged(base[key], value) if both_nested else value
    return merged


def _check_sizes(config: PreTrainedConfig, recipe: Recipe, tokenizer: Tokenizer) -> None:
    text_config = config.get_text_config()
    heads, groups = (getattr(text_config, key, None) for key in ("num_attention_heads", "num_key_value_heads"))
    if isinstance(heads, int) and isinstance(groups, int) and groups > 0 and heads % groups:
        raise RecipeError(
            f"model.config.num_key_value_heads is {groups}, which does not divide num_attention_heads, {heads}. "
            "Set it to a number that does."
        )
    if text_config.vocab_size < tokenizer.vocab_size:
        raise RecipeError(
            f"The tokenizer has {tokenizer.vocab_size} tokens, but the model's vocab_size is {text_config.vocab_size}. "
            "Remove model.config.vocab_size, or choose another data.tokenizer."
        )
    check_length(recipe, config)


def check_length(recipe: Recipe, config: PreTrainedConfig) -> None:
    limit = context_length(config)
    if limit is not None and recipe.data.sequence_length > limit:
        raise RecipeError(
            f"data.sequence_length is {recipe.data.sequence_length}, but the model takes at most {limit} tokens "
            "(max_position_embeddings). Lower data.sequence_length."
        )


def vetted(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """Keeps a checkpoint's description of its model from naming code, which transformers or peft would import."""
    with blame("The checkpoint's recipe is damaged", "Give a checkpoint that `speed run` wrote."):
        model = checkpoint["recipe"]["model"]
        ModelSection(pretrained=model["pretrained"], lora=dict(model.get("lora") or {}))
        stored_options(checkpoint)
        return checkpoint | {"model_config": _without_code(checkpoint["model_config"])}


def _without_code(config: dict[str, Any]) -> dict[str, Any]:
    return {
        key: _without_code(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if not any(part in str(key) for part in _NAMES_CODE)
    }

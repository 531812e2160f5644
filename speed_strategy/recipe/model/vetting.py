"""Keeps a checkpoint's description of its model from naming code, which transformers or peft would import."""

from typing import Any

from speed_strategy.recipe.config.lora import stored_options
from speed_strategy.recipe.config.sections import ModelSection
from speed_strategy.recipe.errors import blame

# An implementation of attention or of experts may be a kernel on the Hub.
_NAMES_CODE = ("implementation", "auto_map", "quantization_config", "custom_")


def vetted(checkpoint: dict[str, Any]) -> dict[str, Any]:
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

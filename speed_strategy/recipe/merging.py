"""A run's weights as a plain transformers model has them, and its LoRA adapter as peft has it."""

import tempfile
from collections.abc import Callable
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoConfig, PreTrainedConfig

from speed_strategy.checkpoint.inert import unwrapped
from speed_strategy.checkpoint.versions import notes_in
from speed_strategy.recipe.adapters import ADAPTER, add_adapters
from speed_strategy.recipe.errors import RecipeError
from speed_strategy.recipe.model import build_model, from_config
from speed_strategy.recipe.sections import ModelSection
from speed_strategy.zero.deferred import Deferred, blocks, copy_of, flat
from speed_strategy.zero.shares import checksum


def plain_weights(checkpoint: dict[str, Any]) -> dict[str, Tensor]:
    """With adapters merged, and with the frozen weights that the checkpoint left out. They are read when used."""
    weights = {_plain(name): unwrapped(value) for name, value in checkpoint["state_dict"].items()}
    if left_out := notes_in(checkpoint, "frozen"):
        weights = _base_weights(checkpoint, left_out) | weights
    if not checkpoint["recipe"]["model"].get("lora"):
        return weights
    _, layers = _adapted_on_meta(checkpoint)
    parts = {name: (weights[f"{name}.weight"], *map(weights.pop, _matrices(name))) for name in layers}

    @lru_cache(maxsize=1)  # A weight is read in several blocks.
    def merged(name: str) -> Tensor:
        weight, down, up = (copy_of(part).float() for part in parts[name])
        change = up @ down * layers[name].scaling[ADAPTER]
        return (weight + (change.T if layers[name].fan_in_fan_out else change)).to(parts[name][0].dtype).contiguous()

    for name, (weight, _, _) in parts.items():
        like = torch.empty(weight.shape, dtype=weight.dtype, device="meta")
        weights[f"{name}.weight"] = _deferred(like, partial(merged, name))
    return weights


def adapter(checkpoint: dict[str, Any]) -> tuple[dict[str, Tensor], bytes]:
    """The contents of peft's adapter_model.safetensors and adapter_config.json."""
    config, layers = _adapted_on_meta(checkpoint)
    config.base_model_name_or_path, config.inference_mode = checkpoint["recipe"]["model"]["pretrained"], True
    weights = {
        f"base_model.model.{key.removesuffix(f'.{ADAPTER}.weight')}.weight": checkpoint["state_dict"][f"model.{key}"]
        for name in layers
        for key in _matrices(name)
    }
    with tempfile.TemporaryDirectory() as folder:
        config.save_pretrained(folder)
        return weights, Path(folder, "adapter_config.json").read_bytes()


def _plain(name: str) -> str:
    return name.removeprefix("model.").replace(".base_layer.", ".")


def _matrices(layer: str) -> list[str]:
    return [f"{layer}.lora_{letter}.{ADAPTER}.weight" for letter in "AB"]


def _config(checkpoint: dict[str, Any]) -> PreTrainedConfig:
    return AutoConfig.for_model(**checkpoint["model_config"])


def _adapted_on_meta(checkpoint: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """peft's configuration, and its layers by name."""
    with torch.device("meta"):
        model: Any = from_config(_config(checkpoint))
        layers = add_adapters(model, checkpoint["recipe"]["model"]["lora"])
    return model.peft_config[ADAPTER], layers


def _base_weights(checkpoint: dict[str, Any], checksums: dict[str, int]) -> dict[str, Tensor]:
    name = checkpoint["recipe"]["model"]["pretrained"]
    if name is None:
        raise RecipeError("The checkpoint leaves out frozen weights, and names no pretrained model that has them.")
    base = build_model(ModelSection(pretrained=name), _config(checkpoint)).state_dict(keep_vars=True)
    for key, expected in checksums.items():
        weight = base[_plain(key)].data
        # The run may have held it in either.
        if not any(checksum(blocks(weight.to(dtype))) == expected for dtype in (torch.float32, torch.bfloat16)):
            raise RecipeError(
                f"The checkpoint leaves out frozen weights, and {name} has changed since the run: {_plain(key)} has "
                "other values. Put back the model that the run started from."
            )
    # Tied weights stay one object.
    deferred = {weight: _deferred(weight, weight.detach) for weight in base.values()}
    return {key: deferred[weight] for key, weight in base.items()}


def _deferred(like: Tensor, make: Callable[[], Tensor]) -> Deferred:
    return Deferred(like, lambda start, stop: flat(make())[start:stop].clone())

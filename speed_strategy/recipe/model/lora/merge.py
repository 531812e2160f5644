"""A run's weights as a plain transformers model has them, and its LoRA adapter as peft has it."""

import copy
import json
import tempfile
from collections.abc import Iterator
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from speed_strategy.recipe.config.lora import ADAPTER, stored_options
from speed_strategy.recipe.errors import RecipeError
from speed_strategy.recipe.model.lora.adapters import peft_config
from speed_strategy.recipe.model.quantization.loading import Quantization
from speed_strategy.recipe.model.run_weights import (
    lazy_tensor,
    on_meta,
    run_weights,
    stored_quantization,
    stored_weights,
)
from speed_strategy.recipe.model.structure import acts_as_its_kind
from speed_strategy.zero import copy_of

# Beside an adapter whose base was quantised. peft's own file has no key for that.
QUANTIZATION_FILE = "quantization.json"


def plain_weights(checkpoint: dict[str, Any]) -> dict[str, Tensor]:
    """Read when used. Adapters are merged into the weights that they were trained on, which a quantised run rounded."""
    weights = run_weights(checkpoint, Quantization())
    if not stored_options(checkpoint):
        return weights
    model, plain = on_meta(checkpoint, Quantization())

    @lru_cache(maxsize=1)  # A weight is read in several blocks.
    def merged(name: str) -> dict[str, Tensor]:
        layer: Any = copy.deepcopy(model.get_submodule(name))
        layer.load_state_dict({key: _own_copy(weights[f"{name}.{key}"]) for key in layer.state_dict()}, assign=True)
        return _merged(layer).state_dict()

    def merged_weight(name: str, key: str, dtype: torch.dtype) -> Tensor:
        return merged(name)[key].to(dtype)

    adapted = model.state_dict(keep_vars=True)
    # Tied weights stay one object.
    found = {id(tensor): weights[name] for name, tensor in reversed(adapted.items())}
    for name in _wrappers(model):
        for key, tensor in ((key, tensor) for key, tensor in plain.items() if key.startswith(f"{name}.")):
            like = found[id(tensor)]
            found[id(tensor)] = lazy_tensor(
                like, partial(merged_weight, name, key.removeprefix(f"{name}."), like.dtype)
            )
    return {name: found[id(tensor)] for name, tensor in plain.items()}


def adapter(checkpoint: dict[str, Any]) -> tuple[dict[str, Tensor], dict[str, bytes]]:
    """The contents of peft's adapter_model.safetensors, and of the files that describe it."""
    model, _ = on_meta(checkpoint, Quantization())
    import peft

    embedding = model.get_input_embeddings()
    if isinstance(embedding, peft.utils.TrainableTokensWrapper) and not acts_as_its_kind(embedding.original_module):
        raise RecipeError("peft can't load trained rows into this model's kind of embedding. Leave --adapter out.")
    # As it was before peft shortened its names, which would then take in more: `up_proj` means the experts' too.
    config = peft_config(stored_options(checkpoint))
    config.base_model_name_or_path, config.inference_mode = checkpoint["recipe"]["model"]["pretrained"], True
    config.fan_in_fan_out = model.peft_config[ADAPTER].fan_in_fan_out
    if config.target_parameters:
        config.lora_dropout = 0.0  # peft would refuse to load it.
    weights = peft.get_peft_model_state_dict(model, stored_weights(checkpoint), ADAPTER, save_embedding_layers=False)
    with tempfile.TemporaryDirectory() as folder:
        config.save_pretrained(folder)
        written = Path(folder, "adapter_config.json").read_bytes()
    format = stored_quantization(checkpoint).format
    files = {QUANTIZATION_FILE: json.dumps({"quantization": format}).encode()} if format else {}
    weights = {f"base_model.model.{name}": value for name, value in weights.items()}
    return weights, files | {"adapter_config.json": written}


def _wrappers(module: nn.Module, prefix: str = "") -> Iterator[str]:
    """The names of the outermost layers that peft has put in."""
    from peft.tuners.tuners_utils import BaseTunerLayer
    from peft.utils import AuxiliaryTrainingWrapper

    for name, child in module.named_children():
        if isinstance(child, BaseTunerLayer | AuxiliaryTrainingWrapper):
            yield prefix + name
        else:
            yield from _wrappers(child, f"{prefix}{name}.")


@torch.no_grad()
def _merged(layer: Any) -> nn.Module:
    """As peft's merge_and_unload does to each layer."""
    if hasattr(type(layer), "unload_and_optionally_merge_module"):
        return layer.unload_and_optionally_merge_module(merge=True, safe_merge=False, adapter_names=None)
    layer.merge()
    return layer.get_base_layer()


def _own_copy(tensor: Tensor) -> Tensor:
    """peft merges in place."""
    values = copy_of(tensor)
    return values.to(torch.float32 if values.is_floating_point() else values.dtype, copy=True)

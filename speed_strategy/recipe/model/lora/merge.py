"""A run's weights as a plain transformers model has them, and its LoRA adapter as peft has it."""

import copy
import tempfile
from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from speed_strategy.checkpoint.notes import notes_in
from speed_strategy.checkpoint.restricted_unpickler import unwrapped
from speed_strategy.recipe.config.lora import ADAPTER, stored_options
from speed_strategy.recipe.config.model import ModelSection
from speed_strategy.recipe.errors import RecipeError
from speed_strategy.recipe.model.causal_lm import build_model, from_config
from speed_strategy.recipe.model.configuration import stored_config
from speed_strategy.recipe.model.lora.adapters import add_adapters, peft_config
from speed_strategy.recipe.model.reference import REFERENCE
from speed_strategy.zero import LazyTensor, blocks, checksum, copy_of, flat


def plain_weights(checkpoint: dict[str, Any]) -> dict[str, Tensor]:
    """With adapters merged, and with the frozen weights that the checkpoint left out. They are read when used."""
    weights, frozen = _stored(checkpoint), notes_in(checkpoint, "frozen") or {}
    left_out = {name: bits for name, bits in frozen.items() if not name.startswith(f"{REFERENCE}.")}
    if not stored_options(checkpoint) and not left_out:
        return weights
    model, plain = _on_meta(checkpoint)
    if left_out:
        weights = _base_weights(checkpoint, left_out, model, plain) | weights
    if not stored_options(checkpoint):
        return weights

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
            found[id(tensor)] = _lazy_tensor(
                like, partial(merged_weight, name, key.removeprefix(f"{name}."), like.dtype)
            )
    return {name: found[id(tensor)] for name, tensor in plain.items()}


def adapter(checkpoint: dict[str, Any]) -> tuple[dict[str, Tensor], bytes]:
    """The contents of peft's adapter_model.safetensors and adapter_config.json."""
    model, _ = _on_meta(checkpoint)
    import peft

    from speed_strategy.recipe.model.lora.targets import acts_as_its_kind

    embedding = model.get_input_embeddings()
    if isinstance(embedding, peft.utils.TrainableTokensWrapper) and not acts_as_its_kind(embedding.original_module):
        raise RecipeError("peft can't load trained rows into this model's kind of embedding. Leave --adapter out.")
    # As it was before peft shortened its names, which would then take in more: `up_proj` means the experts' too.
    config = peft_config(stored_options(checkpoint))
    config.base_model_name_or_path, config.inference_mode = checkpoint["recipe"]["model"]["pretrained"], True
    config.fan_in_fan_out = model.peft_config[ADAPTER].fan_in_fan_out
    if config.target_parameters:
        config.lora_dropout = 0.0  # peft would refuse to load it.
    weights = peft.get_peft_model_state_dict(model, _stored(checkpoint), ADAPTER, save_embedding_layers=False)
    with tempfile.TemporaryDirectory() as folder:
        config.save_pretrained(folder)
        written = Path(folder, "adapter_config.json").read_bytes()
    return {f"base_model.model.{name}": value for name, value in weights.items()}, written


def _stored(checkpoint: dict[str, Any]) -> dict[str, Tensor]:
    return {name.removeprefix("model."): unwrapped(value) for name, value in checkpoint["state_dict"].items()}


def _on_meta(checkpoint: dict[str, Any]) -> tuple[Any, dict[str, Tensor]]:
    """The run's model, and the tensors that it had before it got any adapters, by the names that they had."""
    with torch.device("meta"):
        model = from_config(stored_config(checkpoint))
        plain = model.state_dict(keep_vars=True)
        if options := stored_options(checkpoint):
            add_adapters(model, options)
    return model, plain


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


def _base_weights(
    checkpoint: dict[str, Any], checksums: dict[str, int], model: nn.Module, plain: dict[str, Tensor]
) -> dict[str, Tensor]:
    """Under the names that they have in `model`."""
    name = checkpoint["recipe"]["model"]["pretrained"]
    if name is None:
        raise RecipeError("The checkpoint leaves out frozen weights, and names no pretrained model that has them.")
    base = build_model(ModelSection(pretrained=name), stored_config(checkpoint)).state_dict()
    names = {id(tensor): key for key, tensor in plain.items()}
    adapted = model.state_dict(keep_vars=True)
    plain_names = {key: names[id(tensor)] for key, tensor in adapted.items() if id(tensor) in names}
    for key, expected in checksums.items():
        weight = base[key := plain_names[key.removeprefix("model.")]]
        # The run may have held it in either.
        if not any(checksum(blocks(weight.to(dtype))) == expected for dtype in (torch.float32, torch.bfloat16)):
            raise RecipeError(
                f"The checkpoint leaves out frozen weights, and {name} has changed since the run: {key} has "
                "other values. Put back the model that the run started from."
            )
    lazy = {key: _lazy_tensor(base[key], base[key].detach) for key in names.values()}
    return {key: lazy[plain_name] for key, plain_name in plain_names.items()}


def _lazy_tensor(like: Tensor, make: Callable[[], Tensor]) -> LazyTensor:
    like = torch.empty(like.shape, dtype=like.dtype, device="meta")
    return LazyTensor(like, lambda start, stop: flat(make().contiguous())[start:stop].clone())

"""All weights of the model that a run trained: those in its checkpoint, and the frozen ones that it left out."""

from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from speed_strategy.checkpoint.notes import notes_in
from speed_strategy.checkpoint.restricted_unpickler import unwrapped
from speed_strategy.recipe.config.builtin import QUANTIZATIONS
from speed_strategy.recipe.config.lora import stored_options
from speed_strategy.recipe.config.model import ModelSection
from speed_strategy.recipe.errors import RecipeError
from speed_strategy.recipe.model.causal_lm import build_model, from_config
from speed_strategy.recipe.model.configuration import read_pretrained_config, stored_config
from speed_strategy.recipe.model.lora.adapters import add_adapters
from speed_strategy.recipe.model.quantization.layers import Packed, QuantizedLayer, drop_placeholders
from speed_strategy.recipe.model.quantization.loading import Quantization
from speed_strategy.recipe.model.quantization.packing import require_bitsandbytes
from speed_strategy.recipe.model.reference import REFERENCE
from speed_strategy.zero import LazyTensor, blocks, checksum, copy_of, flat


def stored_weights(checkpoint: dict[str, Any]) -> dict[str, Tensor]:
    return {name.removeprefix("model."): unwrapped(value) for name, value in checkpoint["state_dict"].items()}


def stored_quantization(checkpoint: dict[str, Any]) -> Quantization:
    """It goes by the names of the weights, since another version may choose other layers."""
    keys = [key.replace(".base_layer", "") for key in (*stored_weights(checkpoint), *_left_out(checkpoint))]
    for format in QUANTIZATIONS:
        if names := tuple(key.removesuffix(f"_{format}") for key in keys if key.endswith(f"_{format}")):
            return Quantization(format, names)
    return Quantization()


def run_weights(checkpoint: dict[str, Any], wanted: Quantization) -> dict[str, Tensor]:
    """As `on_meta(checkpoint, wanted)` names them. They are read when used."""
    weights, own = stored_weights(checkpoint), stored_quantization(checkpoint)
    if own.names:
        require_bitsandbytes("A quantised run's base")
    if left_out := _left_out(checkpoint):
        weights = _base_weights(checkpoint, left_out, own) | weights
    if wanted == own:
        return weights
    packed = dict(weights)

    @lru_cache(maxsize=1)  # A weight is read in several blocks.
    def unpacked(key: str, stored: Packed) -> Tensor:
        return stored.unpack(copy_of(packed[key]), torch.float32).contiguous()

    for prefix, name, stored, like in _packed_weights(checkpoint, own):
        weights.pop(key := prefix + stored.parameter)
        weights[prefix + name] = lazy_tensor(stored.unpack(like, torch.float32), partial(unpacked, key, stored))
    for prefix, name, stored, like in _packed_weights(checkpoint, wanted):
        weights[prefix + stored.parameter] = lazy_tensor(like, partial(_pack, weights.pop(prefix + name), stored))
    return weights


def on_meta(checkpoint: dict[str, Any], quantization: Quantization) -> tuple[Any, dict[str, Tensor]]:
    """The run's model, and the tensors that it had before it got any adapters, by the names that they had."""
    with torch.device("meta"):
        model = quantization.apply(from_config(stored_config(checkpoint)))
        plain = model.state_dict(keep_vars=True)
        if options := stored_options(checkpoint):
            add_adapters(model, options)
    drop_placeholders(model)
    return model, plain


def lazy_tensor(like: Tensor, make: Callable[[], Tensor]) -> LazyTensor:
    like = torch.empty(like.shape, dtype=like.dtype, device="meta")
    return LazyTensor(like, lambda start, stop: flat(make().contiguous())[start:stop].clone())


def _left_out(checkpoint: dict[str, Any]) -> dict[str, int]:
    checksums = (notes_in(checkpoint, "frozen") or {}).items()
    return {name.removeprefix("model."): bits for name, bits in checksums if not name.startswith(f"{REFERENCE}.")}


def _pack(weight: Tensor, stored: Packed) -> Tensor:
    return stored.pack(copy_of(weight))


def _packed_weights(
    checkpoint: dict[str, Any], quantization: Quantization
) -> Iterator[tuple[str, str, Packed, nn.Parameter]]:
    """Each one's layer as a prefix of keys, its name there, how it is stored, and its bytes on the meta device."""
    for prefix, layer in on_meta(checkpoint, quantization)[0].named_modules() if quantization.names else ():
        for name, stored in layer.packed.items() if isinstance(layer, QuantizedLayer) else ():
            yield f"{prefix}.", name, stored, layer.get_parameter(stored.parameter)


def _base_weights(checkpoint: dict[str, Any], checksums: dict[str, int], own: Quantization) -> dict[str, Tensor]:
    """Under the names that they have in the run's model."""
    name = checkpoint["recipe"]["model"]["pretrained"]
    if name is None:
        raise RecipeError("The checkpoint leaves out frozen weights, and names no pretrained model that has them.")
    model, plain = on_meta(checkpoint, own)
    section = ModelSection(pretrained=name, quantization=own.format or None)
    config: Any = stored_config(checkpoint)
    # Vetting drops this from the checkpoint's configuration, and files such as gpt-oss's can't be read without it.
    if quantized := getattr(read_pretrained_config(section), "quantization_config", None):
        config.quantization_config = quantized
    with own.loading():
        base = build_model(section, config).state_dict()
    names = {id(tensor): key for key, tensor in plain.items()}
    adapted = model.state_dict(keep_vars=True)
    plain_names = {key: names[id(tensor)] for key, tensor in adapted.items() if id(tensor) in names}
    for key, expected in checksums.items():
        weight = base[key := plain_names[key]]
        # The run may have held it in either.
        dtypes = (torch.float32, torch.bfloat16) if weight.is_floating_point() else (weight.dtype,)
        if not any(checksum(blocks(weight.to(dtype))) == expected for dtype in dtypes):
            raise RecipeError(
                f"The checkpoint leaves out frozen weights, and {name} has changed since the run: {key} has "
                "other values. Put back the model that the run started from"
                + (", and the version of bitsandbytes in its versions.yaml." if own.names else ".")
            )
    lazy = {key: lazy_tensor(base[key], base[key].detach) for key in names.values()}
    return {key: lazy[plain_name] for key, plain_name in plain_names.items()}

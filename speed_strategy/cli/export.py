"""`speed export`."""

import argparse
import posixpath
from typing import Any

from torch import Tensor

from speed_strategy.checkpoint.location import Location
from speed_strategy.checkpoint.notes import notes_in
from speed_strategy.checkpoint.replacing import replacing
from speed_strategy.checkpoint.restricted_unpickler import unwrapped
from speed_strategy.checkpoint.safetensors_file import write_safetensors
from speed_strategy.checkpoint.storage import inspect
from speed_strategy.checkpoint.torch_file import write_torch_file
from speed_strategy.cli.common import DTYPES, locate, new_output, reporting
from speed_strategy.recipe.errors import RecipeError, require_package
from speed_strategy.recipe.run.resume import checkpoint_at
from speed_strategy.recipe.text import say
from speed_strategy.zero import LazyTensor

_TORCH_SUFFIXES = (".ckpt", ".pt", ".pth")


@reporting(OSError)
def main(arguments: argparse.Namespace) -> None:
    source = checkpoint_at(locate(arguments.checkpoint), arguments.best)
    suffix = posixpath.splitext(arguments.out)[1].lower()
    is_folder = suffix not in (*_TORCH_SUFFIXES, ".safetensors")
    out = new_output(arguments.out, may_be_empty_folder=is_folder)
    if arguments.adapter and not is_folder:
        raise RecipeError(f"--adapter writes a folder. Give OUT without {suffix}.")
    if arguments.strip_prefix is not None and suffix != ".safetensors":
        raise RecipeError("--strip-prefix is for safetensors. End OUT with .safetensors, or leave the option out.")
    checkpoint = inspect(source)
    weights = _weights_in(checkpoint, source)
    if is_folder:
        _write_folder(checkpoint, source, out, arguments)
    else:
        _convert(weights, arguments.dtype)
        if left_out := notes_in(checkpoint, "frozen"):
            say(f"{source} leaves out {len(left_out)} frozen weights, and so does the export.")
        with replacing(out) as sink:
            if suffix in _TORCH_SUFFIXES:
                write_torch_file(checkpoint, sink)
            else:
                write_safetensors(_tensors(weights, arguments.strip_prefix or ""), sink)
    say(f"Wrote {out}")


def _weights_in(checkpoint: dict[str, Any], source: Location) -> dict[str, Any]:
    """Lightning's place for them, or Composer's."""
    match checkpoint:
        case {"state_dict": dict(weights)} | {"state": {"model": dict(weights)}}:
            return weights
    raise RecipeError(f"{source} has no state_dict. Give a checkpoint that a Trainer saved.")


def _convert(weights: dict[str, Any], name_of_dtype: str | None) -> None:
    if name_of_dtype is None:
        return
    dtype = DTYPES[name_of_dtype]
    converted: dict[int, LazyTensor] = {}  # Tied weights stay tied.
    for name, tensor in ((name, unwrapped(value)) for name, value in weights.items()):
        if isinstance(tensor, LazyTensor) and tensor.is_floating_point():
            weights[name] = converted.setdefault(id(tensor), tensor.cast(dtype))


def _tensors(weights: dict[str, Any], prefix: str) -> dict[str, Tensor]:
    chosen = {name.removeprefix(prefix): unwrapped(value) for name, value in weights.items() if name.startswith(prefix)}
    if not chosen and weights:
        raise RecipeError(f"No weight's name starts with {prefix!r}. The first is {next(iter(weights))}.")
    if others := [name for name, value in chosen.items() if not isinstance(value, LazyTensor)]:
        say(f"safetensors holds only dense tensors, so the export leaves out {', '.join(others)}.")
    return {name: value for name, value in chosen.items() if name not in others}


def _write_folder(checkpoint: dict[str, Any], source: Location, out: Location, arguments: argparse.Namespace) -> None:
    if not {"recipe", "model_config"} <= checkpoint.keys():
        raise RecipeError(
            f"{source} was not written by `speed run` for a transformers model, so it describes none for "
            "from_pretrained. End OUT with .safetensors or .ckpt."
        )
    require_package("transformers", "An export to a folder")
    # Importing transformers takes seconds.
    from speed_strategy.recipe.model.causal_lm import silence_transformers
    from speed_strategy.recipe.model.configuration import vetted
    from speed_strategy.recipe.model.lora.merge import adapter, plain_weights
    from speed_strategy.recipe.model.pretrained_folder import write_adapter, write_pretrained

    silence_transformers()
    checkpoint = vetted(checkpoint)
    if arguments.adapter:
        if not checkpoint["recipe"]["model"].get("lora"):
            raise RecipeError(f"{source} is of a run without model.lora, so it has no adapter. Leave --adapter out.")
        weights, files = adapter(checkpoint)
        _convert(weights, arguments.dtype)
        write_adapter(_tensors(weights, ""), files, checkpoint, out)
    else:
        write_pretrained(_tensors(plain_weights(checkpoint), ""), checkpoint, out, DTYPES.get(arguments.dtype))

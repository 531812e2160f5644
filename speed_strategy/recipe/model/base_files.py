"""What an export takes from the files of the model that its run started from."""

from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoConfig, PreTrainedModel

from speed_strategy._transformers_compat import find_model_file, weight_conversions
from speed_strategy.checkpoint.pretrained import read_folder
from speed_strategy.checkpoint.weight_conversion import to_model_names
from speed_strategy.recipe.errors import RecipeError, blame
from speed_strategy.recipe.model.causal_lm import from_config
from speed_strategy.recipe.model.configuration import stored_config
from speed_strategy.recipe.model.vetting import vetted
from speed_strategy.recipe.text import say

_PROCESSOR_FILES = (
    "processor_config.json",
    "preprocessor_config.json",
    "video_preprocessor_config.json",
    "audio_tokenizer_config.json",
    "chat_template.json",
)


@dataclass(frozen=True, kw_only=True)
class Base:
    """The defaults stand for a run from random weights."""

    dtype: torch.dtype | None = None
    # By the names of the model in memory.
    dtypes: dict[str, torch.dtype] = field(default_factory=dict)
    # Those of transformers' conversions that its files needed.
    conversions: list[Any] | None = None
    # Tensors of parts that transformers doesn't build, such as heads for multi-token prediction.
    unbuilt: dict[str, Tensor] = field(default_factory=dict)
    processor_files: dict[str, bytes] = field(default_factory=dict)


def read_base(checkpoint: dict[str, Any]) -> Base:
    if (name := checkpoint["recipe"]["model"]["pretrained"]) is None:
        return Base()
    remedy = "The export has the checkpoint's dtype, transformers' default weight names, and no processor."
    try:
        with blame(f"The run's base, {name}, can't be read from here", remedy):
            return _read(name, checkpoint)
    except RecipeError as error:
        say(str(error))
        return Base()


def base_tensors(name: str) -> dict[str, Tensor]:
    """Of a folder or a model on the Hub. They are read when used."""
    if (stored := read_folder(partial(_find, name))) is None:
        raise FileNotFoundError("it has no weights")
    return stored


def _read(name: str, checkpoint: dict[str, Any]) -> Base:
    config = AutoConfig.from_pretrained(name, trust_remote_code=False)
    stored = base_tensors(name)
    floats = (tensor for tensor in stored.values() if tensor.is_floating_point() and tensor.itemsize > 1)
    dtype = config.dtype or max(floats, key=Tensor.numel).dtype
    if config.model_type != (trained := checkpoint["model_config"]["model_type"]):
        say(f"The run has only the {trained} of its {config.model_type}, so the export is of that, with no tower.")
        return Base(dtype=dtype)
    if getattr(config, "quantization_config", None):  # The run has dequantized what the files hold.
        return Base(dtype=dtype)
    with torch.device("meta"):
        model: Any = from_config(stored_config(vetted(checkpoint | {"model_config": config.to_dict()})), dtype)
    weights, unused = to_model_names(model, stored)
    return Base(
        dtype=dtype,
        dtypes={key: weight.dtype for key, weight in weights.items()},
        conversions=weight_conversions(model),
        unbuilt={key: stored[key] for key in _of_unbuilt_parts(model, unused)},
        processor_files={file: path.read_bytes() for file in _PROCESSOR_FILES if (path := _find(name, file))},
    )


def _find(name: str, file: str) -> Path | None:
    path = find_model_file(name, file)
    return None if path is None else Path(path)


def _of_unbuilt_parts(model: PreTrainedModel, unused: list[str]) -> list[str]:
    """A part has weights. The other keys are buffers that an older transformers saved, such as attention masks."""
    modules = {name for root in (model, model.base_model) for name, _ in root.named_modules()}

    def part(key: str) -> str:
        while (parent := key.rpartition(".")[0]) not in modules:
            key = parent
        return key

    parts = {part(key) for key in unused if key.endswith(".weight")}
    return [key for key in unused if part(key) in parts]

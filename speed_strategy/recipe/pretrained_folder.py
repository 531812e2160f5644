"""Writes the model of a recipe's run as a folder that transformers' `from_pretrained` opens."""

import json
import tempfile
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from torch import Tensor
from transformers import PreTrainedTokenizerFast
from transformers.convert_slow_tokenizer import bytes_to_unicode
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from speed_strategy.checkpoint.location import Location
from speed_strategy.checkpoint.replacing import replacing
from speed_strategy.checkpoint.safetensors_file import write_safetensors
from speed_strategy.recipe.converting import tell
from speed_strategy.recipe.errors import RecipeError
from speed_strategy.recipe.model import read_generation_config
from speed_strategy.recipe.sections import BYTE_TOKENIZER
from speed_strategy.recipe.tokenizer import PretrainedTokenizer


def write_pretrained(weights: dict[str, Tensor], checkpoint: dict[str, Any], out: Location) -> None:
    # transformers ties them again, by the configuration.
    first_names = {id(tensor): name for name, tensor in reversed(weights.items())}
    weights = {name: tensor for name, tensor in weights.items() if first_names[id(tensor)] == name}
    dtype = next(tensor.dtype for tensor in weights.values() if tensor.is_floating_point())
    config = checkpoint["model_config"] | {"dtype": str(dtype).removeprefix("torch.")}
    if architecture := MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(config["model_type"]):
        config["architectures"] = [architecture]
    files = {
        **_tokenizer_files(checkpoint),
        **_generation_file(checkpoint["recipe"]),
        "config.json": json.dumps(config, indent=2).encode(),
    }
    _write(out, "model.safetensors", weights, files)


def write_adapter(weights: dict[str, Tensor], config: bytes, checkpoint: dict[str, Any], out: Location) -> None:
    _write(out, "adapter_model.safetensors", weights, {**_tokenizer_files(checkpoint), "adapter_config.json": config})


def _write(out: Location, weights_file: str, weights: dict[str, Tensor], files: dict[str, bytes]) -> None:
    with replacing(out / weights_file) as sink:
        write_safetensors(weights, sink)
    for name, content in files.items():  # Without the last, transformers doesn't take it for a model.
        with replacing(out / name) as sink:
            sink.write(content)


def _generation_file(recipe: dict[str, Any]) -> dict[str, bytes]:
    settings = read_generation_config(recipe["model"]["pretrained"])
    return {} if settings is None else {"generation_config.json": settings.to_json_string().encode()}


def _tokenizer_files(checkpoint: dict[str, Any]) -> dict[str, bytes]:
    recipe = checkpoint["recipe"]
    name = recipe["data"]["tokenizer"] or recipe["model"]["pretrained"] or BYTE_TOKENIZER
    try:
        tokenizer = _bytes() if name == BYTE_TOKENIZER else PretrainedTokenizer(name, "data.tokenizer")._tokenizer
    except RecipeError:
        tell(f"The run's tokenizer, {name}, can't be loaded from here, so the export has none.")
        return {}
    if recipe["data"].get("chat_template") and (template := checkpoint.get("chat_template")):
        tokenizer.chat_template = template
    with tempfile.TemporaryDirectory() as folder:
        tokenizer.save_pretrained(folder)
        files = (path for path in Path(folder).rglob("*") if path.is_file())
        return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def _bytes() -> Any:
    """`ByteTokenizer` in transformers' terms: byte-level BPE without merges."""
    tokenizer = Tokenizer(models.BPE({letter: byte for byte, letter in bytes_to_unicode().items()}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<|end|>", split_special_tokens=True)

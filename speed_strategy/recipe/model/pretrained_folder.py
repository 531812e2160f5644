"""Writes the model of a recipe's run as a folder that transformers' `from_pretrained` opens, laid out as its base's."""

import json
import re
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from torch import Tensor
from transformers import AutoConfig, GenerationConfig, PreTrainedModel, PreTrainedTokenizerFast
from transformers.convert_slow_tokenizer import bytes_to_unicode
from transformers.modeling_utils import remove_tied_weights_from_state_dict

from speed_strategy._transformers_compat import (
    find_model_file,
    keep_as_saved,
    set_weight_conversions,
    unsaved_weights,
    weight_conversions,
    weights_kept_in_fp32,
)
from speed_strategy.checkpoint.location import Location
from speed_strategy.checkpoint.replacing import replacing
from speed_strategy.checkpoint.safetensors_file import write_safetensors
from speed_strategy.checkpoint.weight_conversion import to_file_names, to_model_names
from speed_strategy.recipe.config.builtin import BYTE_TOKENIZER, NO_TEMPLATE
from speed_strategy.recipe.data.tokenizer import ByteTokenizer, PretrainedTokenizer
from speed_strategy.recipe.errors import RecipeError, blame
from speed_strategy.recipe.model.causal_lm import base_tensors, from_config
from speed_strategy.recipe.model.configuration import read_generation_config, stored_config, vetted
from speed_strategy.recipe.model.generate import end_tokens
from speed_strategy.recipe.text import say
from speed_strategy.zero import LazyTensor

_PROCESSOR_FILES = (
    "processor_config.json",
    "preprocessor_config.json",
    "video_preprocessor_config.json",
    "audio_tokenizer_config.json",
    "chat_template.json",
)


def write_pretrained(
    weights: dict[str, Tensor], checkpoint: dict[str, Any], out: Location, dtype: torch.dtype | None
) -> None:
    """`weights` have the names of the model in memory. Without a `dtype`, each gets that of the base's files."""
    remedy = "Use the version of transformers in the run's versions.yaml."
    with blame("Cannot build the checkpoint's model", remedy), torch.device("meta"):
        model: Any = from_config(stored_config(checkpoint))
    base = _read_base(checkpoint)
    weights = _to_save(model, weights)
    dtypes = _dtypes(model, weights, dtype or base.dtype) | ({} if dtype else base.dtypes)
    set_weight_conversions(model, base.conversions)
    tensors = to_file_names(model, {name: _cast(weight, dtypes.get(name)) for name, weight in weights.items()})
    if unbuilt := {key: _cast(tensor, dtype) for key, tensor in base.unbuilt.items() if key not in tensors}:
        say(f"{len(unbuilt)} tensors that transformers doesn't load, such as {min(unbuilt)}, are the base's own.")
    dtype = dtype or base.dtype or next(tensor.dtype for tensor in weights.values() if tensor.is_floating_point())
    files = base.processor_files | _text_files(checkpoint) | {"config.json": _config(model, checkpoint, dtype)}
    if _replaces_template(checkpoint):  # A processor would take this file before the run's template.
        files.pop("chat_template.json", None)
    _write(out, "model.safetensors", tensors | unbuilt, files)


def write_adapter(
    weights: dict[str, Tensor], files: dict[str, bytes], checkpoint: dict[str, Any], out: Location
) -> None:
    if (model_type := checkpoint["model_config"]["model_type"]).endswith("_text"):
        say(f"The adapter is for a {model_type}, so load its base with AutoModelForCausalLM.")
    if format := checkpoint["recipe"]["model"].get("quantization"):
        say(f"The adapter was trained on a base in {format}, and does best on that.")
    _write(out, "adapter_model.safetensors", weights, _text_files(checkpoint) | files)


def _to_save(model: PreTrainedModel, weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """Of tied weights, transformers saves the one name that it ties the others to."""
    names = remove_tied_weights_from_state_dict(model.state_dict(), model).keys()
    saved = {id(weight) for name, weight in weights.items() if name in names}
    tied = {name for name, weight in weights.items() if name not in names and id(weight) in saved}
    left_out = tied.union(unsaved_weights(model))
    return {name: weight for name, weight in weights.items() if name not in left_out}


def _dtypes(model: PreTrainedModel, weights: dict[str, Tensor], dtype: torch.dtype | None) -> dict[str, torch.dtype]:
    """Some classes keep sensitive weights, such as a router's bias, in fp32."""
    if dtype is None:
        return {}
    kept = weights_kept_in_fp32(model, dtype)
    return {name: torch.float32 if any(re.search(part, name) for part in kept) else dtype for name in weights}


def _cast(tensor: Tensor, dtype: torch.dtype | None) -> Tensor:
    if dtype is None or not tensor.is_floating_point():
        return tensor
    return tensor.cast(dtype) if isinstance(tensor, LazyTensor) else tensor.to(dtype)


def _config(model: PreTrainedModel, checkpoint: dict[str, Any], dtype: torch.dtype) -> bytes:
    config = _with_dtype(checkpoint["model_config"] | {"dtype": None}, dtype)
    config.pop("transformers_weights", None)  # The name of the base's file.
    # A base may name a class for which transformers uses another's code. Other programs go by that name.
    if set(config.get("architectures") or ()) <= set(dir(transformers)):
        config["architectures"] = [type(model).__name__]
    return json.dumps(config, indent=2).encode()


def _with_dtype(config: dict[str, Any], dtype: torch.dtype) -> dict[str, Any]:
    """The parts of a multimodal model have one each."""
    parts = {key: _with_dtype(value, dtype) for key, value in config.items() if isinstance(value, dict)}
    return config | parts | ({"dtype": str(dtype).removeprefix("torch.")} if "dtype" in config else {})


def _write(out: Location, weights_file: str, weights: dict[str, Tensor], files: dict[str, bytes]) -> None:
    with replacing(out / weights_file) as sink:
        write_safetensors(weights, sink)
    for name, content in files.items():  # Without the last, transformers doesn't take it for a model.
        with replacing(out / name) as sink:
            sink.write(content)


def _text_files(checkpoint: dict[str, Any]) -> dict[str, bytes]:
    """The tokenizer with the run's chat template, and settings that stop generation at the end of a turn."""
    recipe, template, config = checkpoint["recipe"], checkpoint.get("chat_template"), stored_config(checkpoint)
    pretrained = recipe["model"]["pretrained"]
    settings = read_generation_config(pretrained) or GenerationConfig.from_model_config(config)
    name = recipe["data"]["tokenizer"] or pretrained or BYTE_TOKENIZER
    try:
        tokenizer = ByteTokenizer() if name == BYTE_TOKENIZER else PretrainedTokenizer(name, "data.tokenizer")
    except RecipeError:
        say(f"The run's tokenizer, {name}, can't be loaded from here, so the export has none, nor its end tokens.")
        files = {}
    else:
        ends = list(dict.fromkeys(end_tokens(pretrained, template, tokenizer, config)))
        settings.eos_token_id = ends if len(ends) > 1 else ends[0]
        saved = _bytes() if isinstance(tokenizer, ByteTokenizer) else tokenizer.wrapped
        saved.chat_template = template if _replaces_template(checkpoint) else saved.chat_template
        files = _tokenizer_files(saved)
    keep_as_saved(settings)
    return files | {"generation_config.json": settings.to_json_string().encode()}


def _replaces_template(checkpoint: dict[str, Any]) -> bool:
    return bool(checkpoint.get("chat_template")) or checkpoint["recipe"]["data"].get("chat_template") == NO_TEMPLATE


def _tokenizer_files(tokenizer: Any) -> dict[str, bytes]:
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


@dataclass(frozen=True, kw_only=True)
class _Base:
    """What an export takes from the files of the model that its run started from. The defaults stand for none."""

    dtype: torch.dtype | None = None
    # By the names of the model in memory.
    dtypes: dict[str, torch.dtype] = field(default_factory=dict)
    # Those of transformers' conversions that its files needed.
    conversions: list[Any] | None = None
    # Tensors of parts that transformers doesn't build, such as heads for multi-token prediction.
    unbuilt: dict[str, Tensor] = field(default_factory=dict)
    processor_files: dict[str, bytes] = field(default_factory=dict)


def _read_base(checkpoint: dict[str, Any]) -> _Base:
    if (name := checkpoint["recipe"]["model"]["pretrained"]) is None:
        return _Base()
    remedy = "The export has the checkpoint's dtype, transformers' default weight names, and no processor."
    try:
        with blame(f"The run's base, {name}, can't be read from here", remedy):
            return _read_files(name, checkpoint)
    except RecipeError as error:
        say(str(error))
        return _Base()


def _read_files(name: str, checkpoint: dict[str, Any]) -> _Base:
    config = AutoConfig.from_pretrained(name, trust_remote_code=False)
    stored = base_tensors(name)
    floats = (tensor for tensor in stored.values() if tensor.is_floating_point() and tensor.itemsize > 1)
    dtype = config.dtype or max(floats, key=Tensor.numel).dtype
    if config.model_type != (trained := checkpoint["model_config"]["model_type"]):
        say(f"The run has only the {trained} of its {config.model_type}, so the export is of that, with no tower.")
        return _Base(dtype=dtype)
    if getattr(config, "quantization_config", None):  # The run has dequantized what the files hold.
        return _Base(dtype=dtype)
    with torch.device("meta"):
        model: Any = from_config(stored_config(vetted(checkpoint | {"model_config": config.to_dict()})), dtype)
    weights, unused = to_model_names(model, stored)
    return _Base(
        dtype=dtype,
        dtypes={key: weight.dtype for key, weight in weights.items()},
        conversions=weight_conversions(model),
        unbuilt={key: stored[key] for key in _of_unbuilt_parts(model, unused)},
        processor_files={file: path.read_bytes() for file in _PROCESSOR_FILES if (path := find_model_file(name, file))},
    )


def _of_unbuilt_parts(model: PreTrainedModel, unused: list[str]) -> list[str]:
    """A part has weights. The other keys are buffers that an older transformers saved, such as attention masks."""
    modules = {name for root in (model, model.base_model) for name, _ in root.named_modules()}

    def part(key: str) -> str:
        while (parent := key.rpartition(".")[0]) not in modules:
            key = parent
        return key

    parts = {part(key) for key in unused if key.endswith(".weight")}
    return [key for key in unused if part(key) in parts]

"""Writes the model of a recipe's run as a folder that transformers' `from_pretrained` opens."""

import json
import tempfile
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, decoders, models
from torch import Tensor
from transformers import PreTrainedTokenizerFast
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from speed_strategy.checkpoint.location import Location
from speed_strategy.checkpoint.replacing import staged
from speed_strategy.checkpoint.safetensors_file import write_safetensors
from speed_strategy.recipe.converting import tell
from speed_strategy.recipe.errors import RecipeError
from speed_strategy.recipe.schema import BYTE_TOKENIZER
from speed_strategy.recipe.tokenizer import ByteTokenizer, PretrainedTokenizer


def write_pretrained(weights: dict[str, Tensor], config: dict[str, Any], recipe: dict[str, Any], out: Location) -> None:
    # transformers ties them again, by the configuration.
    first_names = {id(tensor): name for name, tensor in reversed(weights.items())}
    weights = {name: tensor for name, tensor in weights.items() if first_names[id(tensor)] == name}
    dtype = next(tensor.dtype for tensor in weights.values() if tensor.is_floating_point())
    config = config | {"dtype": str(dtype).removeprefix("torch.")}
    if architecture := MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(config["model_type"]):
        config["architectures"] = [architecture]
    files = {"config.json": json.dumps(config, indent=2).encode(), **_tokenizer_files(recipe)}
    with staged(out) as folder:
        for name, content in files.items():
            with (folder / name).create() as sink:
                sink.write(content)
        with (folder / "model.safetensors").create() as sink:
            write_safetensors(weights, sink)


def _tokenizer_files(recipe: dict[str, Any]) -> dict[str, bytes]:
    name = recipe["data"]["tokenizer"] or recipe["model"]["pretrained"] or BYTE_TOKENIZER
    try:
        tokenizer = _bytes() if name == BYTE_TOKENIZER else PretrainedTokenizer(name, "data.tokenizer")._tokenizer
    except RecipeError:
        tell(f"The run's tokenizer, {name}, can't be loaded from here, so the export has none.")
        return {}
    with tempfile.TemporaryDirectory() as folder:
        tokenizer.save_pretrained(folder)
        files = (path for path in Path(folder).rglob("*") if path.is_file())
        return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def _bytes() -> Any:
    """`ByteTokenizer` in transformers' terms: with no other token, every character falls back to its bytes."""
    vocabulary = {f"<0x{byte:02X}>": byte for byte in range(ByteTokenizer.end_id)}
    tokenizer = Tokenizer(models.BPE(vocabulary, [], byte_fallback=True))
    tokenizer.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<|end|>", split_special_tokens=True)

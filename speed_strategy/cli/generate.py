"""`speed generate`."""

import argparse
from typing import Any

import torch

from speed_strategy.checkpoint.replacing import INDEX
from speed_strategy.checkpoint.storage import inspect
from speed_strategy.cli.common import DTYPES, locate, reporting
from speed_strategy.recipe.errors import RecipeError, require_package
from speed_strategy.recipe.run.resume import checkpoint_at
from speed_strategy.recipe.text import say


@reporting(OSError)
def main(arguments: argparse.Namespace) -> None:
    if arguments.device == "cuda" and not torch.cuda.is_available():
        raise RecipeError("--device is cuda, but torch finds no CUDA GPU. Use auto or cpu.")
    device = "cuda" if arguments.device != "cpu" and torch.cuda.is_available() else "cpu"
    checkpoint = _open(arguments.run)
    require_package("transformers", "`speed generate`")

    # Importing transformers takes seconds.
    from speed_strategy.recipe.model.generate import encode_prompt, end_tokens, generate, load_trained

    model, tokenizer = load_trained(checkpoint, DTYPES[arguments.dtype], device)
    template = checkpoint.get("chat_template")
    prompt = encode_prompt("--prompt", arguments.prompt, template, tokenizer, model.config)
    ends = end_tokens(checkpoint["recipe"]["model"]["pretrained"], template, tokenizer, model.config)
    torch.manual_seed(arguments.seed)
    say(generate(model, tokenizer, prompt, ends, arguments.max_new_tokens, arguments.temperature, arguments.top_k))


def _open(run: str) -> dict[str, Any]:
    """Without importing or calling anything that the checkpoint names."""
    source = checkpoint_at(locate(run))
    if not source.exists() or (source.is_folder() and not (source / INDEX).exists()):
        raise RecipeError(f"There is no checkpoint at {source}. Give the folder of a run that has saved one.")
    checkpoint = inspect(source)
    if not {"recipe", "model_config"} <= checkpoint.keys():
        raise RecipeError(
            f"{source} is not from a recipe's language model, and `speed generate` builds no other: "
            "it would have to import code that a checkpoint names."
        )
    return checkpoint

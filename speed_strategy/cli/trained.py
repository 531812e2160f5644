"""The model and the device that `speed generate` and `speed eval` are given."""

import argparse
import os
import re
from typing import TYPE_CHECKING, Any

import torch

from speed_strategy.checkpoint.replacing import INDEX
from speed_strategy.checkpoint.storage import inspect
from speed_strategy.cli.common import locate
from speed_strategy.recipe.errors import RecipeError, require_package
from speed_strategy.recipe.run.resume import checkpoint_at

if TYPE_CHECKING:
    from speed_strategy.recipe.model.trained import TrainedModel

_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")


def choose_device(asked: str) -> str:
    if asked == "cuda" and not torch.cuda.is_available():
        raise RecipeError("--device is cuda, but torch finds no CUDA GPU. Use auto or cpu.")
    return "cuda" if asked != "cpu" and torch.cuda.is_available() else "cpu"


def open_trained(arguments: argparse.Namespace) -> "TrainedModel":
    name, command = arguments.model, f"`speed {arguments.command}`"
    checkpoint = None if _is_pretrained(name) and not arguments.best else _open(name, arguments.best, command)
    require_package("transformers", command)

    # Importing transformers takes seconds.
    from speed_strategy.recipe.model.causal_lm import silence_transformers
    from speed_strategy.recipe.model.trained import of_checkpoint, of_pretrained

    silence_transformers()
    quantization = arguments.quantization
    return of_pretrained(name, quantization) if checkpoint is None else of_checkpoint(checkpoint, quantization)


def _is_pretrained(name: str) -> bool:
    """A mistyped `runs/NAME` is not looked for on the Hub."""
    if any(os.path.isfile(os.path.join(name, file)) for file in ("config.json", "adapter_config.json")):
        return True
    return (
        bool(_HUB_NAME.fullmatch(name)) and not os.path.exists(os.path.dirname(name)) and not name.startswith("runs/")
    )


def _open(run: str, best: bool, command: str) -> dict[str, Any]:
    """Without importing or calling anything that the checkpoint names."""
    source = checkpoint_at(locate(run), best)
    if not source.exists() or (source.is_folder() and not (source / INDEX).exists()):
        raise RecipeError(
            f"There is no checkpoint at {source}, nor a model. Give a run that has saved one, or an export."
        )
    checkpoint = inspect(source)
    if not {"recipe", "model_config"} <= checkpoint.keys():
        raise RecipeError(
            f"{source} is not from a recipe's language model, and {command} builds no other: "
            "it would have to import code that a checkpoint names."
        )
    return checkpoint

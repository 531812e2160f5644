"""`speed generate`."""

import argparse
from collections.abc import Callable
from typing import Any

import torch

from speed_strategy.checkpoint.replacing import INDEX
from speed_strategy.checkpoint.storage import inspect
from speed_strategy.recipe.config.schema import TEMPERATURE, TOP_K, SampleSection
from speed_strategy.recipe.converting import locate, reporting
from speed_strategy.recipe.errors import RecipeError
from speed_strategy.recipe.packages import require_package
from speed_strategy.recipe.run.checkpoints import checkpoint_at
from speed_strategy.recipe.text import say

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def add_parser(commands: argparse._SubParsersAction) -> None:
    parser = commands.add_parser(
        "generate", help="sample text from a run", description="Continue a prompt with the model of a recipe's run."
    )
    add = parser.add_argument
    add("run", metavar="RUN", help="a run's folder, or its checkpoint")
    add("--prompt", metavar="TEXT", default="", help="the text to continue, or after training on chats, to answer")
    add("--max-new-tokens", metavar="N", type=_within(int, 1, 2**31), default=SampleSection.max_new_tokens)
    add("--temperature", metavar="T", type=_within(float, 0, 100), default=TEMPERATURE, help="0 takes the likeliest")
    add("--top-k", metavar="K", type=_within(int, 0, 2**31), default=TOP_K, help="0 draws from all tokens")
    add("--seed", metavar="N", type=_within(int, 0, 2**32 - 1), default=0)
    add("--device", choices=("auto", "cpu", "cuda"), default="auto")
    add("--dtype", choices=_DTYPES, default="fp32")
    parser.set_defaults(handler=_generate)


def _within(kind: type, least: int, most: int) -> Callable[[str], Any]:
    def number(text: str) -> Any:
        if not least <= (value := kind(text)) <= most:
            raise argparse.ArgumentTypeError(f"must be from {least} to {most}, but is {text}")
        return value

    return number


@reporting()
def _generate(arguments: argparse.Namespace) -> None:
    if arguments.device == "cuda" and not torch.cuda.is_available():
        raise RecipeError("--device is cuda, but torch finds no CUDA GPU. Use auto or cpu.")
    device = "cuda" if arguments.device != "cpu" and torch.cuda.is_available() else "cpu"
    checkpoint = _open(arguments.run)
    require_package("transformers", "`speed generate`")

    # Importing transformers takes seconds.
    from speed_strategy.recipe.model.generate import encode_prompt, end_tokens, generate
    from speed_strategy.recipe.run.trained import load_trained

    model, tokenizer = load_trained(checkpoint, _DTYPES[arguments.dtype], device)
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

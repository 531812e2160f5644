"""The `speed` command and its arguments. Nothing here imports torch, so help and a mistyped argument answer at once."""

import argparse
import importlib
import signal
import sys
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from speed_strategy.recipe.config.builtin import (
    BYTE_TOKENIZER,
    MAX_NEW_TOKENS,
    PYTHON_DOCS,
    QUANTIZATIONS,
    TEMPERATURE,
    TOP_K,
    builtin_recipes,
    find_recipe,
)
from speed_strategy.recipe.errors import RecipeError, one_of
from speed_strategy.recipe.text import say

METRICS = ("seqlen", "vocab_rarity", "token_counts", "loss", "exact_duplicate", "near_duplicate", "validation_overlap")
_DTYPES = ("fp32", "bf16", "fp16")

_BEST = "take the run's checkpoint with the lowest validation loss, not its last"

_Add = Callable[..., Any]


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command and return its exit status. Further ranks are started from `sys.argv`, not from `argv`."""
    try:
        arguments = _parse(argv)
        # Most commands import torch, which takes seconds, so only the chosen one is imported.
        importlib.import_module(f"speed_strategy.cli.{arguments.command.replace('-', '_')}").main(arguments)
    except RecipeError as error:
        say(f"speed: error: {error}", sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except Exception as error:
        if (package := _broken_package(error)) is None:
            raise
        say(
            f"speed: error: importing {package} fails with {type(error).__name__}: {error}\n"
            f"Run `pip check` to find packages that are missing or don't fit each other, or reinstall {package}.",
            sys.stderr,
        )
        return 1
    return 0


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    """Before Python 3.13, argparse loses the overrides that follow an option."""
    parser = _build_parser()
    arguments, rest = parser.parse_known_args(argv)
    if "overrides" not in arguments or any(each.startswith("-") for each in rest):
        return parser.parse_args(argv)
    arguments.overrides = [*arguments.overrides, *rest]
    return arguments


def _broken_package(error: Exception) -> str | None:
    """The package that raised `error` while one of our modules was imported. None for the user's own modules."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    importing = [frame.f_globals["__name__"] for frame in frames if frame.f_code.co_name == "<module>"]
    if not importing or not importing[0].startswith("speed_strategy."):
        return None
    missing = error.name if isinstance(error, ModuleNotFoundError) else None
    return (missing or frames[-1].f_globals["__name__"]).partition(".")[0]


def _build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="speed", description="Train from a YAML recipe, analyse a dataset, or convert a checkpoint."
    )
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, summary: str, description: str) -> _Add:
        return commands.add_parser(name, help=summary, description=description).add_argument

    add = command("run", "train a recipe", "Train a recipe, in a folder under ./runs.")
    _add_recipe(add)

    add = command(
        "preview",
        "show a recipe's examples as the model will see them",
        "Show a recipe's examples with their learnt tokens marked, and what is cut or left out.",
    )
    _add_recipe(add)
    add("--examples", type=int, default=3, metavar="N", help="how many to show (default: 3)")
    add("--start", type=int, default=1, metavar="N", help="the number of the first (default: 1)")

    add = command(
        "eval",
        "score a run or a model on data",
        "Give a model's loss, perplexity and accuracy on the tokens of a dataset that training would learn.",
    )
    _add_trained(add)
    add(
        "overrides",
        metavar="data.KEY=VALUE",
        nargs="*",
        default=[],
        help="data.path=FILE, or else a run's held-out data",
    )

    add = command("generate", "sample text from a run or a model", "Print what a model continues a prompt with.")
    _add_trained(add)
    add("--prompt", metavar="TEXT", default="", help="the text to continue, or after training on chats, to answer")
    add("--max-new-tokens", metavar="N", type=_within(int, 1, 2**31), default=MAX_NEW_TOKENS)
    add("--temperature", metavar="T", type=_within(float, 0, 100), default=TEMPERATURE, help="0 takes the likeliest")
    add("--top-k", metavar="K", type=_within(int, 0, 2**31), default=TOP_K, help="0 draws from all tokens")
    add("--seed", metavar="N", type=_within(int, 0, 2**32 - 1), default=0)

    add = command("recipes", "list the built-in recipes", "List the built-in recipes, or print one.")
    add("name", metavar="NAME", nargs="?", help="print this recipe's file")

    add = command(
        "estimate",
        "say how much memory a recipe needs",
        "Say how much memory a recipe needs at each stage and with each kind of offload, and what fits.",
    )
    _add_recipe(add)
    add("--ranks", type=int, metavar="N", help="ranks in all (default: trainer.devices on each host)")
    add("--hosts", type=int, metavar="N", help="the hosts that they run on (default: 1)")
    add("--gpu-memory", metavar="SIZE", help="estimate for GPUs of this size, such as 24GiB")
    add("--host-memory", metavar="SIZE", help="each host's memory (default: what is free here)")

    add = command(
        "analyze",
        "measure each sample of a dataset",
        "Compute metrics for each sample of a dataset, store them, and show their histograms and what is duplicated.",
    )
    add("data", metavar="DATA", help=f"text or JSON with a sample a line, a Megatron .bin or .idx, or {PYTHON_DOCS}")
    metrics = f"{', '.join(METRICS)}; may be repeated (default: seqlen and the duplicates)"
    add("--metric", metavar="NAME", type=_metric, action="append", help=metrics)
    add("--out", metavar="DIR", type=Path, required=True, help="where the analysis goes")
    add("--validation", metavar="DATA", help="also find the samples that duplicate one of these")
    add("--threshold", metavar="SHARE", type=float, help="the least similarity of near duplicates (default: 0.7)")
    add("--ngram", metavar="N", type=int, help="the tokens in each of the n-grams that are compared (default: 5)")
    add("--text-field", metavar="KEY", default="text", help="the key of a JSON line's text (default: text)")
    add("--tokenizer", metavar="NAME", help=f"a tokenizer's name or folder (default: --model's, or {BYTE_TOKENIZER})")
    add("--model", metavar="NAME", help="the name or folder of the language model whose loss is measured")
    add("--pad-id", metavar="ID", type=int, help="a token that doesn't count")
    add("--workers", metavar="N", type=int, default=1, help="processes to use (default: 1)")
    add("--overwrite", action="store_true", help="compute again what is finished")

    add = command(
        "export",
        "turn a checkpoint into one file, or a folder for from_pretrained",
        "Turn a checkpoint of either kind into one file, or into a folder for from_pretrained.",
    )
    add("checkpoint", metavar="CHECKPOINT", help="a file, a sharded folder or a run, as a path or a URL")
    add(
        "out",
        metavar="OUT",
        help="NAME.ckpt for all of it, NAME.safetensors for the weights, or a folder for the model of a recipe's run",
    )
    add(
        "--dtype",
        choices=_DTYPES,
        help="convert the floating-point weights (default: as stored, or in a model's folder as its base has them)",
    )
    add("--strip-prefix", metavar="PREFIX", help="for safetensors: keep only names that start so, without that start")
    add("--best", action="store_true", help=_BEST)
    add("--adapter", action="store_true", help="for a LoRA run's folder: write peft's adapter, not the merged model")

    add = command(
        "import-deepspeed",
        "turn a DeepSpeed checkpoint into one file to resume from",
        "Turn a checkpoint of ZeRO stage 1, 2 or 3 into one file, with its weights and optimizer state.",
    )
    add("folder", metavar="FOLDER", help="the folder that DeepSpeed saved to, or one step's within it")
    add("out", metavar="OUT", help="the file to write, such as resume.ckpt")
    add(
        "--prefix",
        default="",
        help="put this before every name: `model.`, if your LightningModule keeps the network as self.model",
    )

    command(
        "doctor",
        "check the installation, and say how to fix what is missing",
        "Check versions, devices and each op's kernel. The exit status is 1 if any check fails.",
    )
    return parser


def _add_recipe(add: _Add) -> None:
    add("recipe", metavar="RECIPE", type=find_recipe, help=f"a YAML file, or one of: {', '.join(builtin_recipes())}")
    add("overrides", metavar="key=value", nargs="*", default=[], help="a change to the recipe: trainer.max_steps=20")


def _add_trained(add: _Add) -> None:
    add("model", metavar="RUN_OR_FOLDER", help="a run's folder or checkpoint, an exported folder, or a name on the Hub")
    add("--best", action="store_true", help=_BEST)
    add("--device", choices=("auto", "cpu", "cuda"), default="auto")
    add("--dtype", choices=_DTYPES, default="fp32")
    add(
        "--quantization",
        choices=(*QUANTIZATIONS, "none"),
        help="hold linear layers and experts in 4 or 8 bits (default: as the run or the adapter was trained)",
    )


def _metric(name: str) -> str:
    one_of("metric", name, METRICS)
    return name


def _within(kind: type, least: int, most: int) -> Callable[[str], Any]:
    def number(text: str) -> Any:
        if not least <= (value := kind(text)) <= most:
            raise argparse.ArgumentTypeError(f"must be from {least} to {most}, but is {text}")
        return value

    return number

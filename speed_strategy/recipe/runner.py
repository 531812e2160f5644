"""Trains a validated recipe. Every rank runs all of this; whatever can fail on bad input comes before `fit`."""

import importlib.util
import logging
import sys
import warnings
from pathlib import Path
from typing import Any

import torch
import transformers
from lightning.pytorch.utilities.rank_zero import rank_zero_module
from transformers import PreTrainedModel

from speed_strategy.recipe.analysis import analyze
from speed_strategy.recipe.building import build_training_model
from speed_strategy.recipe.checkpoints import check_resumable, new_run_folder
from speed_strategy.recipe.errors import RecipeError, blame
from speed_strategy.recipe.hardware import Hardware, choose_hardware
from speed_strategy.recipe.lightning_backend import LightningBackend
from speed_strategy.recipe.model import build_config, read_pretrained_config
from speed_strategy.recipe.sampling import encode_prompt, generate
from speed_strategy.recipe.schema import Recipe
from speed_strategy.recipe.sequences import Sequences, load_sequences
from speed_strategy.recipe.strategy import speed_options
from speed_strategy.recipe.techniques import metrics_of
from speed_strategy.recipe.text import printable
from speed_strategy.recipe.tokenizer import load_tokenizer
from speed_strategy.recipe.training import check_token_dropping
from speed_strategy.recipe.training_data import TrainingData


def run(recipe: Recipe, name: str) -> None:
    """Train in a new folder that starts with `name`, and report the result."""
    _silence_libraries()
    hardware = choose_hardware(recipe.trainer, recipe.backend)
    with blame("The trainer and speed sections cannot run as they are", "Correct one of them."):
        backend = _backend(recipe, hardware)
    pretrained = read_pretrained_config(recipe.model)
    tokenizer = load_tokenizer(recipe)
    config = build_config(recipe, pretrained, tokenizer)
    prompt = encode_prompt(recipe.sample, tokenizer, config)
    sequences = load_sequences(recipe, tokenizer)
    torch.manual_seed(recipe.seed)
    model = build_training_model(recipe, config, speed_options(recipe), backend.is_first)
    if recipe.token_dropping:
        check_token_dropping(recipe, model)
    analysis = analyze(sequences.train, metrics_of(recipe.techniques()), model, recipe.output_dir)
    data = TrainingData(recipe, sequences, analysis.folder)
    task = backend.build_task(model, sequences, data)
    if recipe.resume is not None:
        reads_sharded = recipe.backend == "lightning" and recipe.trainer.strategy != "ddp"
        check_resumable(recipe.resume, task, recipe.trainer.max_steps, reads_sharded)

    checkpoint = None
    if backend.is_first:
        checkpoint = new_run_folder(recipe.output_dir, name) / "last.ckpt"
        _say(_describe(recipe, model, sequences, hardware))
        if analysis.metrics:
            _say(analysis.describe())
    result = backend.fit(task, checkpoint)
    if not backend.is_first:
        return

    _say(f"\nValidation perplexity: {result.validation_perplexity:.2f}")
    _say(f"Tokens trained on: {data.tokens_seen:,}")
    _say(f"Training speed: {result.tokens_per_second:,.0f} tokens/s")
    _say(f"Checkpoint: {checkpoint}")
    if recipe.sample.max_new_tokens:
        torch.manual_seed(recipe.seed)
        _say(f"Sample:\n{generate(model.cpu().float(), tokenizer, prompt, recipe.sample.max_new_tokens)}")


def _backend(recipe: Recipe, hardware: Hardware) -> Any:
    if recipe.backend == "lightning":
        return LightningBackend(recipe, hardware)
    if importlib.util.find_spec("composer") is None:
        raise RecipeError('backend=composer needs Composer. Install it with: pip install "speed-strategy[composer]"')
    from speed_strategy.recipe.composer_backend import ComposerBackend

    return ComposerBackend(recipe, hardware)


def _describe(recipe: Recipe, model: PreTrainedModel, sequences: Sequences, hardware: Hardware) -> str:
    ranks = hardware.devices * hardware.num_nodes
    batches = recipe.trainer.accumulate_grad_batches * ranks
    if recipe.token_budget:
        per_step = f"up to {batches * recipe.token_budget['max_tokens']:,} tokens"
    else:
        length = f"{'' if recipe.data.packing else 'up to '}{recipe.data.sequence_length}"
        per_step = f"{batches * recipe.data.batch_size} sequences of {length}"
    lines = [
        f"Model: {model.config.model_type}, {model.num_parameters():,} parameters"
        + (f", {model.num_parameters(only_trainable=True):,} of them trained" if recipe.model.lora else ""),
        f"Data: {sequences.describe()}, {per_step} a step",
        f"Ranks: {ranks} on {hardware.accelerator}, {hardware.precision}, strategy {recipe.trainer.strategy}"
        + (", under Composer" if recipe.backend == "composer" else ""),
    ]
    if recipe.trainer.strategy == "ddp" and recipe.speed:
        lines.append("The speed section has no effect under trainer.strategy=ddp.")
    if recipe.resume is not None:
        lines.append(f"Resuming from {recipe.resume}")
    return "\n".join(lines)


def _say(text: str) -> None:
    print(printable(text, sys.stdout.encoding), flush=True)


def _silence_libraries() -> None:
    """Drop advice on code that the user of a recipe didn't write and can't change."""
    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    # The strategy's start-up lines go through the same logger as Lightning's tips.
    rank_zero_module.log.setLevel(logging.INFO)
    rank_zero_module.log.addFilter(_is_ours_or_a_warning)
    transformers.logging.set_verbosity_error()
    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()
    warnings.filterwarnings("ignore", category=FutureWarning, module="lightning")
    # A resumed run may leave out the token_dropping section.
    warnings.filterwarnings("ignore", message="Be aware that when using `ckpt_path`")


def _is_ours_or_a_warning(record: logging.LogRecord) -> bool:
    return record.levelno >= logging.WARNING or Path(record.pathname).is_relative_to(Path(__file__).parents[1])

"""Trains a validated recipe. Every rank runs all of this; whatever can fail on bad input comes before `fit`."""

import importlib.util
import logging
import os
import signal
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from lightning.pytorch.utilities.rank_zero import rank_zero_module, rank_zero_only

from speed_strategy.hosts.launchers import find_launch
from speed_strategy.recipe.backends.lightning import LightningBackend
from speed_strategy.recipe.backends.lightning_custom import OwnLightningBackend
from speed_strategy.recipe.config.hardware import Hardware, choose_hardware
from speed_strategy.recipe.config.schema import Recipe
from speed_strategy.recipe.errors import RecipeError, blame
from speed_strategy.recipe.model.saved import Saved
from speed_strategy.recipe.run.folder import RunFolder
from speed_strategy.recipe.run.own_module import OwnModuleJob
from speed_strategy.recipe.run.progress import RunProgress
from speed_strategy.recipe.run.resume import BEST_CHECKPOINT, CHECKPOINT, check_resumable, find_start, is_checkpoint
from speed_strategy.recipe.text import say
from speed_strategy.sequence_parallel import Unsplittable


@contextmanager
def _restoring_process_state() -> Iterator[None]:
    """Put back the environment variables and signal handlers that the run, its launcher and its trainer change."""
    environment = dict(os.environ)
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    finally:
        for name in os.environ.keys() - environment.keys():
            del os.environ[name]
        os.environ.update(environment.items() - os.environ.items())
        for number, handler in handlers.items():
            # None stands for a handler that wasn't set from Python.
            if handler is not None and signal.getsignal(number) != handler:
                signal.signal(number, handler)


@_restoring_process_state()
def run(recipe: Recipe) -> None:
    _silence_libraries()
    hardware = choose_hardware(recipe.trainer, recipe.backend)
    if hardware.ranks == 1:
        _forget_other_jobs()
    with blame("The trainer and speed sections cannot run as they are", "Correct one of them."):
        backend = _backend(recipe, hardware)
    start = find_start(recipe)
    if start.has_finished(recipe):
        if backend.is_first:
            say(f"{start.folder} has finished, and stays as it is. For a new run, leave out resume=true.")
        return
    job = _job(recipe, backend, start.saved, hardware.ranks)
    if job.data is not None:
        start.require_same_data(job.data.record, bool(recipe.select))
    if start.saved is not None:
        check_resumable(start.saved, job.task, recipe)

    with ExitStack() as closing:
        folder = RunFolder(recipe, start, hardware, closing) if backend.is_first else None
        if folder is not None:
            lines = [*job.describe(hardware.ranks), *_describe(recipe, hardware), f"Folder: {folder.path}", start.note]
            if not folder.has_plot:
                lines.append("There will be no plot.svg, since it needs matplotlib: pip install matplotlib")
            say("\n".join(filter(None, lines)))
            closing.enter_context(_explaining_a_stop(folder.path))
        progress = RunProgress(recipe.trainer, start, folder, job.data)
        try:
            backend.fit(job.task, progress)
        except Unsplittable as error:
            raise RecipeError(str(error)) from error
    if folder is None:
        return

    say("\n".join(["", *job.results(progress.validation)]))
    say(f"Training speed: {progress.tokens_per_second:,.0f} tokens/s")
    say(f"Checkpoint: {folder.path / CHECKPOINT}")
    if recipe.trainer.keep_best and (best := progress.best).step is not None:
        say(f"Best checkpoint: {folder.path / BEST_CHECKPOINT}, of step {best.step} (validation loss {best.loss:.4f})")
    if progress.loss_before is not None and progress.loss_before < progress.best.loss:
        say(f"The validation loss was lowest before training, at {progress.loss_before:.4f}. Try a lower optimizer.lr.")
    if (sample := job.sample()) is not None:
        say(f"Sample:\n{sample}")


def _forget_other_jobs() -> None:
    """A single process is rank 0. Composer, DDP and loggers would go by rank variables that it has inherited."""
    if (launch := find_launch()) is None or launch.launcher != "torchrun":
        for name in "RANK", "LOCAL_RANK", "NODE_RANK", "GROUP_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE":
            os.environ.pop(name, None)
    rank_zero_only.rank = 0  # type: ignore[attr-defined]


@contextmanager
def _explaining_a_stop(folder: Path) -> Iterator[None]:
    try:
        yield
    except (SystemExit, KeyboardInterrupt):
        saved = is_checkpoint(folder / CHECKPOINT)
        say(f"Stopped. With resume=true, the command continues {folder}." if saved else "Stopped before any save.")
        raise


def _backend(recipe: Recipe, hardware: Hardware) -> Any:
    if recipe.backend == "lightning":
        return (OwnLightningBackend if recipe.module.class_path else LightningBackend)(recipe, hardware)
    if importlib.util.find_spec("composer") is None:
        raise RecipeError('backend=composer needs Composer. Install it with: pip install "speed-strategy[composer]"')
    from speed_strategy.recipe.backends.composer import ComposerBackend
    from speed_strategy.recipe.backends.composer_custom import OwnComposerBackend

    return (OwnComposerBackend if recipe.module.class_path else ComposerBackend)(recipe, hardware)


def _job(recipe: Recipe, backend: Any, saved: Saved | None, ranks: int) -> Any:
    if recipe.module.class_path:
        return OwnModuleJob(recipe, backend)
    from speed_strategy.recipe.run.language_model import LanguageModelJob

    return LanguageModelJob(recipe, backend, saved, ranks)


def _describe(recipe: Recipe, hardware: Hardware) -> list[str]:
    lines = [
        f"Ranks: {hardware.ranks} on {hardware.accelerator}, {hardware.precision}, strategy {recipe.trainer.strategy}"
        + (", under Composer" if recipe.backend == "composer" else ""),
    ]
    if recipe.trainer.strategy == "ddp" and recipe.speed:
        lines.append("The speed section has no effect under trainer.strategy=ddp.")
    return lines


def _silence_libraries() -> None:
    """Drop advice on code that the user of a recipe didn't write and can't change."""
    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    # The strategy's start-up lines go through the same logger as Lightning's tips.
    rank_zero_module.log.setLevel(logging.INFO)
    rank_zero_module.log.addFilter(_is_ours_or_a_warning)
    warnings.filterwarnings("ignore", category=FutureWarning, module="lightning")
    # A reference or a teacher is.
    warnings.filterwarnings("ignore", message=r"Found \d+ module\(s\) in eval mode")
    # A resumed run may leave out the token_dropping section.
    warnings.filterwarnings("ignore", message="Be aware that when using `ckpt_path`")


def _is_ours_or_a_warning(record: logging.LogRecord) -> bool:
    return record.levelno >= logging.WARNING or Path(record.pathname).is_relative_to(Path(__file__).parents[1])

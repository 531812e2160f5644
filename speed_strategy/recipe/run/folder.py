"""A run's folder and loggers: what the first rank keeps beside the checkpoint."""

import importlib.util
import itertools
import os
import platform
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict
from datetime import datetime, timezone
from importlib import metadata
from pathlib import Path

import torch
from filelock import FileLock, Timeout
from lightning.fabric.loggers import Logger, TensorBoardLogger

from speed_strategy.checkpoint.errors import CheckpointError
from speed_strategy.checkpoint.location import Location
from speed_strategy.checkpoint.replacing import replacing
from speed_strategy.recipe.config.hardware import Hardware
from speed_strategy.recipe.config.importing import instantiate
from speed_strategy.recipe.config.resolved import resolved_values, to_yaml
from speed_strategy.recipe.config.schema import Recipe
from speed_strategy.recipe.errors import RecipeError
from speed_strategy.recipe.run.metrics_file import MetricsFile
from speed_strategy.recipe.run.resume import RECIPE, Start, numbered_folders, require_unchanged
from speed_strategy.recipe.text import say

_PACKAGES = ("speed-strategy", "torch", "lightning", "mosaicml", "transformers", "tokenizers", "peft", "numpy")
# A process that has just been killed may need a moment to let go.
_LOCK_SECONDS = 3


class RunFolder:
    def __init__(self, recipe: Recipe, start: Start, hardware: Hardware, closing: ExitStack) -> None:
        """`closing` ends the run's hold on the folder, and its loggers."""
        self._recipe, self._warned = recipe, False
        self.has_plot = importlib.util.find_spec("matplotlib") is not None
        self._loggers = _own_loggers(recipe)
        values = resolved_values(recipe)
        try:
            self.path = start.folder or _new_folder(recipe)
            _lock(self.path, closing)
            require_unchanged(start)
            if start.folder is None:
                self._write(RECIPE, to_yaml(values))
            with (self.path / "versions.yaml").open("a", encoding="utf-8") as file:
                file.write(to_yaml([_versions(start.step, hardware)]))
        except (OSError, CheckpointError) as error:
            raise RecipeError(
                f"Cannot make a run's folder in {recipe.output_dir}: {getattr(error, 'strerror', error)}. "
                "Set output_dir to a writable folder."
            ) from error
        self._metrics = MetricsFile(self.path / "metrics.csv", start.step)
        if recipe.tensorboard:
            self._loggers.append(_tensorboard_logger(self.path, start.step))
        for logger in self._loggers:
            # Its own arguments may hold a key to a service.
            logger.log_hyperparams({key: value for key, value in values.items() if key != "logger"})
            closing.push(lambda failure, *_, logger=logger: logger.finalize("failed" if failure else "success"))  # type: ignore[misc]

    def record(self, step: int, metrics: Mapping[str, float]) -> None:
        with self._carrying_on():
            self._metrics.add(step, metrics)
        for logger in self._loggers:
            logger.log_metrics(dict(metrics), step)

    def bring_up_to_date(self) -> None:
        """Before each save, so that what is on record is never behind the checkpoint."""
        if self.has_plot:
            from speed_strategy.recipe.run.plot import draw

            with self._carrying_on():
                self._write("plot.svg", draw(self.path.name, self._metrics.rows, self._recipe.trainer.max_steps))
        for logger in self._loggers:
            logger.save()

    def _write(self, name: str, text: str) -> None:
        with replacing(Location.of(self.path / name)) as sink:
            sink.write(text.encode())

    @contextmanager
    def _carrying_on(self) -> Iterator[None]:
        """On Windows, a file that is open in a spreadsheet can't be written. That is no reason to stop training."""
        try:
            yield
        except (OSError, CheckpointError) as error:
            if not self._warned:
                say(f"speed: {error} (training goes on, and the file is written once it can be)", sys.stderr)
            self._warned = True


def _new_folder(recipe: Recipe) -> Path:
    """`name-001`, `name-002`, ... Runs that start together get one each."""
    os.makedirs(recipe.output_dir, exist_ok=True)
    for number in itertools.count(max(numbered_folders(recipe), default=0) + 1):
        folder = Path(recipe.output_dir, f"{recipe.name}-{number:03}")
        with suppress(FileExistsError):
            folder.mkdir()
            break
    return folder


def _lock(folder: Path, closing: ExitStack) -> None:
    try:
        with suppress(NotImplementedError):  # Some clusters' file systems have no locks.
            closing.enter_context(FileLock(folder / ".lock", timeout=_LOCK_SECONDS))
    except Timeout as error:
        raise RecipeError(
            f"Another process is still training in {folder}. Stop it, or leave out resume=true to start a new run."
        ) from error


def _versions(step: int, hardware: Hardware) -> dict[str, object]:
    versions = {"python": platform.python_version()}
    for package in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    if hardware.accelerator == "cuda":
        versions |= {"cuda": str(torch.version.cuda), "gpu": torch.cuda.get_device_name(0)}
    started = datetime.now(timezone.utc).isoformat(timespec="seconds")
    return {"from_step": step, "started": started, "system": platform.platform(), **asdict(hardware), **versions}


def _own_loggers(recipe: Recipe) -> list[Logger]:
    """They are Lightning's on both backends. This also checks for TensorBoard, before a folder is made."""
    if recipe.tensorboard and not any(importlib.util.find_spec(name) for name in ("tensorboard", "tensorboardX")):
        raise RecipeError("tensorboard=true needs TensorBoard. Install it with: pip install tensorboard")
    if recipe.logger.class_path is None:
        return []
    if not isinstance(logger := instantiate("logger", recipe.logger), Logger):
        raise RecipeError(
            f"logger.class_path gives a {type(logger).__name__}, which is no Logger of lightning.pytorch.loggers."
        )
    return [logger]


def _tensorboard_logger(folder: Path, last_step: int) -> Logger:
    # Purging hides what an interrupted run logged after its last checkpoint.
    return TensorBoardLogger(folder, name="", version="tensorboard", default_hp_metric=False, purge_step=last_step + 1)

"""A run's folder and loggers: what the first rank keeps beside the checkpoint."""

import csv
import importlib.util
import io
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
from speed_strategy.recipe.run.resume import RECIPE, Start, numbered_folders, require_unchanged
from speed_strategy.recipe.text import read_text, say

_PACKAGES = (
    "speed-strategy", "torch", "lightning", "mosaicml", "transformers", "tokenizers", "peft", "bitsandbytes", "numpy",
)  # fmt: skip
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
                self._write("plot.svg", draw(self.path.name, self._metrics.rows, self._recipe.trainer.last_step))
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


class MetricsFile:
    """metrics.csv: one row for a step, and a column for each metric that any row has."""

    def __init__(self, path: Path, last_step: int) -> None:
        """Of an interrupted run's rows, those up to `last_step` stay: the later steps are about to be taken again."""
        self.path = path
        self.rows: dict[int, dict[str, float]] = _read_metrics(path, last_step) if path.exists() else {}
        self._columns = dict.fromkeys(name for row in self.rows.values() for name in row)
        self._file_is_current = False

    def add(self, step: int, metrics: Mapping[str, float]) -> None:
        metrics = {_as_text(name): value for name, value in metrics.items() if name != "step"}
        appends = self._file_is_current and step not in self.rows and metrics.keys() <= self._columns.keys()
        self.rows.setdefault(step, {}).update(metrics)
        self._columns |= dict.fromkeys(metrics)
        self._file_is_current = False
        if appends:
            with self.path.open("ab") as file:
                file.write(_encoded([self._cells(step)]))
        else:
            # This fails at once if a spreadsheet holds the file, where replacing it would wait.
            self.path.open("ab").close()
            with replacing(Location.of(self.path)) as sink:
                sink.write(_encoded([["step", *self._columns], *map(self._cells, self.rows)]))
        self._file_is_current = True

    def _cells(self, step: int) -> list[str]:
        row = self.rows[step]
        return [str(step), *(_number(row[name]) if name in row else "" for name in self._columns)]


def _number(value: float) -> str:
    return str(int(value)) if float(value).is_integer() and abs(value) < 2**53 else f"{value:.9g}"


def _as_text(name: str) -> str:
    """A spreadsheet would run a cell that starts like a formula."""
    return f"'{name}" if name.lstrip().startswith(("=", "+", "-", "@")) else name


def _encoded(rows: list[list[str]]) -> bytes:
    text = io.StringIO()
    csv.writer(text).writerows(rows)
    return text.getvalue().encode(errors="backslashreplace")


def _read_metrics(path: Path, last_step: int) -> dict[int, dict[str, float]]:
    # A kill may have cut the last line short.
    lines = csv.DictReader(io.StringIO(read_text(path, "the run's metrics").rpartition("\n")[0]))
    try:
        rows = {int(row.pop("step")): {name: float(cell) for name, cell in row.items() if cell} for row in lines}
    except (ValueError, TypeError, KeyError, csv.Error) as error:
        raise RecipeError(
            f"{path}, line {lines.line_num}: this is not a step with numbers. Correct it, or move the file away."
        ) from error
    return {step: row for step, row in rows.items() if step <= last_step}

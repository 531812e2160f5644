"""A run's folder, the checkpoint in it, and the checks on a checkpoint to resume from."""

import itertools
import os
import pickle
import zipfile
from pathlib import Path

from lightning.pytorch import Callback, LightningModule, Trainer

from speed_strategy.checkpoint import storage
from speed_strategy.checkpoint.location import Location
from speed_strategy.checkpoint.replacing import INDEX
from speed_strategy.recipe.errors import RecipeError, blame


def new_run_folder(output_dir: str, name: str) -> Path:
    """Make the first of `name-001`, `name-002`, ... that doesn't exist. Runs that start together get one each."""
    try:
        os.makedirs(output_dir, exist_ok=True)
        for number in itertools.count(1):
            folder = Path(output_dir, f"{name}-{number:03}")
            try:
                folder.mkdir()
                break
            except FileExistsError:
                continue
    except OSError as error:
        raise RecipeError(
            f"Cannot make a run's folder in {output_dir}: {error.strerror}. Set output_dir to a writable folder."
        ) from error
    return folder


class SaveAfterValidation(Callback):
    """Keeps the latest state in one file. Only rank 0 needs to be given the path."""

    def __init__(self, path: Path | None) -> None:
        self._path = str(path)

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._path = trainer.strategy.broadcast(self._path)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        trainer.save_checkpoint(self._path, weights_only=False)


def check_resumable(path: str, task: LightningModule, max_steps: int, reads_sharded: bool) -> None:
    """Refuse now a checkpoint that would fail, or train nothing, once the ranks are up."""
    remedy = "Set resume to the last.ckpt of an earlier run."
    if not os.path.isfile(path) and not Path(path, INDEX).exists():
        raise RecipeError(f"resume={path} is not a file, nor a sharded checkpoint. {remedy}")
    if not os.path.isfile(path) and not reads_sharded:
        raise RecipeError(
            f"resume={path} is sharded, which only a speed strategy on backend=lightning reads. "
            "Make one file of it with `speed export`, and resume from that."
        )
    if os.path.isfile(path) and not zipfile.is_zipfile(path):
        raise RecipeError(f"resume={path} is not a checkpoint, or is cut short. {remedy}")
    with blame(f"Cannot read resume={path}", remedy):
        try:
            checkpoint = storage.load(Location.of(path), weights_only=True)
        except pickle.UnpicklingError as error:
            raise RecipeError(f"resume={path} holds objects that could run code when loaded. {remedy}") from error
    if not {"sequences_seen", "global_step", "state_dict"} <= checkpoint.keys():
        raise RecipeError(f"resume={path} was not written by `speed run`. {remedy}")
    if checkpoint["global_step"] >= max_steps:
        raise RecipeError(
            f"resume={path} is already at step {checkpoint['global_step']}, and trainer.max_steps is {max_steps}. "
            "Raise trainer.max_steps to train further."
        )
    saved = {key: tuple(tensor.shape) for key, tensor in checkpoint["state_dict"].items()}
    wanted = {key: tuple(tensor.shape) for key, tensor in task.state_dict().items()}
    for key in (*wanted, *saved):
        if saved.get(key) != wanted.get(key):
            raise RecipeError(
                f"resume={path} is of another model: {key} is {saved.get(key, 'absent')} there and "
                f"{wanted.get(key, 'absent')} in the recipe. Use the model section of the run that wrote it."
            )

"""The checks on a checkpoint to resume from."""

import os
import pickle
import zipfile
from pathlib import Path

from torch import Tensor, nn

from speed_strategy.checkpoint import storage
from speed_strategy.checkpoint.frozen import aliases
from speed_strategy.checkpoint.integrity import NO_TENSORS
from speed_strategy.checkpoint.location import Location
from speed_strategy.checkpoint.notes import notes_in
from speed_strategy.checkpoint.replacing import INDEX
from speed_strategy.recipe.config.lora import stored_options
from speed_strategy.recipe.config.schema import Recipe
from speed_strategy.recipe.data.fingerprint import DATA_KEY
from speed_strategy.recipe.errors import RecipeError, blame
from speed_strategy.recipe.model.saved import Saved

CHECKPOINT = "last.ckpt"
# Under manual optimization, Lightning's `global_step` counts each optimizer's updates.
STEP_KEY = "recipe_step"
# The user's own module has ended the run before `max_steps`.
STOPPED_KEY = "recipe_stopped"


def is_checkpoint(path: str | Path) -> bool:
    return os.path.isfile(path) or Path(path, INDEX).exists()


def checkpoint_in(path: str) -> str:
    """A run's folder stands for its checkpoint."""
    return inner if is_checkpoint(inner := os.path.join(path, CHECKPOINT)) else path


def checkpoint_at(source: Location) -> Location:
    """The same, for what may be a URL."""
    return source / CHECKPOINT if source.is_folder() and (source / CHECKPOINT).exists() else source


def read_saved(path: str) -> Saved:
    remedy = "Set resume to the folder of an earlier run, or to its last.ckpt."
    if not is_checkpoint(path):
        raise RecipeError(f"resume={path} is not a file, nor a sharded checkpoint, nor a run that has one. {remedy}")
    if os.path.isfile(path) and not zipfile.is_zipfile(path):
        raise RecipeError(f"resume={path} is not a checkpoint, or is cut short. {remedy}")
    with blame(f"Cannot read resume={path}", remedy):
        try:
            # The ranks check the tensors between them, once they are up.
            checkpoint = storage.load(Location.of(path), weights_only=True, part=NO_TENSORS)
        except pickle.UnpicklingError as error:
            raise RecipeError(f"resume={path} holds objects that could run code when loaded. {remedy}") from error
    if not {"recipe", "global_step", "state_dict"} <= checkpoint.keys():
        raise RecipeError(f"resume={path} was not written by `speed run`. {remedy}")
    optimizers = checkpoint.get("optimizer_states", ())
    return Saved(
        path=path,
        step=checkpoint.get(STEP_KEY, checkpoint["global_step"]),
        stopped=STOPPED_KEY in checkpoint,
        optimizer=checkpoint["recipe"]["optimizer"]["name"],
        shapes=_shapes(checkpoint["state_dict"]),
        left_out=tuple(notes_in(checkpoint, "frozen") or ()),
        data=checkpoint.get(DATA_KEY),
        model_type=checkpoint.get("model_config", {}).get("model_type"),
        optimized=sum(len(group["params"]) for state in optimizers for group in state.get("param_groups", ())),
        lora_asked=checkpoint["recipe"].get("model", {}).get("lora") or {},
        lora_given=stored_options(checkpoint),
    )


def check_resumable(saved: Saved, task: nn.Module, recipe: Recipe) -> None:
    """Refuse now a checkpoint that would fail, or train nothing, once the ranks are up."""
    path, max_steps = saved.path, recipe.trainer.max_steps
    is_ddp = recipe.trainer.strategy == "ddp"
    if (is_ddp or recipe.backend != "lightning") and not os.path.isfile(path):
        raise RecipeError(
            f"resume={path} is sharded, which only a speed strategy on backend=lightning reads. "
            "Make one file of it with `speed export`, and resume from that."
        )
    if is_ddp and saved.left_out:
        raise RecipeError(
            f"resume={path} leaves out frozen weights, which DDP can't check. Use trainer.strategy=speed."
        )
    if saved.step >= max_steps:
        raise RecipeError(
            f"resume={path} is already at step {saved.step}, and trainer.max_steps is {max_steps}. "
            "Raise trainer.max_steps to train further."
        )
    if saved.optimizer != recipe.optimizer.name:
        raise RecipeError(
            f"resume={path} has the state of {saved.optimizer}, but optimizer.name is {recipe.optimizer.name}. "
            f"Add optimizer.name={saved.optimizer}."
        )
    excused = aliases(task, saved.left_out) - saved.shapes.keys()
    wanted = {key: shape for key, shape in _shapes(task.state_dict()).items() if key not in excused}
    # The user's own module may add layers in `setup` or `configure_model`.
    for key in wanted if recipe.module.class_path else (*wanted, *saved.shapes):
        if saved.shapes.get(key) != wanted.get(key):
            raise RecipeError(
                f"resume={path} is of another model: {key} is {saved.shapes.get(key, 'absent')} there and "
                f"{wanted.get(key, 'absent')} in the recipe. Use the model of the run that wrote it."
            )


def _shapes(state_dict: dict[str, object]) -> dict[str, tuple[int, ...]]:
    tensors = {key: value for key, value in state_dict.items() if isinstance(value, Tensor)}
    return {key: tuple(value.shape) for key, value in tensors.items() if not nn.parameter.is_lazy(value)}

"""Where a run starts (from nothing, another run's checkpoint, or where it was interrupted), and whether it can."""

import math
import os
import pickle
import re
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from speed_strategy.checkpoint import storage
from speed_strategy.checkpoint.frozen import aliases
from speed_strategy.checkpoint.integrity import NO_TENSORS
from speed_strategy.checkpoint.location import Location
from speed_strategy.checkpoint.notes import notes_in
from speed_strategy.checkpoint.replacing import INDEX
from speed_strategy.recipe.config.lora import stored_options
from speed_strategy.recipe.config.resolved import first_difference, resolved_values
from speed_strategy.recipe.config.schema import Recipe
from speed_strategy.recipe.config.yaml_reader import read_yaml
from speed_strategy.recipe.data.fingerprint import DATA_KEY, DataRecord, difference
from speed_strategy.recipe.errors import RecipeError, blame
from speed_strategy.recipe.model.saved import Saved
from speed_strategy.recipe.run.best import Best

RECIPE = "recipe.yaml"
CHECKPOINT, BEST_CHECKPOINT = "last.ckpt", "best.ckpt"
# Under manual optimization, Lightning's `global_step` counts each optimizer's updates.
STEP_KEY = "recipe_step"
# The run has ended, though not by reaching `max_steps`.
STOPPED_KEY = "recipe_stopped"
EPOCHS_KEY, BEST_KEY = "recipe_epochs", "recipe_best"


@dataclass(frozen=True, kw_only=True)
class Start:
    """Without a `folder`, the run gets a new one."""

    folder: Path | None = None
    saved: Saved | None = None
    note: str = ""

    @property
    def step(self) -> int:
        return 0 if self.saved is None else self.saved.step

    @property
    def _own(self) -> Saved | None:
        """The checkpoint, unless it is that of the run that this one was begun from."""
        return self.saved if self.saved is not None and Path(self.saved.path).parent == self.folder else None

    def has_finished(self, recipe: Recipe) -> bool:
        if self.folder is None or self.saved is None:
            return False
        return (self._own is not None and self._own.stopped) or self.step >= (recipe.trainer.max_steps or math.inf)

    @property
    def is_new(self) -> bool:
        """Whether the run's own folder has no trained step yet."""
        return self._own is None

    @property
    def best(self) -> Best:
        return Best() if self._own is None else Best(**self._own.best)

    def require_same_data(self, data: DataRecord, selects: bool) -> None:
        if self._own is None:
            return
        assert self._own.data is not None  # Only a run of the user's own module has no record.
        change = difference(self._own.data, data)
        if not change and selects and self._own.data["rows"] != data["rows"]:
            change = "the select section keeps other examples, since their metrics have other values"
        if change:
            raise RecipeError(
                f"The data has changed since {self.folder} was saved: {change}. So resume=true would not continue at "
                f"the same sample. Put the data back, or train on with the new data in a new folder with "
                f"resume={self.folder}, or leave out resume=true to start anew."
            )


def find_start(recipe: Recipe) -> Start:
    if isinstance(recipe.resume, str):
        saved = _read_saved(_checkpoint_in(recipe.resume))
        return Start(saved=saved, note=f"Resuming from {saved.path}")
    if not recipe.resume:
        return Start()
    values, note = resolved_values(recipe), ""
    for folder in reversed(numbered_folders(recipe).values()):
        if (stored := _stored_recipe(folder)) is None:
            continue
        if (key := first_difference(stored, values)) is None:
            return _continuing(folder, stored.get("resume"))
        if not note and is_checkpoint(folder / CHECKPOINT):
            note = f"Starting anew, since {folder} has another {key}. To go on from its checkpoint: resume={folder}"
    return Start(note=note)


def require_unchanged(start: Start) -> None:
    """Call with the folder's lock. Its last holder may have trained on, or finished, while this run got ready."""
    if start.folder is not None and _continuing(start.folder, start.saved and start.saved.path).saved != start.saved:
        raise RecipeError(f"Another process has trained in {start.folder} meanwhile. Repeat the command.")


def numbered_folders(recipe: Recipe) -> dict[int, Path]:
    """Those of this name, oldest first."""
    pattern = re.compile(rf"{re.escape(str(recipe.name))}-([0-9]{{3,}})")
    matches = ((pattern.fullmatch(path.name), path) for path in Path(recipe.output_dir).glob("*"))
    return dict(sorted((int(match[1]), path) for match, path in matches if match))


def _stored_recipe(folder: Path) -> dict[str, Any] | None:
    """As plain values, so that nothing that it names is imported."""
    if not (path := folder / RECIPE).is_file():
        return None
    if not isinstance(stored := read_yaml(path), dict) or "trainer" not in stored:
        raise RecipeError(f"{path} holds no recipe, so resume=true can't tell what it ran. Use resume={folder}.")
    return stored


def _continuing(folder: Path, origin: Any) -> Start:
    """`origin` is the run's own `resume`, which counts until it has a checkpoint."""
    source = str(folder) if is_checkpoint(folder / CHECKPOINT) else origin
    saved = _read_saved(_checkpoint_in(source)) if isinstance(source, str) else None
    note = f"Continuing from step {saved.step}" if saved else "Starting again, since the run had saved no checkpoint"
    return Start(folder=folder, saved=saved, note=note)


def is_checkpoint(path: str | Path) -> bool:
    return os.path.isfile(path) or Path(path, INDEX).exists()


def _checkpoint_in(path: str) -> str:
    """A run's folder stands for its checkpoint."""
    return inner if is_checkpoint(inner := os.path.join(path, CHECKPOINT)) else path


def checkpoint_at(source: Location, best: bool = False) -> Location:
    """The same, for what may be a URL."""
    inner = source / (BEST_CHECKPOINT if best else CHECKPOINT)
    if source.is_folder() and inner.exists():
        return inner
    if best:
        raise RecipeError(f"There is no {inner}. Give the folder of a run that keeps one, or leave out --best.")
    return source


def _read_saved(path: str) -> Saved:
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
        epochs=checkpoint.get(EPOCHS_KEY),
        best=checkpoint.get(BEST_KEY, {}),
        objective=checkpoint["recipe"].get("objective", {}).get("name", "next_token"),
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
    if max_steps is not None and saved.step >= max_steps:
        raise RecipeError(
            f"resume={path} is already at step {saved.step}, and trainer.max_steps is {max_steps}. "
            "Raise trainer.max_steps to train further."
        )
    if recipe.module.class_path and saved.epochs is not None:
        recipe.trainer.require_epochs_left(saved.epochs)
    if recipe.objective.name == "dpo" != saved.objective:
        raise RecipeError(
            f"resume={path} is not of a DPO run, and DPO would compare with model.pretrained, not with it. "
            "Export that run with `speed export`, and set model.pretrained to the export."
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

"""Where a run starts: from nothing, from another run's checkpoint, or where it was interrupted."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from speed_strategy.recipe.config.resolved import first_difference, resolved_values
from speed_strategy.recipe.config.schema import Recipe
from speed_strategy.recipe.config.yaml_reader import read_yaml
from speed_strategy.recipe.data.fingerprint import DataRecord, difference
from speed_strategy.recipe.errors import RecipeError
from speed_strategy.recipe.model.saved import Saved
from speed_strategy.recipe.run.checkpoints import CHECKPOINT, checkpoint_in, is_checkpoint, read_saved

RECIPE = "recipe.yaml"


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
        return (self._own is not None and self._own.stopped) or self.step >= recipe.trainer.max_steps

    def require_same_data(self, data: DataRecord) -> None:
        if self._own is None:
            return
        assert self._own.data is not None  # Only a run of the user's own module has no record.
        if change := difference(self._own.data, data):
            raise RecipeError(
                f"The data has changed since {self.folder} was saved: {change}. So resume=true would not continue at "
                f"the same sample. Put the data back, or train on with the new data in a new folder with "
                f"resume={self.folder}, or leave out resume=true to start anew."
            )


def find_start(recipe: Recipe) -> Start:
    if isinstance(recipe.resume, str):
        saved = read_saved(checkpoint_in(recipe.resume))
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
    saved = read_saved(checkpoint_in(source)) if isinstance(source, str) else None
    note = f"Continuing from step {saved.step}" if saved else "Starting again, since the run had saved no checkpoint"
    return Start(folder=folder, saved=saved, note=note)

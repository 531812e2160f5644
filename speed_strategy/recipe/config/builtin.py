"""The recipes, names and sampling defaults that ship with the package. `speed --help` imports this, so it is light."""

import os
from pathlib import Path

from speed_strategy.config import unknown_name_message
from speed_strategy.recipe.errors import RecipeError

PYTHON_DOCS = "builtin:python-docs"
BYTE_TOKENIZER = "builtin:bytes"
CHATML = "builtin:chatml"
NO_TEMPLATE = "builtin:none"
QUANTIZATIONS = ("nf4", "int8")
MAX_NEW_TOKENS, TEMPERATURE, TOP_K = 100, 0.7, 40


def builtin_recipes() -> dict[str, Path]:
    """The recipes that ship with the package, by name."""
    here = Path(__file__).parents[1]
    # A wheel holds a copy of the repository's recipes folder; an editable install runs from the repository.
    folder = here / "builtin" if (here / "builtin").is_dir() else here.parents[1] / "recipes"
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


def find_recipe(name: str, folder: Path = Path()) -> Path:
    """The file that `name` stands for: itself if there is one in `folder`, or else a built-in recipe."""
    if os.path.isfile(path := folder / os.path.expanduser(name)):
        return path
    builtin = builtin_recipes()
    if name in builtin:
        return builtin[name]
    raise RecipeError(f"There is no recipe file at {path}. {unknown_name_message('built-in recipe', name, builtin)}")

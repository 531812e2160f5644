"""The packages of the `recipes` extra, which an installation may lack or have in an older version."""

from importlib import metadata, util

from packaging.version import Version

from speed_strategy.recipe.errors import RecipeError

# As in pyproject.toml. Exports go through their conversions of weight names, which older ones lack.
OLDEST = {"transformers": "5.10", "peft": "0.20"}


def require_package(name: str, user: str) -> None:
    """It imports nothing, since that takes seconds."""
    oldest = OLDEST[name]
    if util.find_spec(name) is None or Version(metadata.version(name)) < Version(oldest):
        raise RecipeError(f"{user} needs {name} {oldest} or later. Install it with: pip install '{name}>={oldest}'")

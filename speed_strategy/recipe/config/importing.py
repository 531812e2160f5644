"""Makes the objects that a recipe names by import path. Only a recipe given to `speed run` ever gets here."""

import importlib
import inspect
import os
import sys
from typing import Any

from speed_strategy.config import unknown_name_message
from speed_strategy.recipe.config.schema import ObjectSection
from speed_strategy.recipe.errors import RecipeError


def instantiate(key: str, section: ObjectSection) -> Any:
    """An error inside the user's own code keeps its traceback."""
    # As for a script, the folder stays on the path: its modules import each other, and workers unpickle from them.
    for folder in (os.getcwd(), section.folder):
        if folder is not None and (folder := os.path.abspath(folder)) not in sys.path:
            sys.path.insert(0, folder)
    return _make(key, str(section.class_path), section.init_args)


def _make(key: str, path: str, arguments: dict[str, Any]) -> Any:
    factory = _find(f"{key}.class_path", path)
    try:
        (signature := inspect.signature(factory)).bind(**arguments)
    except ValueError:  # It is written in C, and has no signature.
        pass
    except TypeError as error:
        parameters = signature.parameters
        takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
        if not takes_any and (unknown := [name for name in arguments if name not in parameters]):
            raise RecipeError(unknown_name_message(f"key of {key}.init_args", unknown[0], parameters)) from error
        raise RecipeError(f"{key}.init_args does not fit {path}: {error}.") from error
    return factory(**{name: _argument(f"{key}.init_args.{name}", value) for name, value in arguments.items()})


def _argument(key: str, value: Any) -> Any:
    match value:
        case {"class_path": str(path), **rest} if rest.keys() <= {"init_args"}:
            if not isinstance(arguments := rest.get("init_args") or {}, dict):
                raise RecipeError(f"{key}.init_args must be a section with keys of its own, but is {arguments!r}.")
            return _make(key, path, arguments)
        case list():
            return [_argument(key, item) for item in value]
        case dict():
            return {name: _argument(f"{key}.{name}", item) for name, item in value.items()}
    return value


def _find(key: str, path: str) -> Any:
    module, _, name = path.rpartition(":" if ":" in path else ".")
    if not all(part.isidentifier() for part in f"{module}.{name}".split(".")) or module.endswith(".py"):
        raise RecipeError(f"{key} is {path!r}, which is no import path. For Net in my_model.py, write my_model.Net.")
    try:
        owner = importlib.import_module(module)
    except ModuleNotFoundError as error:
        if not f"{module}.".startswith(f"{error.name}."):
            raise
        raise RecipeError(
            f"{key} is {path}, but there is no module {error.name} beside the recipe, in the working folder or among "
            "the installed packages."
        ) from error
    if not callable(found := getattr(owner, name, None)):
        names = [known for known, value in vars(owner).items() if callable(value) and not known.startswith("_")]
        raise RecipeError(f"{key}: {unknown_name_message(f'class or function of {module}', name, names)}")
    return found

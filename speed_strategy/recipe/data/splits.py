"""The files of one split of a dataset, in a folder or on the Hub. `datasets` only finds and downloads them."""

import glob
import json
import os
import re
import tempfile
from collections.abc import Collection
from importlib import metadata
from pathlib import Path
from typing import Any

from packaging.version import Version

from speed_strategy.config import unknown_name_message
from speed_strategy.recipe.config.data import HUB, Source
from speed_strategy.recipe.data.documents import holds_records
from speed_strategy.recipe.data.tables import INSTALL
from speed_strategy.recipe.errors import RecipeError, blame
from speed_strategy.recipe.text import read_text

INDEXES = ("dataset_dict.json", "dataset_info.json", "state.json")
# As in pyproject.toml. Versions before 4 may run a dataset's script.
_OLDEST = "4.1"
_HELD_OUT_SPLITS = ("validation", "valid", "val", "dev", "test")
_SPLIT_WORD = re.compile(
    r"(?<![a-z])(?:(train|training)|valid|validation|val|dev|test|testing|eval|evaluation|h[eo]ld.?out)(set)?(?![a-z])"
)
_ABOUT = re.compile(r"(readme|licen[sc]e)(\.md|\.txt)?|dataset_infos?\.json")
_CARD_KEY = re.compile(r"^(configs|dataset_info|task_categories|size_categories):", re.MULTILINE)


def hub_files(source: Source, key: str, evaluates: bool) -> list[Path]:
    urls = _declared(source.path.removeprefix(HUB), source, key, evaluates)
    with blame(f"Cannot download {source.path}", "Run again, which keeps the files that are complete."):
        return [Path(name) for name in _datasets().DownloadManager(record_checksums=False).download(urls)]


def folder_files(source: Source, files: list[Path], key: str, evaluates: bool) -> list[Path]:
    """Those of the folder's `files` that are its training data, or its held-out data if the caller `evaluates`."""
    folder = Path(source.path)
    if (index := folder / "dataset_dict.json") in files and not source.subset:
        return _saved(folder / _split(source, _listed(index, "splits"), key, evaluates))
    if {folder / "state.json", folder / "dataset_info.json"} <= set(files):
        if source.split or source.subset:
            raise RecipeError(f"{folder} holds a single split. In {key}, give its path alone.")
        return _saved(folder)
    has_records, has_readme = any(map(holds_records, files)), folder / "README.md" in files
    readme = read_text(folder / "README.md", key) if has_readme else ""
    # A page of a manual may have front matter too.
    has_card = readme.startswith("---") and (has_records or _CARD_KEY.search(readme.partition("\n---")[0]))
    if has_card or source.split or source.subset:
        if glob.has_magic(whole := os.path.realpath(folder)):
            raise RecipeError(f"`datasets` finds no files in {whole}, since that has one of [ * ? in it. Rename it.")
        return [folder / os.path.relpath(name, whole) for name in _declared(whole, source, key, evaluates)]
    if not has_records:
        return files
    names = {path: path.relative_to(folder) for path in files}
    data = [path for path in files if not _ABOUT.fullmatch(names[path].as_posix().lower())]
    named = {path: word for path in data if (word := _split_word(names[path]))}
    held = [path for path, word in named.items() if not word[1]]
    # A word such as "dev" within a longer name may be the subject, unless the folder looks like a dataset.
    if not has_readme and len(held) == len(named):
        held = [path for path in held if named[path][0] == named[path].string]
    if len(held) in (0, len(data)):
        return data
    if not evaluates:
        return [path for path in data if path not in held]
    return [path for path in held if "test" not in named[path][0]] or held


def _split_word(name: Path) -> re.Match[str] | None:
    """The file's own name goes before its folders'. A name such as train_val is for training."""
    for part in reversed(Path(str(name).removesuffix(".gz")).with_suffix("").parts):
        if words := list(_SPLIT_WORD.finditer(re.sub(r"(?<=[a-z])(?=[A-Z])", "_", part).lower())):
            return next((word for word in words if word[1]), words[0])
    return None


def _saved(folder: Path) -> list[Path]:
    """What `save_to_disk` wrote. A later `map` leaves other Arrow files beside those."""
    return [folder / name for name in _listed(folder / "state.json", "_data_files", "filename")]


def _listed(path: Path, name: str, part: str | None = None) -> list[str]:
    with blame(f"{path} is not as save_to_disk writes it", "Save the dataset again."):
        return [each[part] if part else each for each in json.loads(read_text(path, "the dataset's index"))[name]]


def _declared(place: str, source: Source, key: str, evaluates: bool) -> list[str]:
    """By the dataset's card, or else by its files' names."""
    remedy = "Check the name and the subset, or give the path of its data files."
    if source.path.startswith(HUB):
        remedy = "Check its name and subset, and the network. Without one, give the folder of a downloaded copy."
    with blame(f"Cannot find the files of {source.path}", remedy), tempfile.TemporaryDirectory() as cache:
        splits = _datasets().load_dataset_builder(place, source.subset, cache_dir=cache).config.data_files
        splits = {str(name): list(files) for name, files in splits.items()}
    return splits[_split(source, splits, key, evaluates)]


def _split(source: Source, splits: Collection[str], key: str, evaluates: bool) -> str:
    defaults = _HELD_OUT_SPLITS if evaluates else ("train",)
    for name in [source.split] if source.split else defaults:
        if name in splits:
            return name
    if source.split:
        raise RecipeError(f"In {source.path}: {unknown_name_message('split', source.split, splits)}")
    raise RecipeError(
        f"{source.path} has no {defaults[0]} split, only {', '.join(splits)}. Name one, as in "
        f"{key}='{{path: {source.path}, split: NAME}}'."
    )


def _datasets() -> Any:
    with blame(f"A dataset's splits need datasets {_OLDEST} or later", INSTALL):
        if Version(version := metadata.version("datasets")) < Version(_OLDEST):
            raise ImportError(f"{version} is installed")
        import datasets
    return datasets

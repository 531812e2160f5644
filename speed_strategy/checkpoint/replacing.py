"""Replaces a checkpoint atomically: a kill at any moment leaves the old or the new one intact."""

import hashlib
import os
import posixpath
import re
import secrets
import shutil
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from speed_strategy.checkpoint.errors import CheckpointError, writing
from speed_strategy.checkpoint.location import Location, Sink

# In a sharded folder: the index, and the beginning of the name of each save's subfolder.
INDEX = ".metadata"
SHARDS = "shards-"
_PARTIAL = ".partial-"
_PARTIAL_NAME = re.compile(r"\.partial-[0-9a-f]{12}-[0-9a-f]{12}")
# A partial save that nothing has written to for this many seconds is deleted.
_ABANDONED_AFTER = 3600


def new_token() -> str:
    return secrets.token_hex(6)


def partial_of(target: Location, token: str = "") -> Location:
    """The temporary path of a save. It hides the target's name, by which Lightning finds the latest checkpoint."""
    return target.parent / f"{_PARTIAL}{hashlib.sha256(os.fsencode(target.name)).hexdigest()[:12]}-{token}"


def clear_partials(target: Location) -> None:
    """Remove what killed saves to this path have left, and abandoned saves to other paths in its folder."""
    prefix = partial_of(target).name
    for name in filter(_PARTIAL_NAME.fullmatch, target.parent.sizes()):
        if name.startswith(prefix) or _is_abandoned(target.parent / name):
            (target.parent / name).delete()


def _is_abandoned(partial: Location) -> bool:
    with suppress(OSError):  # Its writer may have finished meanwhile.
        if partial.is_local:
            changed = max(path.lstat().st_mtime for path in [Path(partial.path), *Path(partial.path).rglob("*")])
            return time.time() - changed > _ABANDONED_AFTER
    return False


def is_generation(name: str) -> bool:
    return re.fullmatch(rf"{SHARDS}[0-9a-f]{{12}}", name) is not None


def require_replaceable(target: Location) -> None:
    """A folder is replaced only if it holds nothing but what a save makes."""
    if target.is_folder() and not target.is_link():
        for name in sorted(target.sizes()):
            if name not in (INDEX, ".DS_Store") and not is_generation(name) and not _PARTIAL_NAME.fullmatch(name):
                raise CheckpointError(
                    f"Cannot write {target}: it is a folder that holds {name}, which is no part of a checkpoint. "
                    "Choose another path, or move that file."
                )


@contextmanager
def replacing(target: Location) -> Iterator[Sink]:
    """Write a temporary file, which replaces the target once it is complete."""
    with staged(target) as partial, partial.create() as sink:
        yield sink


@contextmanager
def staged(target: Location) -> Iterator[Location]:
    """Yield a temporary path for a file or a link, which replaces the target at the end of the block."""
    partial = partial_of(target, new_token())
    with writing(target):
        require_replaceable(target)
        clear_partials(target)
        try:
            yield partial
            put_in_place(partial, target)
        finally:
            with suppress(OSError):
                partial.delete()


def put_in_place(partial: Location, target: Location) -> None:
    # No system call swaps a folder for something else.
    if target.exists() and any(each.is_folder() and not each.is_link() for each in (partial, target)):
        partial.move_to(partial := beside(target))
        remove(target)
    partial.move_to(target)


def beside(target: Location) -> Location:
    """A name for a complete checkpoint while it can't have its own. `ckpt_path="last"` still finds it there."""
    stem, suffix = posixpath.splitext(target.name)
    return target.parent / f"{stem}-moving-{new_token()}{suffix}"


def remove(target: Location) -> None:
    """Delete a checkpoint so that a kill leaves it either intact or gone."""
    if target.is_local and target.is_folder() and not target.is_link():
        target.move_to(target := partial_of(target, new_token()))
    elif not target.is_local and target.is_folder():
        (target / INDEX).delete()
    target.delete()


def link(source: Location, target: Location) -> None:
    """Make `target` a relative link to `source`, or a copy on Windows, where links take a privilege. Both are local."""
    with staged(target) as partial:
        if sys.platform == "win32":
            _copy(source, partial)
        else:
            os.symlink(os.path.relpath(source.path, target.parent.path), partial.path)


def _copy(source: Location, target: Location) -> None:
    if source.is_folder():
        for name in source.sizes():
            _copy(source / name, target / name)
    else:
        with source.open() as file, target.create() as sink:
            shutil.copyfileobj(file, sink)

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

from speed_strategy.checkpoint.errors import CheckpointError, not_written
from speed_strategy.checkpoint.location import Location, Sink

# In a sharded folder: the index, and the beginning of the name of each save's subfolder.
INDEX = ".metadata"
_SHARDS = "shards-"
_PARTIAL = ".partial-"
_PARTIAL_NAME = re.compile(r"\.partial-[0-9a-f]{12}-[0-9a-f]{12}")
# A partial save that nothing has written to for this many seconds is deleted.
_ABANDONED_AFTER = 3600


def new_token() -> str:
    return secrets.token_hex(6)


def _partial_of(target: Location, token: str = "") -> Location:
    """The temporary path of a save. It hides the target's name, by which Lightning finds the latest checkpoint."""
    return target.parent / f"{_PARTIAL}{hashlib.sha256(os.fsencode(target.name)).hexdigest()[:12]}-{token}"


def _clear_partials(target: Location) -> None:
    """Remove what killed saves to this path have left, and abandoned saves to other paths in its folder."""
    prefix = _partial_of(target).name
    for name in filter(_PARTIAL_NAME.fullmatch, target.parent.sizes()):
        if name.startswith(prefix) or _is_abandoned(target.parent / name):
            (target.parent / name).delete()


def _is_abandoned(partial: Location) -> bool:
    with suppress(OSError):  # Its writer may have finished meanwhile.
        if partial.is_local:
            changed = max(path.lstat().st_mtime for path in [Path(partial.path), *Path(partial.path).rglob("*")])
            return time.time() - changed > _ABANDONED_AFTER
    return False


def _is_generation(name: str) -> bool:
    return re.fullmatch(rf"{_SHARDS}[0-9a-f]{{12}}", name) is not None


def _require_replaceable(target: Location) -> None:
    """A folder is replaced only if it holds nothing but what a save makes."""
    if target.is_folder() and not target.is_link():
        for name in sorted(target.sizes()):
            if name not in (INDEX, ".DS_Store") and not _is_generation(name) and not _PARTIAL_NAME.fullmatch(name):
                raise CheckpointError(
                    f"Cannot write {target}: it is a folder that holds {name}, which is no part of a checkpoint. "
                    "Choose another path, or move that file."
                )


@contextmanager
def replacing(target: Location) -> Iterator[Sink]:
    """Write a temporary file, which replaces the target once it is complete."""
    with _staged(target) as partial, partial.create() as sink:
        yield sink


@contextmanager
def _staged(target: Location) -> Iterator[Location]:
    """Yield a temporary path for a file or a link, which replaces the target at the end of the block."""
    partial = _partial_of(target, new_token())
    try:
        _require_replaceable(target)
        _clear_partials(target)
        try:
            yield partial
            _put_in_place(partial, target)
        finally:
            with suppress(OSError):
                partial.delete()
    except OSError as error:
        raise not_written(target, error) from error


def _put_in_place(partial: Location, target: Location) -> None:
    # No system call swaps a folder for something else.
    if target.exists() and any(each.is_folder() and not each.is_link() for each in (partial, target)):
        partial.move_to(partial := _beside(target))
        remove(target)
    partial.move_to(target)


def _beside(target: Location) -> Location:
    """A name for a complete checkpoint while it can't have its own. `ckpt_path="last"` still finds it there."""
    stem, suffix = posixpath.splitext(target.name)
    return target.parent / f"{stem}-moving-{new_token()}{suffix}"


def remove(target: Location) -> None:
    """Delete a checkpoint so that a kill leaves it either intact or gone."""
    if target.is_local and target.is_folder() and not target.is_link():
        target.move_to(target := _partial_of(target, new_token()))
    elif not target.is_local and target.is_folder():
        (target / INDEX).delete()
    target.delete()


def link(source: Location, target: Location) -> None:
    """Make `target` a relative link to `source`, or a copy on Windows, where links take a privilege. Both are local."""
    with _staged(target) as partial:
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


class Generation:
    """The subfolder that one sharded save writes. Committing it makes it the folder's checkpoint.

    Only rank 0 calls its methods. All ranks write to the subfolder `name` of the folder that `prepare` returns.
    """

    def __init__(self, target: Location, token: str) -> None:
        self.name, self._target, self._token = f"{_SHARDS}{token}", target, token
        self._root: Location | None = None
        self._aside: Location | None = None
        self._is_new = self._committing = False

    def prepare(self) -> Location:
        target = self._target
        if not (target / INDEX).exists():  # Other files in a sharded folder stay.
            _require_replaceable(target)
        _clear_partials(target)
        if not target.is_local:  # An object store can't rename a folder.
            if target.fs.isfile(target.path):
                target.move_to(aside := _beside(target))
                self._aside = aside
            self._root = target
        elif target.is_folder() and not _is_link_to_neighbour(target):
            # Stage inside the target, which may be a mount point: a rename can't cross file systems.
            self._root = _partial_of(target / _SHARDS, self._token)
            _clear_partials(target / _SHARDS)
        else:
            self._root, self._is_new = _partial_of(target, self._token), True
        return self._root

    def commit(self, index: bytes, sizes: dict[str, int]) -> None:
        assert self._root is not None
        target, shards = self._target, self._root / self.name
        found = {f"{self.name}/{name}": size for name, size in shards.sizes().items()}
        for name in (name for name, size in sizes.items() if found.get(name, 0) < size):
            raise not_written(target, f"the first rank can't see all of {name}, so the ranks don't share that folder")
        shards.sync()
        self._committing = True
        if self._is_new:
            with (self._root / INDEX).create() as sink:
                sink.write(index)
            self._root.sync()
            _put_in_place(self._root, target)
            return
        if target.is_local:
            shards.move_to(target / self.name)
        with replacing(target / INDEX) as sink:
            sink.write(index)
        for name in target.sizes():
            if _is_generation(name) and name != self.name:
                (target / name).delete()
        if self._aside is not None:
            self._aside.delete()

    def discard(self) -> None:
        """Remove whatever hasn't become the checkpoint."""
        if self._root is not None and self._target.is_local:
            self._root.delete()
        elif self._root is not None and not self._committing:
            (self._root / self.name).delete()
            if self._aside is not None:
                self._target.delete()
                self._aside.move_to(self._target)


def _is_link_to_neighbour(target: Location) -> bool:
    """Whether it links to a checkpoint nearby, as `last.ckpt` does. Writing through it would change that one."""
    return target.is_link() and Path(target.path).resolve().is_relative_to(Path(target.parent.path).resolve())

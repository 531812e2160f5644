"""Puts a new checkpoint in an old one's place, so that a kill at any moment leaves one of them whole."""

import hashlib
import os
import posixpath
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from speed_strategy.checkpoint.errors import CheckpointError, writing
from speed_strategy.checkpoint.location import Location, Sink

# In a sharded folder: the index, and the beginning of the name of each save's subfolder.
INDEX = ".metadata"
SHARDS = "shards-"
_PARTIAL = ".partial-"


def new_token() -> str:
    return secrets.token_hex(6)


def partial_of(target: Location, token: str = "") -> Location:
    """Not named after the target: Lightning finds the latest checkpoint by parts of its name."""
    return target.parent / f"{_PARTIAL}{hashlib.sha256(os.fsencode(target.name)).hexdigest()[:12]}-{token}"


def clear_partials(target: Location, keep: str | None = None) -> None:
    """Remove what killed saves to this path have left, except for the save with the token `keep`."""
    prefix = partial_of(target).name
    for name in target.parent.sizes():
        if name.startswith(prefix) and name != f"{prefix}{keep}":
            (target.parent / name).delete()


def require_replaceable(target: Location) -> None:
    """A folder is replaced only if it holds nothing but what a save makes, and hidden files."""
    if target.is_folder() and not target.is_link():
        foreign = [name for name in target.sizes() if not name.startswith((SHARDS, "."))]
        if foreign:
            raise CheckpointError(
                f"Cannot write {target}: it is a folder that holds {min(foreign)}, which is no part of a checkpoint. "
                "Choose another path, or move that file."
            )


@contextmanager
def replacing(target: Location) -> Iterator[Sink]:
    """A file that takes the target's name once it is whole."""
    with staged(target) as partial, partial.create() as sink:
        yield sink


@contextmanager
def staged(target: Location) -> Iterator[Location]:
    """A place for a file, or a local folder, that takes the target's name when the block has ended."""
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
    """A name for the moment in which a whole checkpoint can't have its own. `ckpt_path="last"` still finds it."""
    stem, suffix = posixpath.splitext(target.name)
    return target.parent / f"{stem}-moving-{new_token()}{suffix}"


def remove(target: Location) -> None:
    """A checkpoint is gone at once, or whole."""
    if target.is_local and target.is_folder() and not target.is_link():
        target.move_to(target := partial_of(target, new_token()))
    elif not target.is_local and target.is_folder():
        (target / INDEX).delete()
    target.delete()


def link(source: Location, target: Location) -> None:
    """Make `target` a relative link to `source`. Both are local."""
    with staged(target) as partial:
        os.symlink(os.path.relpath(source.path, target.parent.path), partial.path, target_is_directory=True)

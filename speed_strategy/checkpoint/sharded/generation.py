"""A generation is the subfolder that one save writes. Committing it makes it the folder's checkpoint."""

from pathlib import Path

from speed_strategy.checkpoint.errors import not_written
from speed_strategy.checkpoint.location import Location
from speed_strategy.checkpoint.replacing import (
    INDEX,
    SHARDS,
    beside,
    clear_partials,
    is_generation,
    partial_of,
    put_in_place,
    replacing,
    require_replaceable,
)


class Generation:
    """Only rank 0 calls its methods. All ranks write to the subfolder `name` of the folder that `prepare` returns."""

    def __init__(self, target: Location, token: str) -> None:
        self.name, self._target, self._token = f"{SHARDS}{token}", target, token
        self._root: Location | None = None
        self._aside: Location | None = None
        self._is_new = self._committing = False

    def prepare(self) -> Location:
        target = self._target
        if not (target / INDEX).exists():  # Other files in a sharded folder stay.
            require_replaceable(target)
        clear_partials(target)
        if not target.is_local:  # An object store can't rename a folder.
            if target.fs.isfile(target.path):
                target.move_to(aside := beside(target))
                self._aside = aside
            self._root = target
        elif target.is_folder() and not _is_link_to_neighbour(target):
            # Stage inside the target, which may be a mount point: a rename can't cross file systems.
            self._root = partial_of(target / SHARDS, self._token)
            clear_partials(target / SHARDS)
        else:
            self._root, self._is_new = partial_of(target, self._token), True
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
            put_in_place(self._root, target)
            return
        if target.is_local:
            shards.move_to(target / self.name)
        with replacing(target / INDEX) as sink:
            sink.write(index)
        for name in target.sizes():
            if is_generation(name) and name != self.name:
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

"""One save's files in a sharded folder, and the step that makes them the checkpoint."""

from speed_strategy.checkpoint.errors import not_written
from speed_strategy.checkpoint.location import Location
from speed_strategy.checkpoint.replacing import (
    INDEX,
    SHARDS,
    beside,
    clear_partials,
    partial_of,
    put_in_place,
    replacing,
    require_replaceable,
)


class Generation:
    """All ranks write under `root`. The methods are the first rank's."""

    def __init__(self, target: Location, token: str) -> None:
        self._target, self._token, self._name = target, token, f"{SHARDS}{token}"
        # A store can't rename a folder.
        self.root = partial_of(target, token) if target.is_local else target
        self._aside: Location | None = None
        self._committing = False

    def relative(self, name: str) -> str:
        return f"{self._name}/{name}"

    def prepare(self) -> None:
        if not (self._target / INDEX).exists():  # Other files in a sharded folder stay.
            require_replaceable(self._target)
        clear_partials(self._target, keep=self._token)
        if not self._target.is_local and self._target.fs.isfile(self._target.path):
            self._target.move_to(aside := beside(self._target))
            self._aside = aside

    def commit(self, index: bytes, sizes: dict[str, int]) -> None:
        target, shards = self._target, self.root / self._name
        found = {self.relative(name): size for name, size in shards.sizes().items()}
        for name in (name for name, size in sizes.items() if found.get(name, 0) < size):
            raise not_written(target, f"the first rank can't see all of {name}, so the ranks don't share that folder")
        shards.sync()
        self._committing = True
        if target.is_local and (target.is_link() or not target.is_folder()):
            with (self.root / INDEX).create() as sink:
                sink.write(index)
            self.root.sync()
            put_in_place(self.root, target)
            return
        if target.is_local:
            shards.move_to(target / self._name)
        with replacing(target / INDEX) as sink:
            sink.write(index)
        for name in target.sizes():
            if name.startswith(SHARDS) and name != self._name:
                (target / name).delete()
        if self._aside is not None:
            self._aside.delete()

    def discard(self) -> None:
        """Remove whatever hasn't become the checkpoint."""
        if self._target.is_local:
            self.root.delete()
        elif not self._committing:
            (self.root / self._name).delete()
            if self._aside is not None:
                self._target.delete()
                self._aside.move_to(self._target)

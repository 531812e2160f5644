"""A path on any file system that fsspec knows."""

import os
import posixpath
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, BinaryIO

from fsspec import AbstractFileSystem
from fsspec.core import url_to_fs
from fsspec.implementations.local import LocalFileSystem


@dataclass(frozen=True)
class Location:
    fs: AbstractFileSystem
    path: str

    @classmethod
    def of(cls, url: str | os.PathLike[str]) -> "Location":
        fs, path = url_to_fs(os.fspath(url))
        return cls(fs, path.rstrip("/") or path)

    def __str__(self) -> str:
        return self.path if self.is_local else self.fs.unstrip_protocol(self.path)

    def __truediv__(self, name: str) -> "Location":
        return Location(self.fs, posixpath.join(self.path, name))

    @property
    def is_local(self) -> bool:
        return isinstance(self.fs, LocalFileSystem)

    @property
    def name(self) -> str:
        return posixpath.basename(self.path)

    @property
    def parent(self) -> "Location":
        # To Windows, "C:" without its slash is the current folder.
        return Location(self.fs, (os.path if self.is_local else posixpath).dirname(self.path))

    def is_link(self) -> bool:
        return self.is_local and os.path.islink(self.path)

    def is_folder(self) -> bool:
        return os.path.isdir(self.path) if self.is_local else self.fs.isdir(self.path)

    def exists(self) -> bool:
        return os.path.lexists(self.path) if self.is_local else self.fs.exists(self.path)

    def sizes(self) -> dict[str, int]:
        """The size of each entry in a folder. It isn't cached, since other ranks may just have written them."""
        self.fs.invalidate_cache(self.path)
        if not self.is_folder():
            return {}
        if self.is_local:
            # Another run may delete an entry meanwhile.
            return {name: _size(os.path.join(self.path, name)) for name in os.listdir(self.path)}
        return {posixpath.basename(item["name"].rstrip("/")): item["size"] for item in self.fs.ls(self.path, True)}

    def open(self) -> BinaryIO:
        return self.fs.open(self.path, "rb")

    def read(self, start: int, size: int) -> bytes:
        data = self.fs.cat_file(self.path, start=start, end=start + size)
        if len(data) != size:
            raise EOFError(f"it ends before byte {start + size:,}")
        return data

    @contextmanager
    def create(self) -> Iterator["Sink"]:
        """Write a file, and sync it to disk at the end of the block. An object store shows it only then."""
        self.fs.makedirs(self.parent.path, exist_ok=True)
        with self.fs.open(self.path, "wb") as file:
            sink = Sink(file)
            try:
                yield sink
            except RuntimeError:
                if sink.error is not None:  # torch.save reports a failed write as an error of its own.
                    raise sink.error from None
                raise
            if self.is_local:
                file.flush()
                os.fsync(file.fileno())

    def sync(self) -> None:
        """Sync a local folder's entries to disk, if the system supports that."""
        if self.is_local:
            with suppress(OSError):
                handle = os.open(self.path, os.O_RDONLY)
                try:
                    os.fsync(handle)
                finally:
                    os.close(handle)

    def move_to(self, target: "Location") -> None:
        if self.is_local:
            _replace(self.path, target.path)
            target.parent.sync()
        else:
            self.fs.mv(self.path, target.path, recursive=self.is_folder())

    def delete(self) -> None:
        """Delete a file or a folder. For a link, delete the link and not its target."""
        with suppress(FileNotFoundError):
            if self.is_link():
                os.unlink(self.path)
            elif self.is_local:
                self.fs.rm(self.path, recursive=True)
            elif self.is_folder():
                # `rm` would take brackets and stars in a name for a pattern.
                for path in self.fs.find(self.path):
                    self.fs.rm_file(path)
                with suppress(OSError):
                    for folder in sorted(self.fs.find(self.path, withdirs=True), reverse=True):
                        self.fs.rmdir(folder)
            else:
                self.fs.rm_file(self.path)


class Sink:
    """A file wrapper that counts the bytes written, and remembers the first error."""

    def __init__(self, file: Any) -> None:
        self._file, self._written = file, 0
        self.error: OSError | None = None

    def write(self, data: Any) -> int:
        try:
            self._file.write(data)
        except OSError as error:
            self.error = self.error or error
            raise
        size = memoryview(data).nbytes
        self._written += size
        return size

    def tell(self) -> int:
        return self._written

    def flush(self) -> None:
        pass


def _replace(source: str, target: str) -> None:
    """Windows renames nothing that is open, and its virus scanner and indexer open each new file for a moment."""
    for seconds in (0.1, 0.2, 0.4, 0.8, 1.6, 3.2) if sys.platform == "win32" else ():
        with suppress(PermissionError):
            return os.replace(source, target)
        time.sleep(seconds)
    os.replace(source, target)


def _size(path: str) -> int:
    try:
        return os.stat(path).st_size
    except FileNotFoundError:
        return 0

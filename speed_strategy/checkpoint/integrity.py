"""Checks a file that torch.save wrote against the CRCs of its zip records, which torch.load ignores."""

import os
import posixpath
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import IO, Any, NamedTuple
from urllib.parse import urlparse

import torch

from speed_strategy.checkpoint.errors import parsing, raising_together
from speed_strategy.checkpoint.location import Location

_BLOCK = 2**22
# torch recognises its zip format by these first bytes. Its legacy format has no checksums.
_ZIP = b"PK\x03\x04"

Gather = Callable[[Any], list[Any]]


class Part(NamedTuple):
    """Which of a file's tensors to check, if `readers` ranks divide them. All other records are in every part."""

    reader: int
    readers: int


WHOLE = Part(0, 1)
NO_TENSORS = Part(-1, 1)


def part_of(path: str | os.PathLike[str], rank: int, gather: Gather) -> Part:
    """This rank's part: ranks that see the same file divide it. All ranks call this together."""
    try:
        status = os.stat(path)
        mine: tuple[Any, ...] = str(path), status.st_ino, status.st_size, status.st_ctime_ns
    except (OSError, ValueError):  # It is in an object store, or else loading it will report the error.
        mine = (str(path),)
    everyone = gather(mine)
    return Part(everyone[:rank].count(mine), everyone.count(mine))


def open_archive(file: IO[bytes]) -> zipfile.ZipFile:
    archive = zipfile.ZipFile(file)
    for record in archive.infolist():
        # torch writes 0 after set_crc32_options(False). With None, zipfile compares nothing.
        record.CRC = record.CRC or None  # type: ignore[assignment]
    return archive


def require_intact(source: Location, part: Part = WHOLE, name: object = None) -> None:
    """Raise `CheckpointError` if a checksum is wrong. `name` replaces the path in the message."""
    with parsing(name or source), source.open() as file:
        if file.read(len(_ZIP)) != _ZIP:
            return
        with open_archive(file) as archive:
            for record in _records_in(part, archive.infolist()):
                # Opening checks the record's header, by which torch finds the values. The last read checks the CRC.
                with archive.open(record) as values:
                    while record.CRC and values.read(_BLOCK):
                        pass


def require_intact_if_local(path: str | os.PathLike[str], part: Part, name: object = None) -> None:
    """Check the path if it is a local file. Other code is about to load it, and may accept other kinds of path."""
    if os.path.isfile(path):
        require_intact(Location.of(path), part, name)


def require_intact_together(path: str | os.PathLike[str], rank: int, gather: Gather, name: object = None) -> None:
    """Check a local file that all ranks are about to load. Either all of them raise, or none does."""
    part = part_of(path, rank, gather)
    with raising_together(gather):
        require_intact_if_local(path, part, name)


@contextmanager
def checking_download(url: str) -> Iterator[None]:
    """Wrap a load through torch.hub, which caches the file and would load a damaged one again the next time."""
    kept = os.path.join(torch.hub.get_dir(), "checkpoints", posixpath.basename(urlparse(url).path))
    try:
        yield
    finally:
        if os.path.isfile(kept):
            require_intact(Location.of(kept), name=f"{url}, which torch reads from {kept} until that is deleted,")


def _records_in(part: Part, records: list[zipfile.ZipInfo]) -> list[zipfile.ZipInfo]:
    """Each reader gets one contiguous range of the file, of about equal length."""
    length = max((record.header_offset + record.compress_size for record in records), default=0) + 1

    def is_mine(record: zipfile.ZipInfo) -> bool:
        middle = record.header_offset + record.compress_size // 2
        return middle * part.readers // length == part.reader or record.filename.split("/")[1:2] != ["data"]

    return list(filter(is_mine, records))

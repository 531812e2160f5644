"""Tokenised documents in memory-mapped files, written once for each content and tokenizer."""

import hashlib
import json
import os
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock
from tqdm import tqdm

from speed_strategy.checkpoint.location import Location
from speed_strategy.recipe.data.tokenizer import Encoded
from speed_strategy.recipe.errors import RecipeError
from speed_strategy.recipe.text import reading

# Some files have keys of their own in each record.
_MOST_FIELDS = 30
# Raise this whenever the same input would give other files.
FORMAT = 3
_CONTENTS = "contents.json"
# The hash of a larger file is remembered for as long as its size and times stay the same.
_ALWAYS_HASHED = 2**28


@dataclass
class Omissions:
    """What reading a dataset left out. It is kept with the tokens, so that every run can report it.

    Attributes:
        fields: Those that have no part in any example.
        trailing: The messages that come after the last answer of their conversation.
        blank: The records whose answers are blank.
    """

    fields: list[str] = field(default_factory=list)
    trailing: int = 0
    blank: int = 0

    def add_fields(self, names: Iterable[str]) -> None:
        self.fields += [name for name in names if name not in self.fields]
        del self.fields[_MOST_FIELDS + 1 :]

    def describe(self) -> list[str]:
        names = ", ".join(name[:40] for name in self.fields[:_MOST_FIELDS])
        lines = [f"fields not used: {names}{', and more' * (len(self.fields) > _MOST_FIELDS)}"] if names else []
        if count := self.trailing:
            lines.append(f"{count:,} message{'s' * (count > 1)} left out, which no answer follows")
        if count := self.blank:
            lines.append(f"{count:,} record{'s' * (count > 1)} left out, whose answers are blank")
        return lines


# It records in its argument what it leaves out.
Encoder = Callable[[Omissions], Iterable[Encoded]]


@dataclass(frozen=True)
class Corpus:
    """
    Attributes:
        ids: All documents, end to end.
        ends: Where in `ids` each document ends.
        targets: Which of `ids` the model learns to predict. None for all.
        sources: Each file that they were made of, with the hash of its contents.
        name: That of its folder, which stands for all that the tokens depend on.
        parts: How many documents there are up to the end of each encoder's.
        sequels: The numbers of those that are a further example of the same dialogue as the one before.
    """

    ids: np.ndarray
    ends: np.ndarray
    targets: np.ndarray | None
    sources: Sequence[tuple[str, str]] = ()
    omissions: Omissions = field(default_factory=Omissions)
    parts: Sequence[int] = ()
    sequels: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))
    name: str = ""

    def part(self, number: int) -> tuple["Corpus", int]:
        """One encoder's documents, and where in `ids` they start."""
        first, last = [0, *self.parts][number : number + 2]
        start, stop = (int(self.ends[count - 1]) if count else 0 for count in (first, last))
        targets = None if self.targets is None else self.targets[start:stop]
        return Corpus(self.ids[start:stop], self.ends[first:last] - start, targets), start


def cached_corpus(cache: Path, files: Sequence[Path], settings: Any, vocab_size: int, *encoders: Encoder) -> Corpus:
    """What `encoders` make of `files`. Of the processes that ask together, one calls them, and the others wait.

    `settings` is all else that the result depends on, as plain values.
    """
    with _explaining(cache):
        stamps = [_stamp(path) for path in files]
        contents = [_content_hash(path, stamp, cache) for path, stamp in zip(files, stamps, strict=True)]
        folder = cache / _hash([FORMAT, contents, settings])
        sources = list(zip(map(os.path.abspath, files), contents, strict=True))
        # A finished folder is read without the lock, so it may be on a read-only disk.
        if (corpus := _open(folder, sources)) is not None:
            return corpus
        cache.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.with_suffix(".lock")):
            if _open(folder, sources) is None:
                with _replacing(folder) as unfinished:
                    _write(unfinished, encoders, "<u2" if vocab_size <= 2**16 else "<i4")
                    for path in (path for path, stamp in zip(files, stamps, strict=True) if _stamp(path) != stamp):
                        raise RecipeError(f"{path} changed while it was read. Run again once it is complete.")
        corpus = _open(folder, sources)
        assert corpus is not None
        return corpus


def _hash(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:24]


def _stamp(path: Path) -> tuple[int, int, int]:
    with reading(path, "the data"):
        status = path.stat()
    if not path.is_file():
        raise RecipeError(f"{path} is no ordinary file, and the data is read more than once. Save it to a file.")
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _content_hash(path: Path, stamp: tuple[int, int, int], cache: Path) -> str:
    digest, note = hashlib.sha256(), cache / "hashes" / _hash([str(path.resolve()), stamp])
    if note.is_file() and len(known := note.read_text("ascii", "replace")) == 2 * digest.digest_size:
        return known
    with reading(path, "the data"), path.open("rb") as file:
        while block := file.read(2**20):
            digest.update(block)
    if stamp[0] > _ALWAYS_HASHED:
        with suppress(OSError):
            note.parent.mkdir(parents=True, exist_ok=True)
            note.write_text(digest.hexdigest())
    return digest.hexdigest()


def _open(folder: Path, sources: Sequence[tuple[str, str]]) -> Corpus | None:
    """None if the folder is absent, or a file in it has been lost or cut short."""
    try:
        contents = json.loads((folder / _CONTENTS).read_bytes())
        ids, ends, targets = (_mapped(folder / f"{name}.bin", *contents[name]) for name in ("ids", "ends", "targets"))
        sequels = _mapped(folder / "sequels.bin", *contents.get("sequels", ("<i8", 0)))
    except (FileNotFoundError, ValueError):
        return None
    omissions = Omissions(**contents["omissions"])
    return Corpus(
        ids, ends, targets if len(targets) else None, sources, omissions, contents["parts"], sequels, folder.name
    )


def _mapped(path: Path, dtype: str, size: int) -> np.ndarray:
    # An empty file can't be mapped. A plain array over the mapping is several times quicker to slice than a memmap.
    return np.asarray(np.memmap(path, dtype, "r", shape=size)) if size else np.empty(0, dtype)


def _write(folder: Path, encoders: Sequence[Encoder], id_type: str) -> None:
    dtypes = {"ids": id_type, "ends": "<i8", "targets": "?", "sequels": "<i8"}
    sizes, omissions, parts = dict.fromkeys(dtypes, 0), Omissions(), []
    with ExitStack() as stack:
        files = {name: stack.enter_context((folder / f"{name}.bin").open("wb")) for name in dtypes}
        shown = stack.enter_context(tqdm(desc="Tokenising", unit=" tokens", unit_scale=True, delay=2, disable=None))
        for encode in encoders:
            for piece in encode(omissions):
                end = np.array([sizes["ids"] + len(piece.ids)]) if piece.ends_document else None
                sequel = np.array([sizes["ends"]]) if piece.is_sequel else None
                for name, values in zip(dtypes, (piece.ids, end, piece.targets, sequel), strict=True):
                    if values is not None:
                        files[name].write(values.astype(dtypes[name]).data)
                        sizes[name] += len(values)
                shown.update(len(piece.ids))
            parts.append(sizes["ends"])
        for file in files.values():
            file.flush()
            os.fsync(file.fileno())
    arrays = {name: [dtypes[name], sizes[name]] for name in dtypes}
    (folder / _CONTENTS).write_text(json.dumps({**arrays, "omissions": asdict(omissions), "parts": parts}))


@contextmanager
def _replacing(folder: Path) -> Iterator[Path]:
    """Under the lock, what is there already was left by a process that died, or is damaged."""
    unfinished = folder.with_suffix(".unfinished")
    for path in (folder, unfinished):
        shutil.rmtree(path, ignore_errors=True)
    unfinished.mkdir()
    try:
        yield unfinished
        Location.of(unfinished).move_to(Location.of(folder))
    finally:
        shutil.rmtree(unfinished, ignore_errors=True)


@contextmanager
def _explaining(cache: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, NotImplementedError) as error:  # filelock raises the second where a disk has no locks.
        raise RecipeError(
            f"Cannot keep the tokens in {cache}: {getattr(error, 'strerror', None) or error}. "
            "Set output_dir to a writable folder, or data.cache_dir to one."
        ) from error

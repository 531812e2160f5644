"""What an analysis remembers of its dataset. Fingerprints are stored, so the way they are hashed can't change."""

import hashlib
import os
import random
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch.utils.data import TensorDataset

from speed_strategy.data.rows import IndexedDataset

_PROBES = 128
# Every rank checks its dataset as a run starts. This much takes about a second.
_MOST_BYTES_HASHED = 1 << 30


@dataclass(frozen=True, kw_only=True)
class Fingerprint:
    """Identifies a dataset. Its repr is hashed into stored results, so its name and fields can't change.

    Attributes:
        positions: Where the dataset was probed.
        probes: For each of those samples, a hash of each field that is not random.
        layout: The dtypes and shapes of the arrays behind the dataset, if it is made of arrays that aren't too large.
        content: A hash of all of those arrays.
    """

    samples: int
    positions: list[int]
    probes: list[list[str]]
    layout: str | None
    content: str | None

    @classmethod
    def of(cls, dataset: Any) -> "Fingerprint":
        count = len(dataset)
        # Fixed, but with no period that could fall in step with one of the dataset's.
        scattered = {0, count - 1, *(int(step * 0.6180339887498949 % 1 * count) for step in range(_PROBES - 1))}
        positions = list(range(count)) if count <= _PROBES else sorted(scattered)
        with random_state_kept():
            first, second = ([dict(_hashes(dataset[position])) for position in positions] for _ in range(2))
        augmented = {key for a, b in zip(first, second, strict=True) for key in a | b if a.get(key) != b.get(key)}
        probes = [sorted({value for key, value in fields.items() if key not in augmented}) for fields in first]
        layout = _layout(dataset)
        content = hash_arrays(*_arrays(dataset)) if layout else None
        return cls(samples=count, positions=positions, probes=probes, layout=layout, content=content)

    def moved_to(self, ids: np.ndarray) -> "Fingerprint":
        """The fingerprint of the dataset in which each sample's position is its id."""
        return replace(self, positions=ids[self.positions].tolist(), layout=None, content=None)

    def difference(self, dataset: Any) -> str | None:
        """How a dataset of the same length differs. Its samples may be wrapped otherwise, with more or fewer fields."""
        with random_state_kept():
            for position, probe in zip(self.positions, self.probes, strict=True):
                then, now = set(probe), {value for _, value in _hashes(dataset[position])}
                if not (then <= now or now <= then):
                    return f"sample {position} is not the one that was analysed"
        if self.layout and self.layout == _layout(dataset) and self.content != hash_arrays(*_arrays(dataset)):
            return "some of its samples are not those that were analysed"
        return None


def is_made_of_arrays(dataset: Any) -> bool:
    """Reading a sample of such a dataset runs none of the user's code."""
    return bool(_arrays(dataset))


def file_stamp(dataset: Any) -> list[tuple[int, int, int]] | None:
    """The sizes and times of a dataset's files, where they are too large to hash."""
    if type(dataset) is not IndexedDataset or _layout(dataset):
        return None
    files = (os.stat(f"{dataset.prefix}.{end}") for end in ("bin", "idx"))
    # A copy or an archive may set the time of modification, but not the time of change.
    return [(file.st_size, file.st_mtime_ns, file.st_ctime_ns) for file in files]


def hash_arrays(*arrays: np.ndarray | torch.Tensor) -> str:
    return hash_stream(arrays)


def hash_stream(arrays: Iterable[np.ndarray | torch.Tensor]) -> str:
    digest = hashlib.sha256()
    for array in arrays:
        if isinstance(array, torch.Tensor):
            digest.update(array.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data)
        else:
            digest.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    return digest.hexdigest()[:16]


def to_numpy(value: Any) -> np.ndarray:
    """A ragged list comes back as an array of objects, for the caller to refuse in its own words."""
    if isinstance(value, torch.Tensor):
        # NumPy has no bfloat16.
        return (value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True)
    try:
        return np.asarray(value)
    except ValueError:
        return np.fromiter(value, object)


def _hashes(value: Any, key: str = "") -> Iterator[tuple[str, str]]:
    """Each field's place and hash. Equal numbers hash alike in a list, an array or a tensor, at any width."""
    if isinstance(value, Mapping):
        for name, field in value.items():
            yield from _hashes(field, f"{key}/{name}")
    elif isinstance(value, str | bytes):
        text = value.encode(errors="surrogatepass") if isinstance(value, str) else value
        yield key, hash_arrays(np.frombuffer(text, np.uint8))
    elif isinstance(value, list | tuple) and not all(isinstance(item, int | float | np.number) for item in value):
        for index, field in enumerate(value):
            yield from _hashes(field, f"{key}/{index}")
    elif isinstance(value, torch.Tensor) and value.layout != torch.strided:
        yield from _hashes(value.to_dense(), key)
    elif isinstance(value, list | tuple | int | float | torch.Tensor) or hasattr(value, "__array_interface__"):
        array = to_numpy(value)
        if array.dtype.kind in "biuf":
            yield key, hash_arrays(array.astype("<f4" if array.dtype.kind == "f" else "<i8"))


def _arrays(dataset: Any) -> list[Any]:
    # By exact type: a subclass may transform its samples.
    if type(dataset) is IndexedDataset:
        return [dataset.flat, dataset.lengths]
    if type(dataset) is TensorDataset:
        return list(dataset.tensors)
    plain_array = type(dataset) in (np.ndarray, np.memmap) and dataset.dtype.kind in "biuf"
    return [dataset] if plain_array or type(dataset) is torch.Tensor else []


def _layout(dataset: Any) -> str | None:
    arrays = _arrays(dataset)
    if not arrays or any(getattr(array, "is_sparse", False) for array in arrays):
        return None
    if sum(array.nbytes for array in arrays) > _MOST_BYTES_HASHED:
        return None
    return " ".join(f"{str(array.dtype).removeprefix('torch.')}{list(array.shape)}" for array in arrays)


@contextmanager
def random_state_kept() -> Iterator[None]:
    """Reading an augmented sample draws random numbers, which must not change the run that follows."""
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)

"""A 64-bit hash of a whole sample, and which samples have the same one."""

import hashlib
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from speed_strategy.data.fingerprint import to_numpy


def digest_rows(flat: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Rows of token ids, in any integer dtype."""
    ends = np.cumsum(lengths, dtype=np.int64).tolist()
    return _digests(flat[start:end].astype("<i8").data for start, end in zip([0, *ends], ends, strict=False))


def digest_samples(samples: Iterable[Any]) -> np.ndarray:
    return _digests(b"".join(_parts(sample)) for sample in samples)


def first_copies(keys: np.ndarray) -> np.ndarray:
    """For each position, the first that has the same key."""
    order, starts = _runs(keys)
    first = np.empty_like(order)
    first[order] = order[starts]
    return first


def count_earlier(keys: np.ndarray) -> np.ndarray:
    """For each position, how many earlier ones have the same key."""
    order, starts = _runs(keys)
    counts = np.empty_like(order)
    counts[order] = np.subtract(np.arange(len(keys)), starts, out=starts)
    return counts


def _runs(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The stable order of the keys, and for each place in it, the place where its run of equal keys starts."""
    order = np.argsort(keys, kind="stable")
    ascending, starts = keys[order], np.arange(len(keys))
    starts[1:][ascending[1:] == ascending[:-1]] = 0
    return order, np.maximum.accumulate(starts, out=starts)


def _digests(contents: Iterable[Any]) -> np.ndarray:
    return np.frombuffer(b"".join(hashlib.sha256(content).digest()[:8] for content in contents), "<i8")


def _parts(value: Any) -> Iterator[bytes]:
    """Each part starts with its kind and size, so that different samples never give the same bytes."""
    if value is None:
        yield b"none;"
    elif isinstance(value, str | bytes | os.PathLike):
        text = value if isinstance(value, bytes) else str(value).encode(errors="surrogatepass")
        yield b"text %d;%b" % (len(text), text)
    elif isinstance(value, Mapping):
        yield b"dict %d;" % len(value)
        for key in sorted(value, key=str):
            yield from _parts((str(key), value[key]))
    elif isinstance(value, list | tuple) and not all(isinstance(item, int | float | np.number) for item in value):
        yield from _items(value)
    else:
        array = to_numpy(value.to_dense() if isinstance(value, torch.Tensor) else value)
        if array.dtype.kind in "biuf":
            wide = array.astype("<f8" if array.dtype.kind == "f" and array.size else "<i8")
            yield f"{wide.dtype.kind} {wide.shape};".encode() + wide.tobytes()
        elif array.dtype.kind != "O":
            yield from _parts(repr(array.tolist()))
        elif array.ndim:
            yield from _items(array)
        elif isinstance(value, int):
            yield b"long %x;" % value
        else:
            raise ValueError(
                "ExactDuplicate compares numbers, arrays, images and text, but a sample has something of type "
                f"{type(value).__name__}. Convert it in the dataset, or name the other entries as fields."
            )


def _items(values: Any) -> Iterator[bytes]:
    yield b"list %d;" % len(values)
    for value in values:
        yield from _parts(value)

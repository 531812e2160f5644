"""Opens a sharded folder. Each tensor is read when, and as far as, it is needed.

torch's reader isn't used, since it unpickles the index, which can run code.
"""

import bisect
import io
import math
import posixpath
import zipfile
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from speed_strategy.checkpoint.errors import CheckpointError, damaged, parsing
from speed_strategy.checkpoint.location import Location
from speed_strategy.checkpoint.notes import KEY, require_known
from speed_strategy.checkpoint.replacing import INDEX
from speed_strategy.checkpoint.restricted_unpickler import fields, load_pickle, load_torch_file
from speed_strategy.checkpoint.torch_file import FIRST_TENSOR
from speed_strategy.checkpoint.trees import map_tensors
from speed_strategy.zero.offload.placement import as_bytes
from speed_strategy.zero.state_dict.lazy_tensor import LazyTensor, dense_like


class _Place(NamedTuple):
    file: str
    offset: int
    length: int


class _Chunk(NamedTuple):
    start: int
    stop: int
    place: _Place


def open_folder(folder: Location, load: Callable[[Location], Any]) -> dict[str, Any]:
    """The checkpoint, with lazy tensors. `load` reads the skeleton, which holds everything else."""
    if not (folder / INDEX).exists():
        raise CheckpointError(
            f"{folder} is no sharded checkpoint: it has no {INDEX}. If it is a copy, copy hidden files too. "
            "If DeepSpeed wrote it, use `speed import-deepspeed`."
        )
    with parsing(folder / INDEX):
        index = fields(load_pickle(folder / INDEX))
        places = {_key(fields(key)): _place(fields(place)) for key, place in index["storage_data"].items()}
        if (KEY, None) not in places:
            raise CheckpointError(f"{folder} is a distributed checkpoint that speed-strategy didn't write.")
    file = folder / places[KEY, None].file
    with parsing(file):
        require_known(load_torch_file(file), folder)
    _require_files(folder, list(places.values()))
    skeleton = load(file)
    with parsing(folder / INDEX):
        tensors = {}
        for name, like in skeleton["stored"].items():
            chunks = _chunks(name, like, fields(index["state_dict_metadata"][name])["chunks"], places)
            tensors[id(like)] = LazyTensor(like, _Reader(folder, name, like.dtype, chunks))
        return map_tensors(skeleton["checkpoint"], lambda _, tensor: tensors.get(id(tensor), tensor))


def _key(index: dict[str, Any]) -> tuple[str, tuple[int, ...] | None]:
    return index["fqn"], None if index.get("offset") is None else tuple(index["offset"])


def _place(info: dict[str, Any]) -> _Place:
    file = info["relative_path"]
    if posixpath.isabs(file) or ".." in file.replace("\\", "/").split("/"):
        raise ValueError(f"it names {file}, which is outside the folder")
    return _Place(file, info["offset"], info["length"])


def _require_files(folder: Location, places: list[_Place]) -> None:
    subfolders = {posixpath.dirname(place.file) for place in places}
    sizes = {f"{sub}/{name}": size for sub in subfolders for name, size in (folder / sub).sizes().items()}
    for file, offset, length in places:
        if file not in sizes:
            raise CheckpointError(f"{folder / file} is missing. Use another checkpoint or copy.")
        if sizes[file] < offset + length:
            raise damaged(folder / file, f"it has only {sizes[file]:,} bytes")


def _chunks(name: str, like: Tensor, boxes: list[Any], places: dict[Any, _Place]) -> list[_Chunk]:
    chunks = []
    for box in map(fields, boxes):
        start = sum(offset * stride for offset, stride in zip(box["offsets"], like.stride(), strict=True))
        chunks.append(_Chunk(start, start + math.prod(box["sizes"]), places[name, tuple(box["offsets"])]))
    chunks.sort()
    ends = [0, *(chunk.stop for chunk in chunks)]
    if ends != [*(chunk.start for chunk in chunks), like.numel()] or dense_like(like).stride() != like.stride():
        raise ValueError(f"its chunks don't make up {name}")
    return chunks


class _Reader:
    def __init__(self, folder: Location, name: str, dtype: torch.dtype, chunks: list[_Chunk]) -> None:
        self._folder, self._name, self._dtype, self._chunks = folder, name, dtype, chunks

    def __call__(self, start: int, stop: int) -> Tensor:
        values, width = torch.empty(stop - start, dtype=self._dtype, device="cpu"), self._dtype.itemsize
        first = bisect.bisect_right(self._chunks, start, key=lambda chunk: chunk.stop)
        for chunk in self._chunks[first : bisect.bisect_left(self._chunks, stop, key=lambda chunk: chunk.start)]:
            low, high = max(start, chunk.start), min(stop, chunk.stop)
            wanted = memoryview(self._read(chunk))[(low - chunk.start) * width : (high - chunk.start) * width]
            as_bytes(values[low - start : high - start])[:] = wanted
        return values

    def _read(self, chunk: _Chunk) -> bytes:
        """Read the entire chunk, so that zipfile can check its CRC."""
        file = self._folder / chunk.place.file
        with parsing(f"{file}, where it holds {self._name},"):
            data = zipfile.ZipFile(io.BytesIO(file.read(chunk.place.offset, chunk.place.length))).read(FIRST_TENSOR)
            if len(data) != (chunk.stop - chunk.start) * self._dtype.itemsize:
                raise ValueError("a chunk has the wrong length")
        return data

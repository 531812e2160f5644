"""Saves a single file, and opens either kind of checkpoint to resume from."""

import copy
import gc
import pickle
import sys
import warnings
import weakref
import zipfile
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, BinaryIO

import torch
from torch import Tensor

from speed_strategy.checkpoint.errors import CheckpointError, UnsafeCheckpointError, damaged, parsing
from speed_strategy.checkpoint.integrity import WHOLE, Part, require_intact
from speed_strategy.checkpoint.location import Location
from speed_strategy.checkpoint.notes import KEY, notes_in, require_known
from speed_strategy.checkpoint.replacing import replacing
from speed_strategy.checkpoint.restricted_unpickler import load_torch_file
from speed_strategy.checkpoint.sharded.reading import open_folder
from speed_strategy.checkpoint.trees import Path, map_tensors
from speed_strategy.zero.salvage import Damage
from speed_strategy.zero.state_dict.lazy_tensor import LazyTensor, copy_of

_LEGACY_START = pickle.dumps(torch.serialization.MAGIC_NUMBER, protocol=2)


def save_file(checkpoint: dict[str, Any], target: Location) -> None:
    with replacing(target) as sink:
        torch.save(checkpoint, sink)  # type: ignore[arg-type]


def is_weight(within_state_dict: Path) -> bool:
    return len(within_state_dict) == 1 and not str(within_state_dict[0]).endswith("_extra_state")


def _is_trainers_state(path: Path) -> bool:
    if path[0] in ("state_dict", "current_model_state"):
        return is_weight(path[1:])
    return path[0] == "optimizer_states" and path[2:3] == ("state",)


def load(
    source: Location, weights_only: bool | None, stays: Callable[[Path], bool] = _is_trainers_state, part: Part = WHOLE
) -> dict[str, Any]:
    """Open a checkpoint. Tensors whose path `stays` accepts are lazy or mapped, so a rank reads only what it keeps.

    For a single file, this verifies the checksums of `part`. The other ranks must verify the rest, and raise together.
    """
    checkpoint = _open(source, partial(_load_file, weights_only=weights_only, part=part))
    copies: dict[int, Tensor] = {}

    def keep(path: Path, tensor: Tensor) -> Tensor:
        if stays(path):
            return tensor
        return copies[id(tensor)] if id(tensor) in copies else copies.setdefault(id(tensor), copy_of(tensor))

    return map_tensors(checkpoint, keep)


class Unread:
    """Tracks the lazy tensors that `load` returned, so they can be read before a save replaces their folder."""

    def __init__(self) -> None:
        self._tensors: list[weakref.ref[LazyTensor]] = []

    def note(self, checkpoint: dict[str, Any]) -> None:
        def refer(_: Path, tensor: Tensor) -> Tensor:
            if isinstance(tensor, LazyTensor):
                self._tensors.append(weakref.ref(tensor))
            return tensor

        map_tensors(checkpoint, refer)

    def read_those_kept(self) -> None:
        tensors, self._tensors = self._tensors, []
        if any(reference() is not None for reference in tensors):
            gc.collect()
        for reference in tensors:
            if (tensor := reference()) is not None:
                tensor.resolve()


def inspect(source: Location) -> dict[str, Any]:
    """Open a checkpoint without running its code: tensors are `LazyTensor`, and objects of other classes `Opaque`."""
    return _open(source, load_torch_file)


def skipping(state_dict: dict[str, Any], params: Mapping[str, Tensor]) -> dict[str, Any]:
    """A state dict that leaves these parameters as they are, and fails to load wherever the given one does."""
    skipped = copy.copy(state_dict)
    for name, param in params.items():
        if getattr(state_dict.get(name), "shape", None) == param.shape:
            skipped[name] = param
    return skipped


def _open(source: Location, read: Callable[[Location], Any]) -> dict[str, Any]:
    if not source.exists():
        raise FileNotFoundError(f"Checkpoint file not found: {source}")
    checkpoint = open_folder(source, read) if source.is_folder() else read(source)
    if not isinstance(checkpoint, dict):
        raise damaged(source, f"it holds a {type(checkpoint).__name__}")
    if KEY in checkpoint:
        require_known(checkpoint[KEY], source)
    if damage := notes_in(checkpoint, "weights_only"):
        warnings.warn(f"{source} {Damage(**damage)}.", stacklevel=3)
    return checkpoint


def _load_file(source: Location, weights_only: bool | None, part: Part) -> Any:
    require_intact(source, part)
    with parsing(source), source.open() as file:
        # torch can't map its legacy format. On Windows, no later save could replace a mapped file.
        mapped = source.is_local and sys.platform != "win32" and zipfile.is_zipfile(file)
        file.seek(0)
        try:
            return torch.load(source.path if mapped else file, "cpu", weights_only=weights_only, mmap=mapped)
        except (ImportError, AttributeError) as error:
            raise CheckpointError(f"{source} holds an object whose class can't be imported: {error}") from error
        except pickle.UnpicklingError as error:
            if "GLOBAL" in str(error):
                cause = "holds objects that could run code when loaded"
            elif "zipfile format" in str(error) and _is_legacy(file):
                cause = "is in torch's legacy format, which this torch loads only with weights_only=False"
            else:
                raise
            raise UnsafeCheckpointError(f"{source} {cause}. {error}") from None


def _is_legacy(file: BinaryIO) -> bool:
    """Recent versions of torch give any file that is no zip archive the same error, even a damaged one."""
    file.seek(0)
    return file.read(len(_LEGACY_START)) == _LEGACY_START

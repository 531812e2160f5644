"""Splits rank 0's checkpoint into named tensors and a skeleton, which is everything else."""

import io
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from speed_strategy.checkpoint.notes import FORMAT, KEY, notes_in
from speed_strategy.checkpoint.trees import Path, map_tensors
from speed_strategy.zero.state_dict.lazy_tensor import LazyTensor, dense_like, flat
from speed_strategy.zero.state_dict.sharded import Piece, ShardedStateDict, memory_of


class TensorSpec(NamedTuple):
    """A stored tensor, without its values."""

    name: str
    shape: torch.Size
    strides: tuple[int, ...]
    dtype: torch.dtype


@dataclass
class SaveLayout:
    """What a sharded folder will hold, and who writes each tensor."""

    skeleton: bytes = b""
    # The sharded tensors, by label, and the tensors that rank 0 writes alone.
    sharded: dict[str, TensorSpec] = field(default_factory=dict)
    unsharded: dict[TensorSpec, Piece] = field(default_factory=dict)
    # Every name, those of tied weights too.
    specs: dict[str, TensorSpec] = field(default_factory=dict)
    paths: dict[str, Path] = field(default_factory=dict)


def layout_of(checkpoint: dict[str, Any], shards: ShardedStateDict) -> SaveLayout:
    layout, names = SaveLayout(), notes_in(checkpoint, "parameters") or []
    seen: dict[Any, tuple[TensorSpec, Tensor]] = {}

    def take(path: Path, tensor: Tensor) -> Tensor:
        label = shards.label_of(tensor)
        if label is None and isinstance(tensor, LazyTensor):
            tensor = tensor.resolve()
        if label is None and not _is_plain(tensor):
            return tensor
        path = _by_name(path, names)
        name = ".".join(map(str, path))
        while name in layout.specs or name == KEY:
            name += "'"
        identity = label or memory_of(tensor)
        if identity not in seen:
            like = dense_like(tensor)
            seen[identity] = (spec := TensorSpec(name, like.shape, like.stride(), like.dtype)), like
            if label is None:
                layout.unsharded[spec] = Piece(0, [flat(tensor)])
            else:
                layout.sharded[label] = spec
        layout.specs[name], like = seen[identity]
        layout.paths[name] = tuple(step if path[0] == "optimizer_states" else str(step) for step in path)
        return like

    tree, skeleton = map_tensors(checkpoint, take), io.BytesIO()
    stored = {spec.name: like for spec, like in seen.values()}
    torch.save({"format": FORMAT, "checkpoint": tree, "stored": stored}, skeleton)
    layout.skeleton = skeleton.getvalue()
    return layout


def _is_plain(tensor: Tensor) -> bool:
    """Whether it is stored in chunks. Sparse, quantised, empty and other special tensors stay in the skeleton."""
    special = tensor.is_meta or tensor.is_quantized or tensor.is_nested or tensor.is_conj() or tensor.is_neg()
    plain = type(tensor) is Tensor and tensor.layout == torch.strided and not special and not tensor.requires_grad
    return plain and tensor.numel() > 0


def _by_name(path: Path, names: list[list[str]]) -> Path:
    """In a path into an optimizer's state, replace the parameter's number by its name."""
    match path:
        case ("optimizer_states", int(optimizer), "state", int(number), *rest) if optimizer < len(names):
            if number < len(names[optimizer]):
                return "optimizer_states", optimizer, "state", names[optimizer][number], *rest
    return path

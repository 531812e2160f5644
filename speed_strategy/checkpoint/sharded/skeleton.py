"""Parts the first rank's checkpoint into named tensors and a skeleton of all the rest."""

import io
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from speed_strategy.checkpoint.trees import Path, map_tensors
from speed_strategy.checkpoint.versions import FORMAT, KEY, notes_in
from speed_strategy.zero.state_dict.lazy_tensor import LazyTensor, dense_like, flat
from speed_strategy.zero.state_dict.sharded import Piece, ShardedStateDict, memory_of


class Form(NamedTuple):
    """A stored tensor, without its values."""

    name: str
    shape: torch.Size
    strides: tuple[int, ...]
    dtype: torch.dtype


@dataclass
class Outline:
    skeleton: bytes = b""
    # Tensors that the ranks hold in pieces, by label, and those that the first rank writes alone.
    shared: dict[str, Form] = field(default_factory=dict)
    own: dict[Form, Piece] = field(default_factory=dict)
    # Every name, those of tied weights too.
    forms: dict[str, Form] = field(default_factory=dict)
    paths: dict[str, Path] = field(default_factory=dict)


def outline_of(checkpoint: dict[str, Any], shards: ShardedStateDict) -> Outline:
    outline, names = Outline(), notes_in(checkpoint, "parameters") or []
    seen: dict[Any, tuple[Form, Tensor]] = {}

    def take(path: Path, tensor: Tensor) -> Tensor:
        label = shards.label_of(tensor)
        if label is None and isinstance(tensor, LazyTensor):
            tensor = tensor.resolve()
        if label is None and not _is_plain(tensor):
            return tensor
        path = _by_name(path, names)
        name = ".".join(map(str, path))
        while name in outline.forms or name == KEY:
            name += "'"
        identity = label or memory_of(tensor)
        if identity not in seen:
            like = dense_like(tensor)
            seen[identity] = (form := Form(name, like.shape, like.stride(), like.dtype)), like
            if label is None:
                outline.own[form] = Piece(0, [flat(tensor)])
            else:
                outline.shared[label] = form
        outline.forms[name], like = seen[identity]
        outline.paths[name] = tuple(step if path[0] == "optimizer_states" else str(step) for step in path)
        return like

    tree, skeleton = map_tensors(checkpoint, take), io.BytesIO()
    stored = {form.name: like for form, like in seen.values()}
    torch.save({"format": FORMAT, "checkpoint": tree, "stored": stored}, skeleton)
    outline.skeleton = skeleton.getvalue()
    return outline


def _is_plain(tensor: Tensor) -> bool:
    """The rest, such as sparse, quantised and empty tensors, torch.save stores in the skeleton."""
    special = tensor.is_meta or tensor.is_quantized or tensor.is_nested or tensor.is_conj() or tensor.is_neg()
    plain = type(tensor) is Tensor and tensor.layout == torch.strided and not special and not tensor.requires_grad
    return plain and tensor.numel() > 0


def _by_name(path: Path, names: list[list[str]]) -> Path:
    """An optimizer's state dict numbers its parameters."""
    match path:
        case ("optimizer_states", int(optimizer), "state", int(number), *rest) if optimizer < len(names):
            if number < len(names[optimizer]):
                return "optimizer_states", optimizer, "state", names[optimizer][number], *rest
    return path

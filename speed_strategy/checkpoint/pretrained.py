"""Loads a pretrained model's files into a module, one weight at a time. It works without transformers."""

import json
import os
import re
import sys
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from packaging.version import Version
from torch import Tensor, nn

from speed_strategy._transformers_compat import optional_weights
from speed_strategy.checkpoint.safetensors_file import read_safetensors
from speed_strategy.zero.params.init import allocate
from speed_strategy.zero.state_dict.lazy_tensor import blocks, copy_of


@torch.no_grad()
def load_safetensors(module: nn.Module, path: str | os.PathLike, *, strict: bool = True) -> None:
    """Load a `.safetensors` file, or a folder as `save_pretrained` writes it, with about a weight in memory at a time.

    The module may be on the meta device. Tied weights need be in the files under only one of their names. For a
    transformers model, tensors are renamed, fused and split as by `from_pretrained`. Tensors that the module has no
    place for are ignored.

    Args:
        strict: Whether a weight that the files lack is an error. Otherwise it stays as it is.
    """
    path = Path(path)
    stored = _read(path) if path.is_file() else read_folder(lambda name: path / name)
    if stored is None:
        raise FileNotFoundError(
            f"{path} is neither a safetensors file nor a folder with a model.safetensors or its index."
        )
    targets = {name: t for name, t in module.state_dict(keep_vars=True).items() if isinstance(t, Tensor)}
    weights, unused = _by_name(module, targets, stored)
    if scales := [key for key in unused if ".weight_scale" in key]:
        raise ValueError(f"{path} is quantized, and the module has no place for {scales[0]}. Use from_pretrained.")
    sources = _sources(targets, weights, path)
    optional = optional_weights(module)
    missing = [
        name for name, t in targets.items() if t not in sources and not any(re.search(p, name) for p in optional)
    ]
    if strict and missing:
        others = f", and has {unused[0]}, which the module lacks" if unused else ""
        raise ValueError(
            f"{path} lacks {missing[0]} and {len(missing) - 1} more{others}. "
            "Build the module with the class and configuration that the files were saved from."
        )

    places: dict[Tensor, tuple[nn.Module, str]] = {
        param: (m, name) for m in module.modules() for name, param in m.named_parameters(recurse=False)
    }
    for tensor, source in sources.items():
        if tensor.is_meta:
            allocate(tensor)
            if tensor in places:
                # In configure_model at stage 3, this moves it out of memory.
                owner, name = places[tensor]
                owner.register_parameter(name, tensor)  # type: ignore[arg-type]
        tensor.copy_(copy_of(weights[source]))


def read_folder(find: Callable[[str], Path | None]) -> dict[str, Tensor] | None:
    """A pretrained model's tensors, which are read when used. `find` gives the path of a file of that model."""

    def own(name: str) -> Path | None:
        """The model's files choose some of the names, and must not reach others."""
        if Path(name).anchor or ".." in Path(name).parts:
            raise ValueError(f"The model's files name {name}, which is outside its folder.")
        return file if (file := find(name)) and file.is_file() else None

    def read(name: str) -> dict[str, Tensor]:
        if (file := own(name)) is None:
            raise FileNotFoundError(f"The model's files name {name}, which is missing.")
        return _read(file)

    named = json.loads(config.read_bytes()).get("transformers_weights") if (config := own("config.json")) else None
    for name in [named.removesuffix(".index.json")] if named else ["model.safetensors", "pytorch_model.bin"]:
        if own(name):
            return read(name)
        if index := own(f"{name}.index.json"):
            shards = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
            return {key: tensor for shard in shards for key, tensor in read(shard).items()}
    return None


def as_slices(tensors: dict[str, Tensor]) -> dict[str, Any]:
    """A `state_dict` for `from_pretrained` that keeps nothing that has been read from it in memory."""
    return {key: _Slice(tensor) for key, tensor in tensors.items()}


class _Slice:
    """transformers reads it as it does a slice of a safetensors file."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor, self.dtype, self.shape = tensor, tensor.dtype, tensor.shape

    def __getitem__(self, index: Any) -> Tensor:
        return copy_of(self._tensor)[index]

    def is_floating_point(self) -> bool:
        return self.dtype.is_floating_point


def _read(file: Path) -> dict[str, Tensor]:
    if file.suffix == ".bin":
        return torch.load(file, "cpu", weights_only=True, mmap=zipfile.is_zipfile(file))
    return read_safetensors(file)


def _by_name(module: Any, targets: dict[str, Tensor], stored: dict[str, Tensor]) -> tuple[dict[str, Tensor], list[str]]:
    """The stored tensors under the module's names, and the keys that it has no place for."""
    if (
        (transformers := sys.modules.get("transformers"))
        and Version(transformers.__version__) >= Version("5.10")
        and isinstance(module, transformers.PreTrainedModel)
    ):
        from speed_strategy.checkpoint.weight_conversion import to_model_names

        return to_model_names(module, stored)
    prefix = f"{getattr(module, 'base_model_prefix', '')}."
    # The last of a name's keys wins.
    keys = {n: key for n in targets for key in (prefix + n, n.removeprefix(prefix), n) if key in stored}
    return {name: stored[key] for name, key in keys.items()}, sorted(stored.keys() - keys.values())


def _sources(targets: dict[str, Tensor], weights: dict[str, Tensor], path: Path) -> dict[Tensor, str]:
    """For each of the module's tensors, the weight that fills it."""
    sources: dict[Tensor, str] = {}
    for name, weight in weights.items():
        if (tensor := targets.get(name)) is None:
            continue
        if weight.shape != tensor.shape:
            raise ValueError(f"{name} has shape {tuple(tensor.shape)}, but {tuple(weight.shape)} in {path}.")
        first = sources.setdefault(tensor, name)
        if first != name and not all(map(torch.equal, blocks(weights[first]), blocks(weight))):
            raise ValueError(
                f"{first} and {name} are tied in the module, but differ in {path}. "
                "Build it untied, as with tie_word_embeddings=False."
            )
    return sources

"""transformers' conversions between a model's weights and its files' tensors, put off until a tensor is read.

Most only rename. Others fuse or split, as for experts, and need all the tensors of one group in memory.

MERGED: `load_safetensors`.
"""

import json
import os
import re
import sys
import zipfile
from collections import defaultdict
from collections.abc import Callable, Mapping
from copy import deepcopy
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import torch
from packaging.version import Version
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
    revert_weight_conversion,
)

from speed_strategy.checkpoint.safetensors_file import read_safetensors
from speed_strategy.zero.params.init import allocate
from speed_strategy.zero.state_dict.lazy_tensor import LazyTensor, blocks, copy_of, dense_like

Convert = Callable[[dict[str, Tensor]], dict[str, Tensor]]


def to_model_names(model: Any, stored: Mapping[str, Tensor]) -> tuple[dict[str, Tensor], list[str]]:
    """The weights that `from_pretrained` makes of these tensors, and the keys that it has no place for.

    As there, the model remembers the conversions that applied, and is saved through their reverse.
    """
    transforms, places, prefix = get_model_conversion_mapping(model), model.state_dict(), model.base_model_prefix
    renamings = [transform for transform in transforms if isinstance(transform, WeightRenaming)]
    converters = [transform for transform in transforms if isinstance(transform, WeightConverter)]
    by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
    weights: dict[str, Tensor] = {}
    patterns: dict[str, str] = {}
    groups: dict[str, dict[str, Tensor]] = defaultdict(dict)
    unused = []
    for key in sorted(stored, key=dot_natural_key):
        name, pattern = rename_source_key(key, renamings, converters, prefix, places)
        if name not in places and key in places:
            name, pattern = key, None
        if name not in places:
            unused.append(key)
        elif pattern is None:
            weights.setdefault(name, stored[key])
        else:
            groups[name][key], patterns[key] = stored[key], pattern

    def convert(name: str, group: dict[str, Tensor]) -> dict[str, Tensor]:
        converter = deepcopy(by_pattern[patterns[next(iter(group))]])
        for key in list(group):
            converter.add_tensor(name, key, patterns[key], group.pop(key))  # type: ignore[arg-type]
        try:
            made: dict[str, Any] = converter.convert(name, model=model, config=model.config)
        except RuntimeError as error:
            raise ValueError(f"The tensors that make up {name} don't fit each other: {error}") from error
        return {name: value[0] if isinstance(value, list) else value for name, value in made.items()}

    model._weight_conversions = [transform for transform in transforms if transform.was_used()]
    return weights | _when_read([(partial(convert, name), group) for name, group in groups.items()]), unused


def to_file_names(model: PreTrainedModel, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The tensors that `save_pretrained` makes of these weights."""
    transforms = getattr(model, "_weight_conversions", None)
    transforms = get_model_conversion_mapping(model) if transforms is None else transforms
    converters: list[Any] = [each.reverse_transform() for each in transforms[::-1] if isinstance(each, WeightConverter)]
    groups: dict[str | None, dict[str, Tensor]] = defaultdict(dict)
    for name, weight in weights.items():
        key, pattern = rename_source_key(name, [], converters)
        groups[None if pattern is None else key][name] = weight
    revert = partial(revert_weight_conversion, model)
    return revert(groups.pop(None, {})) | _when_read([(revert, group) for group in groups.values()])


def _when_read(groups: list[tuple[Convert, dict[str, Tensor]]]) -> dict[str, Tensor]:
    """A conversion on the meta device tells the names and shapes."""

    @lru_cache(maxsize=1)  # A group's tensors are read one after another, and in several blocks.
    def converted(index: int) -> dict[str, Tensor]:
        converted.cache_clear()
        convert, group = groups[index]
        return {key: made.contiguous() for key, made in convert({k: copy_of(t) for k, t in group.items()}).items()}

    def read(index: int, key: str, start: int, stop: int) -> Tensor:
        return converted(index)[key].view(-1)[start:stop]

    return {
        key: LazyTensor(like.new_empty(like.shape), partial(read, index, key))
        for index, (convert, group) in enumerate(groups)
        for key, like in convert({name: dense_like(tensor) for name, tensor in group.items()}).items()
    }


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
    optional = getattr(module, "_keys_to_ignore_on_load_missing", None) or ()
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
        from speed_strategy.checkpoint.pretrained import to_model_names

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

"""Finds the tokens in a batch, be it a tensor, a tuple, a list, a dict or a dataclass, or a nest of them."""

import copy
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from dataclasses import fields, is_dataclass
from typing import Any

import torch

Key = str | int | None


def entries(batch: Any, key: Key = None) -> Iterator[tuple[Key, Any]]:
    """Each leaf, with its key or position in the container that holds it."""
    if isinstance(batch, Mapping):
        for name, value in batch.items():
            yield from entries(value, name)
    elif is_dataclass(batch):
        for field in fields(batch):
            yield from entries(getattr(batch, field.name), field.name)
    elif _is_nest(batch):
        for index, value in enumerate(batch):
            yield from entries(value, _key_of(batch, index))
    else:
        yield key, batch


def map_entries(batch: Any, function: Callable[[Key, Any], Any], key: Key = None) -> Any:
    """A batch of the same types, with `function` applied to each of its `entries`."""
    if isinstance(batch, Mapping):
        mapped = {name: map_entries(value, function, name) for name, value in batch.items()}
        if not isinstance(batch, MutableMapping):
            return mapped
        # A copy keeps what the constructor wouldn't, such as a tokenizer's encodings.
        batch = copy.copy(batch)
        for name, value in mapped.items():
            batch[name] = value
        return batch
    if is_dataclass(batch):
        batch = copy.copy(batch)
        for field in fields(batch):
            # The class may be frozen.
            object.__setattr__(batch, field.name, map_entries(getattr(batch, field.name), function, field.name))
        return batch
    if not _is_nest(batch):
        return function(key, batch)
    items = [map_entries(value, function, _key_of(batch, index)) for index, value in enumerate(batch)]
    return type(batch)(*items) if hasattr(batch, "_fields") else type(batch)(items)


def _key_of(batch: Any, index: int) -> Key:
    return batch._fields[index] if hasattr(batch, "_fields") else index


def _is_nest(value: Any) -> bool:
    """A list of strings or numbers is one entry, with an item for each sample."""
    return isinstance(value, list | tuple) and any(
        isinstance(item, torch.Tensor | Mapping) or is_dataclass(item) or _is_nest(item) for item in value
    )


def sequences(batch: Any, key: Key = "input_ids") -> torch.Tensor | None:
    """The tensor that gives the batch its rows and length: the one under `key`, else the first that has both."""
    found = [(name, value) for name, value in entries(batch) if isinstance(value, torch.Tensor) and value.ndim > 1]
    return next((value for name, value in found if name == key), found[0][1] if found else None)


def padding_mask(batch: Any, of: torch.Tensor) -> torch.Tensor | None:
    """Which positions hold real tokens, if the batch says."""
    masks = (value for key, value in entries(batch) if key == "attention_mask" and isinstance(value, torch.Tensor))
    return next((mask != 0 for mask in masks if mask.shape == of.shape[:2]), None)


def count_tokens(batch: Any, key: Key = "input_ids") -> int:
    """The positions that `attention_mask` marks, or all of them if there is none."""
    if (tokens := sequences(batch, key)) is None:
        return 0
    mask = padding_mask(batch, tokens)
    return tokens.shape[0] * tokens.shape[1] if mask is None else int(mask.sum())

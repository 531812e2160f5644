"""Walks the containers of a checkpoint."""

import copy
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

from torch import Tensor

Path = tuple[Any, ...]


def map_tensors(tree: Any, change: Callable[[Path, Tensor], Any], path: Path = ()) -> Any:
    """Copy the dicts, lists and tuples, with `change` applied to each tensor. Other objects aren't looked into."""
    if isinstance(tree, Tensor):
        return change(path, tree)
    if type(tree) in (dict, OrderedDict):
        mapped = copy.copy(tree)  # A state dict has attributes.
        mapped.update({key: map_tensors(value, change, (*path, key)) for key, value in tree.items()})
        return mapped
    if type(tree) in (list, tuple):
        if not any(isinstance(item, Tensor | dict | list | tuple) for item in tree):
            return tree
        return type(tree)(map_tensors(item, change, (*path, index)) for index, item in enumerate(tree))
    return tree

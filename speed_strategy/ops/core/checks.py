"""Checks of the public functions' arguments. A kernel trusts the shapes that it is given."""

import inspect
from collections.abc import Sequence

import torch
from torch import Tensor, nn


def check_tensors(function: str, **tensors: Tensor | None) -> None:
    """All are floating-point, dense and on the first one's device."""
    first = None
    for name, tensor in tensors.items():
        if tensor is None and first is not None:
            continue
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{function} needs a tensor as {name}, but got {type(tensor).__name__}.")
        if not tensor.dtype.is_floating_point:
            raise TypeError(f"{function} needs a floating-point {name}, but it is {tensor.dtype}. Cast it first.")
        if tensor.layout != torch.strided or tensor.is_nested:
            raise TypeError(f"{function} needs a dense {name}, but it is sparse or nested. Convert it first.")
        if first is None:
            first, device = name, tensor.device
        elif tensor.device != device:
            raise ValueError(
                f"{function} got {first} on {device} but {name} on {tensor.device}. Move them to one device."
            )


def check_shape(function: str, name: str, tensor: Tensor | None, shape: Sequence[int], meaning: str) -> None:
    if tensor is not None and tensor.shape != shape:
        raise ValueError(f"{function} needs {name} of shape {list(shape)}, {meaning}, but got {list(tensor.shape)}.")


def check_last_dimension(function: str, input: Tensor, **vectors: Tensor | None) -> None:
    """Each of `vectors` has one value for each place in the last dimension of `input`."""
    shape = input.shape
    if not shape:
        raise ValueError(f"{function} works along the last dimension, but input has none. Add one with unsqueeze.")
    for name, vector in vectors.items():
        if vector is not None:
            check_shape(function, name, vector, (shape[-1],), "the last dimension of input")


def takes_arguments(module: nn.Module, count: int) -> bool:
    """Whether its forward can be called with so many, by position."""
    try:
        inspect.signature(type(module).forward).bind(module, *[None] * count)
    except (TypeError, ValueError):
        return False
    return True

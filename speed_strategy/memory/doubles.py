"""Doubles, or stand-ins, for a model's tensors and optimizers, so that an estimate leaves the originals alone."""

import copy
import random
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

_RANDOM_STREAMS = (random.Random, numpy.random.Generator, numpy.random.RandomState)


@contextmanager
def doubled(model: nn.Module, double: Callable[[Tensor], Tensor]) -> Iterator[dict[Tensor, Tensor]]:
    """Give the modules a double of each parameter and buffer. Attributes that they get meanwhile are dropped.

    A sparse or quantised tensor is its own double.
    """
    doubles: dict[Tensor, Tensor] = {b: double(b) if _is_dense(b) else b for b in model.buffers()}
    doubles |= {p: nn.Parameter(double(p), p.requires_grad) if _is_dense(p) else p for p in model.parameters()}
    originals = [(module, vars(module)) for module in model.modules()]
    # Code that keeps a parameter somewhere else would give it a gradient.
    grads = {param: param.grad for param in model.parameters()}
    try:
        for module, own in originals:
            copies = {name: _copy(value) for name, value in own.items()}
            for kind in ("_parameters", "_buffers"):
                copies[kind] = {name: doubles.get(tensor) for name, tensor in own[kind].items()}
            object.__setattr__(module, "__dict__", copies)
        yield doubles
    finally:
        for module, own in originals:
            object.__setattr__(module, "__dict__", own)
        for param, grad in grads.items():
            param.grad = grad


def size_of(tensor: Tensor) -> int:
    """In bytes. A sparse tensor's indices are left out."""
    if tensor.layout != torch.strided:
        tensor = tensor._values() if tensor.is_sparse else tensor.values()
    return tensor.nbytes


def _is_dense(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_quantized


def _copy(value: Any) -> Any:
    if type(value) in _RANDOM_STREAMS:
        return copy.deepcopy(value)
    return copy.copy(value) if isinstance(value, list | dict | set | deque) else value


def double_of(optimizer: Optimizer, doubles: Mapping[Tensor, Tensor]) -> Optimizer:
    """The same optimizer, for the doubles and without state."""
    twin = object.__new__(type(optimizer))
    groups = [group | {"params": [doubles.get(p, p) for p in group["params"]]} for group in optimizer.param_groups]
    vars(twin).update(vars(optimizer), param_groups=groups, state=defaultdict(dict))
    return twin

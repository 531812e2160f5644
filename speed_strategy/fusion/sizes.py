"""The sizes below which a fused op's Python call costs more than its kernel saves."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from speed_strategy.fusion.patch import is_plain

# In elements. Without backward to win it back, as when generating a token at a time.
WITHOUT_GRAD = 2**14
# Against one of torch's own kernels, with no other pass saved.
AGAINST_ONE_KERNEL = 2**19

_as_on_gpu = ContextVar("as_on_gpu", default=False)


def pays(tensor: Tensor) -> bool:
    return torch.is_grad_enabled() or tensor.numel() >= WITHOUT_GRAD


def pays_against_one_kernel(tensor: Tensor) -> bool:
    return tensor.numel() >= AGAINST_ONE_KERNEL


def pays_in_memory(tensor: Tensor) -> bool:
    """Whether to write a tensor again in backward rather than save it. On a CPU, time is scarcer than memory."""
    return (tensor.is_cuda or _as_on_gpu.get()) and tensor.numel() > 0


@contextmanager
def as_on_gpu() -> Iterator[None]:
    """For a memory estimate, whose tensors are on the CPU."""
    token = _as_on_gpu.set(True)
    try:
        yield
    finally:
        _as_on_gpu.reset(token)


def alike(first: Any, second: Any) -> bool:
    """Whether an op can take these two, and is worth calling."""
    plain = is_plain(first) and is_plain(second)
    return plain and pays(first) and first.shape == second.shape and first.device == second.device

"""Describes a block's call apart from its tensors' values, and checks that a graph can replace it."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from speed_strategy._compat import current_graph_task_id, len_torch_dispatch_stack
from speed_strategy.ops.core.library import has_saved_tensor_hooks
from speed_strategy.zero.params.split_parameter import is_transformed

_CONSTANTS = frozenset({type(None), bool, int, float, str, torch.dtype, torch.device})


class NotCapturable(Exception):
    """A graph can't stand in for this call. The message completes "it runs eagerly, because ..."."""


def require_ordinary_modes() -> None:
    if is_transformed() or len_torch_dispatch_stack() or torch.is_anomaly_enabled():
        raise NotCapturable("a tracer, a dispatch mode or anomaly detection is watching its ops")
    if current_graph_task_id() != -1 or has_saved_tensor_hooks():
        raise NotCapturable("it is checkpointed, or its saved tensors have hooks")
    if torch.cuda.is_current_stream_capturing():
        raise NotCapturable("it is called within another CUDA graph")


@contextmanager
def without_finalizers() -> Iterator[None]:
    """Pause the garbage collector. Finalizers are no part of a block, and a CUDA call in one can break a capture."""
    collects = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if collects:
            gc.enable()


def signature(value: Any, tensors: dict[int, Tensor]) -> tuple:
    """Equal for arguments that differ only in their tensors' values. Adds each tensor to `tensors`, by its id."""
    kind = type(value)
    if kind is Tensor or kind is torch.nn.Parameter:
        if not value.is_cuda or value.layout is not torch.strided or value.is_nested:
            raise NotCapturable("it is given a tensor that is sparse, nested or not on the GPU")
        tensors[id(value)] = value
        return list(tensors).index(id(value)), value.shape, value.stride(), value.dtype, value.requires_grad
    if kind in _CONSTANTS:
        return kind, value
    if kind is tuple or kind is list:
        return kind, *[signature(item, tensors) for item in value]
    if kind is dict:
        return kind, *value, *[signature(item, tensors) for item in value.values()]
    remedy = ": set use_cache=False in the model's config" if kind.__name__.endswith("Cache") else ""
    raise NotCapturable(f"it is given a {kind.__name__}{remedy}")


def output_tensors(leaves: list[Any]) -> Iterator[Tensor]:
    for leaf in leaves:
        if type(leaf) is Tensor and leaf.is_cuda and leaf.layout is torch.strided:
            yield leaf
        elif type(leaf) not in _CONSTANTS:
            raise NotCapturable(f"it returns a {type(leaf).__name__} that is no ordinary tensor on the GPU")

"""Says which calls of a block a graph can replace, and which of its calls into libraries a replay may leave out."""

import gc
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from speed_strategy._compat import current_graph_task_id, len_torch_dispatch_stack
from speed_strategy.ops.core.library import has_saved_tensor_hooks
from speed_strategy.zero.params.split_parameter import is_transformed

_CONSTANTS = frozenset({type(None), bool, int, float, str, torch.dtype, torch.device})
_LIBRARIES = {"torch", "speed_strategy", "numpy", *sys.stdlib_module_names}
# What these give follows from their arguments, from what a snapshot watches, or from the machine. Any other function
# may read or change state of its own. A name also stands for all the names under it.
_REPEATABLE = (
    # The standard library
    r"_?(abc|bisect|collections|collections_abc|contextvars|functools|heapq|operator|typing|warnings|weakref)",
    r"builtins\.(?!input|open)\w+",
    r"_sre|_weakrefset|cmath|contextlib|copy|dataclasses|enum|fractions|importlib|inspect|itertools|math|numbers",
    r"re|types|os\.(getenv|__getitem__)|sys\.(_getframe|exc_info|intern)",
    # NumPy's arithmetic
    r"numpy\.(\w+|_?core\.(fromnumeric|function_base|getlimits|multiarray|numeric)\.\w+)$",
    # torch's ops, and the modes that they run in
    r"torch\.\w+$",
    r"torch\._C\.(_fft|_linalg|_nn|_special|_VariableFunctions\w*|TensorBase|_get_tracing_state|_log_api_usage_once)",
    r"torch\.(_compile|_dynamo|_jit_internal|_library|_ops|_tensor|_VF|amp\.autocast_mode|autograd|compiler)",
    r"torch\.(distributions|functional|fx|jit|library|nn|onnx|overrides|Size|storage|Tensor|torch_version)",
    r"torch\.utils\.(_contextlib|_pytree|checkpoint|weak)",
    r"torch\.cuda\.(amp\.autocast_mode|current_device|device_count|get_device_\w+|is_available|is_bf16_supported)",
    r"torch\.cuda\.(current_stream|graphs\.is_current_stream_capturing|nvtx)|torch\._C\._cuda_getCurrentRawStream",
    r"torch\.distributed\.(is_available|distributed_c10d\.(get_rank|get_world_size|is_initialized))",
    # Packing reads the batch in hand.
    r"speed_strategy(?!\.data\.packing)",
)
_REPEATABLE_NAME = re.compile(rf"({'|'.join(_REPEATABLE)})(\.|$)")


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


def is_library(module_name: str | None) -> bool:
    """Such code is judged by the name that the model calls it by, and not by what it reads."""
    return (module_name or "").partition(".")[0] in _LIBRARIES


def is_repeatable(name: str) -> bool:
    return _REPEATABLE_NAME.match(name) is not None


def compiled_name(function: Any) -> str:
    """A method is named for the class that defines it."""
    # Some extensions give the module itself.
    if module := getattr(function.__module__, "__name__", function.__module__):
        return f"{module}.{function.__name__}"
    owner = function.__self__
    kinds = (*(owner.__mro__ if isinstance(owner, type) else ()), *type(owner).__mro__)
    # A static method has no owner.
    kind = next((each for each in kinds if function.__name__ in vars(each)), type(owner))
    return f"{kind.__module__}.{kind.__name__}.{function.__name__}"

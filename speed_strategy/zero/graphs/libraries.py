"""Lists the calls into torch, NumPy and the standard library that a replay may safely leave out."""

import re
import sys
from typing import Any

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
    r"speed_strategy",
)
_REPEATABLE_NAME = re.compile(rf"({'|'.join(_REPEATABLE)})(\.|$)")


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

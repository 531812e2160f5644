"""What autocast does to the operands of a matrix product."""

import contextlib
from types import BuiltinFunctionType

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import handle_torch_function, has_torch_function_unary

from speed_strategy.ops.core.pages import cast_copy


def autocast_dtype(device: torch.device) -> torch.dtype | None:
    """None where autocast is off."""
    kind = device.type
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None


def without_autocast(device: torch.device) -> contextlib.AbstractContextManager:
    """A context in which torch's ops on this device keep the dtypes that they are given."""
    if torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type):
        return torch.autocast(device.type, enabled=False)
    return contextlib.nullcontext()


def is_linear_layer(module: nn.Module) -> bool:
    """Whether this is torch's linear layer, or the transposed one that transformers uses for GPT-2, unpatched."""
    kind = type(module)
    if kind is not nn.Linear and not (kind.__name__ == "Conv1D" and kind.__module__.startswith("transformers.")):
        return False
    is_own = getattr(kind.forward, "__globals__", {}).get("__name__") == kind.__module__
    return is_own and type(F.linear) is BuiltinFunctionType


def is_torchs_linear(module: nn.Module) -> bool:
    return type(module) is nn.Linear and is_linear_layer(module)


def operand(tensor: Tensor) -> Tensor:
    """The tensor as `F.linear` would work with it, to be read only. A weight that is held in 16 bits stays so."""
    if has_torch_function_unary(tensor):
        return handle_torch_function(operand, (tensor,), tensor)
    dtype = autocast_dtype(tensor.device)
    return tensor if dtype is None or dtype == tensor.dtype else tensor.to(dtype)


def operand_copy(tensor: Tensor) -> Tensor:
    """A differentiable copy in the dtype that `F.linear` would work in. A weight that is held in 16 bits stays so."""
    if has_torch_function_unary(tensor):
        return handle_torch_function(operand_copy, (tensor,), tensor)
    return cast_copy(tensor, autocast_dtype(tensor.device) or tensor.dtype)

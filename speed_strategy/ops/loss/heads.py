"""What the ops with a linear head share: the checks and casts of its arguments, and the handing over of gradients."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import has_torch_function_unary

from speed_strategy._compat import get_current_graph_task_keep_graph
from speed_strategy.ops.core.autocast import operand
from speed_strategy.ops.core.pages import cast_copy


def head_operands(
    input: Tensor, weight: Tensor | None, bias: Tensor | None, prefix: str = ""
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """The checked arguments as `F.linear` would work with them. Without a weight, `input` holds the logits."""
    if not input.is_floating_point():
        raise TypeError(f"{prefix}input is {input.dtype}. Pass a floating-point tensor.")
    if input.dim() == 0 or (weight is None and input.shape[-1] == 0):
        raise ValueError(f"{prefix}input has shape {tuple(input.shape)}. Give it a last dimension that isn't empty.")
    if weight is None:
        if bias is not None:
            raise ValueError(f"{prefix}bias was given without {prefix}weight. Add it to the logits instead.")
        return input, None, None
    check_head(input, weight, bias, prefix)
    dtype = logits_dtype(input, weight, bias)

    def cast(tensor: Tensor) -> Tensor:
        # A weight that is sharded, or held in 16 bits, answers `operand` itself.
        return operand(tensor) if dtype != torch.float64 and has_torch_function_unary(tensor) else tensor.to(dtype)

    return cast(input), cast(weight), None if bias is None else cast(bias)


def count_classes(input: Tensor, weight: Tensor | None) -> int:
    return input.shape[-1] if weight is None else weight.shape[0]


def reference_logits(input: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    return input if weight is None else F.linear(input, weight, bias)


def empty_gradients(head: Sequence[Any], wanted: Sequence[bool], dtype: torch.dtype) -> tuple[Tensor, ...]:
    """For input, weight and bias. Those that aren't wanted have no elements."""
    return tuple(head[0].new_empty(head[i].shape if wanted[i] else 0, dtype=dtype) for i in range(3))


def check_chunk_size(chunk_size: int | None) -> None:
    if chunk_size is not None and chunk_size < 1:
        raise ValueError(f"chunk_size is {chunk_size}. Use a number of tokens above 0, or None for the default.")


def check_head(input: Tensor, weight: Tensor, bias: Tensor | None, prefix: str = "") -> None:
    """`prefix` begins the names of these arguments."""
    if weight.dim() != 2 or weight.shape[0] == 0 or weight.shape[1] != input.shape[-1]:
        raise ValueError(
            f"{prefix}input has shape {tuple(input.shape)} and {prefix}weight {tuple(weight.shape)}. "
            f"Give {prefix}weight the shape (classes, {input.shape[-1]}), with at least one class."
        )
    if bias is not None and bias.shape != weight.shape[:1]:
        raise ValueError(
            f"{prefix}bias has shape {tuple(bias.shape)}. Give it one element for each class: {weight.shape[0]}."
        )
    for name, tensor in (("weight", weight), ("bias", bias)):
        if tensor is not None and tensor.device != input.device:
            raise ValueError(
                f"{prefix}input is on {input.device} and {prefix}{name} on {tensor.device}. Move them to one device."
            )


def logits_dtype(input: Tensor, weight: Tensor, bias: Tensor | None) -> torch.dtype:
    """The dtype that `F.linear` would work in."""
    given = [tensor.dtype for tensor in (input, weight, bias) if tensor is not None]
    dtypes, device_type = given, input.device.type
    if device_type != "meta" and torch.is_autocast_enabled(device_type):
        lower = torch.get_autocast_dtype(device_type)
        dtypes = [lower if dtype.is_floating_point and dtype != torch.float64 else dtype for dtype in given]
    if any(dtype != dtypes[0] for dtype in dtypes):
        raise TypeError(f"input and the head have the dtypes {given}. Cast them to one dtype, or use autocast.")
    return dtypes[0]


def or_empty(sums: Sequence[Tensor | None], like: Tensor) -> tuple[Tensor, ...]:
    return tuple(like.new_empty(0, dtype=torch.float32) if total is None else total for total in sums)


def scaled(total: Tensor, factor: Tensor, dtype: torch.dtype) -> Tensor:
    # A compiler plans its own buffers, and fuses the cast.
    if type(total) is not Tensor:
        return (total * factor).to(dtype)
    # One pass on a GPU. On the CPU, torch would go through a full-size fp32 temporary.
    if dtype != total.dtype and not total.is_cpu:
        return torch.mul(total, factor, out=torch.empty_like(total, dtype=dtype))
    # Unless backward may run again, the sum can become the gradient.
    retained = get_current_graph_task_keep_graph()
    total = total * factor if retained else total.mul_(factor)
    return total if dtype == total.dtype else cast_copy(total, dtype)

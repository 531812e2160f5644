"""Runs linear layers whose weights are kept in 16 bits on the ops for those, without calling their modules."""

from collections.abc import Sequence
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn

from speed_strategy._compat import DisableTorchFunctionSubclass
from speed_strategy.fusion.patch import Fusion, installed, own_forward, unobserved
from speed_strategy.ops.core.autocast import is_linear_layer
from speed_strategy.ops.core.tensors import KERNEL_DTYPES, PLAIN_TYPES
from speed_strategy.ops.layers.kept import Keeper, joined, product_dtype
from speed_strategy.ops.layers.linear import kept_linear
from speed_strategy.ops.layers.mlp import kept_gated_mlp, kept_mlp
from speed_strategy.ops.layers.projections import kept_projections

_REQUIRES_GRAD = attrgetter("requires_grad")
# The input in the products' dtype, and the layers' weights, biases, values and keepers.
_Operands = tuple[Tensor, list[Tensor], list[Any], list[Tensor], list[Keeper]]


def _transposed_forward(layer: nn.Module, *args: Any, **kwargs: Any) -> Any:
    if len(args) != 1 or kwargs or (operands := _operands((layer,), args[0], True)) is None:
        return own_forward(layer, *args, **kwargs)
    input, (weight,), (bias,), (value,), (keeper,) = operands
    return kept_linear(input, weight, bias, value, keeper, True)


# For transformers' Conv1D. The guard on a weight does this for `F.linear` by itself.
TRANSPOSED = Fusion("linear", _transposed_forward)


def is_transposed(layer: nn.Module) -> bool:
    return type(layer) is not nn.Linear and is_linear_layer(layer)


def run_gated_mlp(gate: Any, up: Any, down: Any, input: Any, kind: int) -> Tensor | None:
    """`down(activation(gate(input)) * up(input))`, or None if the op doesn't suit. So for the two functions below."""
    if (operands := _left_out((gate, up, down), input, False)) is None:
        return None
    input, weights, biases, values, keepers = operands
    if biases[0] is not None or biases[1] is not None or biases[2] is not None or len(values[0]) != len(values[1]):
        return None
    first = joined(values[:2])
    return None if first is None else kept_gated_mlp(input, weights, values, first, keepers, kind)


def run_mlp(first: Any, second: Any, input: Any, kind: int) -> Tensor | None:
    transposed = type(first) is not nn.Linear
    if (operands := _left_out((first, second), input, transposed)) is None:
        return None
    return kept_mlp(*operands, kind, transposed)


def run_projections(layers: Sequence[Any], input: Any, angles: tuple[Tensor, ...] = ()) -> tuple[Tensor, ...] | None:
    """With `angles`, the caller has made sure that they suit the input."""
    if (operands := _left_out(layers, input, False)) is None:
        return None
    input, weights, biases, values, keepers = operands
    # The layers' graphs would then have nothing in common, so each might get a backward pass of its own.
    if torch.is_grad_enabled() and not input.requires_grad:
        return None
    if len({None if bias is None else bias.dtype for bias in biases}) > 1 or (matrix := joined(values)) is None:
        return None
    if angles and (angles[0].dtype not in (torch.float32, input.dtype) or _splits_a_head(values, angles[0].shape[2])):
        return None
    return kept_projections(input, weights, () if biases[0] is None else biases, values, matrix, keepers, angles)


def _splits_a_head(values: list[Tensor], width: int) -> bool:
    return bool(len(values[0]) % width or len(values[1]) % width or len(values[2]) % width)


def _left_out(layers: Sequence[Any], input: Any, transposed: bool) -> _Operands | None:
    """None unless the layers are being trained, and nothing would notice that their modules weren't called."""
    for layer in layers:
        if not is_linear_layer(layer) or "_compiled_call_impl" in (attributes := layer.__dict__):
            return None
        is_torchs = type(layer) is nn.Linear and "forward" not in attributes
        if not (installed(layer) is TRANSPOSED if transposed else is_torchs):
            return None
    return _operands(layers, input, transposed, trained=True) if unobserved(*layers) else None


def _operands(layers: Sequence[Any], input: Any, transposed: bool, trained: bool = False) -> _Operands | None:
    if (dtype := product_dtype(input)) is None:
        return None
    weights, biases, values, keepers = [], [], [], []
    for layer in layers:
        parameters = layer._parameters
        weight, bias = parameters.get("weight"), parameters.get("bias", False)
        split = None if weight is None else weight.__dict__.get("_split")
        if split is None or (value := split.matrix(dtype)) is None:
            return None
        if bias is not None and not (
            type(bias) in PLAIN_TYPES
            and bias.dtype in KERNEL_DTYPES
            and bias.shape == (value.shape[transposed],)
            and bias.device == value.device
        ):
            return None
        weights.append(weight)
        biases.append(bias)
        values.append(value)
        keepers.append(split.keeper)
    if trained:
        # Otherwise each read of the attribute would run the weight's __torch_function__.
        with DisableTorchFunctionSubclass():
            if not all(map(_REQUIRES_GRAD, weights)):
                return None
    return input if input.dtype is dtype else input.to(dtype), weights, biases, values, keepers

"""SwiGLU, GeGLU and bias + GELU. Backward recomputes the activation, so only the inputs are saved."""

from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional

from speed_strategy.ops.checks import check_last_dimension, check_shape, check_tensors
from speed_strategy.ops.tensors import widened

# The order of Activation in csrc/common/activation.h.
SILU, GELU, GELU_TANH = range(3)


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """`silu(gate) * up`, computed in fp32 and rounded once. The halves of a chunked tensor are read in place."""
    return _gated("swiglu", gate, up, SILU)


def geglu(gate: Tensor, up: Tensor, approximate: Literal["none", "tanh"] = "none") -> Tensor:
    """`gelu(gate, approximate) * up`, computed in fp32 and rounded once."""
    return _gated("geglu", gate, up, _gelu_kind("geglu", approximate))


def bias_gelu(input: Tensor, bias: Tensor | None = None, approximate: Literal["none", "tanh"] = "none") -> Tensor:
    """`gelu(input + bias, approximate)`, computed in fp32 and rounded once to the dtype of `input`."""
    kind = _gelu_kind("bias_gelu", approximate)
    check_tensors("bias_gelu", input=input, bias=bias)
    if bias is not None:
        check_last_dimension("bias_gelu", input, bias=bias)
    return reference(input, None, bias, kind)


def _gelu_kind(name: str, approximate: str) -> int:
    if approximate not in ("none", "tanh"):
        raise ValueError(f'{name} got approximate={approximate!r}. Use "none" or "tanh".')
    return GELU if approximate == "none" else GELU_TANH


def _gated(name: str, gate: Tensor, up: Tensor, kind: int) -> Tensor:
    if up is None:
        raise TypeError(f"{name} needs a tensor as up, but got None.")
    check_tensors(name, gate=gate, up=up)
    check_shape(name, "up", up, gate.shape, "that of gate")
    if gate.dtype != up.dtype:
        dtype = torch.promote_types(gate.dtype, up.dtype)
        gate, up = gate.to(dtype), up.to(dtype)
    return reference(gate, up, None, kind)


def reference(input: Tensor, up: Tensor | None, bias: Tensor | None, kind: int) -> Tensor:
    x = widened(input) if bias is None else widened(input) + bias
    x = functional.silu(x) if kind == SILU else functional.gelu(x, approximate="none" if kind == GELU else "tanh")
    return (x if up is None else x * up).to(input.dtype)

"""Modules that compute SiLU or GELU."""

import re
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from speed_strategy import ops
from speed_strategy._compat import DisableTorchFunctionSubclass
from speed_strategy.fusion.patch import Fusion, installed, is_plain, own_forward, unobserved
from speed_strategy.fusion.probe import (
    Confirmed,
    NotFusable,
    agree,
    as_function,
    is_composite,
    observe,
)
from speed_strategy.fusion.sizes import pays, pays_in_memory
from speed_strategy.ops.activation import gated_linear
from speed_strategy.ops.activation_kernel import GELU, GELU_TANH, SILU
from speed_strategy.ops.core.autocast import autocast_dtype, is_torchs_linear, operand
from speed_strategy.ops.core.checks import takes_arguments
from speed_strategy.ops.core.library import needs_reference

# SiLU, or GELU by its `approximate`.
Kind = Literal["silu", "none", "tanh"]

FORMULAS: dict[Kind, Any] = {"silu": F.silu, "none": F.gelu, "tanh": partial(F.gelu, approximate="tanh")}
KERNEL_KINDS: dict[Kind, int] = {"silu": SILU, "none": GELU, "tanh": GELU_TANH}
GATE_LEFT = "its gate's activation is hooked or replaced, or its two factors differ in shape, dtype or layout"


@dataclass(frozen=True)
class Activation:
    kind: Kind
    confirmed: Confirmed
    # Whether it is written out in several of torch's ops.
    composite: bool


def match_activation(module: nn.Module) -> Activation | None:
    if not re.search("gelu|silu|swish", type(module).__name__, re.IGNORECASE) or not takes_arguments(module, 1):
        return None
    if module._modules or module._parameters or module._buffers:
        return None
    # The large values find clipping.
    near = torch.linspace(-4, 4, 33, dtype=torch.float32)
    probe = torch.stack([near, near * 4, near * 100, near * 1e4]).view(2, 2, -1)
    modes = [observe(as_function(module, [], training), [probe]) for training in (True, False)]
    for kind, formula in FORMULAS.items():
        expected = observe(formula, [probe])
        if all(agree(seen, expected) for seen in modes):
            composite = is_composite(as_function(module, [], True)(probe.requires_grad_()))
            return Activation(kind, Confirmed(module), composite)
    raise NotFusable("on a probe it is neither SiLU nor GELU")


def activation_fusion(activation: Activation) -> Fusion | None:
    """On its own, only a GELU that is written out gains from a kernel."""
    kind = activation.kind
    if kind == "silu" or not activation.composite:
        return None

    def run(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        plain = len(args) == 1 and not kwargs and is_plain(args[0])
        if plain and pays(args[0]) and activation.confirmed.holds_for(module):
            return ops.bias_gelu(args[0], None, kind)
        return own_forward(module, *args, **kwargs)

    return Fusion("gelu", run)


def saves_more(input: Tensor, up: Tensor) -> bool:
    """Whether `gate` would save `up` where torch doesn't, and so forbid later code to change it in place."""
    return up.requires_grad and not input.requires_grad and torch.is_grad_enabled()


def gate(kind: Kind, input: Tensor, up: Tensor) -> Tensor:
    return ops.swiglu(input, up) if kind == "silu" else ops.geglu(input, up, kind)


def gate_and_project(kind: Kind, input: Tensor, up: Tensor, linear: Any) -> Any:
    """`linear(gate(kind, input, up))`. A frozen layer saves no input anyway."""
    plain = is_torchs_linear(linear) and installed(linear) is None and linear.bias is None and unobserved(linear)
    if plain and pays_in_memory(input) and torch.is_grad_enabled():
        weight = linear.weight
        # Otherwise each read of a split or sharded parameter's attribute would run its __torch_function__.
        with DisableTorchFunctionSubclass():
            suits = weight.requires_grad and not needs_reference(input, weight)
            suits = suits and input.dtype == (autocast_dtype(input.device) or weight.dtype)
        if suits:
            return gated_linear(input, up, operand(weight), KERNEL_KINDS[kind])
    return linear(gate(kind, input, up))

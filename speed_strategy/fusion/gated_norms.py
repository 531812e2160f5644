"""RMSNorms with a gate, as in Mamba2 and Qwen3-Next, or over groups of features. They run on the norm and gate ops."""

import inspect
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import product
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from speed_strategy import ops
from speed_strategy.fusion.norms import (
    NOT_AS_PROBED,
    Formula,
    has_unknown_epsilon,
    looks_like_a_norm,
    possible_formulas,
    probe_rows,
)
from speed_strategy.fusion.patch import Claim, Fusion, is_plain, own_forward
from speed_strategy.fusion.probe import Confirmed, NotFusable, agree, as_function, normal, observe
from speed_strategy.fusion.sizes import pays
from speed_strategy.ops.core.autocast import autocast_dtype

_Gating = Literal["silu before", "silu after", "sigmoid after", None]
_GATINGS: tuple[_Gating, ...] = ("silu before", "silu after", "sigmoid after")
_SHAPES = ((6,), (2, 3), (1, 2, 3))


@dataclass(frozen=True)
class _Form:
    norm: Formula
    # The features that are normalised together.
    group: int
    gating: _Gating

    def reference(self, *tensors: Tensor) -> Tensor:
        input, gate, weight = tensors[0], tensors[-2], tensors[-1]
        input = input * F.silu(gate) if self.gating == "silu before" else input
        normed = self.norm(input.unflatten(-1, (-1, self.group))).flatten(-2) * (weight + self.norm.weight_minus_one)
        if self.gating in (None, "silu before"):
            return normed
        return normed * (F.silu(gate) if self.gating == "silu after" else gate.sigmoid())

    def run(self, input: Tensor, gate: Any, weight: Any, dtype: torch.dtype) -> Tensor:
        if self.gating == "silu before":
            # Until it is normalised, the product may be too large for fp16.
            input = ops.swiglu(gate, input.float() if input.dtype == torch.float16 else input)
        weight = weight.float() + 1 if self.norm.weight_minus_one else weight
        between = torch.float32 if self.gating == "sigmoid after" else dtype
        if self.group == len(weight):
            normed = ops.rms_norm(input, weight, self.norm.eps, out_dtype=between)
        else:
            groups = input.unflatten(-1, (-1, self.group))
            normed = ops.rms_norm(groups, None, self.norm.eps, out_dtype=between).flatten(-2) * weight
        if self.gating == "silu after":
            normed = ops.swiglu(gate, normed)
        elif self.gating == "sigmoid after":
            normed = normed * gate.float().sigmoid()
        return normed.to(dtype)


def gated_norm_fusion(module: nn.Module) -> Fusion | None:
    """None for any other module, which may yet be a plain norm."""
    if not looks_like_a_norm(module) or any(buffer is not None for buffer in module._buffers.values()):
        return None
    weights = {name: param for name, param in module._parameters.items() if param is not None}
    if [param.ndim for param in weights.values()] != [1]:
        return None
    ((name, weight),), parameters = weights.items(), list(inspect.signature(type(module).forward).parameters)
    width, gate_name = len(weight), parameters[2] if len(parameters) > 2 else None
    groups = list(_group_sizes(module, width))
    gated = _confirm(module, name, width, [width, *groups], _GATINGS) if gate_name else {}
    if not (forms := gated | _confirm(module, name, width, [width, *groups] if gated else groups, (None,))):
        return None
    confirmed, claim = Confirmed(module), Claim("gated_rms_norm" if gated else "rms_norm")
    dtypes: dict[tuple, torch.dtype | None] = {}

    def own_dtype(inputs: list[Tensor], weight: Any) -> torch.dtype | None:
        """Each class has its own rule, so it is asked. None if the probe doesn't hold, as when it squeezes."""
        input = inputs[0]
        shape = (*(min(size, 2) for size in input.shape[:-1]), width)
        key = (shape, input.is_cuda, autocast_dtype(input.device), weight.dtype, *(each.dtype for each in inputs))
        if key not in dtypes:
            with torch.no_grad():
                output = own_forward(module, *(each.new_ones(shape) for each in inputs))
            dtypes[key] = output.dtype if output.shape == shape and not has_unknown_epsilon(module, input) else None
        return dtypes[key]

    def run(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        given = [*args, *kwargs.values()]
        inputs, weight = [each for each in given if each is not None], module._parameters.get(name)
        as_probed = 0 < len(args) <= len(given) <= 2 and kwargs.keys() <= {gate_name} and confirmed.holds_for(module)
        if not as_probed or not _suit(args[0], inputs, weight, width) or (len(inputs), args[0].ndim) not in forms:
            claim.reason = NOT_AS_PROBED
        elif pays(input := args[0]):
            if (dtype := own_dtype(inputs, weight)) is not None:
                claim.ran = True
                return forms[len(inputs), input.ndim].run(input, inputs[-1], weight, dtype)
            claim.reason = NOT_AS_PROBED
        return own_forward(module, *args, **kwargs)

    return Fusion(claim.op, run, (claim,))


def _suit(input: Any, inputs: list[Any], weight: Any, width: int) -> bool:
    if not all(map(is_plain, (input, *inputs, weight))):
        return False
    shape, gate = input.shape, inputs[-1]
    return (
        shape == gate.shape and shape[-1:] == weight.shape == (width,) and input.device == gate.device == weight.device
    )


def _group_sizes(module: nn.Module, width: int) -> Iterator[int]:
    """An attribute may give the size of a group, or their number."""
    for name, value in vars(module).items():
        if "group" in name.lower() and type(value) is int and 1 < value < width and width % value == 0:
            yield from (value, width // value)


def _confirm(
    module: nn.Module, name: str, width: int, groups: list[int], gatings: tuple[_Gating, ...]
) -> dict[tuple[int, int], _Form]:
    """What the module computes, by the number of its inputs and of their dimensions."""
    if not groups:
        return {}
    # The large gates find clipping.
    gates = normal(6, width, seed=2) * torch.tensor([1e3, 30, 4, 1, 1, 1], dtype=torch.float32)[:, None]
    inputs = [probe_rows(width)] if gatings == (None,) else [probe_rows(width), gates]
    norms = [norm for norm in possible_formulas(module, 1) if not norm.centered]
    candidates, forms = [_Form(*each) for each in product(norms, groups, gatings)], {}
    for shape in _SHAPES:
        probe = [*(each.view(*shape, width) for each in inputs), normal(width, seed=1)]
        with suppress(NotFusable):
            modes = [observe(as_function(module, [name], training), probe) for training in (True, False)]
            for form in candidates:
                expected = observe(form.reference, probe)
                if all(agree(seen, expected) for seen in modes):
                    forms[len(inputs), len(shape) + 1], candidates = form, [form]
                    break
    return forms

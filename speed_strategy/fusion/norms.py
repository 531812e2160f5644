"""Modules that compute RMSNorm or LayerNorm over the last dimension."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import product
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from speed_strategy._compat import NormBase
from speed_strategy.fusion.patch import Fusion, is_plain, own_forward, unobserved
from speed_strategy.fusion.probe import (
    Confirmed,
    NotFusable,
    agree,
    as_function,
    is_composite,
    normal,
    observe,
    takes_one_argument,
)
from speed_strategy.fusion.readers import Readers
from speed_strategy.fusion.sizes import alike, pays, pays_against_one_kernel
from speed_strategy.ops.core.autocast import autocast_dtype
from speed_strategy.ops.norm import norm

_OTHER_NORMS = (NormBase, nn.GroupNorm, nn.LocalResponseNorm)
# For a module that has its epsilon written into its forward.
_USUAL_EPSILONS = (1e-5, 1e-6)
_ANY_WIDTH = 24


@dataclass(frozen=True)
class Formula:
    centered: bool
    eps: float
    weight_minus_one: bool

    def __call__(self, input: Tensor, weight: Tensor | None = None, bias: Tensor | None = None) -> Tensor:
        if weight is not None and self.weight_minus_one:
            weight = weight + 1
        if self.centered:
            return F.layer_norm(input, input.shape[-1:], weight, bias, self.eps)
        return F.rms_norm(input, list(input.shape[-1:]), weight, self.eps)


@dataclass
class Norm:
    formula: Formula
    confirmed: Confirmed
    parameters: tuple[str, ...]
    width: int | None
    composite: bool
    readers: Readers | None = None
    _out_dtypes: dict[tuple, torch.dtype] = field(default_factory=dict)

    @property
    def op(self) -> str:
        return "layer_norm" if self.formula.centered else "rms_norm"

    def fusion(self) -> Fusion:
        def run(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
            if len(args) == 1 and not kwargs and self.confirmed.holds_for(module):
                input = args[0]
                if (parameters := self.parameters_for(module, input)) is not None:
                    narrow = self.narrow_dtype(module, input)
                    if narrow is not None or self.composite or pays_against_one_kernel(input):
                        return self.apply(module, input, None, narrow, *parameters)
            return own_forward(module, *args, **kwargs)

        return Fusion(self.op, run)

    def of_sum(self, module: nn.Module, first: Any, second: Any) -> tuple[Any, Any]:
        """`module(first + second)`, and that sum."""
        fusable = alike(first, second) and self.confirmed.can_be_left_out(module)
        if fusable and (parameters := self.parameters_for(module, first)) is not None:
            # The op takes the residual stream, which is the wider one, second.
            input, residual = (first, second) if first.itemsize <= second.itemsize else (second, first)
            return self.apply(module, input, residual, self.narrow_dtype(module, input), *parameters)
        total = first + second
        return module(total), total

    def of_branch(self, module: nn.Module, input: Any) -> tuple[Any, Any]:
        """`module(input)`, and the input for the residual stream to go on from."""
        fusable = torch.is_grad_enabled() and self.confirmed.can_be_left_out(module)
        if fusable and (parameters := self.parameters_for(module, input)) is not None and input.requires_grad:
            narrow = self.narrow_dtype(module, input)
            if narrow is not None or self.composite or pays_against_one_kernel(input):
                return self.apply(module, input, None, narrow, *parameters, branches=True)
        return module(input), input

    def parameters_for(self, module: nn.Module, input: Any) -> list[Tensor] | None:
        """The module's weight and bias, as far as it has them. None if the probe didn't cover this call."""
        if not is_plain(input) or not pays(input):
            return None
        shape = input.shape
        if not 2 <= len(shape) <= 4 or self.width not in (None, shape[-1]):
            return None
        # The default epsilon of torch's RMSNorm depends on the dtype, in a way that differs between versions.
        if module.__dict__.get("eps", 0) is None and input.dtype != torch.float32:
            return None
        parameters = []
        for name in self.parameters:
            parameter: Any = getattr(module, name, None)
            if not is_plain(parameter) or parameter.shape != (self.width,) or parameter.device != input.device:
                return None
            parameters.append(parameter)
        return parameters

    def narrow_dtype(self, module: nn.Module, input: Tensor) -> torch.dtype | None:
        """Autocast's dtype, if the output may be in it."""
        if self.readers is None or (dtype := autocast_dtype(input.device)) is None:
            return None
        return dtype if unobserved(module) and self.readers.only_multiply() else None

    def apply(
        self,
        module: nn.Module,
        input: Tensor,
        residual: Tensor | None,
        narrow: torch.dtype | None,
        weight: Tensor | None = None,
        bias: Tensor | None = None,
        *,
        branches: bool = False,
    ) -> Any:
        """The op's result: with a residual, that is the norm and the sum."""
        formula, out_dtype = self.formula, narrow or self._own_dtype(module, input, residual, weight)
        if formula.weight_minus_one:
            weight = weight.float() + 1  # type: ignore[union-attr]
        return norm(self.op, input, residual, weight, bias, formula.eps, formula.centered, out_dtype, branches)

    def _own_dtype(self, module: nn.Module, input: Tensor, residual: Tensor | None, weight: Any) -> torch.dtype:
        """The dtype of the module's own output. Classes and devices each have their rule, so it is asked."""
        dtype = input.dtype if residual is None else torch.promote_types(input.dtype, residual.dtype)
        key = (input.is_cuda, autocast_dtype(input.device), dtype, None if weight is None else weight.dtype)
        if key not in self._out_dtypes:
            with torch.no_grad():
                self._out_dtypes[key] = own_forward(module, input.new_ones((1, input.shape[-1]), dtype=dtype)).dtype
        return self._out_dtypes[key]


def match_norm(module: nn.Module) -> Norm | None:
    if "norm" not in type(module).__name__.lower() or isinstance(module, _OTHER_NORMS) or module._modules:
        return None
    if not takes_one_argument(module):
        raise NotFusable("its forward takes several inputs")
    # A weight comes before its bias, whatever they are called.
    parameters = {name: param for name, param in module._parameters.items() if param is not None}
    if len(parameters) > 2 or any(buffer is not None for buffer in module._buffers.values()):
        raise NotFusable("it has tensors besides a weight and a bias")
    declared = getattr(module, "normalized_shape", None)
    shapes = {tuple(param.shape) for param in parameters.values()} | ({declared} if type(declared) is tuple else set())
    if len(shapes) > 1 or any(len(shape) != 1 or shape[0] < 2 for shape in shapes):
        raise NotFusable("it doesn't normalise over the last dimension alone")
    width = shapes.pop()[0] if shapes else None
    names, probe_width = list(parameters), width or _ANY_WIDTH
    formula = _find_formula(module, names, probe_width)
    leaves = [normal(2, probe_width), *(normal(probe_width) for _ in names)]
    composite = is_composite(as_function(module, names, True)(*(leaf.requires_grad_() for leaf in leaves)))
    return Norm(formula, Confirmed(module), tuple(names), width, composite)


def _find_formula(module: nn.Module, names: list[str], width: int) -> Formula:
    # Rows of every scale show where epsilon goes, and a mean away from zero shows whether it is subtracted.
    scales = torch.tensor([1e-6, 1e-4, 1e-3, 1e-2, 1.0, 1e3], dtype=torch.float32)
    rows = (normal(6, width) + 0.5) * scales[:, None]
    weights = [normal(width, seed=1 + index) for index in range(len(names))]
    calls = [(rows, True), (rows.view(2, 3, width), False), (rows.view(1, 2, 3, width), True)]
    seen = [observe(as_function(module, names, training), [input, *weights]) for input, training in calls]
    for formula in _formulas(module, len(names)):
        expected = (observe(formula, [input, *weights]) for input, _ in calls)
        if all(map(agree, seen, expected)):
            return formula
    raise NotFusable("on a probe it is neither RMSNorm nor LayerNorm")


def _formulas(module: nn.Module, parameters: int) -> Iterator[Formula]:
    named = [value for name, value in vars(module).items() if "eps" in name.lower()]
    epsilons = [
        torch.finfo(torch.float32).eps if eps is None else eps for eps in named if isinstance(eps, float | None)
    ]
    for eps, centered, minus_one in product(epsilons or _USUAL_EPSILONS, (False, True), (False, True)):
        if (centered or parameters < 2) and (parameters or not minus_one):
            yield Formula(centered, eps, minus_one)

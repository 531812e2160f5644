"""Modules that compute RMSNorm or LayerNorm over the last dimension."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import product
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from speed_strategy._compat import NormBase, unwrap_if_dead
from speed_strategy.fusion.patch import Claim, Fusion, is_plain, own_forward, unobserved
from speed_strategy.fusion.probe import (
    Confirmed,
    NotFusable,
    agree,
    as_function,
    is_composite,
    normal,
    observe,
)
from speed_strategy.fusion.readers import Readers
from speed_strategy.fusion.sizes import pays, pays_against_one_kernel
from speed_strategy.ops.core.autocast import autocast_dtype
from speed_strategy.ops.core.checks import takes_arguments
from speed_strategy.ops.core.library import is_transformed
from speed_strategy.ops.core.plans import guard_for
from speed_strategy.ops.core.tensors import PLAIN_TYPES
from speed_strategy.ops.norm import unchecked_norm

_OTHER_NORMS = (NormBase, nn.GroupNorm, nn.LocalResponseNorm)
# For a module that has its epsilon written into its forward.
_USUAL_EPSILONS = (1e-5, 1e-6)
_ANY_WIDTH = 24
NOT_AS_PROBED = "its weight is sharded, or its arguments or settings are unlike those of its probe"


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
    # For one term and for two: tells whether they and the parameters are like the last that suited the op.
    _as_before: dict[int, Callable[..., bool]] = field(default_factory=lambda: dict.fromkeys((1, 2), lambda *_: False))

    def __post_init__(self) -> None:
        self.op = "layer_norm" if self.formula.centered else "rms_norm"
        self._claim = Claim(self.op)

    def fusion(self) -> Fusion:
        def run(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
            if len(args) == 1 and not kwargs and self.confirmed.holds_for(module):
                narrows = self.readers is not None and unobserved(module) and self.readers.is_the_caller()
                if (results := self._run(module, args[0], None, narrows)) is not None:
                    return results[0]
            else:
                self._claim.reason = NOT_AS_PROBED
            return own_forward(module, *args, **kwargs)

        return Fusion(self.op, run, (self._claim,))

    # The result of these three must go only to the forward that `readers` were found in.

    def fused_sum(self, module: Any, first: Any, second: Any) -> tuple[Tensor, Tensor] | None:
        """`module(first + second)` and that sum, or None if the op doesn't suit."""
        if type(first) not in PLAIN_TYPES or type(second) not in PLAIN_TYPES:
            return None
        # The op takes the residual stream, which is the wider one, second.
        input, residual = (first, second) if first.itemsize <= second.itemsize else (second, first)
        return self._run(module, input, residual, True) if self.confirmed.can_be_left_out(module) else None

    def of_sum(self, module: nn.Module, first: Any, second: Any) -> tuple[Any, Any]:
        """`module(first + second)`, and that sum."""
        return self.fused_sum(module, first, second) or (module(total := first + second), total)

    def of_branch(self, module: nn.Module, input: Any) -> tuple[Any, Any]:
        """`module(input)`, and the input for the residual stream to go on from."""
        records = torch.is_grad_enabled() and type(input) in PLAIN_TYPES and input.requires_grad
        results = records and self.confirmed.can_be_left_out(module) and self._run(module, input, None, True, True)
        return results or (module(input), input)

    def _run(
        self, module: nn.Module, input: Any, residual: Any, may_narrow: bool, branches: bool = False
    ) -> tuple[Tensor, Tensor] | None:
        """The norm and the sum. None if the probe didn't cover this call, or if torch would be quicker."""
        parameters: list[Any] = [*map(module._parameters.get, self.parameters)]
        terms = (input,) if residual is None else (input, residual)
        if not self._as_before[len(terms)](*terms, *parameters):
            if not self._suits(module, terms, parameters):
                self._claim.reason = NOT_AS_PROBED
                return None
            self._as_before[len(terms)] = guard_for(*terms, *parameters)
        if is_transformed() or not pays(input):
            return None
        # The output may be in autocast's dtype if only linear layers read it.
        readers = self.readers
        dtype = autocast_dtype(input.device) if may_narrow and readers is not None and readers.only_multiply() else None
        weight, bias, *_ = *parameters, None, None
        if dtype is None:
            if residual is None and not self.composite and not pays_against_one_kernel(input):
                return None
            dtype = self._own_dtype(module, input, residual, weight)
        formula, self._claim.ran = self.formula, True
        weight = weight.float() + 1 if formula.weight_minus_one else weight
        return unchecked_norm(input, residual, weight, bias, formula.eps, formula.centered, dtype, branches)[:2]

    def _suits(self, module: nn.Module, terms: tuple[Any, ...], parameters: list[Any]) -> bool:
        if not all(is_plain(each) and unwrap_if_dead(each) is each for each in (*terms, *parameters)):
            return False
        input, residual = terms[0], terms[-1]
        shape, device = input.shape, input.device
        if has_unknown_epsilon(module, input):
            return False
        return (
            2 <= len(shape) <= 4
            and self.width in (None, shape[-1])
            and (residual.shape, residual.device) == (shape, device)
            and residual.dtype in (input.dtype, torch.float32)
            and all(each.shape == (self.width,) and each.device == device for each in parameters)
            # The kernels take one dtype for both parameters, and a weight that has had one added is in fp32.
            and (len(parameters) < 2 or parameters[1].dtype == self._kernel_dtype(parameters[0]))
        )

    def _kernel_dtype(self, weight: Tensor) -> torch.dtype:
        return torch.float32 if self.formula.weight_minus_one else weight.dtype

    def _own_dtype(self, module: nn.Module, input: Tensor, residual: Tensor | None, weight: Any) -> torch.dtype:
        """The dtype of the module's own output. Classes and devices each have their rule, so it is asked."""
        dtype = input.dtype if residual is None else torch.promote_types(input.dtype, residual.dtype)
        key = (input.is_cuda, autocast_dtype(input.device), dtype, None if weight is None else weight.dtype)
        if key not in self._out_dtypes:
            with torch.no_grad():
                self._out_dtypes[key] = own_forward(module, input.new_ones((1, input.shape[-1]), dtype=dtype)).dtype
        return self._out_dtypes[key]


def has_unknown_epsilon(module: nn.Module, input: Tensor) -> bool:
    """The default of torch's RMSNorm depends on the dtype, in a way that differs between versions."""
    return module.__dict__.get("eps", 0) is None and input.dtype != torch.float32


def looks_like_a_norm(module: nn.Module) -> bool:
    return "norm" in type(module).__name__.lower() and not isinstance(module, _OTHER_NORMS) and not module._modules


def match_norm(module: nn.Module) -> Norm | None:
    if not looks_like_a_norm(module):
        return None
    if not takes_arguments(module, 1):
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


def probe_rows(width: int) -> Tensor:
    """Rows of every scale show where epsilon goes, and a mean away from zero shows whether it is subtracted."""
    return (normal(6, width) + 0.5) * torch.tensor([1e-6, 1e-4, 1e-3, 1e-2, 1.0, 1e3], dtype=torch.float32)[:, None]


def _find_formula(module: nn.Module, names: list[str], width: int) -> Formula:
    rows = probe_rows(width)
    weights = [normal(width, seed=1 + index) for index in range(len(names))]
    calls = [(rows, True), (rows.view(2, 3, width), False), (rows.view(1, 2, 3, width), True)]
    seen = [observe(as_function(module, names, training), [input, *weights]) for input, training in calls]
    for formula in possible_formulas(module, len(names)):
        expected = (observe(formula, [input, *weights]) for input, _ in calls)
        if all(map(agree, seen, expected)):
            return formula
    raise NotFusable("on a probe it is neither RMSNorm nor LayerNorm")


def possible_formulas(module: nn.Module, parameters: int) -> Iterator[Formula]:
    named = [value for name, value in vars(module).items() if "eps" in name.lower()]
    epsilons = [
        torch.finfo(torch.float32).eps if eps is None else eps for eps in named if isinstance(eps, float | None)
    ]
    for eps, centered, minus_one in product(epsilons or _USUAL_EPSILONS, (False, True), (False, True)):
        if (centered or parameters < 2) and (parameters or not minus_one):
            yield Formula(centered, eps, minus_one)

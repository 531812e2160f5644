"""Lists the optimizer classes whose arithmetic the engine knows. Only exact types count, as a subclass may differ."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, optim
from torch.optim import Optimizer

from speed_strategy.ops import FusedAdagrad, FusedAdamW, FusedAdamW8bit, FusedLAMB, FusedLion, FusedSGD
from speed_strategy.ops.core.tensors import KERNEL_DTYPES
from speed_strategy.ops.optim.adagrad import AdagradOptions
from speed_strategy.ops.optim.adamw import AdamOptions
from speed_strategy.ops.optim.block_codes import MOMENTS
from speed_strategy.ops.optim.muon import MuonAdamW
from speed_strategy.ops.optim.rule import REMAINDER_KEYS, Rule
from speed_strategy.ops.optim.sgd import SgdOptions

ReadGroup = Callable[[Mapping[str, Any]], Rule]

_OURS = (FusedAdamW, FusedAdamW8bit, FusedSGD, FusedLion, FusedAdagrad, FusedLAMB)
# Those that a fused kernel can stand in for, each with how to read one of its parameter groups.
_RULES: dict[type[Optimizer], ReadGroup] = {
    optim.Adam: AdamOptions.from_group,
    optim.AdamW: AdamOptions.from_group,
    optim.SGD: SgdOptions.from_group,
    optim.Adagrad: AdagradOptions.from_group,
    **{kind: kind._rule for kind in _OURS},
}
# Those that can be stepped on any slice of a parameter's elements. For LAMB, the ranks first add up their norms.
ELEMENTWISE: set[type[Optimizer]] = {
    *_RULES, optim.Adadelta, optim.Adamax, optim.ASGD, optim.NAdam, optim.RAdam, optim.RMSprop, optim.Rprop,
}  # fmt: skip
# Those that need each full parameter, but nothing of the others. Muon came with torch 2.9.
_MUON = getattr(optim, "Muon", None)
TENSORWISE: set[type[Optimizer]] = {kind for kind in (optim.Adafactor, _MUON, MuonAdamW) if kind is not None}
# What those keep for a parameter, if it is not among Adam's names or SGD's.
_STATE_NAMES: dict[type[Optimizer], tuple[str, ...]] = {
    optim.Adadelta: ("square_avg", "acc_delta"),
    optim.Adafactor: ("row_var", "col_var", "variance"),
    optim.Adagrad: ("sum",),
    FusedAdagrad: ("sum",),
    optim.Adamax: ("exp_inf",),
    optim.ASGD: ("eta", "mu", "ax"),
    optim.NAdam: ("mu_product",),
    optim.RMSprop: ("square_avg", "grad_avg"),
    optim.Rprop: ("prev", "step_size"),
}


def register(kind: type[Optimizer], as_adam: ReadGroup | None = None) -> None:
    """Declare that a trainer's own optimizer updates each element on its own."""
    ELEMENTWISE.add(kind)
    if as_adam is not None:
        _RULES[kind] = as_adam


def is_known(optimizer: Optimizer) -> bool:
    return type(optimizer) in ELEMENTWISE or type(optimizer) in TENSORWISE


def state_names(optimizer: Optimizer) -> set[str]:
    """The keys of a known optimizer's state. Anything else in a parameter's state is the user's."""
    usual = {"step", "exp_avg", "exp_avg_sq", "max_exp_avg_sq", "momentum_buffer", *REMAINDER_KEYS.values()}
    return usual | {moment.name for moment in MOMENTS} | {*_STATE_NAMES.get(type(optimizer), ())}


def is_ours(optimizer: Optimizer) -> bool:
    """Whether it is one of this package's, which keep masters for 16-bit parameters and choose their state's dtypes."""
    return type(optimizer) in _OURS


def has_rule(optimizer: Optimizer) -> bool:
    return type(optimizer) in _RULES


def has_kernel(optimizer: Optimizer) -> bool:
    """Whether a kernel can step it with its present options and parameters."""
    if not has_rule(optimizer):
        return False
    for group in () if is_ours(optimizer) else optimizer.param_groups:
        numbers = (group["lr"], group["weight_decay"], *group.get("betas", ()))
        if (
            group.get("amsgrad")
            or group.get("dampening")
            or any(isinstance(n, Tensor) and not n.is_cpu for n in numbers)
        ):
            return False
        if any(dtype.is_floating_point for dtype in {param.dtype for param in group["params"]} - {*KERNEL_DTYPES}):
            return False
    return True


def rule_of(optimizer: Optimizer, group: Mapping[str, Any]) -> Rule:
    if type(optimizer) is optim.Adagrad:  # It takes no notice of a group's own value.
        group = {**group, "initial_accumulator_value": optimizer.defaults["initial_accumulator_value"]}
    return _RULES[type(optimizer)](group)


def state_bytes(optimizer: Optimizer) -> dict[Tensor, int] | None:
    """How much state each parameter will have, if that is known."""
    if type(optimizer) is MuonAdamW:
        groups = optimizer.param_groups
        return {p: (2 - group["use_muon"]) * p.numel() * p.dtype.itemsize for group in groups for p in group["params"]}
    if not has_kernel(optimizer):
        tensors = 2 if isinstance(optimizer, optim.Adam | optim.AdamW | FusedAdamW) else int(type(optimizer) is _MUON)
        params = (param for group in optimizer.param_groups for param in group["params"])
        return {param: tensors * param.numel() * param.dtype.itemsize for param in params} if tensors else None
    sizes = {}
    for group in optimizer.param_groups:
        rule = rule_of(optimizer, group)
        for param in group["params"]:
            arrays = rule.arrays(param.dtype, is_ours(optimizer))
            sizes[param] = sum(param.numel() * array.dtype.itemsize // array.block for array in arrays)
    return sizes

"""The section `optimizer`: it builds one, or is checked against the one that the user's code has built."""

import inspect
import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from speed_strategy.config import unknown_name_message
from speed_strategy.deepspeed_config.section import Section, Source
from speed_strategy.ops import FusedAdagrad, FusedAdamW, FusedAdamW8bit, FusedLion, FusedSGD
from speed_strategy.ops.optim.muon import MuonAdamW, deepspeed_matrices, split_for_muon

_OWN = "Remove the section, and make the optimizer in your code."
_ADAM = {"lr": 1e-3, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.0, "amsgrad": False}
_LION = {"lr": 1e-3, "betas": (0.9, 0.999), "weight_decay": 0.0}
_MUON = {"momentum": 0.95, "betas": (0.9, 0.95), "eps": 1e-10, "weight_decay": 0.0}
_TUNING = ("set_grad_none", "foreach", "fused", "capturable", "differentiable")
_LACKING = {
    "lamb": "DeepSpeed's LAMB bounds the trust ratio and corrects the bias in its own way. The nearest is FusedLAMB.",
    **dict.fromkeys(("onebitadam", "zerooneadam", "onebitlamb"), "It compresses what the ranks exchange."),
    **dict.fromkeys(("muadam", "muadamw", "musgd"), "It comes from the package mup."),
}
_TORCH = {
    name.lower(): kind
    for name, kind in vars(torch.optim).items()
    if isinstance(kind, type) and issubclass(kind, Optimizer) and kind is not Optimizer
}
_ADAMS = (torch.optim.Adam, torch.optim.AdamW, FusedAdamW, FusedAdamW8bit)
_TWINS: dict[type, type] = {torch.optim.SGD: FusedSGD, torch.optim.Adagrad: FusedAdagrad}


@dataclass(frozen=True)
class OptimizerSpec:
    source: Source
    name: str
    kind: type[Optimizer]
    # With DeepSpeed's defaults for those left out, and without those that are "auto".
    params: dict[str, Any]
    auto: tuple[str, ...]

    def build(self, model: nn.Module) -> Optimizer:
        """One group, or two for Muon, as DeepSpeed makes them: biases and norms decay too."""
        if self.auto:
            raise ValueError(
                f'{self.source.label(f"optimizer.params.{self.auto[0]}")} is "auto", but your code makes no optimizer '
                "to take it from. Give it a value, or make the optimizer."
            )
        trained, options = [param for param in model.parameters() if param.requires_grad], dict(self.params)
        try:
            if self.kind is not MuonAdamW:
                return self.kind(trained, **options)
            groups, rate = split_for_muon(trained, deepspeed_matrices(model)), {"lr": options.pop("muon_lr")}
            groups = [group | rate if group["use_muon"] else group for group in groups]
            return MuonAdamW(groups, match_adamw=False, **options)
        except (TypeError, ValueError) as error:
            raise ValueError(f"{self.source.label('optimizer.params')}: {error}") from error

    def check(self, optimizer: Optimizer, owner: str) -> None:
        """One group with the value is enough: the others are exceptions, such as biases without decay."""
        described, groups = f"{owner} is {type(optimizer).__name__}", optimizer.param_groups
        family = _ADAMS if self.kind in _ADAMS else (self.kind, _TWINS.get(self.kind))
        if type(optimizer) not in family:
            raise self._conflict("type", self.name, described)
        if self.kind in _ADAMS and any(group["weight_decay"] for group in groups):
            decoupled = optimizer.defaults.get("decoupled_weight_decay", type(optimizer) is not torch.optim.Adam)
            if decoupled != (self.kind is torch.optim.AdamW):
                only = "it" if decoupled else "the config's (by adam_w_mode)"
                raise self._conflict("type", self.name, f"{described}, and only {only} decouples weight decay")
        if any(group.get("use_muon") and group["match_adamw"] for group in groups):
            raise self._conflict("type", self.name, f"{described} with match_adamw=True, which scales its steps")
        for name, value in self.params.items():
            if name in ("lr", "muon_lr"):
                rated = [group for group in groups if group.get("use_muon", False) == (name == "muon_lr")]
                found = [group.get("initial_lr", group["lr"]) for group in rated]
            else:
                found = [group.get(name, 0) for group in groups]
            if found and not any(_same(value, each) for each in found):
                raise self._conflict(f"params.{name}", value, f"{described} with {name}={found[0]!r}")

    def _conflict(self, key: str, value: Any, other: str) -> ValueError:
        return ValueError(
            f"{self.source.label(f'optimizer.{key}')} comes to {value!r}, but {other}. "
            'Make them agree, use "auto" for a parameter, or keep only one of the two optimizers.'
        )


def _same(ours: Any, theirs: Any) -> bool:
    if isinstance(ours, tuple):
        return len(ours) == len(theirs) and all(map(_same, ours, theirs))
    return math.isclose(ours, float(theirs), rel_tol=1e-6) if isinstance(ours, float) else ours == theirs


def read_optimizer(config: Section) -> OptimizerSpec | None:
    section = config.section("optimizer")
    if not section.values:
        return None
    section.ignore("legacy_fusion")
    name, params = section.need("type", section.text("type")), section.section("params")
    if name.lower() in _LACKING:
        raise section.error("type", f"is {name!r}, which speed lacks. {_LACKING[name.lower()]} {_OWN}")
    if name.lower() not in (*_TORCH, "lion", "muon"):
        valid = {"Lion", "Muon", *(kind.__name__ for kind in _TORCH.values())}
        raise ValueError(f"{config.source.label('optimizer.type')}: {unknown_name_message('optimizer', name, valid)}")
    params.ignore(*_TUNING)
    params.refuse("max_grad_norm", "Use gradient_clipping.")
    params.refuse("fp32_optimizer_states", unless=(True,))
    if name.lower() == "muon":
        return _read_muon(config, name, params)
    kind, defaults = _kind(name.lower(), params)
    values = {key: _read_param(params, key, default) for key, default in defaults.items()}
    auto = tuple(key for key in values if params.is_auto(key))
    return OptimizerSpec(config.source, name, kind, {k: v for k, v in values.items() if k not in auto}, auto)


def _read_muon(config: Section, name: str, params: Section) -> OptimizerSpec:
    """In the result, `lr` is AdamW's rate alone."""
    # Its two methods compute the same polynomial.
    params.ignore("ns_method", "torch_adam")
    params.refuse("per_head_muon")
    for key, usual in {"adam_w_mode": True, "nesterov": True, "ns_steps": 5}.items():
        params.refuse(key, unless=(usual,))
    if config.number("gradient_clipping"):
        config.source.notes.append(
            "gradient_clipping clips Muon's gradients, as at DeepSpeed's stage 0. Its other stages clip the "
            "orthogonalised update, which makes their steps smaller, so a rate that was tuned there may be too high"
        )
    params.number("lr")
    sources = {key: (key, default) for key, default in _MUON.items()}
    for ours, own, default in ("lr", "adam_lr", 3e-4), ("muon_lr", "muon_lr", 0.02):
        sources[ours] = ("lr" if params.get(own) is None and not params.is_auto(own) else own, default)
    auto = {ours: key for ours, (key, _) in sources.items() if params.is_auto(key)}
    values = {ours: _read_param(params, *source) for ours, source in sources.items() if ours not in auto}
    return OptimizerSpec(config.source, name, MuonAdamW, values, tuple(auto.values()))


def _kind(name: str, params: Section) -> tuple[type[Optimizer], dict[str, Any]]:
    if name == "lion":
        return FusedLion, _LION
    if name not in ("adam", "adamw"):
        keywords = list(inspect.signature(_TORCH[name]).parameters.values())[1:]
        return _TORCH[name], {each.name: each.default for each in keywords if each.name not in _TUNING}
    params.refuse("bias_correction", unless=(True,))
    # To DeepSpeed, "Adam" is AdamW unless the config says otherwise.
    decoupled = params.flag("adam_w_mode") is not False or name == "adamw"
    decay = 0.01 if params.flag("torch_adam") and decoupled else 0.0
    return torch.optim.AdamW if decoupled else torch.optim.Adam, _ADAM | {"weight_decay": decay}


def _read_param(params: Section, name: str, default: Any) -> Any:
    if params.get(name) is None:
        return default
    if isinstance(default, bool):
        return params.flag(name)
    if isinstance(default, tuple):
        if len(numbers := params.numbers(name) or ()) != len(default):
            raise params.wrong(name, f"a list of {len(default)} numbers")
        return tuple(map(float, numbers))
    return params.text(name) if name == "line_search_fn" else params.number(name)

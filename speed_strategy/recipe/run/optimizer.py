"""The recipe's optimizer, and its learning rate at each step."""

import math
from collections.abc import Callable

import torch
from torch import nn
from torch.optim import Optimizer

from speed_strategy.ops import FusedAdamW8bit, FusedLAMB, FusedLion
from speed_strategy.ops.optim.muon import MuonAdamW, deepspeed_matrices, hidden_matrices, split_for_muon
from speed_strategy.recipe.config.optimizer import SchedulerSection
from speed_strategy.recipe.config.schema import Recipe

# The engine steps torch's own classes through its fused kernels, and can offload their state.
_OPTIMIZERS: dict[str, Callable[..., Optimizer]] = {
    "adamw": torch.optim.AdamW,
    "adam": torch.optim.Adam,
    "adamw_8bit": FusedAdamW8bit,
    "lion": FusedLion,
    "lamb": FusedLAMB,
    "sgd": torch.optim.SGD,
    "adagrad": torch.optim.Adagrad,
}
_MUON_MATRICES = {"muon": hidden_matrices, "deepspeed_muon": deepspeed_matrices}


def build_optimizer(model: nn.Module, recipe: Recipe, step: int) -> Optimizer:
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    matrices = [parameter for parameter in parameters if parameter.ndim >= 2]
    vectors = [parameter for parameter in parameters if parameter.ndim < 2]
    if (name := recipe.optimizer.name) in _MUON_MATRICES:
        groups = [*split_for_muon(matrices, _MUON_MATRICES[name](model)), *split_for_muon(vectors, set())]
        optimizer: Optimizer = MuonAdamW(groups, match_adamw=name == "muon")
    else:
        optimizer = _OPTIMIZERS[name]([{"params": group} for group in (matrices, vectors) if group])
    set_hyperparameters(optimizer, recipe, step)
    return optimizer


def set_hyperparameters(optimizer: Optimizer, recipe: Recipe, step: int, lr_scale: float = 1.0) -> None:
    """They follow from the recipe and the step, so that a resumed run obeys its recipe, not the checkpoint's."""
    options = recipe.optimizer
    decays = [options.weight_decay, options.weight_decay if options.decay_vectors else 0.0]
    if options.name in _MUON_MATRICES:
        decays = [decays[all(param.ndim < 2 for param in group["params"][:1])] for group in optimizer.param_groups]
    settings = {"betas": tuple(options.betas), "eps": options.eps, "momentum": options.momentum}
    settings["bf16"] = False if recipe.trainer.precision == "32-true" else None
    for group, weight_decay in zip(optimizer.param_groups, decays, strict=False):
        lr = _lr(recipe, step, (group.get("use_muon") and options.muon_lr) or options.lr, lr_scale)
        group.update({key: value for key, value in settings.items() if key in group}, lr=lr, weight_decay=weight_decay)


def _lr(recipe: Recipe, step: int, peak: float, scale: float) -> float:
    if recipe.scheduler.deepspeed:
        return scale * recipe.scheduler.deepspeed_schedule(recipe.trainer.last_step)(step, peak)
    return peak * scale * lr_fraction(recipe.scheduler, step, recipe.trainer.last_step)


def lr_fraction(scheduler: SchedulerSection, step: int, max_steps: int) -> float:
    """The fraction of the peak learning rate for `step`, counted from 0. It is never 0, so no step is wasted."""
    warmup = round(scheduler.warmup_fraction * max_steps)
    if step < warmup:
        return (step + 1) / warmup
    if scheduler.name == "constant":
        return 1.0
    progress = (step - warmup) / (max_steps - warmup)
    remaining = 1 - progress if scheduler.name == "linear" else (1 + math.cos(math.pi * progress)) / 2
    return scheduler.final_lr_fraction + (1 - scheduler.final_lr_fraction) * remaining

"""Matches an optimizer's saved state to its parameters by name, where a checkpoint has their names."""

from collections.abc import Sequence
from typing import Any

from torch import nn
from torch.optim import Optimizer


def parameter_names(model: nn.Module, optimizer: Optimizer) -> list[str]:
    """The optimizer's parameter names, in the order of its state dict. Empty if any is not the model's."""
    names = {param: name for name, param in model.named_parameters()}
    params = [param for group in optimizer.param_groups for param in group["params"]]
    return [names[param] for param in params] if all(param in names for param in params) else []


def renumbered(
    state_dict: dict[str, Any], saved: Sequence[str], model: nn.Module, optimizer: Optimizer
) -> dict[str, Any]:
    """Renumber a saved optimizer state dict, whose parameters had the names `saved`, for this optimizer.

    If the model has other names or groups, the state dict is returned unchanged, and so is matched by position.
    """
    live, groups = parameter_names(model, optimizer), state_dict["param_groups"]
    numbers = [number for group in groups for number in group["params"]]
    # DeepSpeed drops the groups in which nothing is trained.
    in_use = [
        len(groups) == len(optimizer.param_groups) or any(param.requires_grad for param in group["params"])
        for group in optimizer.param_groups
    ]
    if not live or (live == saved and all(in_use)) or len(numbers) != len(saved) or len(groups) != sum(in_use):
        return state_dict
    place = {name: number for number, name in enumerate(live)}
    name_of = dict(zip(numbers, saved, strict=True))
    if not all(name_of[number] in place for number in state_dict["state"] if number in name_of):
        return state_dict
    state = {place[name_of[key]] if key in name_of else key: value for key, value in state_dict["state"].items()}
    counter, remaining, new_groups = iter(range(len(live))), iter(groups), []
    for own, used in zip(optimizer.param_groups, in_use, strict=True):
        options = {key: value for key, value in (next(remaining) if used else own).items() if key != "param_names"}
        new_groups.append(options | {"params": [next(counter) for _ in own["params"]]})
    return state_dict | {"state": state, "param_groups": new_groups}

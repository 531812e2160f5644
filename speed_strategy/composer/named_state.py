"""Composer keys an optimizer's state by parameter name, and torch by position.

torch's helpers for this copy the full state to the device, and take a hidden step if there is none yet.
"""

from collections import defaultdict
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from speed_strategy.runtime import parameters_of


def plain_name(name: str) -> str:
    """Without the levels that torch.compile and torch's checkpoint wrapper add."""
    return ".".join(part for part in name.split(".") if part not in ("_orig_mod", "_checkpoint_wrapped_module"))


def name(numbered: dict[str, Any], optimizer: Optimizer, model: nn.Module) -> dict[str, Any]:
    names = {param: plain_name(name) for name, param in model.named_parameters()}
    params = parameters_of(optimizer)
    if not all(param in names for param in params):
        return numbered  # Composer loads this form too.
    return numbered | {
        "state": {names[params[key]] if type(key) is int else key: state for key, state in numbered["state"].items()},
        "param_groups": [
            group | {"params": [names[params[key]] for key in group["params"]]} for group in numbered["param_groups"]
        ],
    }


def number(named: dict[str, Any], optimizer: Optimizer, model: nn.Module) -> dict[str, Any]:
    """Each of the optimizer's groups takes the options of the saved group that had its parameters."""
    saved_groups = named["param_groups"]
    group_of = {key: group for group in saved_groups for key in group["params"]}
    if not any(isinstance(key, str) for key in group_of):
        return named
    aliases = defaultdict(list)
    for alias, param in model.named_parameters(remove_duplicate=False):
        aliases[param].append(plain_name(alias))
    keys: dict[nn.Parameter, str] = {}
    for param in parameters_of(optimizer):
        if found := [alias for alias in aliases[param] if alias in group_of]:
            keys[param] = found[0]
        elif param.requires_grad:
            raise ValueError(
                f"The checkpoint's optimizer didn't train {next(iter(aliases[param]), 'one of these parameters')}. "
                "Give the optimizer the parameters that it had, or pass load_weights_only=True."
            )
    positions = {param: position for position, param in enumerate(parameters_of(optimizer))}
    groups = []
    for index, group in enumerate(optimizer.param_groups):
        same_place = saved_groups[index] if len(saved_groups) == len(optimizer.param_groups) else group
        saved = next((group_of[keys[param]] for param in group["params"] if param in keys), same_place)
        groups.append(saved | {"params": [positions[param] for param in group["params"]]})
    state = {positions[param]: named["state"][key] for param, key in keys.items() if key in named["state"]}
    return named | {"state": state, "param_groups": groups}


def load_on_host(numbered: dict[str, Any], optimizer: Optimizer) -> None:
    """Leave the state where the file was read to, for the engine to take this rank's shard from."""
    optimizer.load_state_dict(numbered | {"state": {}})
    saved = [key for group in numbered["param_groups"] for key in group["params"]]
    params = dict(zip(saved, parameters_of(optimizer), strict=True))
    for key, state in numbered["state"].items():
        param = params.get(key)
        optimizer.state[key if param is None else param] = state if param is None else _cast(state, param)


def _cast(state: dict[str, Any], param: Tensor) -> dict[str, Any]:
    """As torch's loader does."""
    return {
        key: value.to(param.dtype)
        if isinstance(value, Tensor) and key != "step" and param.is_floating_point()
        else value
        for key, value in state.items()
    }

"""What this package adds to Lightning's format, and how it is read. docs/reference/formats.md describes each part."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import nn
from torch.optim import Optimizer

from speed_strategy.checkpoint.errors import CheckpointError

FORMAT = 1
# In a checkpoint: the names of the optimizers' parameters, the frozen weights that were left out, and what was
# lost with a dead rank.
# In a sharded folder's index: the item that holds all but the tensors.
KEY = "speed_strategy"


def require_known(record: Mapping[str, Any], path: object) -> None:
    if record["format"] > FORMAT:
        raise CheckpointError(
            f"{path} has format {record['format']}, and this version of speed-strategy reads up to format {FORMAT}. "
            "Upgrade speed-strategy."
        )


def notes_in(checkpoint: Mapping[str, Any], topic: str) -> Any:
    return checkpoint.get(KEY, {}).get(topic)


def with_notes(checkpoint: dict[str, Any], **notes: Any) -> dict[str, Any]:
    given = {topic: note for topic, note in notes.items() if note}
    return checkpoint | {KEY: {"format": FORMAT, **given}} if given else checkpoint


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

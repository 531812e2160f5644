"""Finds the transformer blocks that may drop tokens."""

import inspect
from collections.abc import Sequence

from torch import nn

from speed_strategy.config import unknown_name_message
from speed_strategy.zero.units import find_units

_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)


def find_stack(model: nn.Module, name: str | None) -> dict[str, nn.Module]:
    """The blocks, by name, of the container whose name ends in `name`, or else of the only one that is trained."""
    names = {module: own for own, module in model.named_modules()}
    if name is None:
        stacks: dict[str, dict[str, nn.Module]] = {}
        for unit in find_units(model, ()):
            # The layers of an MLP head repeat too, but have no children.
            if next(unit.children(), None) is not None:
                stacks.setdefault(names[unit].rpartition(".")[0], {})[names[unit]] = unit
        stacks = {own: blocks for own, blocks in stacks.items() if any(map(_is_trained, blocks.values()))} or stacks
        if not stacks:
            raise ValueError(
                "TokenDropping found no repeated blocks in the model. Name the module that holds them, "
                'as in blocks="model.layers".'
            )
    else:
        # Wrappers such as DDP and torch.compile put names of their own in front.
        stacks = {
            own: {f"{own}.{key}": block for key, block in module.named_children()}
            for module, own in names.items()
            if f".{own}".endswith(f".{name}")
        }
        if not stacks:
            lists = [own for module, own in names.items() if isinstance(module, nn.ModuleList | nn.Sequential)]
            raise ValueError(f"In TokenDropping's blocks: {unknown_name_message('module', name, lists)}")
    if len(stacks) > 1:
        raise ValueError(
            f"TokenDropping found several stacks of blocks: {', '.join(stacks)}. "
            f'Choose one, as in blocks="{next(iter(stacks))}".'
        )
    return next(iter(stacks.values()))


def _is_trained(block: nn.Module) -> bool:
    return any(param.requires_grad for param in block.parameters())


def choose_layers(count: int, layers: Sequence[int] | None) -> list[int]:
    """The numbers, from 0, of the blocks that drop tokens."""
    if layers is None:
        if count < 3:
            raise ValueError(
                f"TokenDropping spares the first and the last block, and the model has only {count}. "
                "Say which drop tokens, as in layers=[0]."
            )
        return list(range(1, count - 1))
    for layer in layers:
        if not -count <= layer < count:
            raise ValueError(f"TokenDropping's layers has {layer}, but the model has {count} blocks, numbered from 0.")
    return sorted({layer % count for layer in layers})


def declared_arguments(block: nn.Module) -> tuple[list[str], set[str] | None]:
    """The names of the block's positional arguments, and of all that it declares: None if it declares none."""
    parameters = list(inspect.signature(type(block).forward).parameters.values())[1:]
    named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    if not named and len(children := list(block.children())) == 1:
        # A wrapper that checkpoints, shards or compiles the real block.
        return declared_arguments(children[0])
    return [p.name for p in named if p.kind in _POSITIONAL], {p.name for p in named} or None


def check_attention(name: str, block: nn.Module) -> None:
    """Flash attention finds documents and windows by counting tokens, so it would be silently wrong on a selection."""
    for module in block.modules():
        kind = getattr(getattr(module, "config", None), "_attn_implementation", None)
        if isinstance(kind, str) and kind not in ("sdpa", "eager"):
            raise ValueError(
                f"TokenDropping can't make the masks of {kind} follow the kept tokens in {name}. "
                'Load the model with attn_implementation="sdpa".'
            )

"""Finds a model's units: the modules, usually its repeated blocks, whose parameters are gathered together."""

from collections.abc import Iterator, Sequence

from torch import nn
from torch.nn import Parameter

from speed_strategy.config import unknown_name_message


def select_modules(model: nn.Module, names: Sequence[str], option: str) -> list[nn.Module]:
    """The modules that have one of these names, or a class with one."""
    labels = {
        module: {name, *(kind.__name__ for kind in type(module).__mro__)} for name, module in model.named_modules()
    }
    for name in names:
        if not any(name in own for own in labels.values()):
            kinds = {type(module).__name__ for module in labels}
            raise ValueError(f"In {option}: {unknown_name_message('module or class', name, kinds)}")
    return [module for module, own in labels.items() if not own.isdisjoint(names)]


def find_units(model: nn.Module, names: Sequence[str]) -> list[nn.Module]:
    """The named modules, or else the repeated blocks. None is inside another."""
    return [module for module, is_unit in _walk(model, _named(model, names)) if is_unit]


def number_parameters(model: nn.Module, names: Sequence[str]) -> dict[Parameter, int]:
    """Number each parameter by its unit, or by its own module if it is in none."""
    numbers: dict[Parameter, int] = {}
    for number, (module, is_unit) in enumerate(_walk(model, _named(model, names))):
        for param in module.parameters(recurse=is_unit):
            numbers.setdefault(param, number)
    return numbers


def _named(model: nn.Module, names: Sequence[str]) -> set[nn.Module] | None:
    return set(select_modules(model, names, "units")) if names else None


def _walk(module: nn.Module, named: set[nn.Module] | None) -> Iterator[tuple[nn.Module, bool]]:
    """Each module outside the units with False, and each unit with True."""
    yield module, False
    children = list(module.children())
    repeated = isinstance(module, nn.ModuleList | nn.Sequential) and len({type(c) for c in children}) < len(children)
    for child in children:
        is_unit = repeated and not isinstance(child, nn.ModuleList) if named is None else child in named
        if is_unit:
            yield child, True
        else:
            yield from _walk(child, named)

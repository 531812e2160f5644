"""Recognises the stacked weights of gated experts by their shapes."""

import math
from typing import NamedTuple
from weakref import WeakSet

from torch import nn
from torch.nn.parameter import is_lazy

from speed_strategy.ops.core.checks import takes_arguments

# The modules that fusion has had to leave to their own forward, which may need its weights in fp32.
UNFUSED: WeakSet[nn.Module] = WeakSet()


class Stacks(NamedTuple):
    """`names` has the two weights in the order of their products, and then their biases if there are any."""

    names: tuple[str, ...]
    experts: int
    transposed: bool


def find_stacks(module: nn.Module) -> Stacks | None:
    """None unless these are all the module's own parameters, and its forward takes three arguments."""
    shapes = {name: tuple(p.shape) for name, p in module._parameters.items() if p is not None and not is_lazy(p)}
    if hasattr(module, "weight_shapes"):  # Its weights are quantised.
        shapes = {name: tuple(shape) for name, shape in module.weight_shapes.items()}  # type: ignore[operator, union-attr]
    weights = sorted((name for name in shapes if len(shapes[name]) == 3), key=lambda name: -math.prod(shapes[name]))
    if len(weights) != 2 or not takes_arguments(module, 3):
        return None
    first, (experts, *second) = (shapes[name] for name in weights)
    transposed = first == (experts, second[1], 2 * second[0])
    inner, width = second if transposed else second[::-1]
    if not (transposed or first == (experts, 2 * inner, width)) or not experts * inner * width:
        return None
    biases = [name for name in shapes if name not in weights]
    if [shapes[name] for name in biases] not in ([], [(experts, 2 * inner), (experts, width)]):
        return None
    return Stacks((*weights, *biases), experts, transposed)

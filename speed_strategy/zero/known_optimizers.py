"""The optimizer classes whose arithmetic the engine knows. A subclass may change it, so only the exact type counts."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import optim
from torch.optim import Optimizer

from speed_strategy.ops import FusedAdamW
from speed_strategy.ops.adamw import AdamOptions

ReadGroup = Callable[[Mapping[str, Any]], AdamOptions]

# Those that the fused kernel can stand in for, each with how to read one of its parameter groups.
ADAM: dict[type[Optimizer], ReadGroup] = dict.fromkeys((optim.Adam, optim.AdamW, FusedAdamW), AdamOptions.from_group)
ELEMENTWISE: set[type[Optimizer]] = {
    *ADAM, optim.SGD, optim.Adadelta, optim.Adagrad, optim.Adamax, optim.ASGD, optim.NAdam, optim.RAdam,
    optim.RMSprop, optim.Rprop,
}  # fmt: skip


def register(kind: type[Optimizer], as_adam: ReadGroup | None = None) -> None:
    """Declare that a trainer's own optimizer updates each element on its own."""
    ELEMENTWISE.add(kind)
    if as_adam is not None:
        ADAM[kind] = as_adam

"""`gathered`."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn

from speed_strategy.zero.sharded_parameter import ShardedParameter


@contextmanager
def gathered(module: nn.Module) -> Iterator[None]:
    """Give `module` its whole weights at stage 3, to read, write or generate with. At other stages it does nothing.

    It is no collective: one rank may do it alone. As under DDP, make the same writes on every rank.
    """
    if not isinstance(module, nn.Module):
        raise TypeError(f"gathered needs a torch.nn.Module, but got {type(module).__name__}.")
    owners = dict.fromkeys(p._split.owner for p in module.parameters() if isinstance(p, ShardedParameter))
    for weights in owners:
        weights.holds += 1
    try:
        for weights in owners:
            weights.lend()
        yield
    finally:
        for weights in owners:
            weights.holds -= 1
            weights.reclaim()

"""`gathered`."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn

from speed_strategy.zero.sharded_parameter import Shard


@contextmanager
def gathered(module: nn.Module) -> Iterator[None]:
    """Give `module` its whole weights at stage 3, to read, write or generate with. At other stages it does nothing.

    It is no collective: one rank may do it alone. As under DDP, make the same writes on every rank.
    """
    if not isinstance(module, nn.Module):
        raise TypeError(f"gathered needs a torch.nn.Module, but got {type(module).__name__}.")
    shards = (getattr(param, "_split", None) for param in module.parameters())
    owners = dict.fromkeys(shard.owner for shard in shards if isinstance(shard, Shard))
    for weights in owners:
        weights.holds += 1
    try:
        for weights in owners:
            weights.lend()
        yield
    finally:
        for weights in owners:
            weights.holds -= 1
        for gatherer in {weights.gatherer for weights in owners}:
            gatherer.reclaim()

"""What any layer may ask of the default process group."""

from typing import Any

import torch.distributed as dist


def gather_objects(world_size: int, value: Any) -> list[Any]:
    """Each rank's value. With a `world_size` of 1 no group is used, even if there is one."""
    if world_size == 1 or not dist.is_initialized():
        return [value]
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values

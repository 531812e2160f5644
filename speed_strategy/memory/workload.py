"""What an estimate is made for."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import nn
from torch.optim import Optimizer

from speed_strategy.memory.steps import Steps


@dataclass(frozen=True, kw_only=True)
class Workload:
    """A fit. The model may be on any device, the meta device too, and the machine needn't have `device`.

    Attributes:
        optimizers: None if the model is only evaluated.
        local_ranks: How many ranks each host has.
        steps: None if no batch is known.
        saves: Whether it writes checkpoints.
        in_files: Whether stage 3 gets the model with memory-mapped weights.
    """

    model: nn.Module
    optimizers: Sequence[Optimizer] | None
    device: torch.device
    world_size: int = 1
    local_ranks: int = 1
    autocast_dtype: torch.dtype | None = None
    accumulates: bool = False
    saves: bool = True
    in_files: bool = False
    steps: Steps | None = None

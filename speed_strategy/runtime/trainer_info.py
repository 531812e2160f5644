"""What a trainer has decided about a run."""

from dataclasses import dataclass
from datetime import timedelta

import torch


@dataclass(frozen=True, kw_only=True)
class TrainerInfo:
    device: torch.device
    rank: int
    world_size: int
    # By the trainer's own name, for messages.
    precision: str
    # None unless the precision is a mixed one.
    autocast_dtype: torch.dtype | None
    timeout: timedelta

"""Fabric's own collectives, which a rank may reach while another is still in a backward pass or a step."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from speed_strategy.fabric.launching import LaunchingStrategy
from speed_strategy.fabric.models import Models
from speed_strategy.zero.comm.control import SyncPoint
from speed_strategy.zero.engine import Engine


class MeetingStrategy(LaunchingStrategy):
    """These run on another process group than the engine's, so each side would wait for the other until the timeout."""

    _models: Models | None = None
    _has_left = False

    @property
    def _engine(self) -> Engine | None:
        return None if self._models is None else self._models.partitioned

    def barrier(self, *args: Any, **kwargs: Any) -> None:
        self._meet()
        super().barrier(*args, **kwargs)

    def broadcast(self, obj: Any, src: int = 0) -> Any:
        self._meet()
        return super().broadcast(obj, src)

    def all_reduce(self, tensor: Tensor, group: Any = None, reduce_op: Any = "mean") -> Tensor:
        self._meet(group)
        return super().all_reduce(tensor, group, reduce_op)

    def all_gather(self, tensor: Tensor, group: Any = None, sync_grads: bool = False) -> Tensor:
        self._meet(group)
        return super().all_gather(tensor, group, sync_grads)

    @torch.compiler.disable
    def _meet(self, group: Any = None) -> None:
        if self._models is None or self._engine is None or self._has_left or self.is_alone or not dist.is_initialized():
            return
        if group in (None, dist.group.WORLD):
            self._models.partition().join_the_others(SyncPoint.COLLECTIVE)

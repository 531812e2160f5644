"""The part of Fabric's strategy that connects ranks and runs Fabric's own collectives."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from speed_strategy.runtime import ScriptRuntime, SyncPoint

from ._compat import lf
from .base import SpeedStrategyBase


class ConnectingStrategy(SpeedStrategyBase, lf.strategies.DDPStrategy):
    runtime: ScriptRuntime
    _has_left = False

    def _set_world_ranks(self) -> None:
        if not self.is_alone:
            super()._set_world_ranks()

    def _setup_distributed(self) -> None:
        if not self.is_alone:
            self._set_world_ranks()
            self._connect_ranks()
            super()._setup_distributed()

    def barrier(self, *args: Any, **kwargs: Any) -> None:
        self._meet()
        super().barrier(*args, **kwargs)

    def broadcast(self, obj: Any, src: int = 0) -> Any:
        self._meet()
        return super().broadcast(obj, src)

    def all_reduce(self, tensor: Tensor, group: Any = None, reduce_op: Any = "mean") -> Tensor:
        self._meet(group)
        return tensor if self.is_alone else super().all_reduce(tensor, group, reduce_op)

    def all_gather(self, tensor: Tensor, group: Any = None, sync_grads: bool = False) -> Tensor:
        self._meet(group)
        return super().all_gather(tensor, group, sync_grads)

    @torch.compiler.disable
    def _meet(self, group: Any = None) -> None:
        """A rank may reach a collective of Fabric's while another is still in a backward pass or a step.

        Those run on another process group, so each side would wait for the other until the timeout.
        """
        if not self.runtime.is_partitioned or self._has_left or self.is_alone or not dist.is_initialized():
            return
        if group in (None, dist.group.WORLD):
            self.runtime.join(SyncPoint.COLLECTIVE, None)

"""The part of the strategy that starts no ranks for one device, forks them in a notebook, and connects them."""

import ctypes
import os
import sys
from typing import Any

from torch import Tensor

from speed_strategy._compat import EXTENSION_FILE

from . import _compat, loops
from ._compat import SpeedStrategyBase, pl

_OMP_PAUSE_HARD = 2


class LaunchingStrategy(SpeedStrategyBase, pl.strategies.DDPStrategy):
    def _configure_launcher(self) -> None:
        assert self.cluster_environment is not None
        must_fork = _compat.in_notebook() and not self.cluster_environment.creates_processes_externally
        if self._start_method == "popen" and must_fork and hasattr(os, "fork"):
            self._start_method = "fork"
        if self.is_alone:
            self._layer_sync = None
        elif must_fork and not hasattr(os, "fork"):
            raise RuntimeError(
                "A notebook starts several ranks by forking, which Windows can't. Set devices=1, or run a script."
            )
        elif self._start_method == "fork":
            self._launcher = ForkingLauncher(self, start_method="fork")
            return
        super()._configure_launcher()

    def set_world_ranks(self) -> None:
        if not self.is_alone:
            super().set_world_ranks()

    def reduce(self, tensor: Tensor, group: Any = None, reduce_op: Any = "mean") -> Tensor:
        return tensor if self.is_alone else super().reduce(tensor, group, reduce_op)

    def setup_distributed(self) -> None:
        if self.world_size == 1:
            return
        self.set_world_ranks()
        self._connect_ranks()
        super().setup_distributed()
        if self.lightning_module is not None:
            loops.take_over(self.lightning_module.trainer)


class ForkingLauncher(_compat.MultiProcessingLauncher):
    def launch(self, *args: Any, **kwargs: Any) -> Any:
        # A forked rank would wait for ever for the OpenMP threads that an earlier cell has started. This ends them.
        if sys.platform == "linux" and (pause := getattr(ctypes.CDLL(EXTENSION_FILE), "omp_pause_resource_all", 0)):
            pause(_OMP_PAUSE_HARD)  # type: ignore[operator]
        return super().launch(*args, **kwargs)

"""Starting no ranks for one device, forked ones in a notebook, and meeting those on other hosts."""

import ctypes
import sys
from typing import Any

from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.strategies.launchers import _MultiProcessingLauncher
from lightning.pytorch.trainer.connectors import accelerator_connector
from torch import Tensor

from speed_strategy._compat import EXTENSION_FILE
from speed_strategy.fabric.launching import about_to_launch, check_launcher, connect
from speed_strategy.fabric.one_device import MayBeAlone, being_made, note_other_processes
from speed_strategy.lightning.resuming import resume_together

_OMP_PAUSE_HARD = 2


class LaunchingStrategy(MayBeAlone, DDPStrategy):
    @property
    def launcher(self) -> Any:
        return about_to_launch(self, super().launcher)

    def _configure_launcher(self) -> None:
        check_launcher(self)
        super()._configure_launcher()

    def _declare_one_device(self) -> None:
        """Call while the Trainer is being made."""
        note_other_processes()
        self._layer_sync = None
        if (connector := being_made(accelerator_connector._AcceleratorConnector._lazy_init_strategy)) is not None:
            connector.__class__ = OneDeviceConnector

    def set_world_ranks(self) -> None:
        if not self.is_alone:
            super().set_world_ranks()

    def reduce(self, tensor: Tensor, group: Any = None, reduce_op: Any = "mean") -> Tensor:
        return tensor if self.is_alone else super().reduce(tensor, group, reduce_op)

    def setup_distributed(self) -> None:
        self.set_world_ranks()
        connect(self)
        super().setup_distributed()
        if self.lightning_module is not None:
            resume_together(self.lightning_module.trainer)


def in_notebook() -> bool:
    return accelerator_connector._IS_INTERACTIVE


class ForkingLauncher(_MultiProcessingLauncher):
    def launch(self, *args: Any, **kwargs: Any) -> Any:
        # A forked rank would wait for ever for the OpenMP threads that an earlier cell has started. This ends them.
        if sys.platform == "linux" and (pause := getattr(ctypes.CDLL(EXTENSION_FILE), "omp_pause_resource_all", 0)):
            pause(_OMP_PAUSE_HARD)  # type: ignore[operator]
        return super().launch(*args, **kwargs)


class OneDeviceConnector(accelerator_connector._AcceleratorConnector):
    """Lightning takes every `DDPStrategy` for distributed, and then refuses `scale_batch_size`."""

    @property
    def is_distributed(self) -> bool:
        return False

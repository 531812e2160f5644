"""On one device, a `DDPStrategy` that answers as `SingleDeviceStrategy` does. The Trainer's strategy shares this."""

import sys
import traceback
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

from torch import Tensor

from speed_strategy._logging import notice
from speed_strategy.hosts.launchers import find_launch
from speed_strategy.overrides import overriding

# It goes before either package's `DDPStrategy`.
_Strategy: Any = object


class MayBeAlone(_Strategy):
    """A launcher's variables, and a process group that the script has made, then describe other jobs than this one.

    The cluster environment stays in place, since Lightning finds SLURM's signal to requeue through it.
    """

    @property
    def is_alone(self) -> bool:
        return self.num_processes * self.num_nodes == 1

    @property
    def global_rank(self) -> int:
        return 0 if self.is_alone else super().global_rank

    @property
    def local_rank(self) -> int:
        return 0 if self.is_alone else super().local_rank

    @property
    def node_rank(self) -> int:
        return 0 if self.is_alone else super().node_rank

    @property
    def world_size(self) -> int:
        return 1 if self.is_alone else super().world_size

    @property
    def distributed_sampler_kwargs(self) -> Any:
        return None if self.is_alone else super().distributed_sampler_kwargs

    def barrier(self, *args: Any, **kwargs: Any) -> None:
        if not self.is_alone:
            super().barrier(*args, **kwargs)

    def broadcast(self, obj: Any, src: int = 0) -> Any:
        return obj if self.is_alone else super().broadcast(obj, src)

    def all_gather(self, tensor: Tensor, group: Any = None, sync_grads: bool = False) -> Tensor:
        return tensor if self.is_alone else super().all_gather(tensor, group, sync_grads)

    def teardown(self) -> None:
        # Lightning's environment deletes WORLD_SIZE, which it takes its own launcher to have set.
        with overriding(self.cluster_environment, teardown=lambda: None) if self.is_alone else nullcontext():
            super().teardown()


def note_other_processes() -> None:
    """DDP would refuse this, so it may be a mistake."""
    if (launch := find_launch()) and launch.ranks > 1:
        notice(
            f"{launch.launcher} has {launch.ranks} ranks, but with one device each process trains on its own. "
            "To train together, set devices and num_nodes to match.",
            once="alone",
        )


def being_made(method: Callable[..., Any]) -> Any:
    """The object whose `method` is running, or None. Only the stack leads from a strategy to what is making it."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    return next((frame.f_locals["self"] for frame in frames if frame.f_code is method.__code__), None)

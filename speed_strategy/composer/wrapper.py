"""What `state.model` is on several ranks."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from speed_strategy._compat import tree_leaves
from speed_strategy.fusion.lazy_logits import source_of
from speed_strategy.zero.engine import Engine


class SpeedDataParallel(DistributedDataParallel):
    """Has DDP's type, `module` and `no_sync`, and none of its machinery.

    Composer tells only a DDP which micro-batch is the last, and scripts written for DDP reach for `state.model.module`.
    Algorithms and monitors also keep the `module.` in parameter names, in checkpoints and in logs.
    """

    def __init__(self, module: nn.Module) -> None:
        nn.Module.__init__(self)
        self.module = module
        self.require_backward_grad_sync = self.require_forward_param_sync = True
        self.engine: Engine | None = None
        # Whether this is the forward pass of Composer's own micro-batch, which is followed through its events.
        self.in_micro_batch = False
        self._called = False

    @property
    def process_group(self) -> Any:  # type: ignore[override]
        return dist.group.WORLD

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # `compile_config` compiles `forward`, and the engine's part has to stay outside that.
        return self._through_engine(super().__call__, args, kwargs)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return self.module(*args, **kwargs)
        return self._through_engine(self.module, args, kwargs)

    def _through_engine(self, call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if self._called or (engine := self.engine) is None:
            return call(*args, **kwargs)
        if self.require_forward_param_sync:
            engine.broadcast_buffers()
        self.require_forward_param_sync = torch.is_grad_enabled() and self.require_backward_grad_sync
        # An algorithm may run passes of its own, as SeqLengthWarmup does. DDP would reduce those too.
        extra = torch.is_grad_enabled() and not self.in_micro_batch
        self._called = True
        try:
            with engine.forward() if extra else nullcontext():
                output = call(*args, **kwargs)
        finally:
            self._called = False
        if extra:
            engine.reduce_after(_differentiable(output), self.require_backward_grad_sync)
        return output

    def __getstate__(self) -> dict[str, Any]:
        return nn.Module.__getstate__(self) | {"engine": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        nn.Module.__setstate__(self, state)

    def register_comm_hook(self, *_: Any, **__: Any) -> NoReturn:
        raise NotImplementedError("Speed reduces gradients itself, so a DDP communication hook would never run.")

    def join(self, *_: Any, **__: Any) -> NoReturn:
        raise NotImplementedError("Speed has no join(). Give every rank the same number of batches.")


def _differentiable(output: Any) -> list[Tensor]:
    return [source_of(leaf) for leaf in tree_leaves(output) if isinstance(leaf, Tensor) and leaf.requires_grad]

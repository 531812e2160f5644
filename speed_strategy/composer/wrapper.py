"""What `state.model` is on several ranks."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from speed_strategy.runtime import Runtime


class SpeedDataParallel(DistributedDataParallel):
    """Has DDP's type, `module` and `no_sync`, and none of its machinery.

    Composer tells only a DDP which micro-batch is the last, and scripts written for DDP reach for `state.model.module`.
    Algorithms and monitors also keep the `module.` in parameter names, in checkpoints and in logs.
    """

    def __init__(self, module: nn.Module) -> None:
        nn.Module.__init__(self)
        self.module = module
        self.require_backward_grad_sync = self.require_forward_param_sync = True
        self.runtime: Runtime | None = None
        # Whether this is the forward pass of Composer's own micro-batch, which is followed through its events.
        self.in_micro_batch = False
        self._called = False

    @property
    def process_group(self) -> Any:  # type: ignore[override]
        return dist.group.WORLD

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # `compile_config` compiles `forward`, and the engine's part has to stay outside that.
        return self._through_runtime(super().__call__, args, kwargs)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return self.module(*args, **kwargs)
        return self._through_runtime(self.module, args, kwargs)

    def _through_runtime(self, call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if self._called or (runtime := self.runtime) is None:
            return call(*args, **kwargs)
        runtime.sync_buffers(self, will_reduce=torch.is_grad_enabled() and self.require_backward_grad_sync)
        # An algorithm may run passes of its own, as SeqLengthWarmup does. DDP would reduce those too.
        extra = torch.is_grad_enabled() and not self.in_micro_batch
        self._called = True
        try:
            with runtime.forward() if extra else nullcontext():
                output = call(*args, **kwargs)
        finally:
            self._called = False
        if extra:
            runtime.reduce_after(output, self.require_backward_grad_sync)
        return output

    def __getstate__(self) -> dict[str, Any]:
        return nn.Module.__getstate__(self) | {"runtime": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        nn.Module.__setstate__(self, state)

    def register_comm_hook(self, *_: Any, **__: Any) -> NoReturn:
        raise NotImplementedError("Speed reduces gradients itself, so a DDP communication hook would never run.")

    def join(self, *_: Any, **__: Any) -> NoReturn:
        raise NotImplementedError("Speed has no join(). Give every rank the same number of batches.")

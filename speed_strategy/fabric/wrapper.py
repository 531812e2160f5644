"""What stands between Fabric's module and the user's, where DDP would."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NoReturn

import torch
from torch import nn

from speed_strategy.fabric.models import Models
from speed_strategy.fabric.passes import differentiable


class SpeedModule(nn.Module):
    def __init__(self, module: nn.Module, models: Models, several_ranks: bool) -> None:
        super().__init__()
        self.module = module
        self._models: Models | None = models
        self._several_ranks = several_ranks
        self._synchronises = self._buffers_due = True

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_models": None}

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        before, self._synchronises = self._synchronises, False
        try:
            yield
        finally:
            self._synchronises = before

    # Fabric compiles this module if the user's was compiled. The engine's part has to stay outside that.
    @torch.compiler.disable(recursive=False)
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        with self._before():
            output = self.module(*args, **kwargs)
        self._after(output)
        return output

    @torch.compiler.disable
    def _before(self) -> ExitStack:
        if self._models is None or self._models.engine is None:
            return ExitStack()
        passes = self._models.partition()
        # DDP's rule: a forward pass takes rank 0's buffers if the one before it led to a reduction.
        if self._buffers_due:
            passes.broadcast_buffers(self.module)
        self._buffers_due = self._synchronises and torch.is_grad_enabled()
        return passes.before_forward()

    @torch.compiler.disable
    def _after(self, output: Any) -> None:
        if self._models is not None and self._models.engine is not None:
            self._models.partition().after_forward(self.module, output, self._synchronises)
        elif self._several_ranks and any(param.requires_grad for param in self.parameters()):
            for tensor in differentiable(output):
                tensor.register_hook(_refuse_training)


def _refuse_training(_: Any) -> NoReturn:
    raise RuntimeError(
        "This model is a copy of one that was set up, or its strategy has been torn down, so its gradients would not "
        "be averaged over the ranks. Pass its `.module` to fabric.setup, or freeze it with requires_grad_(False)."
    )

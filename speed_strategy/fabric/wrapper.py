"""What stands between Fabric's module and the user's, where DDP would."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NoReturn

import torch
from torch import nn

from speed_strategy.runtime import ScriptRuntime, differentiable


class SpeedModule(nn.Module):
    def __init__(self, module: nn.Module, runtime: ScriptRuntime, several_ranks: bool) -> None:
        super().__init__()
        self.module = module
        self.require_forward_param_sync = self._synchronises = True
        self._runtime: ScriptRuntime | None = runtime
        self._several_ranks = several_ranks

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_runtime": None}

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
        if self._runtime is None or not self._runtime.is_running:
            return ExitStack()
        return self._runtime.before_forward(self, self.module, self._synchronises)

    @torch.compiler.disable
    def _after(self, output: Any) -> None:
        if self._runtime is not None and self._runtime.is_running:
            self._runtime.after_forward(self.module, output, self._synchronises)
        elif self._several_ranks and any(param.requires_grad for param in self.parameters()):
            for tensor in differentiable(output):
                tensor.register_hook(_refuse_training)


def _refuse_training(_: Any) -> NoReturn:
    raise RuntimeError(
        "This model is a copy of one that was set up, or its strategy has been torn down, so its gradients would not "
        "be averaged over the ranks. Pass its `.module` to fabric.setup, or freeze it with requires_grad_(False)."
    )

"""Routes `optimizer.step` through the engine while the optimizer stays the user's own object."""

from collections.abc import Callable
from types import MethodType
from typing import Any

import torch
from torch.optim import Optimizer

from speed_strategy._compat import DisableTorchFunctionSubclass, profiler_enabled


class StepPatch:
    def __init__(self, optimizer: Optimizer, step: Callable[..., Any], sharded: bool) -> None:
        """If `sharded`, `step` replaces the optimizer's own, and so has to be wrapped in the step hooks."""
        self._optimizer = optimizer
        hooked = Optimizer.profile_hook_step(step) if sharded else step

        def patched(optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
            # Schedulers look at this to warn of being stepped first. They would set it in a wrapper of their own.
            optimizer._opt_called = True  # type: ignore[attr-defined]
            return hooked(optimizer, *args, **kwargs)

        patched._wrapped_by_lr_sched = True  # type: ignore[attr-defined]
        self._attributes: dict[str, Any] = {"step": MethodType(patched, optimizer)}
        if sharded:
            # Or a GradScaler would leave unscaling to the step that this one replaces.
            self._attributes["_step_supports_amp_scaling"] = False
            if getattr(optimizer.zero_grad, "__func__", None) is Optimizer.zero_grad:
                self._attributes["zero_grad"] = MethodType(torch.compiler.disable(_zero_grad), optimizer)
        self._before = {name: value for name, value in vars(optimizer).items() if name in self._attributes}
        vars(optimizer).update(self._attributes)

    def remove(self) -> None:
        for name, value in self._attributes.items():
            if vars(self._optimizer).get(name) is value:
                del vars(self._optimizer)[name]
                if name in self._before:
                    setattr(self._optimizer, name, self._before[name])


def _zero_grad(optimizer: Optimizer, set_to_none: bool = True) -> None:
    """torch's own takes several Python calls for each weight that is split or sharded."""
    if not set_to_none or profiler_enabled():
        Optimizer.zero_grad(optimizer, set_to_none)
        return
    with DisableTorchFunctionSubclass():
        for group in optimizer.param_groups:
            for param in group["params"]:
                param._grad = None

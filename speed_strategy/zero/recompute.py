"""The option `activation_checkpointing`."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from speed_strategy.config import SpeedConfig
from speed_strategy.zero.units import find_units, select_modules


class Recomputed:
    """Stands where `Module.compile` puts a module's call, which copies and pickles leave out."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self.inner: Callable[..., Any] | None = module._compiled_call_impl
        module._compiled_call_impl = self

    def remove(self) -> None:
        if self._module._compiled_call_impl is self:
            del self._module._compiled_call_impl
            if self.inner is not None:
                self._module._compiled_call_impl = self.inner

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        call = self.inner or self._module._call_impl
        if not torch.is_grad_enabled():
            return call(*args, **kwargs)
        # The repeat must start from what the first run saw, and must not update running statistics or a KV cache again.
        buffers = [
            (m._buffers, k, v.clone()) for m in self._module.modules() for k, v in m._buffers.items() if v is not None
        ]
        arguments = _with_copied_caches((args, kwargs))
        runs = 0

        def run(*inputs: Any) -> Any:
            nonlocal runs
            runs += 1
            if runs == 1:
                return call(*args, **kwargs)
            current: list[Any] = [(owner, name, owner[name]) for owner, name, _ in buffers]
            try:
                for owner, name, value in buffers:
                    owner[name] = value.clone()
                again, keywords = _with_copied_caches(arguments)
                return call(*again, **keywords)
            finally:
                for owner, name, value in current:
                    owner[name] = value

        # From its inputs, checkpoint learns which devices' random state to keep.
        tensors = [value for value in (*args, *kwargs.values()) if isinstance(value, torch.Tensor)]
        return checkpoint(run, *tensors, use_reentrant=False)


def _with_copied_caches(value: Any) -> Any:
    """transformers' caches grow by rebinding their tensors, so a copy may share those."""
    if type(value) in (list, tuple):
        return type(value)(map(_with_copied_caches, value))
    if type(value) is dict:
        return {key: _with_copied_caches(item) for key, item in value.items()}
    if any(kind.__module__ == "transformers.cache_utils" for kind in type(value).__mro__):
        value = copy.copy(value)
        vars(value).update(_with_copied_caches(vars(value)))
    return value


def recompute(model: nn.Module, config: SpeedConfig) -> list[Recomputed]:
    choice = config.activation_checkpointing
    if isinstance(choice, tuple):
        return [Recomputed(module) for module in select_modules(model, choice, "activation_checkpointing")]
    if not choice:
        return []
    units = [unit for unit in find_units(model, config.units) if next(unit.parameters(), None) is not None]
    if not units:
        raise ValueError(
            "activation_checkpointing found no repeated blocks in the model. Name the modules or classes to "
            'checkpoint, as in activation_checkpointing=["Block"].'
        )
    return [Recomputed(unit) for unit in units[::choice]]

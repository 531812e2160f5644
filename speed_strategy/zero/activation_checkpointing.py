"""Implements the option `activation_checkpointing`: chosen modules run their forward again during backward."""

import copy
from collections.abc import Callable
from itertools import islice
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from speed_strategy._compat import tree_leaves
from speed_strategy.config import SpeedConfig
from speed_strategy.zero.units import find_units, select_modules


class Recomputed:
    """Checkpoints a module's call.

    It is installed where `Module.compile` puts a compiled call, so copies and pickles of the module leave it out.
    """

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self.inner: Callable[..., Any] | None = module._compiled_call_impl
        module._compiled_call_impl = self

    def stay_installed(self) -> None:
        """`Module.compile` takes this one's place if it is called during the fit."""
        if not hasattr(call := self._module._compiled_call_impl, "inner"):
            self.inner, self._module._compiled_call_impl = call, self

    def remove(self) -> None:
        if self._module._compiled_call_impl is self:
            del self._module._compiled_call_impl
            if self.inner is not None:
                self._module._compiled_call_impl = self.inner

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        call = self.inner or self._module._call_impl
        if not torch.is_grad_enabled():
            return call(*args, **kwargs)
        # The recomputation must see what the first run saw, and must not update a statistic, a counter or a KV cache a
        # second time.
        modules = list(self._module.modules())
        attributes = [_attributes_to_repeat_with(vars(module)) for module in modules]
        arguments = _with_copied_caches((args, kwargs))
        runs = 0

        def run(*inputs: Any) -> Any:
            nonlocal runs
            runs += 1
            if runs == 1:
                return call(*args, **kwargs)
            current = [module.__dict__ for module in modules]
            try:
                for module, own in zip(modules, attributes, strict=True):
                    object.__setattr__(module, "__dict__", _attributes_to_repeat_with(own))
                again, keywords = _with_copied_caches(arguments)
                return call(*again, **keywords)
            finally:
                for module, own in zip(modules, current, strict=True):
                    object.__setattr__(module, "__dict__", own)

        # checkpoint watches its inputs for changes, and learns from them which devices' random state to keep.
        tensors = [value for value in tree_leaves((args, kwargs)) if isinstance(value, torch.Tensor)]
        tensors += [torch.empty(0, device=param.device) for param in islice(self._module.parameters(), 1)]
        return checkpoint(run, *tensors, use_reentrant=False)


def _attributes_to_repeat_with(attributes: dict[str, Any]) -> dict[str, Any]:
    buffers = {name: None if value is None else value.clone() for name, value in attributes["_buffers"].items()}
    return attributes | {"_buffers": buffers}


def _with_copied_caches(value: Any) -> Any:
    """A shallow copy of a transformers cache is enough, since caches grow by rebinding their tensors."""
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

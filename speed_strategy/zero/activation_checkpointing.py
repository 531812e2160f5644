"""Has modules run their forward again in backward, for the options `activation_checkpointing` and `tile_mlps`."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from speed_strategy._compat import tree_leaves
from speed_strategy.config import SpeedConfig
from speed_strategy.zero.repeating import ModuleState
from speed_strategy.zero.tiling import Tiling, find_tilings
from speed_strategy.zero.units import find_units, select_modules


class Recomputed:
    """Checkpoints a module's call as a whole, or in tiles, or both.

    It is installed where `Module.compile` puts a compiled call, so copies and pickles of the module leave it out.
    """

    def __init__(self, module: nn.Module, as_a_whole: bool, tiling: Tiling | None, offloads: bool) -> None:
        self._module, self._as_a_whole, self.tiling = module, as_a_whole, tiling
        self._slots = torch.compiler.disable(_slots) if offloads else None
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
        if self.tiling is not None:
            call = partial(self.tiling.run, call)
        if not self._as_a_whole or not torch.is_grad_enabled():
            return call(*args, **kwargs)
        # checkpoint watches its inputs for changes, and learns from them which devices' random state to keep.
        tensors = [*{id(leaf): leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)}.values()]
        # The repeat takes its inputs from checkpoint, since a reference here would keep an offloaded one in memory.
        slots = self._slots(tensors) if self._slots else {}
        arguments = _copied((args, kwargs), lambda leaf: slots.get(id(leaf), leaf))
        first, state = [(args, kwargs)], ModuleState(self._module)

        def run(*inputs: Tensor) -> Any:
            if first:
                given, keywords = first.pop()
                return call(*given, **keywords)
            given, keywords = _copied(arguments, lambda leaf: inputs[leaf.index] if type(leaf) is _Slot else leaf)
            with state.restored():
                return call(*given, **keywords)

        tensors += [torch.empty(0, device=param.device) for param in islice(self._module.parameters(), 1)]
        return checkpoint(run, *tensors, use_reentrant=False)


@dataclass
class _Slot:
    index: int


def _slots(tensors: list[Tensor]) -> dict[int, _Slot]:
    """For those that a copy can stand for. Saved-tensor hooks lose a subclass and attributes."""
    return {id(each): _Slot(index) for index, each in enumerate(tensors) if type(each) is Tensor and not vars(each)}


def _copied(value: Any, convert: Callable[[Any], Any]) -> Any:
    """A repeat must not add to a KV cache again. A shallow copy is enough, since caches rebind their tensors."""
    if type(value) in (list, tuple):
        return type(value)(_copied(item, convert) for item in value)
    if type(value) is dict:
        return {key: _copied(item, convert) for key, item in value.items()}
    if any(kind.__module__ == "transformers.cache_utils" for kind in type(value).__mro__):
        value = copy.copy(value)
        vars(value).update(_copied(vars(value), convert))
    return convert(value)


def recompute(model: nn.Module, config: SpeedConfig) -> list[Recomputed]:
    whole, tilings = _checkpointed(model, config), {tiling.module: tiling for tiling in find_tilings(model, config)}
    return [
        Recomputed(module, module in whole, tilings.get(module), offloads=config.offload_activations)
        for module in dict.fromkeys([*whole, *tilings])
    ]


def _checkpointed(model: nn.Module, config: SpeedConfig) -> list[nn.Module]:
    choice = config.activation_checkpointing
    if isinstance(choice, tuple):
        return select_modules(model, choice, "activation_checkpointing")
    if not choice:
        return []
    units = [unit for unit in find_units(model, config.units) if next(unit.parameters(), None) is not None]
    if not units:
        raise ValueError(
            "activation_checkpointing found no repeated blocks in the model. Name the modules or classes to "
            'checkpoint, as in activation_checkpointing=["Block"].'
        )
    return units[::choice]

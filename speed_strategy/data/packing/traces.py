"""Undoes what the probe's calls of a training step do to the model."""

import copy
from collections import Counter, defaultdict, deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from speed_strategy._compat import tree_leaves
from speed_strategy._transformers_compat import leaving_no_recorders
from speed_strategy.data.fingerprint import random_state_kept
from speed_strategy.ops.core.autocast import is_linear_layer, operand

_CONTAINERS = (dict, defaultdict, Counter, list, deque, set)
_PLAIN = (*_CONTAINERS, tuple, str, int, float, np.number, Tensor, type(None))
# A larger container holds data, and not a step's records.
_MOST_ITEMS = 1000
_WRITING = ("__set__", "__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__")
_ALIASING = ("__get__", "__getitem__", "detach", "view", "flatten", "reshape")


class Writes(TorchFunctionMode):
    """Copies each parameter that a step is about to change, such as an average's. All would take too much room."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self._before: dict[nn.Parameter, Tensor] = {}
        # A step may write through `.data`, which is another tensor.
        self._by_address = {param.data_ptr(): param for param in model.parameters() if type(param) is nn.Parameter}
        # A sharded parameter has no address, so its aliases are noted as they are made, and kept alive.
        self._aliases: dict[int, tuple[Tensor, nn.Parameter]] = {
            id(param): (param, param) for param in model.parameters() if type(param) is not nn.Parameter
        }

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name in _WRITING or (name.endswith("_") and not name.endswith("__") and name != "requires_grad_"):
            for param in map(self._owner, tree_leaves(args[:1])):
                if param is not None and param not in self._before:
                    self._before[param] = param.detach().to("cpu", copy=True)
        result = func(*args, **kwargs or {})
        if name in _ALIASING and args and id(args[0]) in self._aliases and isinstance(result, Tensor):
            self._aliases[id(result)] = result, self._aliases[id(args[0])][1]
        return result

    def _owner(self, target: Any) -> nn.Parameter | None:
        if id(target) in self._aliases:
            return self._aliases[id(target)][1]
        with suppress(RuntimeError):
            return self._by_address.get(target.data_ptr() if type(target) in (Tensor, nn.Parameter) else -1)
        return None

    @contextmanager
    def undone(self) -> Iterator[None]:
        try:
            yield
        finally:
            for param, before in self._before.items():
                param.data.copy_(before)


@contextmanager
def leaving_no_trace(model: nn.Module, device: torch.device) -> Iterator[None]:
    """Evaluation mode, after which the modules' attributes and all random numbers are as they were."""
    with ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng([device] if device.type == "cuda" else []))
        stack.enter_context(random_state_kept())
        stack.enter_context(torch.no_grad())
        stack.enter_context(leaving_no_recorders(model))
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        # In evaluation, nn.MultiheadAttention would take a path that training doesn't.
        stack.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
        torch.backends.mha.set_fastpath_enabled(False)
        for param in model.parameters():
            stack.callback(_set_trained, param, param.requires_grad)
        for module in model.modules():
            for value in (*_state_in(module), *_containers_in(vars(module), depth=3)):
                stack.callback(_put_back, value, value.clone() if type(value) is Tensor else copy.copy(value))
            module.training = False
            _replace_zeros(module, device)
        yield


def _state_in(module: nn.Module) -> Iterator[Any]:
    """Its tensors, and the state of the plain objects that it holds, such as a running mean."""
    values = [*vars(module).values(), *module._buffers.values()]
    for value in vars(module).values():
        state = getattr(value, "__dict__", None)
        if type(state) is not dict or isinstance(value, Tensor) or type(value).__module__.startswith("speed_strategy"):
            continue
        if all(isinstance(each, _PLAIN) for each in state.values()):
            yield from _containers_in(state, depth=2)
            values += [each for each in state.values() if type(each) is Tensor and each.numel() <= _MOST_ITEMS]
    yield from (value for value in values if type(value) is Tensor and not value.is_meta)


def _containers_in(value: Any, depth: int) -> Iterator[Any]:
    if type(value) in _CONTAINERS:
        yield value
        if depth and len(value) <= _MOST_ITEMS:
            for item in value.values() if isinstance(value, dict) else value:
                yield from _containers_in(item, depth - 1)


def _replace_zeros(module: nn.Module, device: torch.device) -> None:
    """Such as a table of positions or a convolution, which would be seen only once it has been trained."""
    if is_linear_layer(module) or isinstance(module, nn.Linear):
        return
    for name, param in [*module._parameters.items()]:
        if param is not None and param.is_floating_point() and not operand(param).any():
            noise = torch.randn(param.shape, generator=torch.Generator().manual_seed(0))
            module._parameters[name] = nn.Parameter(noise.to(device, param.dtype))


def _set_trained(param: nn.Parameter, is_trained: bool) -> None:
    if param.requires_grad != is_trained:
        param.requires_grad_(is_trained)


def _put_back(value: Any, before: Any) -> None:
    if isinstance(value, Tensor):
        if value.shape == before.shape and not value.is_inference() and value._version and not value.equal(before):
            value.copy_(before)
    else:
        value.clear()
        (value.extend if isinstance(value, list | deque) else value.update)(before)

"""Confirms what a function computes by running it, and its backward, on small inputs."""

import copy
import dis
import inspect
import logging
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from speed_strategy.fusion.patch import own_forward, unobserved

_CONSTANTS = (type(None), int, float, str, torch.dtype, torch.device, type, ModuleType, logging.Logger)
# Their functions' caches are no state of a caller's.
_LIBRARIES = ("torch", "einops", "warnings")


class NotFusable(Exception):
    """A module looks fusable, but isn't. The message says why."""


@contextmanager
def probing() -> Iterator[None]:
    """Whatever modes the caller is in, probes run in fp32 on the CPU, and leave the random stream alone."""
    with (
        torch.random.fork_rng(devices=[]),
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast("cpu", enabled=False),
        torch.device("cpu"),
        warnings.catch_warnings(),
    ):
        warnings.simplefilter("ignore")
        yield


def normal(*shape: int, seed: int = 0) -> Tensor:
    return torch.randn(shape, dtype=torch.float32, generator=torch.Generator().manual_seed(seed))


def observe(function: Callable[..., Any], inputs: Sequence[Tensor]) -> list[Tensor]:
    """The function's outputs, and then its inputs' gradients."""
    leaves = [tensor.clone().requires_grad_() for tensor in inputs]
    random_state = torch.get_rng_state()
    try:
        result = function(*leaves)
        outputs = list(result) if type(result) is tuple else [result]
        upstream = [normal(*output.shape, seed=100 + index) for index, output in enumerate(outputs)]
        grads = torch.autograd.grad(outputs, leaves, upstream)
    except NotFusable:
        raise
    except Exception as error:
        raise NotFusable(f"it raised {type(error).__name__} on a probe") from error
    if not torch.equal(random_state, torch.get_rng_state()):
        raise NotFusable("it draws random numbers")
    return [*(output.detach() for output in outputs), *grads]


def agree(actual: Sequence[Tensor], expected: Sequence[Tensor]) -> bool:
    """Equal to within fp32 rounding, judged row by row, since a probe's rows differ in scale."""
    if [(t.shape, t.dtype) for t in actual] != [(t.shape, t.dtype) for t in expected]:
        return False
    return all(
        bool(((a - e).abs() <= 2e-5 * e.abs().amax(-1, keepdim=True)).all())
        for a, e in zip(actual, expected, strict=True)
    )


def as_function(module: nn.Module, names: Sequence[str], training: bool) -> Callable[..., Any]:
    """A childless module's forward as a function of its inputs and then the named parameters. It runs on a copy."""

    def function(*tensors: Tensor) -> Any:
        inputs, parameters = tensors[: len(tensors) - len(names)], tensors[len(tensors) - len(names) :]
        return call_on_copy(module, dict(zip(names, parameters, strict=True)), training, inputs)

    return function


def call_on_copy(
    module: nn.Module,
    parameters: dict[str, Tensor],
    training: bool,
    inputs: Sequence[Tensor],
    forward: Callable[..., Any] = own_forward,
) -> Any:
    """The module's forward with other parameters. Its children are copied whole, so they should have none."""
    stand_in = copy.copy(module)
    attributes = vars(stand_in)
    attributes.update({name: copy.copy(v) for name, v in attributes.items() if isinstance(v, list | dict | set)})
    attributes["_parameters"].update(parameters)
    attributes["_modules"] = copy.deepcopy(module._modules)
    for part in stand_in.modules():
        part.training = training
    before = [*map(_contents, stand_in.modules())]
    output = forward(stand_in, *inputs)
    if [*map(_contents, stand_in.modules())] != before:
        raise NotFusable("its forward changes its attributes")
    return output


def is_composite(output: Any) -> bool:
    """Whether several of torch's ops lie between this tensor and the leaves that it was computed from."""
    return any(node is not None and not hasattr(node, "variable") for node, _ in output.grad_fn.next_functions)


def _contents(module: nn.Module) -> list[Any]:
    """A value that changes if one is rebound, or grows."""
    return [(name, id(v), len(v) if isinstance(v, list | dict | set) else 0) for name, v in vars(module).items()]


def cell_contents(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # The variable was never assigned.
        return None


def is_compiled_function(function: Any) -> bool:
    return hasattr(function, "get_compiler_config")


class ConfirmedFunction:
    """A file's function, and the globals that it reads. It refuses one with state, which a probe could spoil."""

    def __init__(self, live: dict[str, Any], name: str) -> None:
        self._name, self._globals = name, {(id(live), name): (live, name, live[name])}
        self._seen: set[FunctionType] = set()
        self._check(live[name])

    def holds(self) -> bool:
        for namespace, name, value in self._globals.values():  # noqa: SIM110 (A generator would cost more.)
            if namespace.get(name) is not value:
                return False
        return True

    def _check(self, value: Any) -> None:
        if is_compiled_function(value):
            raise NotFusable(f"torch.compile runs {self._name}")
        if isinstance(value, _CONSTANTS):
            return
        if isinstance(value, partial):
            value = (value.func, *value.args, *value.keywords.values())
        if isinstance(value, tuple):
            for each in value:
                self._check(each)
        elif not callable(value) or inspect.ismethod(value):
            self._refuse()
        elif isinstance(function := inspect.unwrap(value), FunctionType):
            if function not in self._seen and (function.__module__ or "").partition(".")[0] not in _LIBRARIES:
                self._seen.add(function)
                self._check((*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()))
                self._check(tuple(map(cell_contents, function.__closure__ or ())))
                self._follow(function.__code__, function.__globals__)
        elif isinstance(value, nn.Module):
            # With the package `kernels`, transformers wraps its functions in modules that hold nothing.
            if vars(value).keys() - vars(nn.Module()).keys() or value._buffers or value._parameters or value._modules:
                self._refuse()
        elif not isinstance(value, torch.jit.ScriptFunction) and getattr(value, "__dict__", None):
            self._refuse()

    def _follow(self, code: CodeType, namespace: dict[str, Any]) -> None:
        for step in dis.get_instructions(code):
            if step.opname in ("STORE_GLOBAL", "STORE_ATTR"):
                self._refuse()
            if isinstance(step.argval, CodeType):
                self._follow(step.argval, namespace)
            elif step.opname == "LOAD_GLOBAL" and (name := step.argval) in namespace:
                self._globals[id(namespace), name] = namespace, name, namespace[name]
                self._check(namespace[name])

    def _refuse(self) -> None:
        raise NotFusable(f"{self._name} has state, such as a cache")


class Confirmed:
    """A module as it was when probed. What the probe showed holds for as long as the module stays so."""

    def __init__(self, module: nn.Module) -> None:
        self._module, self._kind, self._forward = module, type(module), type(module).forward
        self._settings = [(k, v) for k, v in vars(module).items() if not k.startswith("_") and k != "training"]

    def holds_for(self, module: Any) -> bool:
        if module is not self._module or type(module) is not self._kind or self._kind.forward is not self._forward:
            return False
        for name, value in self._settings:  # noqa: SIM110 (A generator would cost more than the comparisons.)
            if module.__dict__.get(name) is not value:
                return False
        return True

    def can_be_left_out(self, module: Any) -> bool:
        """Whether a parent may do this module's work without calling it."""
        return self.holds_for(module) and unobserved(module)

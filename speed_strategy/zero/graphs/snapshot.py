"""Records the Python state that a block's forward can see. A graph is valid for as long as that stays the same."""

import dis
import logging
import operator
import os
import random
import re
import sys
import weakref
from collections import UserDict, UserList, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from contextvars import ContextVar
from functools import partial
from itertools import chain
from types import (
    BuiltinMethodType,
    FrameType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    WrapperDescriptorType,
)
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules import module as module_globals
from torch.optim import Optimizer

from speed_strategy._compat import KERNEL_SETTINGS, DisableTorchFunctionSubclass, GlobalStateGuard
from speed_strategy.zero.graphs.calls import NotCapturable, compiled_name, is_library, is_repeatable

# A limit, since every call of the block compares all the values.
_MOST_VALUES = 20_000
_HOOKS = ("forward_hooks", "forward_pre_hooks", "backward_hooks", "backward_pre_hooks")
# The libraries' classes whose instances have state that user code changes or reads, and the modules that have more.
_STATEFUL = (nn.Module, Optimizer)
_STATEFUL_MODULE = re.compile(r"torch\.[a-z]|speed_strategy\.(?!fusion|ops|zero)")
# The standard library's packages whose objects are constant or watched, and the exceptions among those and NumPy's.
_TRANSPARENT = {
    "_abc", "_collections", "argparse", "builtins", "collections", "dataclasses", "datetime", "decimal", "enum",
    "fractions", "functools", "inspect", "operator", "pathlib", "re", "types", "typing",
}  # fmt: skip
_OPAQUE = (Iterator, UserDict, UserList, bytearray, memoryview, np.ndarray)
_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState)


class _Variable:
    """A variable, a slot or a weak reference, as a container of one value or of none."""

    def __init__(self, read: Callable[[], Any]) -> None:
        self._read = read

    def __iter__(self) -> Iterator[Any]:
        try:
            return iter((self._read(),))
        except (AttributeError, LookupError, ValueError):
            return iter(())


class Snapshot:
    """All that is reachable from the block's attributes and classes, and from the globals of the code that it runs."""

    def __init__(self, block: nn.Module) -> None:
        # Live views of the watched containers, and the values that they held, concatenated.
        self._containers: list[Iterable[Any]] = []
        self._values: list[Any] = []
        self._names: list[tuple[str, int]] = []
        self._tensors: list[Tensor] = []
        self._places: list[Any] = []
        self._seen: dict[int, Any] = {}
        self._modules: list[ModuleType] = []
        self._globals: set[tuple[int, str]] = set()
        self._environment: set[str] = set()
        self._settings = GlobalStateGuard()
        global_hooks = [getattr(module_globals, f"_global_{kind}") for kind in _HOOKS]
        if any(global_hooks) or any(getattr(module, f"_{kind}") for module in block.modules() for kind in _HOOKS):
            raise NotCapturable("it has hooks")
        self._add(global_hooks, "the hooks of all modules")
        for setting in KERNEL_SETTINGS:
            self._watch(_Variable(setting), ["one of torch's global settings"])
        self._add(block, "self")

    def add_globals(self, frame: FrameType) -> None:
        """Call this before the frame runs."""
        if id(frame.f_code) in self._seen:
            return
        self._seen[id(frame.f_code)] = frame.f_code
        # A string may be a name for getattr.
        names = [*frame.f_code.co_names, *(each for each in frame.f_code.co_consts if type(each) is str)]
        namespaces = [frame.f_globals, frame.f_builtins, *map(vars, (*self._modules, *_local_modules(frame)))]
        for namespace in namespaces:
            for name in filter(namespace.__contains__, names):
                if isinstance(value := namespace[name], ModuleType):
                    if all(vars(value) is not each for each in namespaces):
                        namespaces.append(vars(value))
                elif (id(namespace), name) not in self._globals:
                    self._globals.add((id(namespace), name))
                    self._watch(_Variable(partial(operator.getitem, namespace, name)), [name])

    def add_environment_variable(self, name: str) -> None:
        if name not in self._environment:
            self._environment.add(name)
            # Each read makes a new string, and `change` is quick only if it meets the same objects.
            self._watch(_Variable(lambda: sys.intern(os.environ[name])), [f"the environment variable {name}"])

    def change(self) -> str | None:
        """The name of something that has changed, if anything has."""
        now = [*chain.from_iterable(self._containers)]
        if len(now) != len(self._values) or not all(map(operator.is_, now, self._values)):
            for container, (name, start), (_, stop) in zip(
                self._containers, self._names, [*self._names[1:], ("", None)], strict=True
            ):
                if not _same([*container], self._values[start:stop]):
                    return name
        if _places(self._tensors) != self._places:
            return "the memory or the requires_grad of one of its tensors"
        return None if self._settings.check() else "one of torch's global settings"

    def _watch(self, container: Iterable[Any], names: list[str], name: str | None = None) -> None:
        values = [*container]
        self._containers.append(container)
        self._names.append((name or names[0], len(self._values)))
        self._values += values
        if len(self._values) > _MOST_VALUES:
            raise NotCapturable("it refers to too many Python objects to check for changes, such as a trainer")
        for value, own_name in zip(values, names, strict=False):
            self._add(value, own_name)

    def _add(self, value: Any, name: str) -> None:
        # The environment's variables are watched one by one, as they are read.
        if id(value) in self._seen or value is os.environ:
            return
        self._seen[id(value)] = value
        kind = type(value)
        if isinstance(value, Tensor):
            if value.layout is not torch.strided or kind.__torch_dispatch__ is not Tensor.__torch_dispatch__:
                raise NotCapturable(f"{name} is a sparse tensor, or of a class with its own kernels")
            self._tensors.append(value)
            self._places += _places([value])
        elif isinstance(value, ModuleType):
            self._modules.append(value)
        elif isinstance(value, logging.Logger):
            self._watch(_Variable(value.getEffectiveLevel), [f"the level of {name}"])
        elif isinstance(value, _GENERATORS):
            raise NotCapturable(f"{name} draws random numbers on the host")
        elif isinstance(value, dict):
            self._watch(value.values(), [f"{name}[{key!r}]" for key in value], name)
        elif isinstance(value, list | tuple | set | deque):
            self._watch(value, [f"an item of {name}"] * len(value), name)
        elif isinstance(value, MethodType):
            self._add(value.__self__, name)
            self._add(value.__func__, name)
        elif isinstance(value, BuiltinMethodType):
            if value.__module__ is None:
                self._add(value.__self__, name)
        elif isinstance(value, partial):
            # A profile function doesn't hear of a call from C to C.
            if isinstance(value.func, BuiltinMethodType) and not is_repeatable(called := compiled_name(value.func)):
                raise NotCapturable(f"{name} calls {called}, which a replay would leave out")
            self._add((value.func, value.args, value.keywords), name)
        elif isinstance(value, weakref.ref):
            self._watch(_Variable(value), [name])
        elif isinstance(value, ContextVar):
            self._watch(_Variable(value.get), [name])
        elif isinstance(value, FunctionType):
            if not is_library(value.__globals__.get("__name__")):
                for default in (*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()):
                    self._add(default, f"a default of {name}")
                for variable, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
                    self._watch(_Variable(partial(getattr, cell, "cell_contents")), [variable])
        elif isinstance(value, type):
            for base in value.__mro__:
                if not is_library(base.__module__) and (base is value or id(base) not in self._seen):
                    self._seen[id(base)] = base
                    self._watch_attributes(base, base.__name__)
        elif _hides_state(kind):
            raise NotCapturable(f"there is no telling when {name} changes, since its type is {kind.__name__}")
        elif _shows_state(kind):
            with suppress(TypeError):  # It has no __dict__.
                self._watch_attributes(value, name)
            for slot in _slots(kind):
                self._watch(_Variable(partial(slot.__get__, value)), [f"{name}.{slot.__name__}"])
            self._add(kind, name)

    def _watch_attributes(self, owner: Any, name: str) -> None:
        attributes = vars(owner)
        name = name.replace("._modules['", ".").removesuffix("']") if isinstance(owner, nn.Module) else name
        self._watch(attributes.values(), [f"{name}.{key}" for key in attributes], f"an attribute of {name}")


def _local_modules(frame: FrameType) -> list[ModuleType]:
    """Those that the frame is given, and those that it is going to import."""
    found: list[Any] = [*frame.f_locals.values()]
    for each in dis.get_instructions(frame.f_code):
        if each.opname == "IMPORT_NAME":
            relative = f"{frame.f_globals.get('__package__')}.{each.argval}".rstrip(".")
            found += map(sys.modules.get, (each.argval, each.argval.partition(".")[0], relative))
    return [each for each in found if issubclass(type(each), ModuleType)]


def _shows_state(kind: type) -> bool:
    """Whether an instance's attributes are to be watched."""
    if issubclass(kind, _STATEFUL) or kind.__name__.endswith("Namespace") or not is_library(kind.__module__):
        return True
    return _STATEFUL_MODULE.match(kind.__module__) is not None


def _hides_state(kind: type) -> bool:
    """Whether an instance may change in a way that its watched attributes don't show."""
    package = str(kind.__module__).partition(".")[0]
    if issubclass(kind, _OPAQUE):
        return True
    if is_library(package):
        return package in sys.stdlib_module_names and package not in _TRANSPARENT
    return any(_is_written_in_c(base) for base in kind.__mro__ if not is_library(base.__module__))


def _is_written_in_c(kind: type) -> bool:
    """Such a class has a compiled constructor or compiled operators of its own."""
    new = vars(kind).get("__new__")
    operators = (each for each in vars(kind).values() if isinstance(each, WrapperDescriptorType))
    return getattr(new, "__self__", None) is kind or any(each.__objclass__ is kind for each in operators)


def _slots(kind: type) -> list[MemberDescriptorType]:
    members = (member for base in kind.__mro__ if "__slots__" in vars(base) for member in vars(base).values())
    return [member for member in members if isinstance(member, MemberDescriptorType)]


def _same(now: list[Any], before: list[Any]) -> bool:
    return len(now) == len(before) and all(
        a is b or (type(a) is type(b) and type(a) in (int, float, str) and a == b)
        for a, b in zip(now, before, strict=True)
    )


def as_stored(tensor: Tensor) -> Tensor:
    """What a graph's kernels read: of a split weight, that is its 16-bit half."""
    return split.half if (split := vars(tensor).get("_split")) else tensor


def _places(tensors: list[Tensor]) -> list[Any]:
    """A graph keeps the memory that it reads, so no other tensor can come to have the same address."""
    with DisableTorchFunctionSubclass():
        return [(as_stored(each).data_ptr(), each.requires_grad) for each in tensors]

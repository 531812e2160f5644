"""Finds the norms whose output goes only into linear layers, so that under autocast the norm may write 16 bits.

Otherwise each of those layers casts the fp32 output and saves its own copy: five in a Llama block, where two will do.
That adds a fifth to the block's saved activations, and eleven kernels to its forward and backward.

The parent's source is read rather than run, which covers every branch. Without source, nothing is found.
"""

import ast
import functools
import inspect
import re
import sys
import textwrap
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from types import CodeType
from typing import Any

import torch
from torch import nn

from speed_strategy.fusion.patch import unobserved
from speed_strategy.fusion.tracing import REWRITTEN
from speed_strategy.ops.core.autocast import is_linear_layer

_SAME_IN_EVERY_DTYPE = ("shape", "size", "dim", "ndim", "device")
_BETWEEN_CALLER_AND_NORM = ("speed_strategy.fusion.", "torch.nn.modules.module")


@dataclass
class Readers:
    """The modules that a norm's output passes through: each one's parent, its name there, itself and its class."""

    caller: CodeType
    path: list[tuple[nn.Module, str, nn.Module, type]] = field(default_factory=list)

    def is_the_caller(self) -> bool:
        """Whether the forward that was read is calling the norm, and not other code of the user's."""
        frame: Any = sys._getframe(1)
        while frame.f_globals.get("__name__", "").startswith(_BETWEEN_CALLER_AND_NORM):
            frame = frame.f_back
        # Compare file and line, since residuals.py runs a recompiled copy of the forward.
        code, caller = frame.f_code, self.caller
        same = (code.co_firstlineno, code.co_filename) == (caller.co_firstlineno, caller.co_filename)
        return same or code.co_filename == REWRITTEN

    def only_multiply(self) -> bool:
        """Whether no module on the path has been hooked or replaced, by a LoRA layer for instance."""
        modules = []
        for parent, name, module, kind in self.path:
            if parent._modules.get(name) is not module or type(module) is not kind:
                return False
            modules.append(module)
        return unobserved(*modules)


class Forward:
    """The syntax tree of a forward method."""

    def __init__(self, function: ast.FunctionDef) -> None:
        self.function = function
        self.parameters = [argument.arg for argument in (*function.args.posonlyargs, *function.args.args)]
        self.parents = {child: node for node in ast.walk(function) for child in ast.iter_child_nodes(node)}

    def in_a_context(self, node: ast.AST) -> bool:
        """A `with` block or a decorator may turn autocast off."""
        while node is not self.function:
            node = self.parents[node]
            if isinstance(node, ast.With):
                return True
        return any(re.search("cast|custom_fwd|fp32|float", ast.unparse(d)) for d in self.function.decorator_list)

    def attribute_of_self(self, node: ast.AST) -> str | None:
        on_self = isinstance(node, ast.Attribute) and getattr(node.value, "id", None) == self.parameters[0]
        return node.attr if on_self else None  # type: ignore[attr-defined]


@functools.cache
def parse(forward: Callable[..., Any]) -> Forward | None:
    try:
        function = ast.parse(textwrap.dedent(inspect.getsource(forward))).body[0]
    except (OSError, TypeError, SyntaxError):
        return None
    return Forward(function) if isinstance(function, ast.FunctionDef) and function.args.args else None


def find_readers(parent: nn.Module, name: str) -> Readers | None:
    """The readers of the output of `parent`'s child `name`, if they are all linear layers."""
    forward = parse(type(parent).forward)
    if forward is None:
        return None
    readers = Readers(inspect.unwrap(type(parent).forward).__code__)
    for node in ast.walk(forward.function):
        if forward.attribute_of_self(node) == name:
            call = forward.parents[node]
            if getattr(call, "func", None) is not node or not _follow(call, forward, parent, readers):
                return None
    return readers if readers.path else None


def _follow(value: ast.AST, forward: Forward, module: nn.Module, readers: Readers) -> bool:
    """Whether this expression's value reaches only linear layers."""
    user = forward.parents[value]
    if isinstance(user, ast.Attribute):
        return user.attr in _SAME_IN_EVERY_DTYPE
    if isinstance(user, ast.keyword):
        return user.arg is not None and _enter(forward.parents[user], user.arg, forward, module, readers)
    if isinstance(user, ast.Call) and value in user.args:
        position = user.args.index(value)
        unpacked = any(isinstance(argument, ast.Starred) for argument in user.args[:position])
        return not unpacked and _enter(user, position, forward, module, readers)
    if isinstance(user, ast.Assign) and len(user.targets) == 1 and isinstance(user.targets[0], ast.Name):
        owner = forward.parents[user]
        block = next(field for _, field in ast.iter_fields(owner) if isinstance(field, list) and user in field)
        rest = block[block.index(user) + 1 :]
        return _follow_variable(user.targets[0].id, rest, owner is forward.function, forward, module, readers)
    return False


def _follow_variable(
    name: str, statements: Sequence[ast.stmt], last: bool, forward: Forward, module: nn.Module, readers: Readers
) -> bool:
    """`last` says that the function ends with these statements. Otherwise they must end the variable's life."""
    for statement in statements:
        uses = [node for node in ast.walk(statement) if isinstance(node, ast.Name) and node.id == name]
        for use in uses:
            reads = isinstance(use.ctx, ast.Load) or isinstance(forward.parents[use], ast.AugAssign)
            if reads and not _follow(use, forward, module, readers):
                return False
        if isinstance(statement, ast.Assign) and any(isinstance(use.ctx, ast.Store) for use in uses):
            return True
    return last


def _enter(call: Any, argument: int | str, forward: Forward, module: nn.Module, readers: Readers) -> bool:
    name = forward.attribute_of_self(call.func)
    if name is None or forward.in_a_context(call):
        return False
    child = module._modules.get(name)
    if child is None:
        return not hasattr(module, name)  # Then no call can take this branch.
    readers.path.append((module, name, child, type(child)))
    if is_linear_layer(child):
        return True
    inner = None if isinstance(child, torch.jit.ScriptModule) else parse(type(child).forward)
    if inner is None:
        return False
    names = inner.parameters[1:]
    matching = names[argument : argument + 1] if isinstance(argument, int) else [n for n in names if n == argument]
    return bool(matching) and _follow_variable(matching[0], inner.function.body, True, inner, child, readers)

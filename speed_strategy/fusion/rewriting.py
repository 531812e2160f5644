"""Compiles a copy of a forward from its source, with some statements replaced. Tracebacks name the user's lines."""

import ast
import functools
import inspect
from collections.abc import Callable, Hashable
from types import CodeType, FunctionType
from typing import Any

from torch import nn

from speed_strategy.fusion.decorated import copy_of, with_innermost
from speed_strategy.fusion.patch import Claim, Fusion

# Changes a function's syntax tree in place, and returns what it has found, or None if it has changed nothing.
Edit = Callable[[ast.FunctionDef, Any], Any]


class Rewrite:
    """The copy of a module's forward that several fusions are making.

    Attributes:
        forward: The original, without its decorators.
        namespace: The copy's globals.
        keywords: The values of the parameters that edits have added.
    """

    def __init__(self, module: nn.Module, forward: FunctionType) -> None:
        self.module, self.forward, self.namespace = module, forward, forward.__globals__
        self.keywords: dict[str, Any] = {}
        self.ops: list[str] = []
        self.claims: list[Claim] = []
        self._code = forward.__code__
        self._edits: tuple[tuple[Edit, Hashable], ...] = ()

    def edit(self, edit: Edit, options: Hashable) -> Any:
        """The result of `edit(function, options)`, after the earlier edits."""
        code, edits = self.forward.__code__, (*self._edits, (edit, options))
        if (result := _rewritten(code, code.co_filename, edits)) is None:
            return None
        self._code, self._edits = result[0], edits
        return result[1]

    def claim(self, op: str) -> Claim:
        self.ops.append(op)
        self.claims.append(Claim(op))
        return self.claims[-1]

    def fusion(self) -> Fusion | None:
        if not self.ops:
            return None
        twin = copy_of(self.forward, self._code, self.namespace, self.forward.__closure__)
        twin.__kwdefaults__ = {**(self.forward.__kwdefaults__ or {}), **self.keywords}
        run = with_innermost(type(self.module).forward, twin)
        return Fusion(" and ".join(sorted(self.ops)), run, tuple(self.claims))


@functools.cache
def _rewritten(code: CodeType, file: str, edits: tuple[tuple[Edit, Hashable], ...]) -> tuple[CodeType, Any] | None:
    """The new code, and the last edit's result. `file` is for the cache, since code from two files may be equal."""
    if (found := definition(code)) is None:
        return None
    *_, result = (edit(found[1], options) for edit, options in edits)
    new = None if result is None else _compiled(ast.fix_missing_locations(found[0]), code)
    return None if new is None else (new, result)


def definition(code: CodeType) -> tuple[ast.Module, ast.FunctionDef] | None:
    """A method's file, and the method in it. None if the source is missing, or is no longer that of this code."""
    try:
        # Parse the entire file, since its imports and classes affect how a method compiles.
        tree = ast.parse("".join(inspect.findsource(code)[0]))
        # A notebook's cell may parse and yet not compile as a module, as with an `await` outside any function.
        if code != _compiled(tree, code):
            return None
    except (OSError, SyntaxError):
        return None
    for node in (node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef) and node.args.args):
        if min([node.lineno, *(each.lineno for each in node.decorator_list)]) == code.co_firstlineno:
            return tree, node
    return None


def statement(source: str, place: ast.AST) -> Any:
    """A new statement, which counts as being at this place in the file."""
    new = ast.parse(source).body[0]
    for node in ast.walk(new):
        ast.copy_location(node, place)
    return new


def add_keyword(function: ast.FunctionDef, name: str) -> None:
    """Add a keyword-only parameter, whose default the copy's `__kwdefaults__` will have."""
    function.args.kwonlyargs.append(ast.arg(name))
    function.args.kw_defaults.append(None)


def mentions(node: ast.AST, name: str) -> int:
    return sum(isinstance(each, ast.Name) and each.id == name for each in ast.walk(node))


def _compiled(tree: ast.Module, like: CodeType) -> CodeType | None:
    codes = [compile(tree, like.co_filename, "exec", dont_inherit=True)]
    for code in codes:
        if (code.co_name, code.co_firstlineno) == (like.co_name, like.co_firstlineno):
            return code
        codes += [constant for constant in code.co_consts if isinstance(constant, CodeType)]
    return None

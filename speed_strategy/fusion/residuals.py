"""The residual connections of blocks whose forward is too irregular to trace, as transformers' are.

    hidden = residual + hidden
    residual = hidden
    hidden = self.norm(hidden)

These statements, or the last two, become one call in a copy of the forward that is compiled from its source. The norm's
kernels then do the addition, and in backward they add the gradient that comes down the residual stream.
"""

import ast
import functools
import inspect
from collections.abc import Mapping
from types import CodeType, FunctionType
from typing import Any

from torch import nn

from speed_strategy.fusion.decorated import copy_of, with_innermost
from speed_strategy.fusion.norms import Norm
from speed_strategy.fusion.patch import Fusion

# A keyword-only parameter of the copy.
_CALL = "_speed_norm"


def residual_fusion(module: nn.Module, norms: Mapping[nn.Module, Norm]) -> Fusion | None:
    forward = inspect.unwrap(type(module).forward)
    own = {name: norms[child] for name, child in module.named_children() if child in norms}
    if not own or not isinstance(forward, FunctionType):
        return None
    if (code := _rewrite(forward.__code__, forward.__code__.co_filename, frozenset(own))) is None:
        return None

    def call(name: str, child: nn.Module, *terms: Any) -> tuple[Any, Any]:
        return own[name].of_sum(child, *terms) if len(terms) == 2 else own[name].of_branch(child, *terms)

    twin = copy_of(forward, code, forward.__globals__, forward.__closure__)
    twin.__kwdefaults__ = {**(forward.__kwdefaults__ or {}), _CALL: call}
    return Fusion("residual", with_innermost(type(module).forward, twin))


@functools.cache
def _rewrite(code: CodeType, file: str, norms: frozenset[str]) -> CodeType | None:
    """None if nothing matches, or if the source is missing or no longer that of this code.

    `file` is for the cache, since code from two files may be equal.
    """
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
            if not _merge_statements(node, norms):
                return None
            node.args.kwonlyargs.append(ast.arg(_CALL))
            node.args.kw_defaults.append(None)
            return _compiled(ast.fix_missing_locations(tree), code)
    return None


def _compiled(tree: ast.Module, like: CodeType) -> CodeType | None:
    codes = [compile(tree, like.co_filename, "exec", dont_inherit=True)]
    for code in codes:
        if (code.co_name, code.co_firstlineno) == (like.co_name, like.co_firstlineno):
            return code
        codes += [constant for constant in code.co_consts if isinstance(constant, CodeType)]
    return None


def _merge_statements(function: ast.FunctionDef, norms: frozenset[str]) -> bool:
    this, only_added = function.args.args[0].arg, _only_added(function)
    body: list[ast.stmt] = []
    for statement in function.body:
        match body[-1:], statement:
            case (
                [ast.Assign([ast.Name(residual)], ast.Name(kept))],
                ast.Assign([ast.Name(normed)], ast.Call(ast.Attribute(ast.Name(owner), name), [ast.Name(given)], [])),
            ) if owner == this and name in norms and kept == given == normed != residual and residual in only_added:
                body.pop()
                terms = given
                match body[-1:]:
                    case [ast.Assign([ast.Name(total)], ast.BinOp(ast.Name(a), ast.Add(), ast.Name(b)))] if (
                        total == given
                    ):
                        body.pop()
                        terms = f"{a}, {b}"
                merged = ast.parse(f"{normed}, {residual} = {_CALL}({name!r}, {this}.{name}, {terms})").body[0]
                for node in ast.walk(merged):
                    ast.copy_location(node, statement)
                body.append(merged)
            case _:
                body.append(statement)
    changed, function.body = len(body) < len(function.body), body
    return changed


def _only_added(function: ast.FunctionDef) -> set[str]:
    """The variables that are never changed in place or handed on, so that a view may stand for their tensor."""
    names: set[str] = set()
    others: set[str] = set()
    for parent in ast.walk(function):
        added = isinstance(parent, ast.BinOp) and isinstance(parent.op, ast.Add)
        for node in ast.iter_child_nodes(parent):
            if isinstance(node, ast.Name):
                plain = added or (isinstance(node.ctx, ast.Store) and not isinstance(parent, ast.AugAssign))
                (names if plain else others).add(node.id)
    return names - others

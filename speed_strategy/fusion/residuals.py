"""The residual connections of blocks whose forward is too irregular to trace, as transformers' are.

    hidden = residual + hidden
    residual = hidden
    hidden = self.norm(hidden)

These statements, or the last two, become one call in a copy of the forward. The norm's kernels then do the addition,
and in backward they add the gradient that comes down the residual stream. If a block ends with the first and the next
block starts with the other two, a `Boundary` joins them.
"""

import ast
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import nn

from speed_strategy.fusion.boundaries import Boundary, Stack
from speed_strategy.fusion.norms import Norm
from speed_strategy.fusion.rewriting import Rewrite, add_keyword, statement

# Keyword-only parameters of the copy.
_NORMS, _BOUNDARY = "_speed_norms", "_speed_boundary"


@dataclass(frozen=True)
class _Found:
    # The norm that the block's input goes to first, if the block also ends with a sum.
    first: str | None


def merge_residuals(rewrite: Rewrite, norms: Mapping[nn.Module, Norm], stack: Stack | None) -> bool:
    """`stack` has the list that this block is in, if a loop runs that list and shows their results to nothing else."""
    own = {name: norms[child] for name, child in rewrite.module.named_children() if child in norms}
    if not own or (found := rewrite.edit(_merge_statements, frozenset(own))) is None:
        return False
    boundary = None if found.first is None else Boundary(rewrite.module, found.first, own[found.first], stack)
    rewrite.keywords |= {_NORMS: own, _BOUNDARY: boundary}
    rewrite.ops.append("residual")
    return True


def _merge_statements(function: ast.FunctionDef, norms: frozenset[str]) -> _Found | None:
    this, *parameters = (argument.arg for argument in function.args.args)
    only_added, last = _only_added(function), _final_sum(function.body)
    statements = function.body[ast.get_docstring(function) is not None :]
    body: list[ast.stmt] = []
    first = None
    for each in statements:
        match body[-1:], each:
            case (
                [ast.Assign([ast.Name(residual)], ast.Name(kept))],
                ast.Assign([ast.Name(normed)], ast.Call(ast.Attribute(ast.Name(owner), name), [ast.Name(given)], [])),
            ) if owner == this and name in norms and kept == given == normed != residual and residual in only_added:
                body.pop()
                if not body and [given] == parameters[:1] and last is not None:
                    first = name
                    body.append(statement(f"{given}, {residual} = {_BOUNDARY}.enter({this}.{name}, {given})", each))
                else:
                    body = _with_norm(body, f"{given}, {residual} = {_NORMS}[{name!r}]", f"{this}.{name}", given, each)
            case _:
                body.append(each)
    if len(body) == len(statements):
        return None
    if first is not None:
        terms = last.value  # type: ignore[union-attr]
        last.value = statement(f"{_BOUNDARY}.leave()", terms).value  # type: ignore[union-attr]
        last.value.args = [terms.left, terms.right]  # type: ignore[union-attr]
    function.body = body
    add_keyword(function, _NORMS)
    add_keyword(function, _BOUNDARY)
    return _Found(first)


def _with_norm(body: list[ast.stmt], start: str, module: str, given: str, place: ast.stmt) -> list[ast.stmt]:
    """These statements and then the norm of `given`, which takes over the sum that they end with."""
    alone = statement(f"{start}.of_branch({module}, {given})", place)
    match body[-2:]:
        case [*_, ast.Assign([ast.Name(total)], ast.BinOp(ast.Name(a), ast.Add(), ast.Name(b)))] if total == given:
            return [*body[:-1], statement(f"{start}.of_sum({module}, {a}, {b})", place)]
        # GPT-2's cross-attention stands between the two, and is usually left out.
        case [
            ast.Assign([ast.Name(total)], ast.BinOp(ast.Name(), ast.Add(), ast.Name())) as sum,
            ast.If(ast.Compare(ast.Name(optional), [ast.IsNot()], [ast.Constant(None)]), orelse=[]) as choice,
        ] if total == given != optional:
            choice.body, choice.orelse = [sum, *choice.body, alone], _with_norm([sum], start, module, given, place)
            return [*body[:-2], choice]
    return [*body, alone]


def _final_sum(body: list[ast.stmt]) -> Any:
    """The statement with the sum that the function returns."""
    match body[-2:]:
        case [_, ast.Return(ast.BinOp(op=ast.Add())) as last]:
            return last
        case [ast.Assign([ast.Name(total)], ast.BinOp(op=ast.Add())) as last, ast.Return(ast.Name(returned))]:
            return last if total == returned else None
    return None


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

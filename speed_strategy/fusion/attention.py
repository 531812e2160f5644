"""Attention modules' projections as one product.

In a copy of the forward, statements in a row that each give one variable to another linear layer get a quicker
alternative, which runs if the weights suit it:

    query = self.query(hidden).view(shape).transpose(1, 2)
    key = self.key(hidden).view(shape).transpose(1, 2)
    value = self.value(hidden).view(shape).transpose(1, 2)
    query, key = rotate(query, key, cos, sin)

In exactly this form, the rotation is a part of it.
"""

import ast
import copy
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from speed_strategy.fusion.gates import DEFER
from speed_strategy.fusion.linears import run_projections
from speed_strategy.fusion.patch import is_plain
from speed_strategy.fusion.rewriting import Rewrite, add_keyword, mentions, statement
from speed_strategy.fusion.rotary import Rotator

# Keyword-only parameters of the copy, and a variable of it.
_PROJECT, _ROTATE, _RESULTS = "_speed_project", "_speed_rotate", "_speed_results"


class _Projection(NamedTuple):
    """A statement that calls one linear layer."""

    target: str
    layer: str
    input: str


def join_projections(rewrite: Rewrite, rotators: dict[str, Rotator]) -> None:
    """For a model whose weights an engine may keep in 16 bits."""
    layers = frozenset(name for name, child in rewrite.module._modules.items() if type(child) is nn.Linear)
    if len(layers.intersection(rewrite.forward.__code__.co_names)) < 2:
        return
    usual = frozenset(name for name, each in rotators.items() if each.is_usual())
    if rewrite.edit(_join_projections, (layers, usual)):
        rewrite.keywords |= {_PROJECT: _project, _ROTATE: _rotating(rotators)}
        rewrite.ops.append("projections")


def _project(module: nn.Module, names: Sequence[str], input: Any) -> tuple[Tensor, ...] | None:
    return run_projections([*map(module._modules.get, names)], input)


def _rotating(rotators: dict[str, Rotator]) -> Callable[..., tuple[Tensor, ...] | None]:
    def rotate(module: nn.Module, names: Sequence[str], input: Any, shape: Any, name: str, cos: Any, sin: Any) -> Any:
        rotator = rotators[name]
        if not rotator.confirmed.holds() or not (is_plain(input) and is_plain(cos) and is_plain(sin)):
            return None
        size, angles = input.shape, cos.shape
        if len(size) != 3 or len(angles) != 3 or angles != sin.shape or cos.requires_grad or sin.requires_grad:
            return None
        batch, length, width = size[0], size[1], angles[2]
        if shape != (batch, length, -1, width) or angles[0] not in (1, batch) or angles[1] != length or width % 2:
            return None
        if cos.dtype is not sin.dtype or not input.device == cos.device == sin.device:
            return None
        if results := run_projections([*map(module._modules.get, names)], input, (cos, sin)):
            rotator.claim.ran = True
        return results

    return rotate


def _join_projections(function: ast.FunctionDef, options: tuple[frozenset[str], frozenset[str]]) -> bool | None:
    (layers, rotations), this = options, function.args.args[0].arg
    body: list[ast.stmt] = []
    rest = function.body
    while rest:
        row = _in_a_row(rest, this, layers)
        if len(row) < 2:
            new, count = rest[:1], 1
        else:
            new, count = _with_rotation(row, rest, this, rotations) or _without_rotation(row, rest, this)
        body, rest = [*body, *new], rest[count:]
    if body == function.body:
        return None
    function.body = body
    add_keyword(function, _PROJECT)
    add_keyword(function, _ROTATE)
    return True


def _in_a_row(statements: list[ast.stmt], this: str, layers: frozenset[str]) -> list[_Projection]:
    """The projections of one input that these statements start with."""
    row: list[_Projection] = []
    for each in statements:
        found = _projection(each, this, layers)
        if found is None or any(found.input != p.input or found.layer == p.layer or p.target == p.input for p in row):
            break
        row.append(found)
    return row


def _projection(node: ast.stmt, this: str, layers: frozenset[str]) -> _Projection | None:
    match node:
        case ast.Assign([ast.Name(target)], value) if target != this and (found := _at_the_root(value, this, layers)):
            return _Projection(target, *found) if mentions(value, found[1]) == 1 else None
    return None


def _at_the_root(node: ast.expr, this: str, layers: frozenset[str]) -> tuple[str, str] | None:
    """The call of a layer, if all other calls only work on its result, and so can't change the next layer's input."""
    if (found := _layer_call(node, this)) and found[0] in layers:
        return found
    others: Sequence[ast.AST]
    match node:
        case ast.Call(ast.Attribute(ast.Name(owner)), [inner], []) if owner == this:
            others = []
        case ast.Call(ast.Name(called), [_, inner], []) if called == DEFER:
            others = []
        case ast.Call(ast.Attribute(inner), arguments, keywords):
            others = [*arguments, *keywords]
        case ast.BinOp(inner, right=other) | ast.Subscript(inner, other):
            others = [other]
        case _:
            return None
    runs_more = any(isinstance(each, ast.Call | ast.NamedExpr) for other in others for each in ast.walk(other))
    return None if runs_more else _at_the_root(inner, this, layers)


def _layer_call(node: ast.AST, this: str) -> tuple[str, str] | None:
    match node:
        case ast.Call(ast.Attribute(ast.Name(owner), layer), [ast.Name(input)], []) if owner == this:
            return layer, input
    return None


def _without_rotation(row: list[_Projection], statements: list[ast.stmt], this: str) -> tuple[list[ast.stmt], int]:
    places = {(each.layer, each.input): index for index, each in enumerate(row)}

    class Replacing(ast.NodeTransformer):
        def visit_Call(self, node: ast.Call) -> ast.AST:
            index = places.get(_layer_call(node, this))  # type: ignore[arg-type]
            return self.generic_visit(node) if index is None else statement(f"{_RESULTS}[{index}]", node).value

    own = statements[: len(row)]
    quick = [Replacing().visit(copy.deepcopy(each)) for each in own]
    call = f"{_PROJECT}({this}, {tuple(each.layer for each in row)}, {row[0].input})"
    return [_either(call, quick, own)], len(row)


def _with_rotation(
    row: list[_Projection], statements: list[ast.stmt], this: str, rotations: frozenset[str]
) -> tuple[list[ast.stmt], int] | None:
    targets = [each.target for each in row]
    shape, *others = {_shape_of_heads(each, this) for each in statements[:3]}
    if len(set(targets)) != 3 or len(row) != 3 or others or shape is None or shape in targets:
        return None
    # transformers unpacks cos and sin on the way, which may as well come first.
    unpacking, rest = [], statements[3:]
    match rest[:1]:
        case [ast.Assign([ast.Tuple([ast.Name(), ast.Name()])], ast.Name()) as each] if not any(
            mentions(each, name) for name in (*targets, shape, row[0].input, this)
        ):
            unpacking, rest = [each], rest[1:]
    match rest[:1]:
        case [
            ast.Assign(
                [ast.Tuple([ast.Name(query), ast.Name(key)])],
                ast.Call(ast.Name(name), [ast.Name(first), ast.Name(second), ast.Name(cos), ast.Name(sin)], []),
            ) as rotation
        ] if name in rotations and [query, key] == [first, second] == targets[:2] and not {cos, sin} & {*targets}:
            names = tuple(each.layer for each in row)
            call = f"{_ROTATE}({this}, {names}, {row[0].input}, {shape}, {name!r}, {cos}, {sin})"
            quick = [statement(f"{', '.join(targets)} = {_RESULTS}", statements[0])]
            return [*unpacking, _either(call, quick, [*statements[:3], rotation])], 4 + len(unpacking)
    return None


def _shape_of_heads(node: ast.stmt, this: str) -> str | None:
    match node:
        case ast.Assign(
            value=ast.Call(
                ast.Attribute(ast.Call(ast.Attribute(projected, "view"), [ast.Name(shape)], []), "transpose"),
                [ast.Constant(1), ast.Constant(2)],
                [],
            )
        ) if _layer_call(projected, this):
            return shape
    return None


def _either(call: str, quick: list[ast.stmt], own: list[ast.stmt]) -> ast.stmt:
    choice = statement(f"if {_RESULTS} := {call}: del {_RESULTS}", own[0])
    choice.body, choice.orelse = [*quick, *choice.body], own
    return choice

"""Gates in a forward that is too irregular to trace, as T5's is.

    activated = self.act(self.first(hidden))
    linear = self.second(hidden)
    hidden = activated * linear

In a copy of the forward, the activation is put off until the product, and then both are one op. They may also be in
one expression.
"""

import ast
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import Tensor, nn

from speed_strategy.fusion.activations import GATE_LEFT, Activation, Kind, gate, saves_more
from speed_strategy.fusion.patch import Claim, Fusion, is_plain
from speed_strategy.fusion.probe import NotFusable
from speed_strategy.fusion.rewriting import Rewrite, add_keyword, mentions, statement
from speed_strategy.fusion.sizes import alike, pays
from speed_strategy.ops.core.checks import takes_arguments

# Keyword-only parameters of the copy.
DEFER, _MULTIPLY = "_speed_defer", "_speed_multiply"
_FUNCTIONS: dict[str, tuple[Any, Kind]] = {"silu": (F.silu, "silu"), "gelu": (F.gelu, "none")}
_PRODUCTS = ("torch.mul", "torch.multiply")
# With these, a variable may be read at another time than its place in the source suggests.
_OUT_OF_ORDER = (ast.For, ast.While, ast.Try, ast.Lambda, ast.FunctionDef, ast.GeneratorExp, ast.Global, ast.Nonlocal)


class _Pending(NamedTuple):
    """The result of `activation(input)`, which has yet to be called."""

    activation: Any
    input: Tensor
    kind: Kind


def fuse_gates(rewrite: Rewrite, activations: Mapping[nn.Module, Activation]) -> None:
    module, names = rewrite.module, rewrite.forward.__code__.co_names
    children = {name: child for name, child in module._modules.items() if name in names and child is not None}
    kinds = {name: kind for name, (_, kind) in _FUNCTIONS.items() if name in names}
    kinds |= {name: activations[child].kind for name, child in children.items() if child in activations}
    layers = frozenset(name for name, child in children.items() if _widths(child))
    if not kinds or not (used := rewrite.edit(_defer_activations, (frozenset(kinds), layers))):
        return
    claims = {op: rewrite.claim(op) for op in {_op(kinds[name]) for name in used}}
    own = {child: activations[child] for child in children.values() if child in activations}
    rewrite.keywords |= {DEFER: partial(_defer, own, claims), _MULTIPLY: partial(_multiply, claims)}


def check_no_gate_is_left(module: nn.Module, fusion: Fusion | None) -> None:
    """A gate shows in the widths of a module's linear layers: it makes twice the features that the last one reads."""
    layers = [widths for child in module.children() if (widths := _widths(child))]
    if isinstance(module, nn.Sequential) or (fusion and "glu" in fusion.op):
        return
    for inner, outer in layers:
        # Mamba has further layers between the two. In a plain MLP, one of those reads all of the first's features.
        is_halved = all(width != 2 * inner for width, _ in layers[1:])
        joined = is_halved and [layers[0], layers[-1]] == [(outer, 2 * inner), (inner, outer)]
        apart = len(layers) == 3 and layers.count((outer, inner)) == 2
        if (joined or apart) and inner != outer and takes_arguments(module, 1):
            raise NotFusable("its gate isn't a SiLU or a GELU that goes straight into a product in its forward")


def _widths(layer: nn.Module) -> tuple[int, int] | None:
    """Those of the input and the output of a linear layer, or of an adapter around one."""
    widths: Any = getattr(layer, "in_features", None), getattr(layer, "out_features", None)
    return widths if all(isinstance(each, int) for each in widths) else None


def _op(kind: Kind) -> str:
    return "swiglu" if kind == "silu" else "geglu"


def _defer(own: Mapping[nn.Module, Activation], claims: dict[str, Claim], activation: Any, input: Any) -> Any:
    if isinstance(activation, nn.Module):
        known = own.get(activation)
        kind = known.kind if known is not None and known.confirmed.can_be_left_out(activation) else None
    else:
        kind = next((kind for function, kind in _FUNCTIONS.values() if function is activation), None)
    if kind is not None and _op(kind) in claims and is_plain(input):
        return _Pending(activation, input, kind) if pays(input) else activation(input)
    for claim in claims.values():
        claim.reason = GATE_LEFT
    return activation(input)


def _multiply(claims: dict[str, Claim], left: Any, right: Any) -> Any:
    pending, up = (left, right) if type(left) is _Pending else (right, left)
    if type(pending) is not _Pending:
        return left * right
    claim = claims[_op(pending.kind)]
    if not (alike(pending.input, up) and _is_row_major(pending.input) and _is_row_major(up)):
        claim.reason = GATE_LEFT
    elif not saves_more(pending.input, up):
        claim.ran = True
        return gate(pending.kind, pending.input, up)
    activated = pending.activation(pending.input)
    return activated * right if pending is left else left * activated


def _is_row_major(tensor: Tensor) -> bool:
    """Otherwise torch's product wouldn't be contiguous, as the op's is, and later code may view it."""
    strides = [stride for stride, size in zip(tensor.stride(), tensor.shape, strict=True) if size > 1]
    return strides == sorted(strides, reverse=True)


def _defer_activations(function: ast.FunctionDef, options: tuple[frozenset[str], frozenset[str]]) -> set[str] | None:
    """The names of the activations that now wait for a product."""
    if not (gates := _Source(function, *options).gates()):
        return None
    used = {call.func.attr for call in gates.values()}

    class Replacing(ast.NodeTransformer):
        def visit(self, node: Any) -> Any:
            self.generic_visit(node)
            if node not in gates and node not in gates.values():
                return node
            new = statement(f"{_MULTIPLY if node in gates else DEFER}()", node).value
            new.args = _factors(node) if node in gates else [node.func, *node.args]
            return new

    Replacing().visit(function)
    add_keyword(function, DEFER)
    add_keyword(function, _MULTIPLY)
    return used


def _factors(node: ast.AST) -> list[ast.expr]:
    match node:
        case ast.BinOp(left, ast.Mult(), right):
            return [left, right]
        case ast.Call(called, [left, right], []) if ast.unparse(called) in _PRODUCTS:
            return [] if isinstance(left, ast.Starred) or isinstance(right, ast.Starred) else [left, right]
    return []


class _Source:
    """An activation may be put off only if nothing in between can change its input, or sees its result."""

    def __init__(self, function: ast.FunctionDef, activations: frozenset[str], layers: frozenset[str]) -> None:
        self._function, self._this = function, function.args.args[0].arg
        self._activations, self._layers = activations, layers

    def gates(self) -> dict[ast.AST, Any]:
        """Each product, and the call of the activation that is one of its factors."""
        found: dict[ast.AST, ast.AST] = {}
        for node in ast.walk(self._function):
            match _factors(node):
                case [_, right] if self._activates(right):
                    found[node] = right
                case [left, right] if self._activates(left) and self._can_wait(left, None, [right]):
                    found[node] = left
        if not any(isinstance(node, _OUT_OF_ORDER) for each in self._function.body for node in ast.walk(each)):
            for node in ast.walk(self._function):
                for block in (getattr(node, "body", None), getattr(node, "orelse", None)):
                    found = dict(self._across_statements(block if isinstance(block, list) else [])) | found
        return found

    def _across_statements(self, block: list[ast.stmt]) -> Iterator[tuple[ast.AST, ast.AST]]:
        for index, each in enumerate(block):
            match each:
                case ast.Assign([ast.Name(name)], call) if self._activates(call):
                    end = next((i for i in range(index + 1, len(block)) if mentions(block[i], name)), None)
                    if end is None or (product := self._only_product(block[end], name)) is None:
                        continue
                    between = [*block[index + 1 : end], *self._before(product, block[end])]
                    if self._can_wait(call, block[index - 1 : index + 1] if index else None, between):
                        yield product, call

    def _only_product(self, user: ast.stmt, name: str) -> ast.AST | None:
        """The product in this statement that is the last use of the variable's value."""
        if not isinstance(user, ast.Assign | ast.Return) or user.value is None or mentions(user.value, name) != 1:
            return None
        replaces = isinstance(user, ast.Return) or [ast.unparse(target) for target in user.targets] == [name]
        if not replaces and (mentions(user, name) > 1 or self._is_used_after(user, name)):
            return None
        products = (node for node in ast.walk(user.value) if name in (getattr(f, "id", None) for f in _factors(node)))
        return next(products, None)

    def _is_used_after(self, user: Any, name: str) -> bool:
        names = (node for node in ast.walk(self._function) if isinstance(node, ast.Name) and node.id == name)
        return any((node.lineno, node.col_offset) >= (user.end_lineno, user.end_col_offset) for node in names)

    def _before(self, product: ast.AST, user: Any) -> list[ast.AST]:
        """The parts of a statement that may run before a product in it."""
        around = [node for node in ast.walk(user.value) if product in ast.walk(node)]
        return [child for node in around for child in ast.iter_child_nodes(node) if child not in around]

    def _can_wait(self, call: Any, statements: list[ast.stmt] | None, between: list[ast.AST]) -> bool:
        """`statements` are the one with the call, if it has one of its own, and the one before."""
        (input,) = call.args
        match statements:
            case [ast.Assign([ast.Name(made)], value), ast.Assign([ast.Name(target)])]:
                input = value if made == target == getattr(input, "id", None) else input
        # Nothing else refers to a layer's new result.
        return self._projects(input) or not any(self._may_write(node) for each in between for node in ast.walk(each))

    def _may_write(self, node: ast.AST) -> bool:
        if isinstance(node, ast.Call):
            return not self._projects(node)
        return isinstance(node, ast.AugAssign) or (isinstance(node, ast.Subscript) and type(node.ctx) is not ast.Load)

    def _projects(self, node: ast.AST) -> bool:
        match node:
            case ast.Call(ast.Attribute(ast.Name(owner), name)):
                return owner == self._this and name in self._layers
        return False

    def _activates(self, node: ast.AST) -> bool:
        match node:
            case ast.Call(ast.Attribute(_, name), [argument], []):
                return name in self._activations and not isinstance(argument, ast.Starred)
        return False

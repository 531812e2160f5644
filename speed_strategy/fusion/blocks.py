"""Fusions that span several calls in a parent's forward: MLPs, gates, bias + GELU, and a residual add before a norm.

Each becomes one call that checks its operands and, if they don't suit the op, does what the forward did.
"""

import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx, nn

from speed_strategy import ops
from speed_strategy.fusion.activations import (
    FORMULAS,
    GATE_LEFT,
    KERNEL_KINDS,
    Activation,
    Kind,
    gate,
    gate_and_project,
    saves_more,
)
from speed_strategy.fusion.linears import run_gated_mlp, run_mlp
from speed_strategy.fusion.norms import Norm
from speed_strategy.fusion.patch import Claim, Fusion, installed, is_plain, unobserved
from speed_strategy.fusion.sizes import alike, pays
from speed_strategy.fusion.tracing import as_forward, trace
from speed_strategy.ops.core.autocast import is_linear_layer, is_torchs_linear


@dataclass(frozen=True)
class Known:
    """The model's confirmed modules."""

    activations: Mapping[nn.Module, Activation]
    norms: Mapping[nn.Module, Norm]
    # Whether an engine may keep its weights in 16 bits.
    keeps_weights: bool


def block_fusion(module: nn.Module, known: Known) -> Fusion | None:
    graph = trace(module) if module._modules else None
    if graph is None:
        return None
    rewriter = _Rewriter(graph, module, known)
    rules = (rewriter.gate, rewriter.mlp, rewriter.bias_gelu, rewriter.add_norm)
    done = [op for rule in rules for node in list(graph.nodes) if (op := rule(node))]
    claims = tuple(rewriter.claims.values())
    return Fusion(" and ".join(dict.fromkeys(done)), as_forward(graph), claims) if done else None


@dataclass(frozen=True)
class _Act:
    """A call of an activation: a confirmed child, or one of torch's functions."""

    kind: Kind
    module: Activation | None

    def can_be_left_out(self, child: nn.Module | None) -> bool:
        return self.module is None or self.module.confirmed.can_be_left_out(child)

    def call(self, child: nn.Module | None, input: Any) -> Any:
        return (FORMULAS[self.kind] if child is None else child)(input)

    def after(self, linear: Any, child: nn.Module | None, input: Any) -> Any:
        """The activation of a linear layer's result. A GELU's kernel adds the bias."""
        plain = is_torchs_linear(linear) and is_plain(input) and is_plain(linear.bias) and unobserved(linear)
        if plain and self.kind != "silu" and installed(linear) is None and pays(input) and self.can_be_left_out(child):
            # The op saves the bias, which torch would let be changed before backward.
            return ops.bias_gelu(F.linear(input, linear.weight), linear.bias.clone(), self.kind)
        return self.call(child, linear(input))


class _Rewriter:
    """Each rule looks at the last node of its pattern, and returns the op's name if it has replaced the pattern."""

    def __init__(self, graph: fx.Graph, module: nn.Module, known: Known) -> None:
        self._graph, self._module, self._known = graph, module, known
        self.claims: dict[str, Claim] = {}

    def gate(self, node: fx.Node) -> str | None:
        if not _is_binary(node, operator.mul, torch.mul):
            return None
        activated, up = node.args if self._activation(node.args[0]) else node.args[::-1]
        act = self._activation(activated)
        # The activation moves to the product's place, so nothing else may have a chance to change its input.
        if act is None or activated is up or len(activated.users) > 1 or len(activated.args[0].users) > 1:  # type: ignore[union-attr]
            return None
        assert isinstance(activated, fx.Node)
        op = "swiglu" if act.kind == "silu" else "geglu"
        claim = self.claims.setdefault(op, Claim(op))

        def suits(child: nn.Module | None, input: Any, up: Any) -> bool:
            if not (alike(input, up) and input.dtype == up.dtype and act.can_be_left_out(child)):
                claim.reason = GATE_LEFT
            elif not saves_more(input, up):
                claim.ran = True
                return True
            return False

        def gated(child: nn.Module | None, input: Any, up: Any) -> Any:
            return gate(act.kind, input, up) if suits(child, input, up) else act.call(child, input) * up

        def projected(linear: Any, child: nn.Module | None, input: Any, up: Any) -> Any:
            if suits(child, input, up):
                return gate_and_project(act.kind, input, up, linear)
            return linear(act.call(child, input) * up)

        def layers(first: Any, child: nn.Module | None, second: Any, last: Any, input: Any) -> Any:
            left_out = act.can_be_left_out(child)
            if left_out and (output := run_gated_mlp(first, second, last, input, kernel)) is not None:
                claim.ran = True
                return output
            if left_out:
                return projected(last, child, first(input), second(input))
            claim.reason = GATE_LEFT
            return last(act.call(child, first(input)) * second(input))

        kernel, reader = KERNEL_KINDS[act.kind], node.next
        projects = type(self._child(reader)) is nn.Linear and list(node.users) == [reader]
        pattern: list[Any] = [gating := activated.args[0], activated, up, node, reader]
        is_mlp = projects and None not in (self._child(gating), self._child(up)) and self._is_a_chain(pattern)
        if is_mlp and self._known.keeps_weights and pattern[0].args == pattern[2].args:
            children = [self._fetch(call, node) for call in pattern if call is not node]
            self._replace(pattern, layers, *children, *pattern[0].args)
            return op
        operands = (self._fetch(activated, node), gating, up)
        if projects:
            self._replace([activated, node, reader], projected, self._fetch(reader, node), *operands)
        else:
            self._replace([activated, node], gated, *operands)
        return op

    def mlp(self, node: fx.Node) -> str | None:
        activated = node.prev
        act = self._activation(activated) if self._known.keeps_weights else None
        if act is None or node.args != (activated,):
            return None
        pattern: list[Any] = [activated.args[0], activated, node]
        first, second = self._child(pattern[0]), self._child(node)
        are_linear = first is not None and is_linear_layer(first) and type(second) is type(first)
        if not are_linear or not self._is_a_chain(pattern):
            return None
        kernel = KERNEL_KINDS[act.kind]

        def layers(first: Any, child: nn.Module | None, second: Any, input: Any) -> Any:
            if act.can_be_left_out(child) and (output := run_mlp(first, second, input, kernel)) is not None:
                return output
            return second(act.after(first, child, input))

        self._replace(pattern, layers, *(self._fetch(call, node) for call in pattern), *pattern[0].args)
        return "mlp"

    def bias_gelu(self, node: fx.Node) -> str | None:
        act = self._activation(node)
        if act is None or act.kind == "silu":
            return None
        projected = node.args[0]
        layer = self._child(projected)
        if type(layer) is not nn.Linear or layer.bias is None or projected is not node.prev or len(node.prev.users) > 1:
            return None

        def biased(linear: Any, child: nn.Module | None, input: Any) -> Any:
            return act.after(linear, child, input)

        projected = node.prev
        self._replace([projected, node], biased, self._fetch(projected, node), self._fetch(node, node), *projected.args)
        return "bias_gelu"

    def add_norm(self, node: fx.Node) -> str | None:
        norm, total = self._known.norms.get(self._child(node)), node.prev  # type: ignore[arg-type]
        if norm is None or node.args[0] is not total or not _is_binary(total, operator.add, torch.add):
            return None

        def added(child: nn.Module, first: Any, second: Any) -> tuple[Any, Any]:
            return norm.of_sum(child, first, second)

        with self._graph.inserting_before(node):
            pair = self._graph.call_function(added, (self._fetch(node, node), *total.args))
            for index, old in enumerate((node, total)):
                old.replace_all_uses_with(self._graph.call_function(operator.getitem, (pair, index)))
        self._graph.erase_node(node)
        self._graph.erase_node(total)
        return f"add + {norm.op}"

    def _is_a_chain(self, pattern: list[fx.Node]) -> bool:
        """Whether these nodes follow each other directly, and only the last one's result is used elsewhere."""
        return all(node.next is following and len(node.users) == 1 for node, following in pairwise(pattern))

    def _child(self, node: Any) -> nn.Module | None:
        """The child that this node calls with one argument."""
        called = isinstance(node, fx.Node) and node.op == "call_module" and len(node.args) == 1 and not node.kwargs
        return self._module._modules[node.target] if called and isinstance(node.args[0], fx.Node) else None

    def _activation(self, node: Any) -> _Act | None:
        if (activation := self._known.activations.get(self._child(node))) is not None:  # type: ignore[arg-type]
            return _Act(activation.kind, activation)
        if not isinstance(node, fx.Node) or len(node.args) != 1 or not isinstance(node.args[0], fx.Node):
            return None
        if node.target is F.silu and not node.kwargs.get("inplace"):
            return _Act("silu", None)
        approximate: Any = node.kwargs.get("approximate", "none")
        return _Act(approximate, None) if node.target is F.gelu and approximate in ("none", "tanh") else None

    def _fetch(self, call: fx.Node, before: fx.Node) -> fx.Node | None:
        """A node for the child that `call` calls, if it calls one."""
        with self._graph.inserting_before(before):
            return self._graph.create_node("get_attr", call.target) if call.op == "call_module" else None

    def _replace(self, pattern: list[fx.Node], function: Callable[..., Any], *arguments: Any) -> None:
        with self._graph.inserting_before(pattern[-1]):
            pattern[-1].replace_all_uses_with(self._graph.call_function(function, arguments))
        for node in reversed(pattern):
            self._graph.erase_node(node)


def _is_binary(node: fx.Node, *functions: Any) -> bool:
    return node.target in functions and not node.kwargs and [type(arg) for arg in node.args] == [fx.Node, fx.Node]

"""Compiles a graph in pieces, and runs them with their weights fetched in between."""

import copy
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node
from torch.nn import Parameter

from speed_strategy import _compat
from speed_strategy._compat import (
    TracingContext,
    enter_autocast,
    exit_autocast,
    set_grad_enabled,
    tracing,
)
from speed_strategy.zero.compiling.nodes import EXAMPLE, example, has_graph, like, may_get_a_gradient
from speed_strategy.zero.compiling.uses import Use
from speed_strategy.zero.compiling.weights import in_full, value_of

Backend = Callable[[GraphModule, list[Any]], Callable[..., Any]]


@dataclass
class _Piece:
    """Values are named by their nodes' names."""

    run: Callable[..., Any]
    inputs: list[str]
    # For each input that is a weight: its place, its dtype, and whether it has to be the weight's own memory.
    weights: list[tuple[int, torch.dtype, bool]]
    # The graph may turn gradients on for itself.
    differentiable: bool
    # The inputs that no later piece needs.
    spent: list[str]
    outputs: list[str]


def copy_graph(graph: Graph) -> Graph:
    copied = Graph()
    copies: dict[Node, Node] = {}
    for node in graph.nodes:
        copies[node] = copied.node_copy(node, copies.__getitem__)
        if node.op == "placeholder":
            copies[node]._dynamo_source = getattr(node, "_dynamo_source", None)  # type: ignore[attr-defined]
    return copied


def compile_in_pieces(
    module: GraphModule,
    examples: Mapping[Node, Any],
    uses: Mapping[Node, Use],
    steps: Sequence[Node],
    cuts: Sequence[int],
    backend: Backend,
) -> Callable[..., Any]:
    """The result takes the original inputs, which are the keys of `examples`."""
    names = [node.name for node in examples]
    # The compiler learns from these what the symbols in other inputs' sizes stand for.
    symbols = [node for node in examples if isinstance(example(node), torch.SymInt)]
    pieces, differentiated = [], may_get_a_gradient(steps)
    for start, stop in pairwise([0, *cuts, len(steps)]):
        own, later = steps[start:stop], {node for step in steps[stop:] for node in step.all_input_nodes}
        needed = dict.fromkeys([*symbols, *(node for step in own for node in step.all_input_nodes)])
        members = set(own)
        inputs = [n for n in needed if n not in members and n.op != "get_attr" and n.target is not enter_autocast]
        outputs = [node for node in own if node in later and node.target is not enter_autocast]
        piece = _extract(module, inputs, steps[:start], own, outputs, differentiated)
        # A backward graph is compiled at its first run, from what its forward has left in the context.
        with tracing(context := copy.copy(TracingContext.get())):
            given = [
                examples[node] if node in examples and node not in uses else _fake(example(node), context.fake_mode)
                for node in inputs
            ]
            run = backend(piece, given)
        weights = [(place, uses[node]) for place, node in enumerate(inputs) if node in uses]
        pieces.append(
            _Piece(
                run,
                inputs=[(uses[node].weight if node in uses else node).name for node in inputs],
                weights=[(place, use.dtype, use.in_place) for place, use in weights],
                differentiable=torch.is_grad_enabled() or any(map(has_graph, own)),
                spent=[node.name for node in inputs if node.op != "placeholder" and node not in later],
                outputs=[node.name for node in outputs],
            )
        )

    def run_pieces(*args: Any) -> Any:
        values = dict(zip(names, args, strict=True))
        for piece in pieces[:-1]:
            values.update(zip(piece.outputs, _run(piece, values), strict=True))
        return _run(pieces[-1], values)

    return run_pieces


def _run(piece: _Piece, values: dict[str, Any]) -> Any:
    arguments, views = [values[name] for name in piece.inputs], []
    for name in piece.spent:
        del values[name]
    with torch.set_grad_enabled(piece.differentiable):
        for place, dtype, in_place in piece.weights:
            weight = arguments[place]
            if in_place:
                # The view keeps the weight unsharded, but assigning `.data` has to reach the parameter itself.
                views.append(in_full(weight, dtype))
                arguments[place] = weight if isinstance(weight, Parameter) else views[-1]
            else:
                arguments[place] = value_of(weight, dtype)
    return piece.run(*arguments)


def _fake(value: Any, fake_mode: Any) -> Any:
    return like(value, fake_mode) if isinstance(value, Tensor) else value


def _extract(
    module: GraphModule,
    inputs: Sequence[Node],
    earlier: Sequence[Node],
    own: Sequence[Node],
    outputs: Sequence[Node],
    differentiated: Container[Node],
) -> GraphModule:
    """A piece begins in the grad mode and the autocast that the whole graph does, and all but the last end so too."""
    graph, copies = Graph(), {}

    def copied(node: Node) -> Node:
        if node not in copies:
            copies[node] = graph.node_copy(node, copied)
        return copies[node]

    for node in inputs:
        copies[node] = placeholder = graph.placeholder(node.name)
        source = getattr(node, "_dynamo_source", None)
        placeholder.meta = {EXAMPLE: example(node)} if source is None else node.meta.copy()
        placeholder._dynamo_source = source or _compat.LocalSource(f"{node.name}_of_piece")  # type: ignore[attr-defined]
    for node in (*_modes_after(earlier), *own):
        copied(node)
    if own[-1].op != "output":
        # Otherwise this piece's weights would get a gradient of zero for a result that later pieces only detach.
        results = tuple(
            _laid_out_as_traced(copies[node] if node in differentiated else _detached(copies[node])) for node in outputs
        )
        for node in reversed(_modes_after([*earlier, *own])):
            if node.target is enter_autocast:
                graph.call_function(exit_autocast, (copies[node],))
            else:
                graph.call_function(set_grad_enabled, (torch.is_grad_enabled(),))
        graph.output(results)
    piece = GraphModule(module, graph)
    piece.meta.update(module.meta)
    for name in "compile_subgraph_reason", "_param_name_to_source", "_source_to_user_stacks":
        setattr(piece, name, getattr(module, name))
    return piece


def _modes_after(steps: Sequence[Node]) -> list[Node]:
    """The steps whose change of the grad mode or of autocast is still in force."""
    exited = {step.args[0] for step in steps if step.target is exit_autocast}
    entered = [step for step in steps if step.target is enter_autocast and step not in exited]
    return [step for step in steps if step.target is set_grad_enabled][-1:] + entered


def _detached(node: Node) -> Node:
    if not has_graph(node):
        return node
    detached = node.graph.call_method("detach", (node,))
    detached.meta[EXAMPLE] = example(node).detach()
    return detached


def _laid_out_as_traced(node: Node) -> Node:
    """The next piece is compiled for Dynamo's strides, and a backend's decompositions may give others."""
    if isinstance(value := example(node), Tensor):
        for layout in torch.contiguous_format, torch.channels_last, torch.channels_last_3d:
            if value.is_contiguous(memory_format=layout):
                dense = node.graph.call_method("contiguous", (node,), {"memory_format": layout})
                dense.meta[EXAMPLE] = value
                return dense
    return node

"""Has Dynamo trace guarded weights as ordinary ones, and takes over the graphs that use the engine's weights.

Dynamo has no hook for either, so two of its methods are wrapped. They pass all other values and graphs on untouched.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.nn import Parameter

from speed_strategy._compat import (
    DisableTorchFunctionSubclass,
    OutputGraph,
    VariableBuilder,
    add_lambda_guard,
    never_compile,
)
from speed_strategy._logging import notice
from speed_strategy.ops.core.stand_ins import materialize_all
from speed_strategy.zero.compiling.cuts import choose_cuts
from speed_strategy.zero.compiling.pieces import Backend, compile_in_pieces, copy_graph
from speed_strategy.zero.compiling.uses import Use, separate_uses
from speed_strategy.zero.compiling.weights import in_full, known, signature
from speed_strategy.zero.params.sharded_parameter import ShardedParameter, ShardedView
from speed_strategy.zero.params.split_parameter import SplitParameter

# On an `OutputGraph`: each twin that Dynamo was shown, and its weight.
_TWINS = "_speed_twins"
# Where a compiled function runs eagerly, Dynamo would go on to compile the frames that these begin.
_ENTRIES = (SplitParameter, ShardedParameter, ShardedView, materialize_all)


@functools.cache
def prepare_dynamo() -> None:
    VariableBuilder._wrap = _showing_twins(VariableBuilder._wrap)
    OutputGraph.call_user_compiler = _taking_over(OutputGraph.call_user_compiler)
    for owner in _ENTRIES:
        for member in vars(owner).values() if isinstance(owner, type) else [owner]:
            for function in (member.fget, member.fset) if isinstance(member, property) else [member]:
                if inspect.isfunction(function := inspect.unwrap(function)):  # type: ignore[arg-type]
                    never_compile(function.__code__)


def _showing_twins(wrap: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(wrap)
    def wrap_value(builder: Any, value: Any) -> Any:
        if not issubclass(type(value), Tensor) or (expected := signature(value)) is None:
            return wrap(builder, value)
        output = builder.tx.output
        if output.export:
            vars(output).setdefault("_speed_unsharded", []).append(in_full(value, value.dtype))
            return wrap(builder, value)

        def same_weight(guards: Any, guard: Any) -> None:
            add_lambda_guard(
                guards.get_guard_manager(guard),
                lambda other: signature(other) == expected,
                f"{guard.name} is a split or sharded weight with {expected}",
            )

        # In place of Dynamo's guard, which would tell a sharded weight from an unsharded one.
        builder.install_guards(same_weight)
        builder.install_guards = lambda *_: {}
        twin = _twin_of(value)
        vars(output).setdefault(_TWINS, []).append((twin, value))
        try:
            return wrap(builder, twin)
        finally:
            del builder.install_guards

    return wrap_value


def _twin_of(weight: Tensor) -> Tensor:
    """An ordinary tensor that Dynamo can make a fake of. It has no memory, and no backend gets to see it."""
    with DisableTorchFunctionSubclass(), torch.inference_mode(False):
        twin = torch.empty_strided(weight.shape, weight.stride(), dtype=weight.dtype, device=weight.device)
        twin.untyped_storage().resize_(0)
        if isinstance(weight, Parameter):
            return Parameter(twin, weight.requires_grad)
        return twin.requires_grad_(weight.requires_grad)


def _taking_over(call_user_compiler: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(call_user_compiler)
    def call(output: Any, module: GraphModule, *args: Any, **kwargs: Any) -> Any:
        backend, twins = output.compiler_fn, vars(output).pop(_TWINS, [])
        weights = {id(twin): weight for twin, weight in twins}
        constants = [] if output.export else _unshard_constants(module, weights)
        if not output.export:
            output.compiler_fn = functools.partial(_compile, backend, weights)
            output.compiler_fn.__name__ = getattr(backend, "__name__", "backend")
        try:
            compiled = call_user_compiler(output, module, *args, **kwargs)
        finally:
            output.compiler_fn = backend
        return (lambda *inputs, kept=constants: compiled(*inputs)) if constants else compiled

    return call


def _unshard_constants(module: GraphModule, weights: dict[int, Tensor]) -> list[Tensor]:
    """Views that keep those weights unsharded which are built into the graph, as inductor's freezing has them."""
    views = []
    for table in (table for part in module.modules() for table in (part._parameters, part._buffers)):
        for name, tensor in table.items():
            weight: Any = weights.get(id(tensor), tensor)
            if signature(weight) is not None:
                views.append(in_full(weight, weight.dtype).detach())
                table[name] = weight
    if views:
        notice(
            "torch.compile is set to build weights into its graphs, so those that it uses are kept unsharded and in "
            "fp32. The results are the same; it takes more memory.",
            once="compiled constants",
        )
    return views


def _compile(backend: Backend, weights: dict[int, Tensor], module: GraphModule, inputs: list[Any]) -> Any:
    """`weights` has the weight for the id of each twin."""
    if not weights and not any(map(known, inputs)):
        return backend(module, inputs)
    graph = copy_graph(module.graph)  # Dynamo goes on using its own.
    examples = dict(zip(graph.find_nodes(op="placeholder"), inputs, strict=True))
    uses: dict[Node, Use] = {}
    sections: dict[Node, int] = {}
    for node, given in examples.items():
        weight = weights.get(id(given), given)
        entry, guarded = known(weight), signature(weight) is not None
        own = separate_uses(module, node, None if entry is None else entry.embeds_in) if guarded else {}
        uses |= own
        if own:
            # The tensors that stand for it have a new address in every step, which CUDA graphs must not count on.
            node.meta.pop("tensor_dict", None)
        if entry is not None and entry.section is not None:
            sections |= dict.fromkeys(own or [node], entry.section)
        if any(use.in_place for use in own.values()) and isinstance(weight, ShardedParameter | ShardedView):
            notice(
                f"Compiled code writes to {weight._split.info.name} or returns a view of it, so its bucket is "
                "unsharded each time that code runs. The results are the same; it takes more time and memory.",
                once="compiled in place",
            )
    steps = [node for node in graph.nodes if node.op not in ("placeholder", "get_attr")]
    cuts, complete = choose_cuts(steps, sections)
    if not complete:
        notice(
            "A compiled graph can't be cut between some of its blocks, so their full weights and gradients are held "
            "together. The results are the same. To save that memory, compile each block instead.",
            once="compiled uncut",
        )
    return compile_in_pieces(module, examples, uses, steps, cuts, backend) if uses or cuts else backend(module, inputs)

"""Has Dynamo trace guarded weights as ordinary ones, and takes over the graphs that use the engine's weights.

Dynamo has no hook for either, so a few of its functions are wrapped. They leave all other values and graphs alone.
"""

import copy
import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from types import CodeType, FunctionType
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.nn import Parameter

from speed_strategy import _compat
from speed_strategy._compat import (
    DisableTorchFunctionSubclass,
    add_lambda_guard,
    describe_guard,
    meta_utils,
    missing_from_dynamo,
    never_compile,
)
from speed_strategy._logging import notice
from speed_strategy.ops.core.stand_ins import materialize_all
from speed_strategy.zero.compiling.cuts import choose_cuts
from speed_strategy.zero.compiling.nodes import example
from speed_strategy.zero.compiling.pieces import Backend, compile_in_pieces, copy_graph
from speed_strategy.zero.compiling.uses import Use, separate_uses
from speed_strategy.zero.compiling.weights import Known, KnownWeights, in_full, known, signature
from speed_strategy.zero.grads.lazy_grad import LazyGrad

# On an `OutputGraph`: each twin that Dynamo was shown, with its weight and the expression that gave that.
_TWINS = "_speed_twins"
# Where a compiled function runs eagerly, as it does `manual_backward`, Dynamo would compile all that it calls.
_ENGINE = ("speed_strategy.zero.", "speed_strategy.ops.core.stand_ins")
# These call the user's blocks, which Dynamo has to see.
_CALLING_BLOCKS = ("speed_strategy.zero.activation_checkpointing", "speed_strategy.zero.graphs")


def prepare_dynamo(weights: KnownWeights) -> None:
    if not (missing := missing_from_dynamo()):
        _wrap_functions()
    elif weights.any_guarded:
        weights.until_forgotten.enter_context(torch.compiler.set_stance("force_eager"))
        notice(
            f"torch {torch.__version__} has no {missing[0]}, which compiling split or sharded weights needs. Any "
            "compiled code runs eagerly until this run ends, with the same results. Upgrade speed-strategy.",
            once="unknown Dynamo",
        )


@functools.cache
def _wrap_functions() -> None:
    builder, output = _compat.VariableBuilder, _compat.OutputGraph
    builder._wrap = _showing_twins(builder._wrap)
    output.call_user_compiler = _taking_over(output.call_user_compiler)
    meta_utils.safe_grad = _hiding_lazy_grads(meta_utils.safe_grad)  # type: ignore[assignment]
    autograd = _compat.AutogradCompilerInstance
    autograd.begin_capture = _refusing_known_weights(autograd.begin_capture)
    describe_guard("same_weight", signature)
    describe_guard(_filling_gradient.__name__, _fill_gradient)
    for name, module in list(sys.modules.items()):
        if name.startswith(_ENGINE) and not name.startswith(_CALLING_BLOCKS):
            for code in _code_in(module, module.__file__):
                never_compile(code)


def _code_in(owner: Any, file: str | None) -> Iterator[CodeType]:
    """The code from this file in a module, a class or other code."""
    for member in owner.co_consts if isinstance(owner, CodeType) else list(vars(owner).values()):
        if isinstance(member, type) and getattr(sys.modules.get(member.__module__), "__file__", None) == file:
            yield from _code_in(member, file)
        for part in (member.fget, member.fset) if isinstance(member, property) else [member]:
            function = isinstance(part, FunctionType | classmethod | staticmethod)
            code = getattr(inspect.unwrap(part), "__code__", None) if function else part  # type: ignore[arg-type]
            if isinstance(code, CodeType) and code.co_filename == file:
                yield code
                yield from _code_in(code, file)


def _showing_twins(wrap: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(wrap)
    def wrap_value(builder: Any, value: Any) -> Any:
        if not issubclass(type(value), Tensor):
            return wrap(builder, value)
        if type(value) is LazyGrad:
            _fill_gradient(value)
            builder.install_guards(_filling_gradient)
        output, expected = builder.tx.output, signature(value)
        if output.export and known(value) is not None:
            # An export copies the weight and its gradient. The view keeps the weight unsharded until it is done.
            vars(output).setdefault("_speed_views", []).append(in_full(value, value.dtype))
            materialize_all(value.grad)
        if output.export or expected is None:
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
        vars(output).setdefault(_TWINS, []).append((twin, value, builder.source))
        try:
            return wrap(builder, twin)
        finally:
            del builder.install_guards

    return wrap_value


def _hiding_lazy_grads(safe_grad: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Making a fake of a parameter would otherwise gather its gradient, which between micro-batches may be an error."""
    return lambda tensor: None if type(grad := safe_grad(tensor)) is LazyGrad else grad


def _refusing_known_weights(begin_capture: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(begin_capture)
    def begin(compiler: Any, inputs: list[Tensor], *args: Any, **kwargs: Any) -> Any:
        if entry := next(filter(None, map(known, inputs)), None):
            raise RuntimeError(
                f"Compiled autograd would trace the hooks by which speed takes the gradient of {entry.name}. Turn it "
                "off. The backward pass of a compiled module is compiled without it."
            )
        return begin_capture(compiler, inputs, *args, **kwargs)

    return begin


def _fill_gradient(value: Any) -> bool:
    materialize_all(value, LazyGrad)
    return True


def _filling_gradient(guards: Any, guard: Any) -> None:
    """Dynamo sorts a value's guards by their line numbers, so its own come later, and find an ordinary tensor."""
    add_lambda_guard(guards.get_guard_manager(guard), _fill_gradient, f"{guard.name} has its values")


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
        weights = {id(twin): weight for twin, weight, _ in twins}
        if twins:
            _drop_type_guards(output.guards, {source for *_, source in twins})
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


def _drop_type_guards(guards: Any, sources: set[Any]) -> None:
    """Reading `.data` or `.requires_grad` adds a guard on the class, which changes when a weight is unsharded."""
    for guard in list(guards):
        if guard.originating_source in sources and getattr(guard.create_fn, "__name__", "") == "TYPE_MATCH":
            guards.inner.remove(guard)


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
        if (entry := known(weight)) is None:
            continue
        own = {}
        if signature(weight) is not None:
            # Where the graph assigns `.data`, Dynamo leaves a detached example, and the weight would get no gradient.
            if example(node).requires_grad != given.requires_grad:
                example(node).requires_grad = given.requires_grad
            own = separate_uses(module, node, entry.half if entry.embeds else None)
            _report_unsharding(entry, [use for each, use in own.items() if each.users])
            # Its values have another address in every step, so the compiler must not count on that or its alignment.
            node.meta.pop("tensor_dict", None)
        uses |= own
        if entry.section is not None:
            sections |= dict.fromkeys(own or [node], entry.section)
    steps = [node for node in graph.nodes if node.op not in ("placeholder", "get_attr")]
    cuts, complete = choose_cuts(steps, sections)
    if not complete:
        notice(
            "A compiled graph can't be cut between some of its blocks, so their full weights and gradients are held "
            "together. The results are the same. To save that memory, compile each block instead.",
            once="compiled uncut",
        )
    if not uses and not cuts:
        return backend(module, inputs)
    return compile_in_pieces(module, examples, uses, steps, cuts, _without_cuda_graphs(backend) if uses else backend)


def _without_cuda_graphs(backend: Backend) -> Backend:
    """A CUDA graph would keep a copy of each weight, and a replay would overwrite gradients that the engine holds."""
    inner: Any = inspect.unwrap(backend)
    name = getattr(inner, "compiler_name", None)
    if name == "inductor" and inner.get_compiler_config()["triton.cudagraphs"]:
        backend = copy.copy(inner)
        backend.config = inner.config | {"triton.cudagraphs": False}  # type: ignore[attr-defined]
    elif name == "cudagraphs":
        backend = _compat.lookup_backend("aot_eager")
    else:
        return backend
    notice(
        "Code that uses 16-bit or sharded weights is compiled without CUDA graphs. The results are the same. To keep "
        'the graphs, pass param_dtype="fp32" with stage=1 or stage=2, which takes more memory.',
        once="compiled without CUDA graphs",
    )
    return backend


def _report_unsharding(weight: Known, uses: list[Use]) -> None:
    """A split weight that isn't sharded reports for itself, once it stays in fp32."""
    in_place = any(use.in_place for use in uses)
    if weight.sharded and (in_place or (weight.half and any(use.dtype != weight.half for use in uses))):
        reason = "writes to {} or returns a view of it" if in_place else "uses {} outside autocast's matrix products"
        notice(
            f"Compiled code {reason.format(weight.name)}, so its bucket is unsharded whenever that code runs. The "
            "results are the same; it takes more time and memory.",
            once=reason,
        )

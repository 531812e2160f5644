"""Registers ops with torch's dispatcher, so that autograd, torch.compile and dispatch modes know them."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from speed_strategy._compat import (
    AutoDispatchBelowAutograd,
    DispatchKey,
    DispatchKeySet,
    are_functorch_transforms_active,
    dispatch_tls_local_include_set,
    get_eval_frame_callback,
    profiler_enabled,
    unwrap_if_dead,
)
from speed_strategy.ops.core.autocast import without_autocast
from speed_strategy.ops.core.plans import Planned
from speed_strategy.ops.core.tensors import KERNEL_DTYPES, PLAIN_TYPES

_NAMESPACE = "speed_strategy"
_LIBRARY = torch.library.Library(_NAMESPACE, "FRAGMENT")

# The dispatch keys that a thread has on when nothing is watching it.
_USUAL_KEYS = (DispatchKeySet(DispatchKey.BackendSelect) | DispatchKeySet(DispatchKey.ADInplaceOrView)).raw_repr()


def define(
    schema: str,
    *,
    kernel: Callable[..., Any],
    fake: Callable[..., Any],
    setup_context: Callable[[Any, tuple, Any], None] | None = None,
    backward: Callable[..., tuple] | None = None,
    planned: Planned | None = None,
) -> Callable[..., Any]:
    """Define `torch.ops.speed_strategy.NAME`, and return the cheapest way to call it, with positional arguments.

    Args:
        schema: Such as "scale(Tensor input, float by) -> Tensor". Give no defaults: the dispatcher drops arguments
            that equal theirs. The op may neither change nor return an input, nor take a list of tensors.
        kernel: Computes the op for real tensors on any device.
        fake: Returns empty tensors with the shapes, strides and dtypes of the kernel's. In a tuple, both may give
            None for an output that wasn't asked for. A caller may then get an empty tensor in its place.
        setup_context, backward: As in `torch.autograd.Function`. An op without them never records a graph.
        planned: What `kernel` runs on the same arguments, unless they are empty. A call that it has a plan for needs no
            other checks.
    """
    name = _LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    # Where a compiled function gives up and runs eagerly, Dynamo would otherwise try to trace the launch code.
    registered = torch.compiler.disable(_without_nones(kernel))
    _LIBRARY.impl(name, registered, "CompositeExplicitAutograd")
    torch.library.register_fake(f"{_NAMESPACE}::{name}", _without_nones(fake), lib=_LIBRARY)
    op = getattr(getattr(torch.ops, _NAMESPACE), name).default
    tensors = [index for index, argument in enumerate(op._schema.arguments) if "Tensor" in str(argument.type)]

    def below_autograd(*arguments: Any) -> Any:
        with AutoDispatchBelowAutograd():
            return (registered if _is_ordinary(arguments, tensors) else op)(*arguments)

    def differentiable(compute: Callable[..., Any]) -> Any:
        # A forward that takes ctx spares `apply` from binding the signature on every call.
        def forward(ctx: Any, *arguments: Any) -> Any:
            output = compute(*arguments)
            assert setup_context is not None
            setup_context(ctx, arguments, output)
            return output

        methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)} if backward else {}
        return type(f"Speed{name.title().replace('_', '')}", (torch.autograd.Function,), methods)

    function = differentiable(below_autograd)

    def with_autograd(*arguments: Any) -> Any:
        if backward is not None and torch.is_grad_enabled() and _any_requires_grad(arguments, tensors):
            return function.apply(*arguments)
        return below_autograd(*arguments)

    _LIBRARY.impl(name, with_autograd, "Autograd")

    record = applying(differentiable(kernel))

    def call(*arguments: Any) -> Any:
        if torch.compiler.is_compiling():
            return op(*arguments)
        if get_eval_frame_callback() is not None:
            return with_autograd(*arguments)
        records = backward is not None and torch.is_grad_enabled() and _any_requires_grad(arguments, tensors)
        if not records and planned is not None and (results := planned.replay(arguments)) is not None:
            return results
        if not _is_ordinary(arguments, tensors):
            # The dispatcher would only come back to this.
            return with_autograd(*arguments)
        return (record if records else kernel)(*arguments)

    return call


def applying(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply` without what only torch.func needs, which costs as much as a launch."""
    # Autograd calls this, where torch's own would look for the function anew in each pass.
    function._backward_cls.apply = function.backward  # type: ignore[attr-defined]
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


def _any_requires_grad(arguments: Sequence[Any], tensors: Sequence[int]) -> bool:
    for index in tensors:  # noqa: SIM110 (A generator would cost more than the comparisons.)
        if arguments[index] is not None and arguments[index].requires_grad:
            return True
    return False


def _is_ordinary(arguments: Sequence[Any], tensors: Sequence[int]) -> bool:
    """Whether the dispatcher would only pass the call on to the kernel, which doubles the cost of a small one.

    Dispatch modes, tracers and torch.func all add a key to the thread. `tensors` are the places of those arguments.
    """
    if dispatch_tls_local_include_set().raw_repr() & ~_USUAL_KEYS:
        return False
    if profiler_enabled() or forward_ad._current_level >= 0:
        return False
    for index in tensors:
        tensor = arguments[index]
        if tensor is not None and (
            type(tensor) not in PLAIN_TYPES
            or tensor.is_neg()
            or tensor._is_zerotensor()
            # One that has outlived a transform of torch.func is still wrapped, and has no memory of its own.
            or unwrap_if_dead(tensor) is not tensor
        ):
            return False
    return True


def _without_nones(function: Callable[..., Any]) -> Callable[..., Any]:
    """Not all of torch's tracers take a None as an op's output."""

    def filled(*arguments: Any) -> Any:
        outputs = function(*arguments)
        if not isinstance(outputs, tuple):
            return outputs
        return tuple([arguments[0].new_empty(0) if output is None else output for output in outputs])

    return filled


def needs_reference(*tensors: Tensor | None) -> bool:
    """Whether a public function should run its plain-torch reference on these tensors instead of its registered op.

    That is so for dtypes with no kernel, meta tensors, subclasses such as DTensor, torch.func and forward-mode AD.
    """
    if is_transformed():
        return True
    for tensor in tensors:
        if tensor is None:
            continue
        if tensor.dtype not in KERNEL_DTYPES or tensor.is_meta:
            return True
        kind = type(tensor)
        if kind not in PLAIN_TYPES and kind.__torch_dispatch__ is not Tensor.__torch_dispatch__:
            return True
    return False


def is_transformed() -> bool:
    """Whether torch.func or forward-mode AD is at work. Either may wrap a backward whose forward ran without it."""
    return are_functorch_transforms_active() or forward_ad._current_level >= 0


def is_plain_backward() -> bool:
    """Whether the backward pass under way records no graph and isn't transformed, so that kernels may serve it."""
    return not torch.is_grad_enabled() and not is_transformed()


def has_saved_tensor_hooks() -> bool:
    """Whether something, such as checkpointing, takes over the tensors that autograd saves."""
    try:
        with torch.autograd.graph.disable_saved_tensors_hooks(""):
            return False
    except RuntimeError:
        return True


def is_compiled(module: torch.nn.Module) -> bool:
    # Checkpointing and CUDA graphs stand where `Module.compile` puts its call, and have that call as `inner`.
    call = module._compiled_call_impl
    return "_orig_mod" in module._modules or getattr(call, "inner", call) is not None


def reference_gradients(
    reference: Callable[..., Tensor | tuple[Tensor, ...]],
    arguments: Sequence[Any],
    grad_outputs: Sequence[Tensor | None],
    needed: Sequence[bool],
) -> tuple[Tensor | None, ...]:
    """The gradient of `reference(*arguments)` for each argument that is `needed`, and None for the others.

    A backward calls this when `torch.is_grad_enabled()`, which means `create_graph=True`: unlike a kernel's, these
    gradients can be differentiated again.
    """
    create_graph = torch.is_grad_enabled()
    device = next(argument.device for argument in arguments if isinstance(argument, Tensor))
    with torch.enable_grad(), without_autocast(device):
        # Aliases keep the derivatives partial when one argument is, or was computed from, another.
        aliases = [_alias(argument) if need else argument for argument, need in zip(arguments, needed, strict=True)]
        result = reference(*aliases)
        outputs = (result,) if isinstance(result, Tensor) else result
        pairs = [
            (out, grad)
            for out, grad in zip(outputs, grad_outputs, strict=True)
            if grad is not None and out.requires_grad
        ]
        wanted = [alias for alias, need in zip(aliases, needed, strict=True) if need]
        if not pairs or not wanted:
            return (None,) * len(needed)
        used, upstream = zip(*pairs, strict=True)
        grads = iter(torch.autograd.grad(used, wanted, upstream, create_graph=create_graph, allow_unused=True))
    return tuple(next(grads) if need else None for need in needed)


def _alias(tensor: Tensor) -> Tensor:
    return tensor.view_as(tensor) if tensor.requires_grad else tensor.detach().requires_grad_()

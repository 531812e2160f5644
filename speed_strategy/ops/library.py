"""Registers ops with torch's dispatcher, so that autograd, torch.compile and dispatch modes know them."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from speed_strategy.ops.tensors import KERNEL_DTYPES

NAMESPACE = "speed_strategy"

_LIBRARY = torch.library.Library(NAMESPACE, "FRAGMENT")

_PLAIN_TYPES = (Tensor, torch.nn.Parameter)
# The dispatch keys that a thread has on when nothing is watching it.
_KEYS, _KEY = torch._C.DispatchKeySet, torch._C.DispatchKey
_USUAL_KEYS = _KEYS(_KEY.BackendSelect).raw_repr() | _KEYS(_KEY.ADInplaceOrView).raw_repr()


def define(
    schema: str,
    *,
    kernel: Callable[..., Any],
    fake: Callable[..., Any],
    setup_context: Callable[[Any, tuple, Any], None] | None = None,
    backward: Callable[..., tuple] | None = None,
) -> Callable[..., Any]:
    """Define `torch.ops.speed_strategy.NAME`, and return the cheapest way to call it, with positional arguments.

    Args:
        schema: Such as "scale(Tensor input, float by) -> Tensor". Give no defaults: the dispatcher drops arguments
            that equal theirs. The op may neither change nor return an input, nor take a list of tensors.
        kernel: Computes the op for real tensors on any device.
        fake: Returns empty tensors with the shapes, strides and dtypes of the kernel's.
        setup_context, backward: As in `torch.autograd.Function`. An op without them never records a graph.
    """
    name = _LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    # Where a compiled function gives up and runs eagerly, Dynamo would otherwise try to trace the launch code.
    kernel = torch.compiler.disable(kernel)
    _LIBRARY.impl(name, kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(f"{NAMESPACE}::{name}", fake, lib=_LIBRARY)
    op = getattr(getattr(torch.ops, NAMESPACE), name).default

    def below_autograd(*arguments: Any) -> Any:
        with torch._C._AutoDispatchBelowAutograd():
            return (kernel if _is_ordinary(arguments) else op)(*arguments)

    def forward(ctx: Any, *arguments: Any) -> Any:
        output = below_autograd(*arguments)
        assert setup_context is not None
        setup_context(ctx, arguments, output)
        return output

    # A forward that takes ctx spares `apply` from binding the signature on every call.
    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)} if backward else {}
    function: Any = type(f"Speed{name.title().replace('_', '')}", (torch.autograd.Function,), methods)

    def with_autograd(*arguments: Any) -> Any:
        if backward is not None and torch.is_grad_enabled() and _any_requires_grad(arguments):
            return function.apply(*arguments)
        return below_autograd(*arguments)

    _LIBRARY.impl(name, with_autograd, "Autograd")

    def call(*arguments: Any) -> Any:
        # Eager calls skip a round trip through the dispatcher, which would only come back to `with_autograd`.
        return op(*arguments) if torch.compiler.is_compiling() else with_autograd(*arguments)

    return call


def _any_requires_grad(arguments: Sequence[Any]) -> bool:
    return any([argument.requires_grad for argument in arguments if isinstance(argument, Tensor)])


def _is_ordinary(arguments: Sequence[Any]) -> bool:
    """Whether the dispatcher would only pass the call on to the kernel, which doubles the cost of a small one.

    Dispatch modes, tracers and vmap all add a key to the thread.
    """
    if torch._C._dispatch_tls_local_include_set().raw_repr() & ~_USUAL_KEYS or torch.autograd._profiler_enabled():
        return False
    for argument in arguments:
        if type(argument) in _PLAIN_TYPES:
            if argument.is_neg() or argument._is_zerotensor():
                return False
        elif isinstance(argument, Tensor):
            return False
    return True


def absent(like: Tensor) -> Tensor:
    """What an op returns for an output that wasn't asked for. Not all of torch's tracers take a None there."""
    return like.new_empty(0)


def or_absent(outputs: Sequence[Tensor | None], like: Tensor) -> tuple[Tensor, ...]:
    return tuple([absent(like) if output is None else output for output in outputs])


def only_needed(ctx: Any, *grads: Tensor | None) -> list[Tensor | None]:
    """The gradients of an op's first arguments, with None for those that need none."""
    return [grad if need else None for grad, need in zip(grads, ctx.needs_input_grad, strict=False)]


def needs_reference(*tensors: Tensor | None) -> bool:
    """Whether a public function should run its plain-torch reference on these tensors instead of its registered op.

    That is so for dtypes with no kernel, meta tensors, subclasses such as DTensor, torch.func and forward-mode AD.
    """
    if is_transformed():
        return True
    for tensor in tensors:
        if tensor is not None and (tensor.dtype not in KERNEL_DTYPES or tensor.is_meta or _dispatches(type(tensor))):
            return True
    return False


def is_transformed() -> bool:
    """Whether torch.func or forward-mode AD is at work. Either may wrap a backward whose forward ran without it."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def _dispatches(kind: type[Tensor]) -> bool:
    if kind is Tensor or kind is torch.nn.Parameter:
        return False
    return kind.__torch_dispatch__ is not Tensor.__torch_dispatch__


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


def without_autocast(device: torch.device) -> contextlib.AbstractContextManager:
    """A context in which torch's ops on this device keep the dtypes that they are given."""
    if torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type):
        return torch.autocast(device.type, enabled=False)
    return contextlib.nullcontext()

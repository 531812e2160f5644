"""What the layers need of a weight that is kept in 16 bits, and the products that they have in common.

Such a weight is an fp32 parameter without memory. A layer multiplies with its 16-bit *value*, and in backward gives the
16-bit gradient to its `Keeper`. The parameter is still an input of the layer's autograd node, so any other kind of
backward pass can give it a gradient in the usual way.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial, reduce
from operator import or_
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Parameter

from speed_strategy._compat import (
    DispatchKeySet,
    ExcludeDispatchKeyGuard,
    dispatch_key_parse,
    get_tracing_state,
    is_checkpoint_valid,
    is_torch_function_mode_enabled,
    top_saved_tensors_hooks,
    unwrap_if_dead,
    will_engine_execute_node,
)
from speed_strategy.ops.core.library import is_transformed, reference_gradients
from speed_strategy.ops.core.tensors import KERNEL_DTYPES

_OURS = "speed_strategy."
# A key stands for its function on every device, so the third turns off autograd for CUDA too.
_SKIPPED = ("AutocastCPU", "AutocastCUDA", "AutogradCPU", "ADInplaceOrView")
# Has ops skip autocast, autograd and the tracking of views, which a node's own work doesn't need. That saves a third of
# a small op's time. A view that is made here may also be returned, and then changed in place like any tensor.
directly = partial(ExcludeDispatchKeyGuard, reduce(or_, map(DispatchKeySet, map(dispatch_key_parse, _SKIPPED))))


class Keeper(NamedTuple):
    """The engine's side of one weight. It doesn't hold the value, since a node may outlive its backward pass."""

    # Returns False if it won't have this 16-bit gradient, which must then go through autograd.
    take_gradient: Callable[[Tensor], bool]
    # Where so many elements of gradient may be written, for this weight and those that follow it, if anywhere.
    gradient_space: Callable[[int], Tensor | None]
    # Takes the parameter and its value, and gives the value as a differentiable function of the parameter.
    link: Callable[[Tensor, Tensor], Tensor]


def product_dtype(input: Any) -> torch.dtype | None:
    """The dtype that autocast would multiply these rows in. None if it is off, or if anything is unusual."""
    if type(input) is not Tensor or input.dtype not in KERNEL_DTYPES or input.layout is not torch.strided:
        return None
    if input.is_nested or input.ndim < 2 or not input.numel() or unwrap_if_dead(input) is not input:
        return None
    if is_torch_function_mode_enabled() or is_transformed():
        return None
    # Checkpointing needs a forward and its repeat to save the same tensors, though user code may have turned a weight
    # into an ordinary parameter in between. Stage 3's own hooks don't.
    if (hooks := top_saved_tensors_hooks(False)) and not str(getattr(hooks[0], "__module__", "")).startswith(_OURS):
        return None
    device = "cuda" if input.is_cuda else "cpu"
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) and not get_tracing_state() else None


def joined(values: Sequence[Tensor]) -> Tensor | None:
    """One matrix with all their rows, if they lie end to end in memory."""
    first = values[0]
    start, (rows, width), size = first.data_ptr(), first.shape, first.itemsize
    for value in values[1:]:
        more, columns = value.shape
        if columns != width or value.data_ptr() != start + rows * width * size:
            return None
        rows += more
    # Two allocations may happen to be adjacent.
    is_one = (first.storage_offset() + rows * width) * size <= first.untyped_storage().nbytes()
    return first.as_strided((rows, width), (width, 1)) if is_one else None


def rejoined(values: Sequence[Tensor]) -> Tensor:
    """For backward. At stage 3, a weight that user code has read since forward lies apart from the others."""
    matrix = joined(values)
    return torch.cat(tuple(values)) if matrix is None else matrix


def multiply(input: Tensor, matrix: Tensor, bias: Tensor | None = None) -> Tensor:
    """`input @ matrix + bias`. For some strides, `matmul` would copy a matrix that needs no gradient for each batch."""
    *leading, width = input.shape
    rows = input.reshape(-1, width)
    return (rows.mm(matrix) if bias is None else torch.addmm(bias.to(matrix.dtype), rows, matrix)).view(*leading, -1)


def wanted_keepers(ctx: Any) -> Sequence[Keeper | None]:
    """`ctx.keepers`, with None for each weight that `autograd.grad` or `backward(inputs=...)` leaves out."""
    if is_checkpoint_valid():
        return ctx.keepers
    edges = zip(ctx.keepers, ctx.next_functions[1:], strict=False)
    return [keeper if _will_run(accumulator) else None for keeper, (accumulator, _) in edges]


def _will_run(accumulator: Any) -> bool:
    # torch refuses to answer for a parameter that `autograd.grad` is asking for.
    with suppress(RuntimeError):
        return accumulator is not None and will_engine_execute_node(accumulator)
    return True


def weight_gradients(
    left: Tensor, right: Tensor, weights: Sequence[Tensor], keepers: Sequence[Any], rows: Sequence[int] = ()
) -> list[Tensor | None]:
    """Give `left.T @ right` to the wanted keepers, so many `rows` to each. Returns what is left for autograd."""
    if not any(keepers):
        return [None] * len(keepers)
    left = left.t()
    # User code may have hooked a weight since forward, which makes it an ordinary parameter.
    kept = type(weights[0]) is not Parameter
    height, width = left.shape[0], right.shape[1]
    # With a single row or column, torch 2.7's CPU kernel reads what it is about to overwrite.
    space = keepers[0].gradient_space(height * width) if kept and all(keepers) and height > 1 and width > 1 else None
    total = torch.mm(left, right) if space is None else torch.mm(left, right, out=space.view(height, width))
    if len(keepers) == 1:
        return [None if kept and keepers[0].take_gradient(total) else total]
    parts = zip(keepers, total.split_with_sizes(rows), strict=True)
    return [None if keeper is None or (kept and keeper.take_gradient(part)) else part for keeper, part in parts]


def gradients_of_reference(
    ctx: Any, reference: Callable[..., Any], tensors: Sequence[Tensor | None], grads: Sequence[Tensor | None]
) -> tuple[Tensor | None, ...]:
    """For any backward pass but a plain one. The node's arguments start with its input and then `ctx.weights`.

    `tensors` stand for those and for any biases that follow, with values in the weights' places.
    """
    input, *rest = tensors
    linked = [each.link(*pair) for each, *pair in zip(ctx.keepers, ctx.weights, rest, strict=False)]
    arguments = (input, *linked, *rest[len(linked) :])
    needed = [*ctx.needs_input_grad[: len(arguments)]]
    needed[1 : 1 + len(linked)] = map(bool, wanted_keepers(ctx))
    found = reference_gradients(reference, arguments, grads, needed)
    return *found, *[None] * (len(ctx.needs_input_grad) - len(found))

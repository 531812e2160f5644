"""Several linear layers that read one input, such as attention's query, key and value, as one product.

Each result has memory of its own and the layout that its layer would give it, so any code may go on with it, and
saving one for backward doesn't keep the others alive. Where queries and keys are rotated next, that kernel makes their
copies.
"""

from collections.abc import Sequence
from functools import partial
from itertools import zip_longest
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from speed_strategy.ops import rotation
from speed_strategy.ops.core.library import applying, define, is_plain_backward
from speed_strategy.ops.core.plans import Planned
from speed_strategy.ops.layers.kept import (
    Keeper,
    directly,
    gradients_of_reference,
    multiply,
    rejoined,
    wanted_keepers,
    weight_gradients,
)

# Batch, sequence, heads and width, which is the order in memory, as positions in a shape.
_ORDER = (0, 2, 1, 3)


def _heads(joint: Tensor, start: int, columns: int, width: int) -> Tensor:
    """Some columns of a contiguous [batch, sequence, columns], as [batch, heads, sequence, width]."""
    batch, length, row = joint.shape
    return joint.as_strided((batch, columns // width, length, width), (length * row, width, row, 1), start)


def _rotated_outputs(joint: Tensor, cos: Tensor, sin: Tensor, queries: int, keys: int) -> tuple[Tensor, ...]:
    shapes = ((len(joint), columns // cos.shape[2], *cos.shape[1:]) for columns in (queries, keys))
    return tuple(torch.empty_permuted(shape, _ORDER, dtype=joint.dtype, device=joint.device) for shape in shapes)


def _queries_and_keys(joint: Tensor, queries: int, keys: int, width: int) -> tuple[Tensor, Tensor]:
    start = int(joint.storage_offset())
    return _heads(joint, start, queries, width), _heads(joint, start + queries, keys, width)


def _arrange_forward(joint: Tensor, cos: Tensor, sin: Tensor, query: Tensor, key: Tensor, *columns: int) -> tuple:
    return rotation.arrange(*_queries_and_keys(joint.contiguous(), *columns, cos.shape[2]), cos, sin, query, key, False)  # type: ignore[call-arg]


def _joint_output(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, columns: int) -> Tensor:
    return query.new_empty(len(query), query.shape[2], columns)


def _arrange_backward(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, joint: Tensor, columns: int) -> tuple:
    width = cos.shape[2]
    places = _queries_and_keys(joint, query.shape[1] * width, key.shape[1] * width, width)
    return rotation.arrange(query, key, cos, sin, *places, True)


_FORWARD = Planned(rotation.ROTARY, 3, _rotated_outputs, _arrange_forward, sources=(0, 0, 1, 2, 3, 4))
_BACKWARD = Planned(rotation.ROTARY, 4, _joint_output, _arrange_backward, sources=(0, 1, 2, 3, 4, 4))
_rotate_joint = define(
    "rotate_joint(Tensor joint, Tensor cos, Tensor sin, int queries, int keys) -> (Tensor query, Tensor key)",
    kernel=_FORWARD,
    fake=_rotated_outputs,
    planned=_FORWARD,
)
# It leaves the columns after the keys' unwritten.
_rotate_joint_backward = define(
    "rotate_joint_backward(Tensor query, Tensor key, Tensor cos, Tensor sin, int columns) -> Tensor",
    kernel=_BACKWARD,
    fake=_joint_output,
    planned=_BACKWARD,
)


class _Projections(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
        *parameters, values, matrix, ctx.keepers, angles = arguments
        ctx.weights, ctx.biases = parameters[: len(values)], parameters[len(values) :]
        ctx.rows = rows = [*map(len, values)]
        ctx.save_for_backward(input, *values, *angles)
        ctx.set_materialize_grads(False)
        with directly():
            joint = multiply(input, matrix.t(), torch.cat(ctx.biases) if ctx.biases else None)
            if not angles:
                return tuple([part.clone(memory_format=torch.contiguous_format) for part in joint.split(rows, -1)])
            value = _heads(joint, rows[0] + rows[1], rows[2], angles[0].shape[2]).clone()
            return *_rotate_joint(joint, *angles, rows[0], rows[1]), value

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Tensor | None, ...]:
        input, *values = ctx.saved_tensors
        rows, biases, shape = ctx.rows, ctx.biases, input.shape
        values, angles = values[: len(rows)], values[len(rows) :]
        # A layer whose result wasn't used gets no gradient, rather than one of zero.
        if not is_plain_backward() or type(None) in map(type, grads):
            return gradients_of_reference(ctx, partial(_reference, len(rows), angles), (input, *values, *biases), grads)
        with directly():
            if angles:
                joint = _rotate_joint_backward(grads[0], grads[1], *angles, sum(rows))
                _heads(joint, rows[0] + rows[1], rows[2], angles[0].shape[2]).copy_(grads[2])
            else:
                joint = torch.cat(grads, -1)
            joint = joint.reshape(-1, joint.shape[-1])
            grad_weights = weight_gradients(joint, input.reshape(-1, shape[-1]), ctx.weights, wanted_keepers(ctx), rows)
            grad_biases = joint.sum(0, dtype=biases[0].dtype).split_with_sizes(rows) if biases else ()
            grad_input = torch.mm(joint, rejoined(values)).view(shape) if ctx.needs_input_grad[0] else None
        return grad_input, *grad_weights, *grad_biases, None, None, None, None


def _reference(count: int, angles: Sequence[Tensor], input: Tensor, *parameters: Tensor) -> tuple[Tensor, ...]:
    biases: list[Any] = [bias.to(input.dtype) for bias in parameters[count:]]
    outputs = [F.linear(input, weight, bias) for weight, bias in zip_longest(parameters[:count], biases)]
    if not angles:
        return tuple(outputs)
    query, key, value = (output.unflatten(-1, (-1, angles[0].shape[2])).transpose(1, 2) for output in outputs)
    return *rotation.reference(query, key, angles[0], angles[1], False), value


_apply = applying(_Projections)


def kept_projections(
    input: Tensor,
    weights: Sequence[Tensor],
    biases: Sequence[Tensor],
    values: list[Tensor],
    matrix: Tensor,
    keepers: list[Keeper],
    angles: tuple[Tensor, ...] = (),
) -> tuple[Tensor, ...]:
    """Each layer's result, for trained weights that `matrix` joins. There is a bias for each, or none.

    With `angles`, which are `rotary`'s cos and sin, the results are the rotated query and key, and the value, each as
    [batch, heads, sequence, width].
    """
    return _apply(input, *weights, *biases, values, matrix, keepers, angles)

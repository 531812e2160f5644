"""Two linear layers and the activation between them. In a gated MLP, the first is gate and up as one product.

A gated one doesn't save the activation's result, which is a fifth of a Llama block's activations. The backward kernel
has all that it is made from in registers, so it writes it again for the second weight's gradient.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from speed_strategy.ops.activation import activate, activate_backward
from speed_strategy.ops.activation_kernel import (
    ACTIVATION_BACKWARD,
    ACTIVATION_FORWARD,
    ActivationBackward,
    ActivationForward,
    reference,
)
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


def _halves(both: Tensor) -> tuple[Tensor, ...]:
    return both.contiguous().view(-1, both.shape[-1]).chunk(2, 1)


def _gate_output(both: Tensor, kind: int) -> Tensor:
    return both.new_empty(*both.shape[:-1], both.shape[-1] // 2)


def _arrange_gate(both: Tensor, output: Tensor, kind: int) -> tuple[ActivationForward, int]:
    gate, up = _halves(both)
    return ActivationForward(gate, up, None, output), kind


def _gate_gradients(grad: Tensor, both: Tensor, kind: int) -> tuple[Tensor, Tensor]:
    return grad.new_empty(len(grad), both.shape[-1]), grad.new_empty(grad.shape)


def _arrange_gradients(
    grad: Tensor, both: Tensor, grad_both: Tensor, output: Tensor, kind: int
) -> tuple[ActivationBackward, int]:
    (gate, up), (grad_gate, grad_up) = _halves(both), _halves(grad_both)
    return ActivationBackward(grad.contiguous(), gate, up, None, grad_gate, grad_up, None, output), kind


_FORWARD = Planned(ACTIVATION_FORWARD, 1, _gate_output, _arrange_gate, sources=(0, 0, None, 1))
_BACKWARD = Planned(ACTIVATION_BACKWARD, 2, _gate_gradients, _arrange_gradients, (0, 1, 1, None, 2, 2, None, 3))
# `both` has gate and up side by side, and isn't empty. The gradients are matrices.
_gate = define("gate(Tensor both, int kind) -> Tensor", kernel=_FORWARD, fake=_gate_output, planned=_FORWARD)
_gate_backward = define(
    "gate_backward(Tensor grad, Tensor both, int kind) -> (Tensor grad_both, Tensor output)",
    kernel=_BACKWARD,
    fake=_gate_gradients,
    planned=_BACKWARD,
)


class _GatedMlp(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, *arguments: Any) -> Tensor:
        *ctx.weights, values, first, ctx.keepers, ctx.kind = arguments
        with directly():
            both = multiply(input, first.t())
            ctx.save_for_backward(input, *values, both)
            return multiply(_gate(both, ctx.kind), values[2].t())

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        input, gate, up, down, both = ctx.saved_tensors
        if not is_plain_backward():
            return gradients_of_reference(ctx, partial(_gated_reference, ctx.kind), (input, gate, up, down), [grad])
        weights, keepers, shape = ctx.weights, wanted_keepers(ctx), input.shape
        ctx.maybe_clear_saved_tensors()
        with directly():
            grad = grad.reshape(-1, grad.shape[-1])
            grad_both, hidden = _gate_backward(grad.mm(down), both, ctx.kind)
            grad_down = weight_gradients(grad, hidden, weights[2:], keepers[2:])
            del hidden, both
            input, rows = input.reshape(-1, shape[-1]), [down.shape[1]] * 2
            grad_first = weight_gradients(grad_both, input, weights[:2], keepers[:2], rows)
            grad_input = grad_both.mm(rejoined((gate, up))).view(shape) if ctx.needs_input_grad[0] else None
        return grad_input, *grad_first, *grad_down, None, None, None, None


def _gated_reference(kind: int, input: Tensor, gate: Tensor, up: Tensor, down: Tensor) -> Tensor:
    return F.linear(reference(F.linear(input, gate), F.linear(input, up), None, kind), down)


class _Mlp(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, *arguments: Any) -> Tensor:
        *ctx.weights, first_bias, bias, (first, second), ctx.keepers, kind, transposed = arguments
        ctx.options = (first_bias, bias), kind, transposed
        with directly():
            inner = input.reshape(-1, input.shape[-1]).mm(first if transposed else first.t())
            # A copy, since torch would let the bias be changed before backward.
            first_bias = None if first_bias is None else first_bias.clone()
            # The kernel adds the first bias, and in backward sums its gradient, with no pass of its own over the rows.
            hidden = activate(inner, None, first_bias, kind)
            ctx.save_for_backward(input, first, second, first_bias, inner, hidden)
            second = second if transposed else second.t()
            output = hidden.mm(second) if bias is None else torch.addmm(bias.to(second.dtype), hidden, second)
            return output.view(*input.shape[:-1], -1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        input, first, second, first_bias, inner, hidden = ctx.saved_tensors
        biases, kind, transposed = ctx.options
        if not is_plain_backward():
            # The copy has the values that forward used, and the parameter gets the gradient.
            linked = None if first_bias is None else _with_gradient_to(biases[0], first_bias)
            tensors = (input, first, second, linked, biases[1])
            return gradients_of_reference(ctx, partial(_reference, kind, transposed), tensors, [grad])
        weights, keepers, needs, shape = ctx.weights, wanted_keepers(ctx), ctx.needs_input_grad, input.shape
        ctx.maybe_clear_saved_tensors()
        with directly():
            grad, input = grad.reshape(-1, grad.shape[-1]), input.reshape(-1, shape[-1])
            left, right = (hidden, grad) if transposed else (grad, hidden)
            grad_second = weight_gradients(left, right, weights[1:], keepers[1:])
            grad_bias = grad.sum(0, dtype=biases[1].dtype) if needs[4] else None
            del hidden, left, right
            grad = grad.mm(second.t() if transposed else second)
            grad, _, summed, _ = activate_backward(grad, inner, None, first_bias, kind, True, False, needs[3], False)
            left, right = (input, grad) if transposed else (grad, input)
            grad_first = weight_gradients(left, right, weights[:1], keepers[:1])
            grad_input = grad.mm(first.t() if transposed else first).view(shape) if needs[0] else None
        return grad_input, *grad_first, *grad_second, summed if needs[3] else None, grad_bias, None, None, None, None


def _with_gradient_to(param: Tensor, values: Tensor) -> Tensor:
    return values + (param - param.detach())


def _reference(kind: int, transposed: bool, input: Tensor, first: Tensor, second: Tensor, *biases: Any) -> Tensor:
    first, second = (first.t(), second.t()) if transposed else (first, second)
    hidden = reference(F.linear(input, first), None, biases[0], kind)
    return F.linear(hidden, second, None if biases[1] is None else biases[1].to(second.dtype))


_apply_gated, _apply = applying(_GatedMlp), applying(_Mlp)


def kept_gated_mlp(
    input: Tensor, weights: Sequence[Tensor], values: list[Tensor], first: Tensor, keepers: list[Keeper], kind: int
) -> Tensor:
    """`down(activation(gate(input)) * up(input))`, for trained weights in that order. `first` joins gate and up."""
    return _apply_gated(input, *weights, values, first, keepers, kind)


def kept_mlp(
    input: Tensor,
    weights: Sequence[Tensor],
    biases: Sequence[Tensor | None],
    values: list[Tensor],
    keepers: list[Keeper],
    kind: int,
    transposed: bool,
) -> Tensor:
    """`second(activation(first(input)))`, for trained weights."""
    return _apply(input, *weights, *biases, values, keepers, kind, transposed)

"""A gated activation and the linear layer after it, without saving the tensor between them.

That tensor is a fifth of a Llama block's activations. The activation's backward kernel has all that it is made from in
registers, so it writes it again for the weight's gradient.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from speed_strategy.ops.activation import ACTIVATION, ACTIVATION_BACKWARD
from speed_strategy.ops.activation_kernel import reference
from speed_strategy.ops.core.library import is_transformed, reference_gradients


def gated_linear(gate: Tensor, up: Tensor, weight: Tensor, kind: int) -> Tensor:
    """`F.linear(activation(gate) * up, weight)`, in eager mode, for ordinary tensors of one dtype."""
    return _GatedLinear.apply(gate, up, weight, kind)


def _reference(gate: Tensor, up: Tensor, weight: Tensor, kind: int) -> Tensor:
    return F.linear(reference(gate, up, None, kind), weight)


class _GatedLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor, weight: Tensor, kind: int) -> Tensor:
        ctx.save_for_backward(gate, up, weight)
        ctx.kind = kind
        return F.linear(ACTIVATION(gate, up, None, kind), weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        gate, up, weight = ctx.saved_tensors
        if torch.is_grad_enabled() or is_transformed():
            return reference_gradients(_reference, (gate, up, weight, ctx.kind), [grad], ctx.needs_input_grad)
        needs_gate, needs_up, needs_weight, _ = ctx.needs_input_grad
        # Backward may run under another autocast than forward did, and the kernel reads one dtype.
        grad_hidden = grad.matmul(weight).to(gate.dtype)
        grad_gate, grad_up, _, hidden = ACTIVATION_BACKWARD(
            grad_hidden, gate, up, None, ctx.kind, needs_gate, needs_up, False, needs_weight
        )
        grad_weight = grad.reshape(-1, grad.shape[-1]).T.mm(hidden.view(-1, hidden.shape[-1])) if needs_weight else None
        return grad_gate if needs_gate else None, grad_up if needs_up else None, grad_weight, None

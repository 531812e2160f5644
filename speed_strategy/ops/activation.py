"""SwiGLU, GeGLU and bias + GELU. Backward recomputes the activation, so only the inputs are saved."""

from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from speed_strategy.ops.activation_kernel import (
    ACTIVATION_BACKWARD,
    ACTIVATION_FORWARD,
    GELU,
    GELU_TANH,
    SILU,
    ActivationBackward,
    ActivationForward,
    reference,
)
from speed_strategy.ops.core.checks import check_last_dimension, check_shape, check_tensors
from speed_strategy.ops.core.library import applying, define, is_plain_backward, needs_reference, reference_gradients
from speed_strategy.ops.core.plans import Planned
from speed_strategy.ops.core.tensors import aligned, as_matrices, new_like


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """`silu(gate) * up`, computed in fp32 and rounded once. The halves of a chunked tensor are read in place."""
    return _gated("swiglu", gate, up, SILU)


def geglu(gate: Tensor, up: Tensor, approximate: Literal["none", "tanh"] = "none") -> Tensor:
    """`gelu(gate, approximate) * up`, computed in fp32 and rounded once."""
    return _gated("geglu", gate, up, _gelu_kind("geglu", approximate))


def bias_gelu(input: Tensor, bias: Tensor | None = None, approximate: Literal["none", "tanh"] = "none") -> Tensor:
    """`gelu(input + bias, approximate)` in the dtype of `input`. The sum has torch's dtype, and the GELU is in fp32."""
    kind = _gelu_kind("bias_gelu", approximate)
    check_tensors("bias_gelu", input=input, bias=bias)
    if bias is not None:
        check_last_dimension("bias_gelu", input, bias=bias)
    elif kind == GELU and input.is_cpu and input.dtype == torch.float32:
        # There is nothing to fuse, and torch's kernel is the quicker one.
        return F.gelu(input)
    return _run(input, None, bias, kind)


def _gelu_kind(name: str, approximate: str) -> int:
    if approximate not in ("none", "tanh"):
        raise ValueError(f'{name} got approximate={approximate!r}. Use "none" or "tanh".')
    return GELU if approximate == "none" else GELU_TANH


def _gated(name: str, gate: Tensor, up: Tensor, kind: int) -> Tensor:
    if up is None:
        raise TypeError(f"{name} needs a tensor as up, but got None.")
    check_tensors(name, gate=gate, up=up)
    check_shape(name, "up", up, gate.shape, "that of gate")
    if gate.dtype != up.dtype:
        dtype = torch.promote_types(gate.dtype, up.dtype)
        gate, up = gate.to(dtype), up.to(dtype)
    return _run(gate, up, None, kind)


def _run(input: Tensor, up: Tensor | None, bias: Tensor | None, kind: int) -> Tensor:
    return (reference if needs_reference(input, up, bias) else activate)(input, up, bias, kind)


def _forward_output(input: Tensor, *_: Any) -> Tensor:
    return new_like(input)


def _arrange_forward(*arguments: Any) -> tuple[ActivationForward, int]:
    input, up, bias, output = as_matrices(*arguments[:4])
    return ActivationForward(input, up, aligned(bias), output), arguments[4]


_FORWARD = Planned(ACTIVATION_FORWARD, 3, _forward_output, _arrange_forward)


def _forward(*arguments: Any) -> Tensor:
    return (_FORWARD if arguments[0].numel() else _forward_output)(*arguments)


def _save(ctx: Any, arguments: tuple, output: Tensor) -> None:
    input, up, bias, ctx.kind = arguments
    ctx.save_for_backward(input, up, bias)


def _gradients(ctx: Any, grad_output: Tensor) -> tuple:
    input, up, bias = ctx.saved_tensors
    if not is_plain_backward():
        return reference_gradients(reference, (input, up, bias, ctx.kind), [grad_output], ctx.needs_input_grad)
    needs_input, needs_up, needs_bias, _ = ctx.needs_input_grad
    grads = activate_backward(grad_output, input, up, bias, ctx.kind, needs_input, needs_up, needs_bias, False)
    return grads[0] if needs_input else None, grads[1] if needs_up else None, grads[2] if needs_bias else None, None


def _backward_outputs(
    grad_output: Tensor,
    input: Tensor,
    up: Any,
    bias: Any,
    kind: int,
    needs_input: bool,
    needs_up: bool,
    needs_bias: bool,
    needs_output: bool,
) -> tuple[Tensor | None, ...]:
    return (
        new_like(input) if needs_input else None,
        new_like(up) if needs_up else None,
        new_like(bias) if needs_bias else None,
        new_like(input) if needs_output else None,
    )


def _arrange_backward(*arguments: Any) -> tuple[ActivationBackward, int]:
    grad_output, input, up, bias, *grads = as_matrices(*arguments[:8])
    return ActivationBackward(grad_output, input, up, aligned(bias), *grads), arguments[8]


_BACKWARD = Planned(ACTIVATION_BACKWARD, 4, _backward_outputs, _arrange_backward)


def _backward(*arguments: Any) -> tuple[Tensor | None, ...]:
    if arguments[0].numel():
        return _BACKWARD(*arguments)
    return tuple(None if grad is None else grad.zero_() for grad in _backward_outputs(*arguments))


activate = define(
    "activation(Tensor input, Tensor? up, Tensor? bias, int kind) -> Tensor",
    kernel=_forward,
    fake=_forward_output,
    setup_context=_save,
    backward=_gradients,
    planned=_FORWARD,
)
activate_backward = define(
    "activation_backward(Tensor grad_output, Tensor input, Tensor? up, Tensor? bias, int kind,"
    " bool needs_input, bool needs_up, bool needs_bias, bool needs_output)"
    " -> (Tensor grad_input, Tensor grad_up, Tensor grad_bias, Tensor output)",
    kernel=_backward,
    fake=_backward_outputs,
    planned=_BACKWARD,
)


def gated_linear(gate: Tensor, up: Tensor, weight: Tensor, kind: int) -> Tensor:
    """`F.linear(activation(gate) * up, weight)`, in eager mode, for ordinary tensors of one dtype.

    It doesn't save the tensor between the two, which is a fifth of a Llama block's activations. The activation's
    backward kernel has all that it is made from in registers, so it writes it again for the weight's gradient.
    """
    return _apply_gated_linear(gate, up, weight, kind)


def _gated_reference(gate: Tensor, up: Tensor, weight: Tensor, kind: int) -> Tensor:
    return F.linear(reference(gate, up, None, kind), weight)


class _GatedLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor, weight: Tensor, kind: int) -> Tensor:
        ctx.save_for_backward(gate, up, weight)
        ctx.kind = kind
        return F.linear(activate(gate, up, None, kind), weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        gate, up, weight = ctx.saved_tensors
        if not is_plain_backward():
            return reference_gradients(_gated_reference, (gate, up, weight, ctx.kind), [grad], ctx.needs_input_grad)
        needs_gate, needs_up, needs_weight, _ = ctx.needs_input_grad
        # Backward may run under another autocast than forward did, and the kernel reads one dtype.
        grad_hidden = grad.matmul(weight).to(gate.dtype)
        grad_gate, grad_up, _, hidden = activate_backward(
            grad_hidden, gate, up, None, ctx.kind, needs_gate, needs_up, False, needs_weight
        )
        grad_weight = grad.reshape(-1, grad.shape[-1]).T.mm(hidden.view(-1, hidden.shape[-1])) if needs_weight else None
        return grad_gate if needs_gate else None, grad_up if needs_up else None, grad_weight, None


_apply_gated_linear = applying(_GatedLinear)

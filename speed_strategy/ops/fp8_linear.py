"""A linear layer and a gated MLP whose products are in fp8. They save their fp8 inputs for backward."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from speed_strategy.ops.casts import operand
from speed_strategy.ops.fp8_cast import E4M3, E5M2, quantize
from speed_strategy.ops.fp8_products import GRAD, INPUT, Fp8Products, cast_input
from speed_strategy.ops.matrices import aligned

# Autograd would forbid changing a view that a Function returns in place, as `ReLU(inplace=True)` does.
_with_shape = torch.ops.aten._unsafe_view.default


def fp8_linear(input: Tensor, weight: Tensor, bias: Tensor | None, products: Fp8Products) -> Tensor:
    """`F.linear`, where that would work in 16 bits. The weight's sizes are multiples of 16, and there is a token."""
    bias = None if bias is None else operand(bias)
    return _Linear.apply(input, operand(weight), bias, products, torch.is_grad_enabled())


def fp8_gated_mlp(input: Tensor, weights: Sequence[Tensor], products: Sequence[Fp8Products], kind: int) -> Tensor:
    """`down(activation(gate(input)) * up(input))`, given the weights and products of gate, up and down.

    It gives the bits of three calls of `fp8_linear` and one of `swiglu` or `geglu`. But the activation's result and its
    two gradients, which are a block's largest tensors, are written only in fp8.
    """
    return _GatedMlp.apply(input, *map(operand, weights), products, kind, torch.is_grad_enabled())


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, weight: Tensor, bias: Any, products: Fp8Products, recording: bool) -> Tensor:
        needs_input, needs_weight = ctx.needs_input_grad[:2] if recording else (False, False)
        ctx.products, ctx.shape = products, input.shape
        quantized = cast_input(input, products, weight.dtype, needs_weight)
        output, saved = products.forward(quantized, weight, aligned(bias), needs_input, needs_weight)
        ctx.save_for_backward(*saved)
        return _with_shape(output, (*input.shape[:-1], -1))

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple:  # type: ignore[override]
        _refuse_double_backward()
        needs_input, needs_weight, needs_bias = ctx.needs_input_grad[:3]
        matrix = grad_output.reshape(-1, grad_output.shape[-1])
        (grad,) = quantize([matrix], E5M2, ctx.products.guess(GRAD, matrix.device), needs_input, needs_weight)
        grad_input, grad_weight = ctx.products.backward(grad, ctx.saved_tensors, matrix.dtype)
        grad_bias = matrix.sum(0) if needs_bias else None
        return grad_input.view(ctx.shape) if needs_input else None, grad_weight, grad_bias, None, None


class _GatedMlp(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, *arguments: Any) -> Tensor:
        gate_weight, up_weight, down_weight, products, kind, recording = arguments
        needs_input, needs_gate, needs_up, needs_down = ctx.needs_input_grad[:4] if recording else (False,) * 4
        ctx.products, ctx.kind, ctx.shape = products, kind, input.shape
        ctx.needs_hidden = needs_input or needs_gate or needs_up
        quantized = cast_input(input, products[0], gate_weight.dtype, needs_gate or needs_up)
        gate, for_gate = products[0].forward(quantized, gate_weight, None, needs_input, needs_gate)
        up, for_up = products[1].forward(quantized, up_weight, None, needs_input, needs_up)
        (hidden,) = quantize([gate, up], E4M3, products[2].guess(INPUT, input.device), True, needs_down, kind)
        output, for_down = products[2].forward(hidden, down_weight, None, ctx.needs_hidden, needs_down)
        ctx.save_for_backward(*for_gate, *for_up, *for_down, *((gate, up) if ctx.needs_hidden else ()))
        return _with_shape(output, (*input.shape[:-1], -1))

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple:  # type: ignore[override]
        _refuse_double_backward()
        needs_input, needs_gate, needs_up, needs_down = ctx.needs_input_grad[:4]
        (gate, up, down), saved, dtype, device = ctx.products, ctx.saved_tensors, grad_output.dtype, grad_output.device
        matrix = grad_output.reshape(-1, grad_output.shape[-1])
        (grad,) = quantize([matrix], E5M2, down.guess(GRAD, device), ctx.needs_hidden, needs_down)
        grad_hidden, grad_down = down.backward(grad, saved[8:12], dtype)
        grad_input = grad_gate = grad_up = None
        if ctx.needs_hidden:
            inputs = [*saved[12:], grad_hidden]
            grads = quantize(inputs, E5M2, gate.guess(GRAD, device), needs_input, needs_gate or needs_up, ctx.kind)
            through_gate, grad_gate = gate.backward(grads[0], saved[:4], dtype)
            through_up, grad_up = up.backward(grads[1], saved[4:8], dtype)
            grad_input = through_gate.add_(through_up).view(ctx.shape) if needs_input else None
        return grad_input, grad_gate, grad_up, grad_down, None, None, None


def _refuse_double_backward() -> None:
    if torch.is_grad_enabled():
        raise RuntimeError(
            "create_graph=True reached a layer that runs in fp8, whose gradients can't be differentiated again. "
            "Remove fp8=True."
        )

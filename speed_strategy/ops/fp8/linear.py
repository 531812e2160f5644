"""A linear layer and a gated MLP whose three kinds of product, forward's and backward's two, are in fp8.

Inputs and weights are cast to e4m3, and gradients to e5m2. What is saved for backward is the fp8 input.
"""

import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from speed_strategy._compat import cuda_current_raw_stream, scaled_mm, unsafe_view
from speed_strategy.ops.core.autocast import operand, without_autocast
from speed_strategy.ops.core.tensors import aligned
from speed_strategy.ops.fp8.cast import E4M3, E5M2, Quantized, quantize

# A layer's three operands, each with a guess of its own.
_INPUT, _WEIGHT, _GRAD = range(3)

# Autograd would forbid changing a view that a Function returns in place, as `ReLU(inplace=True)` does.
_with_shape = unsafe_view


class Fp8Products:
    """One for each layer. It holds only guesses of scales, on which no result depends.

    Args:
        transposed: Whether the weight has a row for each input, as in transformers' Conv1D.
        keeps_weight: Whether backward may be given an fp8 copy of a trained weight, instead of casting it again.
    """

    def __init__(self, transposed: bool, keeps_weight: bool) -> None:
        self.transposed, self._keeps_weight = transposed, keeps_weight
        self._guesses: dict[torch.device, tuple[Tensor, ...]] = {}

    def guess(self, operand: int, device: torch.device) -> Tensor:
        if device not in self._guesses:
            self._guesses[device] = torch.zeros(3, 2, dtype=torch.int32, device=device).unbind()
        return self._guesses[device][operand]

    def forward(
        self, input: Quantized, weight: Tensor, bias: Tensor | None, needs_input: bool, needs_weight: bool
    ) -> tuple[Tensor, list[Tensor | None]]:
        """The output, and the four tensors to save for `backward`."""
        # A trained weight's copy is freed as its gradient, which is larger, is made. A frozen one's would add memory.
        keeps = needs_input and needs_weight and self._keeps_weight
        for_output, for_grad, scale = self._cast_weight(weight, True, keeps)
        saved: list[Tensor | None] = [input.columns, input.scale] if needs_weight else [None, None]
        saved += (for_grad, scale) if keeps else (weight if needs_input else None, None)
        return _product(input.rows, input.scale, for_output, scale, weight.dtype, bias, fast=True), saved

    def backward(self, grad: Quantized, saved: Any, dtype: torch.dtype) -> tuple[Any, Any]:
        """The gradients of the input and of the weight, or None for one that `forward` was told isn't needed."""
        input, input_scale, weight, weight_scale = saved
        grad_input = grad_weight = None
        if weight is not None:
            if weight_scale is None:
                _, weight, weight_scale = self._cast_weight(weight, False, True)
            grad_input = _product(grad.rows, grad.scale, weight, weight_scale, dtype)
        if input is not None and self.transposed:
            grad_weight = _product(input, input_scale, grad.columns, grad.scale, dtype)
        elif input is not None:
            grad_weight = _product(grad.columns, grad.scale, input, input_scale, dtype)
        return grad_input, grad_weight

    def _cast_weight(self, weight: Tensor, for_output: bool, for_grad: bool) -> Quantized:
        """As if the weight had a row for each output."""
        guess = self.guess(_WEIGHT, weight.device)
        if not self.transposed:
            return quantize([weight], E4M3, guess, for_output, for_grad)[0]
        rows, columns, scale = quantize([weight], E4M3, guess, for_grad, for_output)[0]
        return Quantized(columns, rows, scale)


@dataclass
class _LastInput:
    source: "weakref.ref[Tensor]"
    conditions: tuple
    quantized: Quantized
    readers: list[Fp8Products]


# Holds at most one entry, which is dropped when its source tensor is freed.
_last_input: dict[None, _LastInput] = {}


def cast_input(input: Tensor, reader: Fp8Products, dtype: torch.dtype, columns: bool) -> Quantized:
    """Layers that read one tensor in turn, as those for queries, keys and values do, share its cast."""
    device = input.device
    stream = cuda_current_raw_stream(device.index) if input.is_cuda else None
    conditions = (None if input.is_inference() else input._version, dtype, stream)
    last = _last_input.get(None)
    # A layer that comes again starts afresh: a buffer may have been refilled in a way that no version counts.
    same = last is not None and last.source() is input and last.conditions == conditions and reader not in last.readers
    if last is not None and same and (last.quantized.columns is not None or not columns):
        last.readers.append(reader)
        return last.quantized
    matrix = input.reshape(-1, input.shape[-1])
    if matrix.dtype != dtype:
        matrix = matrix.to(dtype)
    (quantized,) = quantize([matrix], E4M3, reader.guess(_INPUT, device), True, columns)
    # Nothing shows a change in place to a tensor that has no version.
    if conditions[0] is not None:
        _last_input[None] = _LastInput(weakref.ref(input, _forget), conditions, quantized, [reader])
    return quantized


def _forget(_: object) -> None:
    _last_input.clear()


def _product(
    left: Tensor,
    left_scale: Tensor,
    right: Tensor,
    right_scale: Tensor,
    dtype: torch.dtype,
    bias: Tensor | None = None,
    fast: bool = False,
) -> Tensor:
    """`left @ right.T + bias`. With `fast`, the sums stay in the tensor cores' accumulators, narrower than fp32."""
    if left.is_cuda:
        return scaled_mm(left, right.t(), left_scale, right_scale, bias, None, dtype, fast)
    with without_autocast(left.device):
        result = left.float() @ right.float().T * (left_scale * right_scale)
    return (result if bias is None else result + bias).to(dtype)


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
        (grad,) = quantize([matrix], E5M2, ctx.products.guess(_GRAD, matrix.device), needs_input, needs_weight)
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
        (hidden,) = quantize([gate, up], E4M3, products[2].guess(_INPUT, input.device), True, needs_down, kind)
        output, for_down = products[2].forward(hidden, down_weight, None, ctx.needs_hidden, needs_down)
        ctx.save_for_backward(*for_gate, *for_up, *for_down, *((gate, up) if ctx.needs_hidden else ()))
        return _with_shape(output, (*input.shape[:-1], -1))

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple:  # type: ignore[override]
        _refuse_double_backward()
        needs_input, needs_gate, needs_up, needs_down = ctx.needs_input_grad[:4]
        (gate, up, down), saved, dtype, device = ctx.products, ctx.saved_tensors, grad_output.dtype, grad_output.device
        matrix = grad_output.reshape(-1, grad_output.shape[-1])
        (grad,) = quantize([matrix], E5M2, down.guess(_GRAD, device), ctx.needs_hidden, needs_down)
        grad_hidden, grad_down = down.backward(grad, saved[8:12], dtype)
        grad_input = grad_gate = grad_up = None
        if ctx.needs_hidden:
            inputs = [*saved[12:], grad_hidden]
            grads = quantize(inputs, E5M2, gate.guess(_GRAD, device), needs_input, needs_gate or needs_up, ctx.kind)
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

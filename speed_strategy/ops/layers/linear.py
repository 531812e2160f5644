"""One linear layer."""

from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from speed_strategy.ops.core.library import applying, is_plain_backward
from speed_strategy.ops.layers.kept import Keeper, directly, multiply, wanted_keepers, weight_gradients


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, input: Tensor, weight: Tensor, bias: Tensor | None, value: Tensor, keeper: Keeper, transposed: bool
    ) -> Tensor:
        needs = ctx.needs_input_grad
        ctx.save_for_backward(input if needs[1] else None, value if needs[0] else None)
        ctx.keepers, ctx.layer = (keeper,), (weight, transposed, None if bias is None else bias.dtype)
        with directly():
            return multiply(input, value if transposed else value.t(), bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        input, value = ctx.saved_tensors
        weight, transposed, bias_dtype = ctx.layer
        grad_input = grad_weight = grad_bias = None
        with directly() if (plain := is_plain_backward()) else nullcontext():
            *leading, width = grad.shape
            rows = grad.reshape(-1, width)
            if value is not None:
                value = value if plain else ctx.keepers[0].link(weight, value)
                grad_input = rows.mm(value.t() if transposed else value).view(*leading, -1)
            if input is not None and any(keepers := wanted_keepers(ctx)):
                input = input.reshape(-1, input.shape[-1])
                left, right = (input, rows) if transposed else (rows, input)
                (grad_weight,) = weight_gradients(left, right, [weight], keepers) if plain else [left.t().mm(right)]
            if ctx.needs_input_grad[2]:
                grad_bias = rows.sum(0, dtype=bias_dtype)
        return grad_input, grad_weight, grad_bias, None, None, None


# `F.linear` of an input that has the value's dtype. With `transposed`, the weight has a row for each input. The bias's
# gradient is summed in the dtype that it is given in.
kept_linear = applying(_Linear)

"""All the experts of a block as one autograd node.

The router's weights are applied before the second product, and backward gathers the tokens again. So the only tensor
with a row for each token and expert that it saves is the first product's result. Plain code saves at least four.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from speed_strategy.ops.core.autocast import without_autocast
from speed_strategy.ops.core.library import applying, is_plain_backward, reference_gradients
from speed_strategy.ops.core.tensors import widened
from speed_strategy.ops.experts.gate import Gate, expert_gate, expert_gate_backward
from speed_strategy.ops.experts.grouped import grouped_outer_product, grouped_product, route, suits_grouped_kernel


class Form(NamedTuple):
    """A stack is [experts, outputs, inputs], as for `F.linear`, unless it is `transposed`."""

    gate: Gate
    transposed: bool

    def for_forward(self, stack: Tensor) -> Tensor:
        return stack if self.transposed else stack.mT

    def ordered(self, inputs: Tensor, grad: Tensor) -> tuple[Tensor, Tensor]:
        """The factors of a stack's gradient."""
        return (inputs, grad) if self.transposed else (grad, inputs)


def run_experts(input: Tensor, chosen: Tensor, scales: Tensor, parameters: Sequence[Tensor], form: Form) -> Tensor:
    """Each token's sum over its `chosen` experts, weighted by `scales`. A choice past the last expert adds nothing.

    Args:
        input: [tokens, width], not empty. The result has its dtype.
        chosen, scales: [tokens, choices].
        parameters: The stacked weights of the two products, and then any [experts, outputs] biases for them. The
            products are computed in their dtype.
    """
    first, second, *biases = (each.contiguous() for each in parameters)
    experts = len(first)
    with without_autocast(input.device):
        scales, chosen = scales.float().masked_fill(chosen >= experts, 0), chosen.clamp(max=experts - 1)
        output = _apply(input, scales, first, second, biases[0] if biases else None, chosen, form)
        if not biases:
            return output
        shares = scales.new_zeros(len(chosen), experts).scatter_add(1, chosen, scales)
        return output + (shares.to(second.dtype) @ biases[1]).to(output.dtype)


def reference(
    input: Tensor, scales: Tensor, first: Tensor, second: Tensor, bias: Tensor | None, chosen: Tensor, form: Form
) -> Tensor:
    """An expert at a time, in plain torch. It leaves out the second bias."""
    output = torch.zeros_like(widened(input))
    for expert, (up, down) in enumerate(zip(form.for_forward(first), form.for_forward(second), strict=True)):
        tokens, choices = torch.where(chosen == expert)
        both = input[tokens].to(up.dtype) @ up
        both = both if bias is None else both + bias[expert]
        output = output.index_add(0, tokens, widened(form.gate.reference(both, scales[tokens, choices]) @ down))
    return output.to(input.dtype)


class _Experts(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        input, scales, first, second, bias, chosen, form = arguments
        on_kernel = suits_grouped_kernel(first, second)
        tokens, rows, ends = route(chosen, len(first), on_kernel)
        both = grouped_product(
            _gathered(input, tokens, first.dtype, on_kernel), form.for_forward(first), ends, on_kernel
        )
        if bias is not None:
            both += bias.index_select(0, _by_row(chosen, rows, len(tokens)))
        hidden = expert_gate(both, _by_row(scales, rows, len(tokens)), *form.gate)
        ctx.save_for_backward(input, scales, first, second, bias, chosen, both, tokens, rows, ends)
        ctx.form, ctx.on_kernel = form, on_kernel
        return _summed(grouped_product(hidden, form.for_forward(second), ends, on_kernel), rows, input.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        *arguments, both, tokens, rows, ends = ctx.saved_tensors
        form, on_kernel, needs = ctx.form, ctx.on_kernel, ctx.needs_input_grad
        if not is_plain_backward():
            return reference_gradients(reference, (*arguments, form), [grad], needs)
        input, scales, first, second, _, chosen = arguments
        del arguments
        ctx.maybe_clear_saved_tensors()
        product = partial(grouped_product, ends=ends, on_kernel=on_kernel)
        outer_product = partial(grouped_outer_product, ends=ends, on_kernel=on_kernel)
        grad_input = grad_first = grad_second = grad_bias = None
        with without_autocast(grad.device):
            grad = _gathered(grad, tokens, both.dtype, on_kernel)
            grad_both, grad_scales, hidden = expert_gate_backward(
                product(grad, form.for_forward(second).mT),
                both,
                _by_row(scales, rows, len(tokens)),
                needs[3],
                *form.gate,
            )
            if needs[3]:
                grad_second = outer_product(*form.ordered(hidden, grad))
            del both, hidden, grad
            if needs[2]:
                grad_first = outer_product(*form.ordered(_gathered(input, tokens, first.dtype, on_kernel), grad_both))
            if needs[4]:
                owners = _by_row(chosen, rows, len(tokens)) == torch.arange(len(first), device=chosen.device)[:, None]
                grad_bias = owners.to(grad_both.dtype) @ grad_both
            if needs[0]:
                grad_input = _summed(product(grad_both, form.for_forward(first).mT), rows, input.dtype)
            return grad_input, grad_scales[rows] if needs[1] else None, grad_first, grad_second, grad_bias, None, None


_apply = applying(_Experts)


def _gathered(values: Tensor, tokens: Tensor, dtype: torch.dtype, padded: bool) -> Tensor:
    values = values.to(dtype)
    return (F.pad(values, (0, 0, 0, 1)) if padded else values).index_select(0, tokens)


def _by_row(pairs: Tensor, rows: Tensor, count: int) -> Tensor:
    """A value for each pair of a token and an expert, in the order of the rows. Padding has zeros."""
    return pairs.new_zeros(count).scatter_(0, rows.flatten(), pairs.flatten())


def _summed(values: Tensor, rows: Tensor, dtype: torch.dtype) -> Tensor:
    """Each token's rows, added up in fp32 and in one order. `index_add` would use atomics on a GPU."""
    return F.embedding_bag(rows, values, mode="sum").to(dtype)

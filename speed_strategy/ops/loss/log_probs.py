"""The log-probability that a linear head gives each token's label, without the full logits.

Forward goes through chunks of tokens, and keeps each token's softmax as two numbers. With those, backward can go
through slices of classes instead. Each slice of the weight's gradient is then one product, and needs no sum in fp32.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from speed_strategy.ops.core.autocast import without_autocast
from speed_strategy.ops.core.library import define, needs_reference, reference_gradients
from speed_strategy.ops.core.pages import on_huge_pages
from speed_strategy.ops.loss.cross_entropy import LossRows, run_loss_kernel, unchecked_cross_entropy
from speed_strategy.ops.loss.heads import check_chunk_size, empty_gradients, head_operands, reference_logits
from speed_strategy.ops.loss.linear_chunks import (
    GradientSums,
    HeadProducts,
    default_slice_size,
    logit_chunks,
    new_logits,
    spread,
    tokens_to_keep,
)
from speed_strategy.ops.loss.options import (
    NO_LABEL,
    LossOptions,
    check_cap,
    check_labels,
    check_target,
    check_temperature,
    reference_loss,
)


def linear_log_probs(
    input: Tensor,
    weight: Tensor | None,
    target: Tensor,
    bias: Tensor | None = None,
    *,
    temperature: float = 1.0,
    logit_cap: float | None = None,
    ignore_index: int | None = -100,
    chunk_size: int | None = None,
) -> Tensor:
    """`(F.linear(input, weight, bias) / temperature).log_softmax(-1)` at `target`, in fp32 and shaped like `target`.

    `input` is [..., features], `weight` [classes, features], `target` [...] and `bias` [classes]. Autocast applies as
    it does to `F.linear`. With None for `weight`, `input` holds the logits.

    Args:
        logit_cap: Before the temperature, replaces the logits by `logit_cap * tanh(logits / logit_cap)`.
        ignore_index: Tokens with this label get 0, and no gradient. With None, every label must be a class.
        chunk_size: The most tokens whose logits are held at a time.
    """
    check_temperature(temperature)
    check_cap(logit_cap)
    check_chunk_size(chunk_size)
    check_target(target, "input", input)
    input, weight, bias = head_operands(input, weight, bias)
    ignore_index = NO_LABEL if ignore_index is None else ignore_index
    options = LossOptions(ignore_index, logit_cap=logit_cap, temperature=float(temperature))
    if weight is None:
        return -unchecked_cross_entropy(input, target.long(), "none", options)
    tokens, labels = input.reshape(target.numel(), input.shape[-1]), target.long().reshape(-1)
    if needs_reference(tokens, weight, bias):
        losses = _reference(tokens, weight, bias, labels, options)
    else:
        losses = _FORWARD(tokens, weight, bias, labels, ignore_index, logit_cap, options.temperature, chunk_size)[0]
    return -losses.view(target.shape)


def _reference(input: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor, options: LossOptions) -> Tensor:
    return reference_loss(reference_logits(input, weight, bias), target, "none", options)


def _forward(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    ignore_index: int,
    cap: float | None,
    temperature: float,
    chunk_size: int | None,
) -> tuple[Tensor, Tensor]:
    """Each token's cross-entropy, and its softmax."""
    if (kept := tokens_to_keep(target, ignore_index)) is not None:
        losses, softmax = _forward(input[kept], weight, bias, target[kept], ignore_index, cap, temperature, chunk_size)
        return spread(losses, kept), spread(softmax, kept)
    (losses, softmax), target = _empty_results(input), target.contiguous()
    options = LossOptions(ignore_index, logit_cap=cap, temperature=temperature)
    with without_autocast(input.device):
        for chunk, logits in logit_chunks(input, weight, bias, chunk_size):
            run_loss_kernel(LossRows(logits[None], target[chunk], losses[chunk], softmax[chunk]), options)
    check_labels(target, len(weight), ignore_index, losses)
    return losses, softmax


def _empty_results(input: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    losses = input.new_empty(input.shape[0], dtype=torch.float32)
    return losses, losses.new_empty(input.shape[0], 2)


def _setup_context(ctx: Any, inputs: tuple, output: tuple[Tensor, Tensor]) -> None:
    *tensors, ctx.ignore_index, ctx.cap, ctx.temperature, ctx.chunk_size = inputs
    ctx.save_for_backward(*tensors, output[1])
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, upstream: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
    *head, target, softmax = ctx.saved_tensors
    needed = ctx.needs_input_grad[:3]
    grads: Sequence[Tensor | None]
    if upstream is None:
        grads = (None,) * 3
    elif torch.is_grad_enabled():
        arguments = (*head, target, LossOptions(ctx.ignore_index, logit_cap=ctx.cap, temperature=ctx.temperature))
        grads = reference_gradients(_reference, arguments, [upstream], (*needed, False, False))[:3]
    else:
        options = (ctx.ignore_index, ctx.cap, ctx.temperature, ctx.chunk_size)
        grads = _GRADIENTS(*head, target, softmax, upstream, list(needed), *options)
    return *(grad if need else None for grad, need in zip(grads, needed, strict=True)), *[None] * 5


def slice_size(tokens: int, weight: Tensor, chunk_size: int | None, device: torch.device) -> int:
    """The classes that backward takes at a time. Their logits are no more than those of `chunk_size` tokens."""
    classes, features = weight.shape
    most = classes if chunk_size is None else max(1, chunk_size * classes // max(1, tokens))
    return min(classes, most, default_slice_size(tokens, features, device))


def _gradients(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    softmax: Tensor,
    upstream: Tensor,
    wanted: Sequence[bool],
    ignore_index: int,
    cap: float | None,
    temperature: float,
    chunk_size: int | None,
) -> tuple[Tensor, ...]:
    if (kept := tokens_to_keep(target, ignore_index)) is not None:
        tensors = (input[kept], weight, bias, target[kept], softmax[kept], upstream[kept])
        grad_input, *of_head = _gradients(*tensors, wanted, ignore_index, cap, temperature, chunk_size)
        return spread(grad_input, kept) if wanted[0] else grad_input, *of_head
    grads = tuple(map(on_huge_pages, empty_gradients((input, weight, bias), wanted, input.dtype)))
    if not len(input):
        return tuple(grad.zero_() for grad in grads)

    size = slice_size(len(input), weight, chunk_size, input.device)
    buffer = new_logits(input, len(input), size + 1)
    sums = empty_gradients((input, weight[:size], weight[:size, 0]), wanted, torch.float32)
    upstream, softmax = upstream.masked_fill(target == ignore_index, 0), softmax.contiguous()
    options = LossOptions(NO_LABEL, logit_cap=cap, temperature=temperature)
    with without_autocast(input.device):
        for start in range(0, len(weight), size):
            classes, width = slice(start, start + size), min(size, len(weight) - start)
            products = HeadProducts(weight[classes], None if bias is None else bias[classes])
            products.write_logits(input, buffer[:, :width])
            # A label outside the slice gets the spare column after it, which the products leave out.
            labels, rows = (target - start).clamp_(-1, width).remainder_(width + 1), buffer[:, : width + 1]
            run_loss_kernel(LossRows(rows[None], labels, None, softmax, upstream, rows), options)
            parts = (sums[0], sums[1][:width], sums[2][:width])
            of_slice = GradientSums._make(part if want else None for part, want in zip(parts, wanted, strict=True))
            products.add_gradients(input, buffer[:, :width], of_slice, to_input=start > 0, to_head=False)
            for grad, part in zip(grads[1:], of_slice[1:], strict=True):
                if part is not None:
                    grad[classes] = part
    return grads[0].copy_(sums[0]), *grads[1:]


def _fake_gradients(input: Tensor, weight: Tensor, bias: Tensor | None, *rest: Any) -> tuple[Tensor, ...]:
    _, _, _, wanted, *_ = rest
    return empty_gradients((input, weight, bias), wanted, input.dtype)


_HEAD_SCHEMA = "Tensor input, Tensor weight, Tensor? bias, Tensor target"
_OPTIONS_SCHEMA = "int ignore_index, float? logit_cap, float temperature, int? chunk_size"

_FORWARD = define(
    f"linear_log_probs({_HEAD_SCHEMA}, {_OPTIONS_SCHEMA}) -> (Tensor, Tensor)",
    kernel=_forward,
    fake=_empty_results,
    setup_context=_setup_context,
    backward=_backward,
)
_GRADIENTS = define(
    f"linear_log_probs_backward({_HEAD_SCHEMA}, Tensor softmax, Tensor grad, bool[] wanted, {_OPTIONS_SCHEMA})"
    " -> (Tensor, Tensor, Tensor)",
    kernel=_gradients,
    fake=_fake_gradients,
)

"""A linear head and its cross-entropy, a chunk of tokens at a time, so that the full logits never exist.

A mean or a sum gives every token the same upstream gradient. So forward makes the gradients while it has each chunk's
logits, and backward only scales them: three matrix products, as without chunks. Otherwise backward makes the logits
again.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import handle_torch_function, has_torch_function_variadic

from speed_strategy.ops.core.autocast import without_autocast
from speed_strategy.ops.core.library import define, needs_reference, reference_gradients
from speed_strategy.ops.loss import linear_chunks
from speed_strategy.ops.loss.heads import check_chunk_size, check_head, logits_dtype, or_empty, scaled
from speed_strategy.ops.loss.linear_chunks import run_chunks
from speed_strategy.ops.loss.options import (
    OPTIONS_SCHEMA,
    LossOptions,
    check_labels,
    check_options,
    check_target,
    count_tokens,
    reduce_losses,
    reference_loss,
)

_FP16_MAX = torch.finfo(torch.float16).max


def linear_cross_entropy(
    input: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    logit_cap: float | None = None,
    temperature: float = 1.0,
    chunk_size: int | None = None,
) -> Tensor:
    """`cross_entropy(F.linear(input, weight, bias), target, ...)`, holding the logits of only `chunk_size` tokens.

    `input` is [..., features], `weight` [classes, features], `target` [...] and `bias` [classes]. Autocast applies as
    it does to `F.linear`. The default `chunk_size` is large enough for matrix products to run at full rate.
    """
    options = LossOptions(ignore_index, label_smoothing, z_loss, logit_cap, float(temperature))
    # A weight that is sharded or held in another dtype can then stand in for itself, as it does in F.linear.
    if has_torch_function_variadic(input, weight, bias):
        return handle_torch_function(
            linear_cross_entropy,
            (input, weight, bias),
            input,
            weight,
            target,
            bias,
            reduction=reduction,
            chunk_size=chunk_size,
            ignore_index=ignore_index,
            label_smoothing=label_smoothing,
            z_loss=z_loss,
            logit_cap=logit_cap,
            temperature=temperature,
        )
    check_options(options, reduction)
    check_chunk_size(chunk_size)
    check_target(target, "input", input)
    check_head(input, weight, bias)
    dtype = logits_dtype(input, weight, bias)
    tokens, labels = input.reshape(target.numel(), input.shape[-1]), target.long().reshape(-1)
    if needs_reference(tokens, weight, bias):
        loss = _reference(tokens, weight, bias, labels, dtype, reduction, options)
    else:
        # Until backward the loss scale is unknown, and no other scale is sure to fit products rounded to fp16.
        in_range = dtype != torch.float16 or linear_chunks.products_reach_fp32(input.device)
        early = torch.is_grad_enabled() and reduction != "none" and in_range
        wanted = [early and tensor is not None and tensor.requires_grad for tensor in (tokens, weight, bias)]
        loss = _FORWARD(tokens, weight, bias, labels, dtype, reduction, wanted, chunk_size, *options)[0]
    return loss.view(target.shape) if reduction == "none" else loss


class LinearCrossEntropyLoss(nn.Module):
    """`linear_cross_entropy` as a module. It has no parameters: the head stays in the model, tied or not."""

    def __init__(
        self,
        *,
        ignore_index: int = -100,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
        z_loss: float = 0.0,
        logit_cap: float | None = None,
        chunk_size: int | None = None,
    ) -> None:
        super().__init__()
        check_options(LossOptions(ignore_index, label_smoothing, z_loss, logit_cap), reduction)
        check_chunk_size(chunk_size)
        self.ignore_index = ignore_index
        self.reduction = reduction
        self.label_smoothing = label_smoothing
        self.z_loss = z_loss
        self.logit_cap = logit_cap
        self.chunk_size = chunk_size

    def forward(self, input: Tensor, weight: Tensor, target: Tensor, bias: Tensor | None = None) -> Tensor:
        return linear_cross_entropy(
            input,
            weight,
            target,
            bias,
            ignore_index=self.ignore_index,
            reduction=self.reduction,
            label_smoothing=self.label_smoothing,
            z_loss=self.z_loss,
            logit_cap=self.logit_cap,
            chunk_size=self.chunk_size,
        )


def _reference(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    dtype: torch.dtype,
    reduction: str,
    options: LossOptions,
) -> Tensor:
    return reference_loss(F.linear(*_cast(input, weight, bias, dtype)), target, reduction, options)


def _cast(input: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> tuple[Tensor, Tensor, Any]:
    return input.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype)


def _forward(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    dtype: torch.dtype,
    reduction: str,
    wanted: Sequence[bool],
    chunk_size: int | None,
    *values: Any,
) -> tuple[Tensor, ...]:
    """The loss, the factor that turns the fp32 sums which follow into its gradients, and those sums."""
    options = LossOptions(*values)
    head, count = _cast(input, weight, bias, dtype), count_tokens(target, options.ignore_index)
    factor, upstream = input.new_ones((), dtype=torch.float32), None
    if any(wanted):
        scale = _per_token(factor, count, reduction)
        if dtype == torch.float16:
            largest = _largest_fp16_scale(*head, options)
            scale, factor = largest, scale / largest
        upstream = scale.expand(len(target))
    with without_autocast(input.device):
        losses, sums = run_chunks(*head, target, upstream, wanted, chunk_size, options)
    loss = reduce_losses(losses, count, reduction)
    check_labels(target, len(weight), options.ignore_index, loss)
    return loss, factor, *or_empty(sums, input)


def _per_token(upstream: Tensor, count: Tensor, reduction: str) -> Tensor:
    """The gradient of each token's loss, given that of the reduced loss."""
    return upstream / count.clamp(min=1) if reduction == "mean" else upstream


def _largest_fp16_scale(input: Tensor, weight: Tensor, bias: Tensor | None, options: LossOptions) -> Tensor:
    """The scale that gives the logits' gradient all of fp16's range, as the best of loss scales would."""
    # A temperature divides the gradient too.
    z_loss, temperature = options.z_loss, options.temperature
    scale = input.new_full((), _FP16_MAX * min(temperature, _FP16_MAX), dtype=torch.float32)
    if not z_loss or not len(input):
        return scale
    # The gradient is at most 1 + 2 z |logsumexp|, and no logit is larger than the product of its factors' norms.
    input_norm, weight_norm = (torch.linalg.vector_norm(rows, dim=1).amax().float() for rows in (input, weight))
    logit = input_norm * weight_norm + (0 if bias is None else bias.abs().amax())
    # Room for the roundings to fp16, and for the logarithm of the number of classes.
    log_partition = logit.nan_to_num(_FP16_MAX).clamp(max=_FP16_MAX) * (1.01 / temperature) + len(weight).bit_length()
    return scale / (1 + 2 * z_loss * log_partition)


def _empty_sums(input: Tensor, weight: Tensor, wanted: Sequence[bool]) -> tuple[Tensor, ...]:
    shapes = zip((input.shape, weight.shape, weight.shape[:1]), wanted, strict=True)
    return tuple(input.new_empty(shape if want else 0, dtype=torch.float32) for shape, want in shapes)


def _fake_forward(input: Tensor, weight: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    _, target, _, reduction, wanted, *_ = rest
    loss = input.new_empty(target.shape if reduction == "none" else (), dtype=torch.float32)
    return loss, loss.new_empty(()), *_empty_sums(input, weight, wanted)


def _setup_context(ctx: Any, inputs: tuple, output: tuple[Tensor, ...]) -> None:
    input, weight, bias, target, ctx.dtype, ctx.reduction, ctx.early, ctx.chunk_size, *options = inputs
    ctx.options = LossOptions(*options)
    ctx.save_for_backward(input, weight, bias, target, *output[1:])
    ctx.mark_non_differentiable(*output[1:])
    # Otherwise autograd would fill a tensor of the weight's size with zeros.
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, upstream: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
    input, weight, bias, target, factor, *sums = ctx.saved_tensors
    head, needed = (input, weight, bias), ctx.needs_input_grad[:3]
    grads: Sequence[Tensor | None]
    if upstream is None:
        grads = (None,) * 3
    elif torch.is_grad_enabled():
        arguments = (*head, target, ctx.dtype, ctx.reduction, ctx.options)
        grads = reference_gradients(_reference, arguments, [upstream], (*needed, *[False] * 4))[:3]
    elif all(early or not need for early, need in zip(ctx.early, needed, strict=True)):
        factor = factor * upstream
        grads = [scaled(sums[i], factor, head[i].dtype) if needed[i] else None for i in range(3)]
    else:
        count = count_tokens(target, ctx.options.ignore_index)
        upstream = _per_token(upstream, count, ctx.reduction).expand(target.shape)
        sums = _RECOMPUTE(upstream, *head, target, ctx.dtype, list(needed), ctx.chunk_size, *ctx.options)
        grads = [sums[i].to(head[i].dtype) if needed[i] else None for i in range(3)]
    return *grads, *[None] * (len(ctx.needs_input_grad) - 3)


def _recompute(
    upstream: Tensor,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    dtype: torch.dtype,
    wanted: Sequence[bool],
    chunk_size: int | None,
    *options: Any,
) -> tuple[Tensor, ...]:
    head = _cast(input, weight, bias, dtype)
    with without_autocast(input.device):
        _, sums = run_chunks(*head, target, upstream, wanted, chunk_size, LossOptions(*options))
    return or_empty(sums, input)


def _fake_recompute(upstream: Tensor, input: Tensor, weight: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    _, _, _, wanted, *_ = rest
    return _empty_sums(input, weight, wanted)


_HEAD_SCHEMA = "Tensor input, Tensor weight, Tensor? bias, Tensor target, ScalarType dtype"
_PASS_SCHEMA = f"bool[] wanted, int? chunk_size, {OPTIONS_SCHEMA}"

_FORWARD = define(
    f"linear_cross_entropy({_HEAD_SCHEMA}, str reduction, {_PASS_SCHEMA}) -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    kernel=_forward,
    fake=_fake_forward,
    setup_context=_setup_context,
    backward=_backward,
)
_RECOMPUTE = define(
    f"linear_cross_entropy_backward(Tensor grad, {_HEAD_SCHEMA}, {_PASS_SCHEMA}) -> (Tensor, Tensor, Tensor)",
    kernel=_recompute,
    fake=_fake_recompute,
)

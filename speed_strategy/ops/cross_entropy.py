"""Cross-entropy that reads 16-bit logits as they are, and saves two numbers a token for backward."""

from typing import Any

import torch
from torch import Tensor, nn

from speed_strategy.ops.library import define, needs_reference, reference_gradients
from speed_strategy.ops.loss import (
    OPTIONS_SCHEMA,
    LossOptions,
    check_labels,
    check_options,
    check_target,
    count_tokens,
    reduce_losses,
    reference_loss,
)
from speed_strategy.ops.loss_kernel import LossRows, run_loss_kernel


def cross_entropy(
    logits: Tensor,
    target: Tensor,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    logit_cap: float | None = None,
) -> Tensor:
    """The cross-entropy of `logits` [..., classes] and integer labels `target` [...], in fp32 for 16-bit logits.

    Args:
        ignore_index: Tokens with this label have no loss and no gradient, and don't count towards the mean.
        reduction: "mean", "sum", or "none" for a loss of the shape of `target`.
        label_smoothing: The share of each label's probability that is spread evenly over all classes.
        z_loss: Adds `z_loss * logsumexp(logits) ** 2` to each token's loss.
        logit_cap: First replaces the logits by `logit_cap * tanh(logits / logit_cap)`.
    """
    options = LossOptions(ignore_index, label_smoothing, z_loss, logit_cap)
    check_options(options, reduction)
    check_target(target, "logits", logits)
    if logits.shape[-1] == 0:
        raise ValueError(f"logits has shape {tuple(logits.shape)}. Its last dimension needs at least one class.")
    if needs_reference(logits):
        return reference_loss(logits, target.long(), reduction, options)
    return _FORWARD(logits, target.long(), reduction, *options)[0]


class CrossEntropyLoss(nn.Module):
    """`cross_entropy` as a module. Unlike in `torch.nn.CrossEntropyLoss`, the classes are the last dimension."""

    def __init__(
        self,
        *,
        ignore_index: int = -100,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
        z_loss: float = 0.0,
        logit_cap: float | None = None,
    ) -> None:
        super().__init__()
        check_options(LossOptions(ignore_index, label_smoothing, z_loss, logit_cap), reduction)
        self.ignore_index = ignore_index
        self.reduction = reduction
        self.label_smoothing = label_smoothing
        self.z_loss = z_loss
        self.logit_cap = logit_cap

    def forward(self, logits: Tensor, target: Tensor) -> Tensor:
        return cross_entropy(
            logits,
            target,
            ignore_index=self.ignore_index,
            reduction=self.reduction,
            label_smoothing=self.label_smoothing,
            z_loss=self.z_loss,
            logit_cap=self.logit_cap,
        )


def _as_sequences(logits: Tensor) -> Tensor:
    """The kernel's layout. It is a view for slices such as `logits[:, :-1]` and `logits[..., :classes]`."""
    if logits.stride(-1) != 1:
        logits = logits.contiguous()
    return logits.reshape(logits.shape[:-2].numel(), logits.shape[-2:-1].numel(), logits.shape[-1])


def _forward(logits: Tensor, target: Tensor, reduction: str, *values: Any) -> tuple[Tensor, Tensor, Tensor]:
    """The loss, each token's softmax, and the number of tokens that count."""
    options = LossOptions(*values)
    losses = logits.new_empty(target.shape, dtype=torch.float32)
    softmax = losses.new_empty(target.numel(), 2)
    run_loss_kernel(LossRows(_as_sequences(logits), target.contiguous(), losses, softmax), options)
    count = count_tokens(target, options.ignore_index)
    loss = reduce_losses(losses, count, reduction)
    check_labels(target, logits.shape[-1], options.ignore_index, loss)
    return loss, softmax, count


def _fake_forward(logits: Tensor, target: Tensor, reduction: str, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    loss = logits.new_empty(target.shape if reduction == "none" else (), dtype=torch.float32)
    return loss, loss.new_empty(target.numel(), 2), target.new_empty(())


def _setup_context(ctx: Any, inputs: tuple, output: tuple[Tensor, ...]) -> None:
    logits, target, ctx.reduction, *options = inputs
    ctx.options = LossOptions(*options)
    ctx.save_for_backward(logits, target, *output[1:])
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, upstream: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
    logits, target, softmax, count = ctx.saved_tensors
    if upstream is None:
        grad = None
    elif torch.is_grad_enabled():
        arguments = (logits, target, ctx.reduction, ctx.options)
        grad = reference_gradients(reference_loss, arguments, [upstream], (True, False, False, False))[0]
    else:
        upstream = upstream / count if ctx.reduction == "mean" else upstream
        grad = _GRADIENT(upstream.expand(target.shape), logits, target, softmax, *ctx.options)
    return grad, *[None] * (len(ctx.needs_input_grad) - 1)


def _gradient(upstream: Tensor, logits: Tensor, target: Tensor, softmax: Tensor, *options: Any) -> Tensor:
    grad = _empty_gradient(upstream, logits)
    rows = LossRows(
        _as_sequences(logits),
        target.contiguous(),
        softmax=softmax.contiguous(),
        upstream=upstream.reshape(-1),
        grad=grad.view(-1, logits.shape[-1]),
    )
    run_loss_kernel(rows, LossOptions(*options))
    return grad


def _empty_gradient(upstream: Tensor, logits: Tensor, *_: Any) -> Tensor:
    return logits.new_empty(logits.shape)


_FORWARD = define(
    f"cross_entropy(Tensor logits, Tensor target, str reduction, {OPTIONS_SCHEMA}) -> (Tensor, Tensor, Tensor)",
    kernel=_forward,
    fake=_fake_forward,
    setup_context=_setup_context,
    backward=_backward,
)
_GRADIENT = define(
    f"cross_entropy_backward(Tensor grad, Tensor logits, Tensor target, Tensor softmax, {OPTIONS_SCHEMA}) -> Tensor",
    kernel=_gradient,
    fake=_empty_gradient,
)

"""What the cross-entropy ops share: their options, their checks, and their definition in plain torch."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from speed_strategy._compat import assert_async
from speed_strategy.ops.core.tensors import widened

# The options in an operator's schema, in the order of LossOptions.
OPTIONS_SCHEMA = "int ignore_index, float label_smoothing, float z_loss, float? logit_cap, float temperature"
# The `ignore_index` of an op that ignores no token.
NO_LABEL = -(2**63)


class LossOptions(NamedTuple):
    """What decides one token's loss."""

    ignore_index: int = -100
    label_smoothing: float = 0.0
    z_loss: float = 0.0
    logit_cap: float | None = None
    # It divides the logits, after any cap.
    temperature: float = 1.0


def check_options(options: LossOptions, reduction: str) -> None:
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f'reduction is {reduction!r}. Use "mean", "sum" or "none".')
    if not 0 <= options.label_smoothing <= 1:
        raise ValueError(f"label_smoothing is {options.label_smoothing}. Use a value from 0 to 1.")
    if not 0 <= options.z_loss < math.inf:
        raise ValueError(f"z_loss is {options.z_loss}. Use a finite weight of 0 or more.")
    check_cap(options.logit_cap)
    check_temperature(options.temperature)


def check_cap(cap: float | None, name: str = "logit_cap") -> None:
    if cap is not None and not 0 < cap < math.inf:
        raise ValueError(f"{name} is {cap}. Use a finite value above 0, or None for no cap.")


def is_temperature(value: float) -> bool:
    """Whether both it and its inverse are positive and finite in fp32, which the kernels compute in."""
    return 2.0**-126 <= value <= 2.0**126


def check_temperature(temperature: float, name: str = "temperature") -> None:
    if not is_temperature(temperature):
        raise ValueError(f"{name} is {temperature}. Use a finite value above 0.")


def check_target(target: Tensor, name: str, tokens: Tensor) -> None:
    """`tokens` is the argument called `name`, which has a row for each label."""
    if not tokens.is_floating_point():
        raise TypeError(f"{name} is {tokens.dtype}. Pass a floating-point tensor.")
    if target.is_floating_point() or target.is_complex() or target.dtype == torch.bool:
        raise TypeError(f"target is {target.dtype}. Pass class indices; for probabilities, use torch's cross_entropy.")
    if tokens.dim() == 0 or target.shape != tokens.shape[:-1]:
        raise ValueError(
            f"{name} has shape {tuple(tokens.shape)} and target {tuple(target.shape)}. "
            f"Give target the shape of {name} without its last dimension."
        )
    if target.device != tokens.device:
        raise ValueError(f"{name} is on {tokens.device} and target on {target.device}. Move them to one device.")


def check_labels(target: Tensor, classes: int, ignore_index: int, loss: Tensor) -> None:
    """Fail on a label out of range: at once on the CPU, and elsewhere when the device gets there, as torch does.

    The kernels make NaN of such a token's `loss`, which on the CPU is cheaper to look for.
    """
    if target.is_cpu and not math.isnan(loss.sum() if loss.dim() else loss):
        return
    valid = (target.clamp(0, classes - 1) == target) | (target == ignore_index)
    ignored = "" if ignore_index == NO_LABEL else f", or ignore_index ({ignore_index})"
    advice = f"Labels must be from 0 to {classes - 1}{ignored}."
    if not target.is_cpu:
        assert_async(valid.all(), f"target has a label out of range. {advice}")
    elif not valid.all():
        raise IndexError(f"target has the label {int(target[~valid][0])}. {advice}")


def softened(logits: Tensor, cap: float | None, temperature: float) -> Tensor:
    """What the softmax is taken of, in at least fp32."""
    logits = widened(logits)
    if cap is not None:
        logits = torch.tanh(logits / cap) * cap
    return logits if temperature == 1 else logits / temperature


def reference_loss(logits: Tensor, target: Tensor, reduction: str, options: LossOptions) -> Tensor:
    """The loss in plain torch, which can be differentiated any number of times."""
    rows = softened(logits, options.logit_cap, options.temperature).reshape(-1, logits.shape[-1])
    labels = target.reshape(-1)
    losses = F.cross_entropy(
        rows, labels, ignore_index=options.ignore_index, label_smoothing=options.label_smoothing, reduction="none"
    )
    if options.z_loss:
        losses = losses + options.z_loss * rows.logsumexp(-1).square().masked_fill(labels == options.ignore_index, 0)
    return reduce_losses(losses.view(target.shape), count_tokens(target, options.ignore_index), reduction)


def count_tokens(target: Tensor, ignore_index: int) -> Tensor:
    return (target != ignore_index).sum()


def reduce_losses(losses: Tensor, count: Tensor | int, reduction: str) -> Tensor:
    if reduction == "none":
        return losses
    # In float64, the order in which torch's threads add is lost in the final rounding. Some devices have no float64.
    total = losses.sum(dtype=torch.float64 if losses.is_cpu or losses.is_cuda else None)
    return (total / count if reduction == "mean" else total).to(losses.dtype)

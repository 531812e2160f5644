"""Takes a mean loss apart again, from what its autograd node has saved.

Watching the step's calls instead would slow all of them, and turn some fusions off.
"""

from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from speed_strategy import ops
from speed_strategy._compat import saved_by

# For each node, its function and the arguments that follow the input and the target.
_TORCHS: dict[str, tuple[Any, tuple[str, ...]]] = {
    "NllLossBackward0": (F.nll_loss, ("weight", "ignore_index")),
    "NllLoss2DBackward0": (F.nll_loss, ("weight", "ignore_index")),
    "BinaryCrossEntropyWithLogitsBackward0": (F.binary_cross_entropy_with_logits, ("weight", "pos_weight")),
    "BinaryCrossEntropyBackward0": (F.binary_cross_entropy, ("weight",)),
    "MseLossBackward0": (F.mse_loss, ()),
    "SmoothL1LossBackward0": (F.smooth_l1_loss, ("beta",)),
    "HuberLossBackward0": (F.huber_loss, ("delta",)),
}
# Fusion may have put one of these in the place of F.cross_entropy.
_OURS = ("SpeedCrossEntropyBackward", "SpeedLinearCrossEntropyBackward")
_MEAN = 1


class Unreduced(NamedTuple):
    """`counts` is what each of the `losses` adds to the denominator of their mean."""

    losses: Tensor
    counts: Tensor
    target: Tensor
    is_mean: bool


def unreduced(loss: Tensor) -> Unreduced | None:
    """None unless the last thing that was done to `loss`, besides casts, is the reduction of a standard loss."""
    node: Any = None if loss.ndim else loss.grad_fn
    while node is not None and node.name() == "ToCopyBackward0":
        node = node.next_functions[0][0]
    if node is None or node.name() not in (*_TORCHS, *_OURS):
        return None
    with torch.autocast(loss.device.type, enabled=False):
        return _of_ours(node) if node.name() in _OURS else _of_torchs(node)


def _of_torchs(node: Any) -> Unreduced:
    (function, names), saved = _TORCHS[node.name()], partial(saved_by, node)
    options, target = {name: saved(name) for name in names}, saved("target")
    counts = torch.ones_like(target, dtype=torch.bool)
    if function is F.nll_loss:
        # Some versions of torch give it as an unsigned number.
        options["ignore_index"] = (options["ignore_index"] + 2**63) % 2**64 - 2**63
        counts = target != options["ignore_index"]
        if options["weight"] is not None:
            counts = options["weight"][target.long() * counts].float() * counts
    losses = function(saved("self"), target, reduction="none", **options)
    return Unreduced(losses, counts, target, saved("reduction") == _MEAN)


def _of_ours(node: Any) -> Unreduced:
    options = node.options._asdict() | {"reduction": "none"}
    if node.name() == _OURS[0]:
        logits, target = node.saved_tensors[:2]
        losses = ops.cross_entropy(logits, target, **options)
    else:
        input, weight, bias, target = node.saved_tensors[:4]
        bias = None if bias is None else bias.to(node.dtype)
        losses = ops.linear_cross_entropy(input.to(node.dtype), weight.to(node.dtype), target, bias, **options)
    return Unreduced(losses, target != node.options.ignore_index, target, node.reduction == "mean")

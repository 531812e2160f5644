"""What the tests of the losses share."""

import math

import pytest
import torch
import torch.nn.functional as F
from ops.cases import BF16, F16, F32

each_dtype = pytest.mark.parametrize("dtype", [F32, BF16, F16], ids=["f32", "bf16", "f16"])

ALL_OPTIONS = {"label_smoothing": 0.1, "z_loss": 0.01, "logit_cap": 5.0}
OPTION_SETS = [{}, {"label_smoothing": 0.2}, {"z_loss": 0.01}, {"logit_cap": 5.0}, ALL_OPTIONS]
REDUCTIONS = ["mean", "sum", "none"]


def torch_loss(logits, target, *, ignore_index=-100, reduction="mean", label_smoothing=0.0, z_loss=0.0, logit_cap=None):
    """As a model would write it. The copy to fp32 makes it a more accurate peer than torch's 16-bit op."""
    rows = logits.to(torch.promote_types(logits.dtype, F32)).reshape(-1, logits.shape[-1])
    labels = target.reshape(-1).long()
    if logit_cap is not None:
        rows = logit_cap * torch.tanh(rows / logit_cap)
    loss = F.cross_entropy(
        rows, labels, ignore_index=ignore_index, reduction=reduction, label_smoothing=label_smoothing
    )
    if z_loss:
        counted = labels != ignore_index
        extra = torch.where(counted, z_loss * rows.logsumexp(1) ** 2, 0)
        loss = loss + (extra if reduction == "none" else extra.sum() / (counted.sum() if reduction == "mean" else 1))
    return loss.view(target.shape) if reduction == "none" else loss


def torch_linear_loss(input, weight, target, bias=None, *, chunk_size=None, **options):
    return torch_loss(F.linear(input, weight, bias), target, **options)


def labels(shape, classes, device="cpu", ignore_index=-100):
    """Random labels, of which every fourth is ignored."""
    target = torch.randint(classes, shape)
    target.view(-1)[1::4] = ignore_index
    return target.to(device)


def leaf(*shape, dtype=F32, device="cpu", scale=1.0):
    return (torch.randn(shape) * scale).to(device, dtype).requires_grad_()


def head(shape=(3, 7), features=16, classes=75, dtype=F32, device="cpu"):
    """Input, weight, target and bias."""
    input, bias = leaf(*shape, features, dtype=dtype, device=device), leaf(classes, dtype=dtype, device=device)
    weight = leaf(classes, features, dtype=dtype, device=device, scale=2 / math.sqrt(features))
    return [input, weight, labels(shape, classes, device), bias]

"""One Adam or AdamW step over many tensors, with unscaling, clipping and skipping folded in."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from speed_strategy.ops.master import join_master, split_master
from speed_strategy.ops.tensors import pieces


@dataclass(frozen=True, kw_only=True)
class AdamOptions:
    lr: float
    beta1: float
    beta2: float
    eps: float
    weight_decay: float
    decoupled: bool
    maximize: bool


class AdamTensors(NamedTuple):
    weight: Tensor
    grad: Tensor
    exp_avg: Tensor
    exp_avg_sq: Tensor
    step: Tensor
    extra: Tensor | None = None


def adam_step(
    groups: Sequence[tuple[AdamOptions, Sequence[AdamTensors]]],
    *,
    grad_scale: Tensor | None = None,
    grad_limit: float | None = None,
    skip: Tensor | None = None,
) -> None:
    for options, entries in groups:
        reference(entries, options, grad_scale, float("inf") if grad_limit is None else grad_limit, skip)


@torch.no_grad()
def reference(
    entries: Sequence[AdamTensors],
    options: AdamOptions,
    grad_scale: Tensor | None,
    grad_limit: float,
    skip: Tensor | None,
) -> None:
    def store(target: Tensor, value: Tensor) -> None:
        # Branching on `skip` would wait for the device.
        target.copy_(value if skip is None else torch.where(skip != 0, target, value.to(target.dtype)))

    for entry in entries:
        dtype = torch.promote_types(entry.weight.dtype, torch.float32)
        step = entry.step + 1
        step_size = (options.lr / (1 - options.beta1 ** step.double())).to(dtype)
        root_correction = (1 / (1 - options.beta2 ** step.double()).sqrt()).to(dtype)
        store(entry.step, step)

        for piece in pieces(entry.weight.numel()):
            weight, grad, exp_avg, exp_avg_sq = (tensor.view(-1)[piece] for tensor in entry[:4])
            extra = None if entry.extra is None else entry.extra.view(-1)[piece]
            w = weight.to(dtype) if extra is None else join_master(weight, extra)
            g, m, v = grad.to(dtype), exp_avg.to(dtype), exp_avg_sq.to(dtype)

            g = (g if grad_scale is None else g * grad_scale).clamp(-grad_limit, grad_limit)
            if options.maximize:
                g = -g
            if options.decoupled:
                w = w * (1 - options.lr * options.weight_decay)
            elif options.weight_decay:
                g = g + options.weight_decay * w
            m = m + (1 - options.beta1) * (g - m)
            v = options.beta2 * v + (1 - options.beta2) * g * g
            w = w - step_size * m / (v.sqrt() * root_correction + options.eps)

            store(exp_avg, m)
            store(exp_avg_sq, v)
            if extra is not None:
                w, rest = split_master(w, weight.dtype)
                store(extra, rest)
            store(weight, w)

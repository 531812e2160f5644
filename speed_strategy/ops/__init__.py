"""Fused operations on native CUDA and CPU kernels."""

from speed_strategy.ops.cross_entropy import CrossEntropyLoss, cross_entropy
from speed_strategy.ops.fused_adamw import FusedAdamW
from speed_strategy.ops.grad_norm import grad_norm
from speed_strategy.ops.linear_cross_entropy import LinearCrossEntropyLoss, linear_cross_entropy

__all__ = [
    "CrossEntropyLoss",
    "FusedAdamW",
    "LinearCrossEntropyLoss",
    "cross_entropy",
    "grad_norm",
    "linear_cross_entropy",
]

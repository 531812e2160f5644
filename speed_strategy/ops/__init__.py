"""Fused operations on native CUDA and CPU kernels."""

from speed_strategy.ops.fused_adamw import FusedAdamW
from speed_strategy.ops.grad_norm import grad_norm

__all__ = ["FusedAdamW", "grad_norm"]

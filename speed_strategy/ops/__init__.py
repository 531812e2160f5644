"""Fused operations on native CUDA and CPU kernels."""

from speed_strategy.ops.activation import bias_gelu, geglu, swiglu
from speed_strategy.ops.adagrad import FusedAdagrad
from speed_strategy.ops.adamw_8bit import FusedAdamW8bit
from speed_strategy.ops.cross_entropy import CrossEntropyLoss, cross_entropy
from speed_strategy.ops.fused_adamw import FusedAdamW
from speed_strategy.ops.grad_norm import grad_norm
from speed_strategy.ops.lamb import FusedLAMB
from speed_strategy.ops.linear_cross_entropy import LinearCrossEntropyLoss, linear_cross_entropy
from speed_strategy.ops.lion import FusedLion
from speed_strategy.ops.modules import LayerNorm, RMSNorm
from speed_strategy.ops.norm import layer_norm, rms_norm
from speed_strategy.ops.rotation import rotary
from speed_strategy.ops.sgd import FusedSGD

__all__ = [
    "CrossEntropyLoss",
    "FusedAdagrad",
    "FusedAdamW",
    "FusedAdamW8bit",
    "FusedLAMB",
    "FusedLion",
    "FusedSGD",
    "LayerNorm",
    "LinearCrossEntropyLoss",
    "RMSNorm",
    "bias_gelu",
    "cross_entropy",
    "geglu",
    "grad_norm",
    "layer_norm",
    "linear_cross_entropy",
    "rms_norm",
    "rotary",
    "swiglu",
]

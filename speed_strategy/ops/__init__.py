"""Fused operations on native CUDA and CPU kernels."""

import sys

from speed_strategy.ops.activation import bias_gelu, geglu, swiglu
from speed_strategy.ops.loss.cross_entropy import CrossEntropyLoss, cross_entropy
from speed_strategy.ops.loss.kl_div import linear_kl_div
from speed_strategy.ops.loss.linear import LinearCrossEntropyLoss, linear_cross_entropy
from speed_strategy.ops.loss.log_probs import linear_log_probs
from speed_strategy.ops.modules import LayerNorm, RMSNorm
from speed_strategy.ops.norm import layer_norm, rms_norm
from speed_strategy.ops.optim.adagrad import FusedAdagrad
from speed_strategy.ops.optim.adamw import FusedAdamW
from speed_strategy.ops.optim.adamw_8bit import FusedAdamW8bit
from speed_strategy.ops.optim.grad_norm import grad_norm
from speed_strategy.ops.optim.lamb import FusedLAMB
from speed_strategy.ops.optim.lion import FusedLion
from speed_strategy.ops.optim.sgd import FusedSGD
from speed_strategy.ops.products.attention import attention
from speed_strategy.ops.products.documents import Documents
from speed_strategy.ops.rotation import rotary

__all__ = [
    "CrossEntropyLoss",
    "Documents",
    "FusedAdagrad",
    "FusedAdamW",
    "FusedAdamW8bit",
    "FusedLAMB",
    "FusedLion",
    "FusedSGD",
    "LayerNorm",
    "LinearCrossEntropyLoss",
    "RMSNorm",
    "attention",
    "bias_gelu",
    "cross_entropy",
    "geglu",
    "grad_norm",
    "layer_norm",
    "linear_cross_entropy",
    "linear_kl_div",
    "linear_log_probs",
    "rms_norm",
    "rotary",
    "swiglu",
]

# Migrates stored pickles, which name the module that defined a class or function when they were written. pickle looks
# in sys.modules for it, and finds this package, which has all the public names.
_PICKLED_MODULES = (
    "adagrad", "adamw_8bit", "cross_entropy", "fused_adamw", "grad_norm", "lamb", "linear_cross_entropy", "lion", "sgd",
)  # fmt: skip
sys.modules.update({f"{__name__}.{module}": sys.modules[__name__] for module in _PICKLED_MODULES})

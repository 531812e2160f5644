"""Adam and AdamW: their rule, and a torch optimizer on it."""

import ctypes
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from speed_strategy.ops.backend import Op
from speed_strategy.ops.optim.base import FusedOptimizer
from speed_strategy.ops.optim.block_codes import recoded
from speed_strategy.ops.optim.rule import Moment, Rule, pack
from speed_strategy.ops.optim.update import TORCH_FORMATS, update_op


@dataclass(frozen=True, kw_only=True)
class AdamOptions(Rule):
    beta1: float
    beta2: float
    eps: float

    scalars: ClassVar[tuple[str, ...]] = ("step",)
    coded: ClassVar[bool] = False

    @classmethod
    def from_group(cls, group: Mapping[str, Any]) -> "AdamOptions":
        """Read a parameter group of torch's Adam or AdamW."""
        return cls(
            lr=float(group["lr"]),
            beta1=float(group["betas"][0]),
            beta2=float(group["betas"][1]),
            eps=float(group["eps"]),
            weight_decay=float(group["weight_decay"]),
            decoupled=group["decoupled_weight_decay"],
            maximize=group["maximize"],
        )

    @property
    def op(self) -> Op:
        return ADAMW

    def moments(self, dtype: torch.dtype) -> Sequence[Moment]:
        return Moment("exp_avg", dtype), Moment("exp_avg_sq", dtype)

    def converted(self, saved: Mapping[str, Any], like: Tensor) -> Mapping[str, Any]:
        return recoded(saved, like, self.coded)

    def pack(self, grad_limit: float) -> ctypes.Structure:
        blends = {"blend1": 1 - self.beta1, "keep2": self.beta2, "blend2": 1 - self.beta2}
        shared = self.shared_options(grad_limit)
        return pack(
            {"lr": self.lr, "beta1": self.beta1, "beta2": self.beta2, "eps": self.eps},
            {"keep": self.keep, "l2": self.l2, **blends, **shared, "weight_decay": self.weight_decay},
        )

    def reference(self, w: Tensor, g: Tensor, state: Mapping[str, Tensor]) -> Sequence[Tensor]:
        change, m, v = self.change(self.lr, g, state)
        return w * self.keep - change, m, v

    def change(self, lr: float | Tensor, g: Tensor, state: Mapping[str, Tensor]) -> tuple[Tensor, Tensor, Tensor]:
        """What to take from the weight, and the new moments."""
        step = state["step"].double()
        root = (1 - self.beta2**step).sqrt()
        step_size, eps = (lr * root / (1 - self.beta1**step)).to(g.dtype), (self.eps * root).to(g.dtype)
        m = state["exp_avg"] + (1 - self.beta1) * (g - state["exp_avg"])
        v = self.beta2 * state["exp_avg_sq"] + (1 - self.beta2) * g * g
        return step_size * m / (v.sqrt() + eps), m, v


EXAMPLE: dict[str, Any] = dict(lr=0.1, beta1=0.8, beta2=0.9, eps=1e-3, weight_decay=0.1, decoupled=True, maximize=False)
ADAMW = update_op("adamw", TORCH_FORMATS, AdamOptions(**EXAMPLE))


class FusedAdamW(FusedOptimizer):
    """`torch.optim.AdamW` in two passes over memory, clipping included, with no wait for the GPU.

    bf16 and fp16 parameters get fp32 master weights and moments. A step whose gradients aren't finite is skipped, and
    counted in `skipped_steps`. Gradients are only read: `.grad` is neither clipped nor unscaled.

    Args:
        params, lr, betas, eps, weight_decay, maximize: As for `torch.optim.AdamW`.
        decoupled_weight_decay: If false, decay is added to the gradient, as `torch.optim.Adam` does.
        max_grad_norm: Clip the 2-norm of all gradients together to this, as `clip_grad_norm_` does.
    """

    _rule = staticmethod(AdamOptions.from_group)
    _unsupported, _torch_class = ("amsgrad", "differentiable"), "torch.optim.AdamW"

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        *,
        maximize: bool = False,
        decoupled_weight_decay: bool = True,
        max_grad_norm: float | None = None,
    ) -> None:
        defaults = {
            "lr": lr,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "maximize": maximize,
            "decoupled_weight_decay": decoupled_weight_decay,
            # torch's Adam looks these up in a state dict that it loads.
            "amsgrad": False,
            "foreach": None,
            "capturable": False,
            "differentiable": False,
            "fused": None,
        }
        super().__init__(params, defaults, max_grad_norm)

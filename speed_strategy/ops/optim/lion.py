"""Lion, from "Symbolic Discovery of Optimization Algorithms" (Chen et al., 2023): its rule, and a torch optimizer."""

import ctypes
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from speed_strategy.ops.backend import Op
from speed_strategy.ops.optim.base import FusedOptimizer
from speed_strategy.ops.optim.rule import Moment, Rule, pack
from speed_strategy.ops.optim.update import MASTER_FORMATS, update_op


@dataclass(frozen=True, kw_only=True)
class LionOptions(Rule):
    beta1: float
    beta2: float

    @classmethod
    def from_group(cls, group: Mapping[str, Any]) -> "LionOptions":
        return cls(
            lr=float(group["lr"]),
            beta1=float(group["betas"][0]),
            beta2=float(group["betas"][1]),
            weight_decay=float(group["weight_decay"]),
            decoupled=True,
            maximize=group["maximize"],
        )

    @property
    def op(self) -> Op:
        return LION

    def moments(self, dtype: torch.dtype) -> Sequence[Moment]:
        return [Moment("exp_avg", dtype)]

    def pack(self, grad_limit: float) -> ctypes.Structure:
        blends = {"blend1": 1 - self.beta1, "blend2": 1 - self.beta2}
        return pack({}, {"lr": self.lr, **blends, **self.shared_options(grad_limit)})

    def reference(self, w: Tensor, g: Tensor, state: Mapping[str, Tensor]) -> Sequence[Tensor]:
        m = state["exp_avg"]
        direction = m + (1 - self.beta1) * (g - m)
        sign = torch.where(direction.isnan(), direction, direction.sign())
        return w * self.keep - self.lr * sign, m + (1 - self.beta2) * (g - m)


class FusedLion(FusedOptimizer):
    """Lion on a fused kernel, with the clipping, masters and skipping of `FusedAdamW`.

    Each weight decays as in AdamW, and moves by `lr` against the sign of a blend of its gradient and its one moment.
    `betas` are the moment's part in that blend, and in the next moment.
    """

    _rule = staticmethod(LionOptions.from_group)

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-4,
        betas: tuple[float, float] = (0.9, 0.99),
        weight_decay: float = 0,
        *,
        maximize: bool = False,
        max_grad_norm: float | None = None,
    ) -> None:
        defaults = {"lr": lr, "betas": betas, "weight_decay": weight_decay, "maximize": maximize}
        super().__init__(params, defaults, max_grad_norm)


# With powers of two, a GPU's fused multiply-adds give the reference's signs.
_EXAMPLE = LionOptions(lr=0.125, beta1=0.5, beta2=0.75, weight_decay=0.25, decoupled=True, maximize=False)
LION = update_op("lion", MASTER_FORMATS, _EXAMPLE)

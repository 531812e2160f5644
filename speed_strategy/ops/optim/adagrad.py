"""Adagrad: its rule, and a torch optimizer on it."""

import ctypes
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from speed_strategy.ops.backend import Op
from speed_strategy.ops.optim.base import FusedOptimizer
from speed_strategy.ops.optim.rule import Moment, Rule, pack
from speed_strategy.ops.optim.update import TORCH_FORMATS, update_op


@dataclass(frozen=True, kw_only=True)
class AdagradOptions(Rule):
    lr_decay: float
    eps: float
    initial_sum: float = 0.0

    scalars: ClassVar[tuple[str, ...]] = ("step",)

    @classmethod
    def from_group(cls, group: Mapping[str, Any]) -> "AdagradOptions":
        """Read a parameter group of torch's Adagrad."""
        return cls(
            lr=float(group["lr"]),
            lr_decay=float(group["lr_decay"]),
            eps=float(group["eps"]),
            initial_sum=float(group["initial_accumulator_value"]),
            weight_decay=float(group["weight_decay"]),
            decoupled=False,
            maximize=group["maximize"],
        )

    @property
    def op(self) -> Op:
        return ADAGRAD

    def moments(self, dtype: torch.dtype) -> Sequence[Moment]:
        return [Moment("sum", dtype, initial=self.initial_sum)]

    def pack(self, grad_limit: float) -> ctypes.Structure:
        return pack({"lr": self.lr, "lr_decay": self.lr_decay}, {"eps": self.eps, **self.shared_options(grad_limit)})

    def reference(self, w: Tensor, g: Tensor, state: Mapping[str, Tensor]) -> Sequence[Tensor]:
        step_size = (self.lr / (1 + (state["step"].double() - 1) * self.lr_decay)).to(g.dtype)
        squares = state["sum"] + g * g
        return w * self.keep - step_size * g / (squares.sqrt() + self.eps), squares


class FusedAdagrad(FusedOptimizer):
    """`torch.optim.Adagrad` on a fused kernel, with the clipping, masters and skipping of `FusedAdamW`."""

    _rule = staticmethod(AdagradOptions.from_group)
    _unsupported, _torch_class = ("differentiable",), "torch.optim.Adagrad"

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        lr_decay: float = 0,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
        *,
        maximize: bool = False,
        max_grad_norm: float | None = None,
    ) -> None:
        defaults = {
            "lr": lr,
            "lr_decay": lr_decay,
            "eps": eps,
            "weight_decay": weight_decay,
            "initial_accumulator_value": initial_accumulator_value,
            "maximize": maximize,
            # torch's Adagrad looks these up in a state dict that it loads.
            "foreach": None,
            "differentiable": False,
            "fused": None,
        }
        super().__init__(params, defaults, max_grad_norm)


_EXAMPLE = AdagradOptions(lr=0.1, lr_decay=0.5, eps=1e-3, weight_decay=0.25, decoupled=False, maximize=False)
ADAGRAD = update_op("adagrad", TORCH_FORMATS, _EXAMPLE)

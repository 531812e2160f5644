"""SGD, with or without momentum: its rule, and a torch optimizer on it."""

import ctypes
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from speed_strategy.ops.backend import Op
from speed_strategy.ops.optim.base import FusedOptimizer
from speed_strategy.ops.optim.rule import Moment, Rule, pack
from speed_strategy.ops.optim.update import TORCH_FORMATS, update_op


@dataclass(frozen=True, kw_only=True)
class SgdOptions(Rule):
    """There is no dampening: torch spares the first step that, and its state doesn't say whether one was taken."""

    momentum: float
    nesterov: bool

    @classmethod
    def from_group(cls, group: Mapping[str, Any]) -> "SgdOptions":
        """Read a parameter group of torch's SGD."""
        return cls(
            lr=float(group["lr"]),
            momentum=float(group["momentum"]),
            nesterov=group["nesterov"],
            weight_decay=float(group["weight_decay"]),
            decoupled=False,
            maximize=group["maximize"],
        )

    @property
    def op(self) -> Op:
        return SGD_MOMENTUM if self.momentum else SGD

    def moments(self, dtype: torch.dtype) -> Sequence[Moment]:
        return [Moment("momentum_buffer", dtype)] if self.momentum else []

    def pack(self, grad_limit: float) -> ctypes.Structure:
        parts = {"of_grad": 1, "of_buffer": self.momentum} if self.nesterov else {"of_grad": 0, "of_buffer": 1}
        return pack({}, {"lr": self.lr, "momentum": self.momentum, **parts, **self.shared_options(grad_limit)})

    def reference(self, w: Tensor, g: Tensor, state: Mapping[str, Tensor]) -> Sequence[Tensor]:
        if not self.momentum:
            return [w * self.keep - self.lr * g]
        buffer = self.momentum * state["momentum_buffer"] + g
        return w * self.keep - self.lr * (g + self.momentum * buffer if self.nesterov else buffer), buffer


class FusedSGD(FusedOptimizer):
    """`torch.optim.SGD` on a fused kernel, with the clipping, masters and skipping of `FusedAdamW`."""

    _rule = staticmethod(SgdOptions.from_group)
    _unsupported, _torch_class = ("dampening", "differentiable"), "torch.optim.SGD"

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        momentum: float = 0,
        *,
        weight_decay: float = 0,
        nesterov: bool = False,
        maximize: bool = False,
        max_grad_norm: float | None = None,
    ) -> None:
        if nesterov and not momentum:
            raise ValueError("nesterov=True needs a momentum above 0.")
        defaults = {
            "lr": lr,
            "momentum": momentum,
            "weight_decay": weight_decay,
            "nesterov": nesterov,
            "maximize": maximize,
            # torch's SGD looks these up in a state dict that it loads.
            "dampening": 0,
            "foreach": None,
            "differentiable": False,
            "fused": None,
        }
        super().__init__(params, defaults, max_grad_norm)


# With powers of two, a GPU's fused multiply-adds round as the reference does.
_EXAMPLE = SgdOptions(lr=0.125, momentum=0.5, nesterov=True, weight_decay=0.25, decoupled=False, maximize=False)
SGD = update_op("sgd", TORCH_FORMATS, replace(_EXAMPLE, momentum=0))
SGD_MOMENTUM = update_op("sgd_momentum", TORCH_FORMATS, _EXAMPLE)

"""AdamW with its moments in 8 bits: its rule, and a torch optimizer on it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from speed_strategy.ops.backend import Op
from speed_strategy.ops.optim.adamw import EXAMPLE, AdamOptions, FusedAdamW
from speed_strategy.ops.optim.block_codes import MOMENTS, decode_moments, encode_moments
from speed_strategy.ops.optim.rule import Moment
from speed_strategy.ops.optim.update import MASTER_FORMATS, update_op

# Its multiples spread more evenly between 0 and 1 than random numbers do.
_GOLDEN_RATIO = 0.6180339887498949


@dataclass(frozen=True, kw_only=True)
class Adam8bitOptions(AdamOptions):
    coded: ClassVar[bool] = True

    @property
    def op(self) -> Op:
        return ADAMW_8BIT

    def moments(self, dtype: torch.dtype) -> Sequence[Moment]:
        return MOMENTS

    def reference(self, w: Tensor, g: Tensor, state: Mapping[str, Tensor]) -> Sequence[Tensor]:
        w, m, v = super().reference(w, g, {**state, **decode_moments(state)})
        # Rounding to the nearest code would undo every change of less than half a code, and most changes are that.
        return w, *encode_moments(m, v, (state["step"].double() * _GOLDEN_RATIO).frac().float())


class FusedAdamW8bit(FusedAdamW):
    """`FusedAdamW` with both moments in 8 bits an element, and a scale for every 64. It takes the same arguments.

    A step is worked out in fp32, and only what is kept for the next one is rounded. Either class loads the other's
    state dicts.
    """

    _rule = staticmethod(Adam8bitOptions.from_group)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        if any(parameter.is_complex() for parameter in self.param_groups[-1]["params"]):
            self.param_groups.pop()
            raise ValueError("FusedAdamW8bit needs real parameters. Give the complex ones to FusedAdamW.")


ADAMW_8BIT = update_op("adamw_8bit", MASTER_FORMATS, Adam8bitOptions(**EXAMPLE))

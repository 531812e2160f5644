"""The lowest validation loss of a run, which decides on best.ckpt and on stopping early."""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True)
class Best:
    """`waited` counts the validations since `step`."""

    step: int | None = None
    loss: float = math.inf
    waited: int = 0

    def after(self, step: int, loss: float) -> "Best":
        return Best(step, loss) if loss < self.loss else Best(self.step, self.loss, self.waited + 1)


def loss_among(names: Iterable[str]) -> str | None:
    """The user's own module names its metrics as it likes."""
    return next((name for name in names if re.fullmatch("val.*loss", name, re.I)), None)

"""What `ShardedEMA` is on either trainer: its options, and its average."""

from collections.abc import Callable

from torch import nn

from speed_strategy.runtime.run import Runtime
from speed_strategy.zero.ema import Average


class EMAOptions:
    def __init__(
        self,
        *,
        decay: float = 0.999,
        update_every_n_steps: int = 1,
        update_starting_at_step: int = 0,
        use_buffers: bool = True,
    ) -> None:
        """Steps count from zero. docs/guides/large-models.md describes each option."""
        for name, value, kinds, least in (
            ("decay", decay, (float, int), 0),
            ("update_every_n_steps", update_every_n_steps, (int,), 1),
            ("update_starting_at_step", update_starting_at_step, (int,), 0),
            ("use_buffers", use_buffers, (bool,), 0),
        ):
            if not isinstance(value, kinds) or (isinstance(value, bool) and bool not in kinds):
                raise TypeError(f"{name} must be of type {kinds[0].__name__}, but is {value!r}.")
            if not value >= least:
                raise ValueError(f"{name} must be at least {least}, but is {value}.")
        if decay > 1:
            raise ValueError(f"decay must be at most 1, but is {decay}.")
        self.decay, self.use_buffers = float(decay), use_buffers
        self.update_every_n_steps, self.update_starting_at_step = update_every_n_steps, update_starting_at_step

    def _is_due(self, step: int) -> bool:
        return step >= self.update_starting_at_step and step % self.update_every_n_steps == 0

    def _new_average(self, model: nn.Module, find_runtime: Callable[[], Runtime | None]) -> Average:
        """`find_runtime` gives None under a strategy that isn't ours."""
        return Average(model, self.use_buffers, lambda: runtime.engine if (runtime := find_runtime()) else None)

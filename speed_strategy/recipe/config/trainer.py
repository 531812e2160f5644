"""A recipe's `trainer` section."""

import math
from dataclasses import dataclass

from speed_strategy.recipe.errors import RecipeError, at_least, one_of, require

# A recipe has one of these.
LENGTH_KEYS = ("max_steps", "max_epochs")


@dataclass(kw_only=True)
class TrainerSection:
    max_steps: int | None = None
    max_epochs: int | None = None
    strategy: str = "speed"
    accelerator: str = "auto"
    devices: int | str = "auto"
    precision: str = "auto"
    accumulate_grad_batches: int = 1
    gradient_clip_val: float | None = 1.0
    validate_every_n_steps: int = 500
    keep_best: bool = True
    patience: int | None = None
    checkpoint_every_n_steps: int | None = None
    log_every_n_steps: int | None = None
    timeout_seconds: float = 1800
    peak_flops: float | None = None

    def __post_init__(self) -> None:
        if self.max_steps is None and self.max_epochs is None:
            raise RecipeError("trainer.max_steps has no value. Set it to a whole number, or set trainer.max_epochs.")
        if self.max_steps is not None and self.max_epochs is not None:
            raise RecipeError("trainer.max_steps and trainer.max_epochs both give the run's length. Keep one.")
        self.last_step = self._epoch_steps = self.max_steps or 1
        for key in ("accumulate_grad_batches", "validate_every_n_steps"):
            at_least(f"trainer.{key}", getattr(self, key), 1)
        for key in (*LENGTH_KEYS, "patience", "checkpoint_every_n_steps", "log_every_n_steps"):
            if (interval := getattr(self, key)) is not None:
                at_least(f"trainer.{key}", interval, 1)
        require("trainer.timeout_seconds", self.timeout_seconds, 0 < self.timeout_seconds <= 1e6, "above 0, up to 1e6")
        if self.peak_flops is not None:
            require("trainer.peak_flops", self.peak_flops, 1 <= self.peak_flops <= 1e18, "from 1 to 1e18")
        one_of("trainer.accelerator", self.accelerator, ("auto", "cpu", "cuda", "gpu"))
        one_of("trainer.precision", self.precision, ("auto", "32-true", "bf16-mixed", "16-mixed", "bf16-true"))
        valid = self.devices == "auto" or (isinstance(self.devices, int) and self.devices >= 1)
        require("trainer.devices", self.devices, valid, "auto or a whole number from 1")
        if self.gradient_clip_val is not None:
            at_least("trainer.gradient_clip_val", self.gradient_clip_val, 0)

    def count_steps(self, step: int, epochs: float, size: int, step_size: int) -> None:
        """Work out `last_step` under `max_epochs`, for a run that has done these `epochs` by this `step`.

        An epoch has `size` samples or batches. A step takes `step_size` of them, or what is left of its epoch.
        """
        if self.max_epochs is None:
            return
        epoch, offset = divmod(round(epochs * size), size)
        self.require_epochs_left(epoch + offset / size)
        self._epoch_steps = math.ceil(size / step_size)
        rest_of_epoch = math.ceil((size - offset) / step_size)
        self.last_step = step + rest_of_epoch + (self.max_epochs - epoch - 1) * self._epoch_steps

    def require_epochs_left(self, done: float) -> None:
        if self.max_epochs is not None and done >= self.max_epochs:
            raise RecipeError(
                f"The checkpoint is already at epoch {done:.3g}, and trainer.max_epochs is {self.max_epochs}. "
                "Raise trainer.max_epochs to train further."
            )

    def next_validation(self, step: int) -> int:
        """The first step after this one that is validated."""
        # Epochs are counted back from the end, since a resumed run may have begun with another batch size.
        epoch_end = step + 1 + (self.last_step - step - 1) % self._epoch_steps
        return min(epoch_end, (step // self.validate_every_n_steps + 1) * self.validate_every_n_steps)

    def validates(self, step: int) -> bool:
        return self.next_validation(step - 1) == step

"""The learning rate of each step."""

import math

from speed_strategy.recipe.sections import SchedulerSection


def lr_fraction(scheduler: SchedulerSection, step: int, max_steps: int) -> float:
    """The fraction of the peak learning rate for `step`, counted from 0. It is never 0, so no step is wasted."""
    warmup = round(scheduler.warmup_fraction * max_steps)
    if step < warmup:
        return (step + 1) / warmup
    if scheduler.name == "constant":
        return 1.0
    progress = (step - warmup) / (max_steps - warmup)
    remaining = 1 - progress if scheduler.name == "linear" else (1 + math.cos(math.pi * progress)) / 2
    return scheduler.final_lr_fraction + (1 - scheduler.final_lr_fraction) * remaining

"""`scheduler.deepspeed`: the section `scheduler` of a DeepSpeed config, in a recipe."""

from typing import Any

from speed_strategy.deepspeed_config.scheduler import OneCycle, Schedule, read_scheduler
from speed_strategy.deepspeed_config.section import Section, Source
from speed_strategy.recipe.errors import RecipeError


def check_schedule(section: dict[str, Any]) -> None:
    try:
        schedule = section and _schedule(section, 1)
    except ValueError as error:
        raise RecipeError(str(error)) from error
    if isinstance(schedule, OneCycle) and schedule.cycle_momentum:
        raise RecipeError("A recipe's betas are fixed, but OneCycle cycles them. Set its cycle_momentum to false.")


def scheduled_lr(section: dict[str, Any], lr: float, step: int, max_steps: int) -> float:
    """The learning rate for `step`, counted from 0."""
    return _schedule(section, max_steps)(step, lr)


def _schedule(section: dict[str, Any], max_steps: int) -> Schedule:
    config = Section({"scheduler": section}, Source("the recipe's scheduler.deepspeed"))
    scheduler = read_scheduler(config)
    config.refuse_unknown_keys()
    assert scheduler is not None
    return scheduler.schedule(lambda: max_steps)

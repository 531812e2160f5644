"""A value, such as a difficulty or a sequence length, as a function of the optimizer step."""

import bisect
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from itertools import pairwise
from numbers import Integral, Real
from typing import Any

from speed_strategy.config import unknown_name_message

_KINDS = {
    "a ramp": (("start", "end", "steps"), ("root", "multiple_of")),
    "a table": (("values", "until"), ()),
    "a function": (("function",), ()),
}


@dataclass(frozen=True, kw_only=True)
class Schedule:
    """Called with a step, counted from 1, it gives that step's value. It is one of three kinds:

    - a ramp from `start` to `end` in `steps` steps: linear, or a `root` of that, rounded down to a `multiple_of`
      (by default 1 if both ends are integers, else not rounded);
    - a table: `values[i]` up to and including step `until[i]`, and the last value from then on;
    - a `function` of the step.
    """

    # LightningCLI converts to the annotated type, and a ramp between floats would not be rounded.
    start: int | float | None = None
    end: int | float | None = None
    steps: int | None = None
    root: float | None = None
    multiple_of: int | None = None
    values: Sequence[int | float] | None = None
    until: Sequence[int] | None = None
    function: Callable[[int], float] | None = None

    def __post_init__(self) -> None:
        given = {name for name, value in vars(self).items() if value is not None}
        if not any(set(needed) <= given <= {*needed, *optional} for needed, optional in _KINDS.values()):
            kinds = "; ".join(f"{kind} takes {', '.join(needed)}" for kind, (needed, _) in _KINDS.items())
            raise ValueError(f"A schedule was given {', '.join(sorted(given)) or 'nothing'}. Choose one kind: {kinds}.")
        if self.values is not None:
            self._check_table()
        elif self.function is None:
            self._check_ramp()
        elif not callable(self.function):
            raise TypeError(f"A schedule's function must be callable, but is {self.function!r}.")

    def _check_ramp(self) -> None:
        if checked_number("A schedule's start", self.start) > checked_number("A schedule's end", self.end):
            raise ValueError(f"A ramp rises, but start={self.start} is above end={self.end}. Use values and until.")
        checked_count("A schedule's steps", self.steps)
        if self.multiple_of is not None:
            checked_count("A schedule's multiple_of", self.multiple_of)
        if self.root is not None and checked_number("A schedule's root", self.root) <= 0:
            raise ValueError(f"A schedule's root must be above 0, but is {self.root}.")

    def _check_table(self) -> None:
        for name, check in ("values", checked_number), ("until", checked_count):
            items = getattr(self, name)
            if isinstance(items, str) or not isinstance(items, Sequence):
                raise TypeError(f"A schedule's {name} must be a list, but is {items!r}.")
            vars(self)[name] = tuple(check(f"Each of a schedule's {name}", item) for item in items)
        values, until = self.values or (), self.until or ()
        if len(until) != len(values) - 1:
            raise ValueError(
                f"A schedule has {len(values)} values and {len(until)} steps in until. "
                "Give the last step of every value but the final one."
            )
        if any(earlier >= later for earlier, later in pairwise(until)):
            raise ValueError(f"A schedule's until must rise, but is {list(until)}.")

    @classmethod
    def of(cls, given: "ScheduleLike") -> "Schedule":
        """The schedule that a `Schedule`, a mapping of its keywords or a function of the step stands for."""
        if isinstance(given, Schedule):
            return given
        if isinstance(given, Mapping):
            names = [field.name for field in fields(cls)]
            for name in given:
                if name not in names:
                    raise TypeError(unknown_name_message("schedule option", str(name), names))
            return cls(**given)
        if not callable(given):
            raise TypeError(f"Expected a Schedule, a dict of its options or a function of the step, but got {given!r}.")
        return cls(function=given)

    def __call__(self, step: int) -> float:
        if self.function is not None:
            return checked_number(f"The schedule's value at step {step}", self.function(step))
        if self.values is not None:
            return self.values[bisect.bisect_left(self.until or (), step)]
        assert self.start is not None and self.end is not None and self.steps is not None
        # DeepSpeed's order of operations, so that its configurations give the same values here.
        try:
            value = (step / self.steps) ** (1 / (self.root or 1)) * (self.end - self.start) + self.start
        except OverflowError:
            return self.end
        unit = self.multiple_of or int(isinstance(self.start, Integral) and isinstance(self.end, Integral))
        if unit and math.isfinite(value):
            value = max(math.floor(value) // unit, math.ceil(self.start / unit)) * unit
        return min(value, self.end)


ScheduleLike = Schedule | Mapping[str, Any] | Callable[[int], float]


def checked_number(what: str, value: Any) -> float:
    """`value` as a plain int or float, which a checkpoint can hold."""
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{what} must be a number, but is {value!r}.")
    if not math.isfinite(value):
        raise ValueError(f"{what} must be finite, but is {value}.")
    return int(value) if isinstance(value, Integral) else float(value)


def checked_count(what: str, value: Any, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{what} must be a whole number, but is {value!r}.")
    if int(value) < least:
        raise ValueError(f"{what} must be at least {least}, but is {value}.")
    return int(value)

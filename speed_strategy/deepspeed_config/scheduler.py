"""The section `scheduler`, and DeepSpeed's learning-rate schedules, with the values that it gives.

A schedule is called with the steps done so far, and the optimizer's own learning rate.
"""

import math
from collections.abc import Callable
from dataclasses import MISSING, Field, dataclass, fields
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from speed_strategy.deepspeed_config.section import Section, Source

_AT_LEAST_ONE = ("total_num_steps", "cycle_first_step_size", "lr_range_test_step_size")
# What transformers' Trainer fills in by default. No peak means the optimizer's learning rate.
_AUTO: dict[str, Any] = {"warmup_min_lr": 0.0, "warmup_max_lr": None, "warmup_num_steps": 0}


@dataclass(frozen=True, kw_only=True)
class _Warmup:
    warmup_num_steps: int = 1000
    warmup_type: str = "log"

    @property
    def _warmup(self) -> int:
        return max(2, self.warmup_num_steps)

    def _risen(self, done: int) -> float:
        """It is 0 for the first two steps, since DeepSpeed counts from -1."""
        if done > self._warmup:
            return 1.0
        if self.warmup_type == "log":
            return math.log(max(done, 1)) / math.log(self._warmup)
        return max(done - 1, 0) / self._warmup


@dataclass(frozen=True, kw_only=True)
class WarmupLR(_Warmup):
    warmup_min_lr: float = 0.0
    warmup_max_lr: float | None = None

    def __call__(self, done: int, lr: float) -> float:
        peak = lr if self.warmup_max_lr is None else self.warmup_max_lr
        return self.warmup_min_lr + (peak - self.warmup_min_lr) * self._height(done)

    def _height(self, done: int) -> float:
        return self._risen(done)


@dataclass(frozen=True, kw_only=True)
class WarmupDecayLR(WarmupLR):
    total_num_steps: int
    warmup_max_lr: float | None = 1e-3

    def _height(self, done: int) -> float:
        if done <= self._warmup:
            return self._risen(done)
        return max(0, self.total_num_steps - done + 1) / max(1, self.total_num_steps - self._warmup)


@dataclass(frozen=True, kw_only=True)
class WarmupCosineLR(_Warmup):
    total_num_steps: int
    warmup_min_ratio: float = 0.0
    cos_min_ratio: float = 1e-4

    def __call__(self, done: int, lr: float) -> float:
        if done <= self._warmup:
            return lr * (self.warmup_min_ratio + (1 - self.warmup_min_ratio) * self._risen(done)) if done else 0.0
        progress = min(1, (done - self._warmup) / max(1, self.total_num_steps - self._warmup))
        return lr * (self.cos_min_ratio + (1 - self.cos_min_ratio) * (1 + math.cos(math.pi * progress)) / 2)


@dataclass(frozen=True, kw_only=True)
class LRRangeTest:
    lr_range_test_min_lr: float = 1e-3
    lr_range_test_step_size: int = 2000
    lr_range_test_step_rate: float = 1.0
    lr_range_test_staircase: bool = False

    def __call__(self, done: int, lr: float) -> float:
        size = self.lr_range_test_step_size
        intervals = done // size if self.lr_range_test_staircase else done / size
        return self.lr_range_test_min_lr * (1 + self.lr_range_test_step_rate * intervals)


@dataclass(frozen=True, kw_only=True)
class OneCycle:
    cycle_min_lr: float
    cycle_max_lr: float
    decay_lr_rate: float = 0.0
    cycle_first_step_size: int = 2000
    cycle_second_step_size: int | None = None
    cycle_first_stair_count: int = 0
    cycle_second_stair_count: int | None = None
    decay_step_size: int = 0
    cycle_momentum: bool = True
    cycle_min_mom: float = 0.8
    cycle_max_mom: float = 0.9
    decay_mom_rate: float = 0.0

    def __call__(self, done: int, lr: float) -> float:
        rate = self.cycle_min_lr + (self.cycle_max_lr - self.cycle_min_lr) * self._height(done)
        return rate / (1 + self.decay_lr_rate * self._decays(done))

    def betas(self, done: int) -> tuple[float, float]:
        """DeepSpeed starts from the lowest momentum, for one step, and always sets the second beta to 0.99."""
        height = self._height(done) if done else 1
        momentum = self.cycle_max_mom - (self.cycle_max_mom - self.cycle_min_mom) * height
        return momentum * (1 + self.decay_mom_rate * self._decays(done)), 0.99

    @property
    def _down(self) -> int:
        return self.cycle_first_step_size if self.cycle_second_step_size is None else self.cycle_second_step_size

    def _height(self, done: int) -> float:
        up, stairs = self.cycle_first_step_size, self.cycle_first_stair_count
        if done >= up + self._down:
            return 0.0
        position, length = (done, up) if done <= up else (up + self._down - done, self._down)
        if done > up and self.cycle_second_stair_count is not None:
            stairs = self.cycle_second_stair_count
        return position * stairs // length / stairs if stairs else position / length

    def _decays(self, done: int) -> float:
        past = max(0, done - self.cycle_first_step_size - self._down)
        return past / self.decay_step_size if self.decay_step_size else 0.0


Schedule = WarmupLR | WarmupCosineLR | LRRangeTest | OneCycle
SCHEDULES: dict[str, type[Schedule]] = {
    kind.__name__: kind for kind in (WarmupLR, WarmupDecayLR, WarmupCosineLR, OneCycle, LRRangeTest)
}


class ConfigScheduler(LRScheduler):
    """Follows a schedule, from the step after `done`. Its state is as in DeepSpeed's checkpoints."""

    def __init__(self, optimizer: Optimizer, schedule: Schedule, done: int = 0) -> None:
        self._schedule = schedule
        for group in optimizer.param_groups:
            group.setdefault("initial_lr", float(group["lr"]))
        super().__init__(optimizer, last_epoch=done - 1)

    def get_lr(self) -> list[float | Tensor]:
        schedule, groups = self._schedule, self.optimizer.param_groups
        # DeepSpeed leaves the betas of Muon's AdamW alone.
        has_betas = "betas" in self.optimizer.defaults and "use_muon" not in groups[0]
        if isinstance(schedule, OneCycle) and schedule.cycle_momentum and has_betas:
            for group in groups:
                group["betas"] = schedule.betas(self.last_epoch)
        self.base_lrs += [group["lr"] for group in groups[len(self.base_lrs) :]]
        return [schedule(self.last_epoch, float(lr)) for lr in self.base_lrs]

    def move_to(self, done: int) -> None:
        self.last_epoch = done
        self._last_lr = self.get_lr()
        for group, lr in zip(self.optimizer.param_groups, self._last_lr, strict=True):
            group["lr"] = group["lr"].fill_(lr) if isinstance(group["lr"], Tensor) else lr

    def state_dict(self) -> dict[str, Any]:
        return {"last_batch_iteration": self.last_epoch - 1}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        of_torch = "last_epoch" in state_dict
        self.move_to(state_dict["last_epoch"] if of_torch else state_dict["last_batch_iteration"] + 1)


@dataclass(frozen=True)
class SchedulerSpec:
    source: Source
    name: str
    # Without those that are "auto".
    params: dict[str, Any]
    auto: tuple[str, ...]

    def schedule(self, total_steps: Callable[[], float | None]) -> Schedule:
        params = self.params | {name: _AUTO[name] for name in self.auto if name in _AUTO}
        if "total_num_steps" in self.auto:
            if (total := total_steps()) is None or not 0 < total < math.inf:
                label = self.source.label("scheduler.params.total_num_steps")
                raise ValueError(f'{label} is "auto", but the number of steps in the run is not known. Give a number.')
            params["total_num_steps"] = int(total)
        return SCHEDULES[self.name](**params)

    @property
    def is_all_auto(self) -> bool:
        """Whether every parameter is "auto", so that the user's own scheduler may replace it."""
        return bool(self.auto) and not self.params

    def give_way_to(self, owner: str) -> None:
        if not self.is_all_auto:
            raise ValueError(
                f"{self.source.label('scheduler')} is {self.name}, but {owner} has a scheduler too. "
                'Keep one, or set all of the section\'s params to "auto".'
            )


def read_scheduler(config: Section) -> SchedulerSpec | None:
    section = config.section("scheduler")
    if not section.values:
        return None
    if (name := section.need("type", section.text("type"))) not in SCHEDULES:
        raise section.wrong("type", f"one of {', '.join(SCHEDULES)} (make any other in your code)")
    params, values, auto = section.section("params"), {}, []
    params.refuse("last_batch_iteration", "Remove it: the position is in the checkpoint.", unless=(-1,))
    for field in fields(SCHEDULES[name]):
        if (value := _read_param(params, field)) is not None:
            values[field.name] = value
        elif params.is_auto(field.name) and (field.default is not MISSING or field.name == "total_num_steps"):
            auto.append(field.name)
        elif field.default is MISSING:
            params.need(field.name, None)
    if "warmup_num_steps" in auto:
        config.source.notes.append('warmup_num_steps is "auto": unless you have a scheduler, the warm-up is 2 steps')
    return SchedulerSpec(config.source, name, values, tuple(auto))


def _read_param(params: Section, field: Field) -> Any:
    if field.type is bool:
        return params.flag(field.name)
    if field.type is str:
        return params.text(field.name, ("log", "linear"))
    if field.type in (int, int | None):
        return params.count(field.name, least=int(field.name in _AT_LEAST_ONE))
    return params.number(field.name)

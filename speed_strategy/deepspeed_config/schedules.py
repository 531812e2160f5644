"""DeepSpeed's learning-rate schedules as functions of the steps done, with the values that it gives."""

import math
from dataclasses import dataclass

# Each is called with the steps done so far, and the optimizer's own learning rate.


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

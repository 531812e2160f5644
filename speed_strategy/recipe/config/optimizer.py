"""A recipe's `optimizer` and `scheduler` sections."""

from dataclasses import dataclass, field
from typing import Any

from speed_strategy.deepspeed_config.scheduler import OneCycle, Schedule, read_scheduler
from speed_strategy.deepspeed_config.section import Section, Source
from speed_strategy.recipe.errors import RecipeError, at_least, one_of, positive, require

OPTIMIZERS = ("adamw", "adam", "adamw_8bit", "lion", "lamb", "sgd", "adagrad", "muon", "deepspeed_muon")


@dataclass(kw_only=True)
class OptimizerSection:
    name: str = "adamw"
    lr: float = 3e-4
    muon_lr: float | None = None
    betas: list[float] = field(default_factory=lambda: [0.9, 0.95])
    eps: float = 1e-8
    weight_decay: float = 0.1
    momentum: float = 0.9
    decay_vectors: bool = False

    def __post_init__(self) -> None:
        one_of("optimizer.name", self.name, OPTIMIZERS)
        require("optimizer.momentum", self.momentum, 0 <= self.momentum < 1, "at least 0 and below 1")
        positive("optimizer.lr", self.lr)
        if self.muon_lr is not None:
            positive("optimizer.muon_lr", self.muon_lr)
        positive("optimizer.eps", self.eps)
        at_least("optimizer.weight_decay", self.weight_decay, 0)
        valid = len(self.betas) == 2 and all(isinstance(beta, float) and 0 <= beta < 1 for beta in self.betas)
        require("optimizer.betas", self.betas, valid, "two numbers, each at least 0 and below 1")


@dataclass(kw_only=True)
class SchedulerSection:
    name: str = "cosine"
    warmup_fraction: float = 0.1
    final_lr_fraction: float = 0.1
    deepspeed: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.deepspeed and isinstance(schedule := self.deepspeed_schedule(1), OneCycle) and schedule.cycle_momentum:
            raise RecipeError("A recipe's betas are fixed, but OneCycle cycles them. Set its cycle_momentum to false.")
        one_of("scheduler.name", self.name, ("cosine", "linear", "constant"))
        for key in ("warmup_fraction", "final_lr_fraction"):
            value = getattr(self, key)
            require(f"scheduler.{key}", value, 0 <= value <= 1, "from 0 to 1")

    def deepspeed_schedule(self, max_steps: int) -> Schedule:
        """`deepspeed` is the section `scheduler` of a DeepSpeed config."""
        try:
            config = Section({"scheduler": self.deepspeed}, Source("the recipe's scheduler.deepspeed"))
            scheduler = read_scheduler(config)
            config.refuse_unknown_keys()
            assert scheduler is not None
            return scheduler.schedule(lambda: max_steps)
        except ValueError as error:
            raise RecipeError(str(error)) from error

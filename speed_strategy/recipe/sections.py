"""The recipe sections that say what is trained, on what, and by which rule."""

from dataclasses import dataclass, field
from typing import Any

from omegaconf import MISSING

from speed_strategy.recipe.errors import RecipeError
from speed_strategy.recipe.ranges import at_least, one_of, positive, require

PYTHON_DOCS = "builtin:python-docs"
BYTE_TOKENIZER = "builtin:bytes"


@dataclass(kw_only=True)
class ModelSection:
    pretrained: str | None = None
    config: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.pretrained is None and "model_type" not in self.config:
            near = [key for key in self.config if "type" in key]
            hint = f" Did you mean 'model.config.model_type' by 'model.config.{near[0]}'?" if near else ""
            raise RecipeError(
                "The recipe names no model. Set model.pretrained to a name or folder, "
                f"or model.config.model_type to an architecture such as llama.{hint}"
            )


@dataclass(kw_only=True)
class DataSection:
    path: str = MISSING
    text_field: str = "text"
    tokenizer: str | None = None
    sequence_length: int = 512
    packing: bool = True
    batch_size: int = 8
    validation_fraction: float = 0.05

    def __post_init__(self) -> None:
        at_least("data.sequence_length", self.sequence_length, 2)
        at_least("data.batch_size", self.batch_size, 1)
        fraction = self.validation_fraction
        require("data.validation_fraction", fraction, 0 < fraction < 1, "above 0 and below 1")


@dataclass(kw_only=True)
class OptimizerSection:
    lr: float = 3e-4
    betas: list[float] = field(default_factory=lambda: [0.9, 0.95])
    eps: float = 1e-8
    weight_decay: float = 0.1

    def __post_init__(self) -> None:
        positive("optimizer.lr", self.lr)
        positive("optimizer.eps", self.eps)
        at_least("optimizer.weight_decay", self.weight_decay, 0)
        valid = len(self.betas) == 2 and all(isinstance(beta, float) and 0 <= beta < 1 for beta in self.betas)
        require("optimizer.betas", self.betas, valid, "two numbers, each at least 0 and below 1")


@dataclass(kw_only=True)
class SchedulerSection:
    name: str = "cosine"
    warmup_fraction: float = 0.1
    final_lr_fraction: float = 0.1

    def __post_init__(self) -> None:
        one_of("scheduler.name", self.name, ("cosine", "linear", "constant"))
        for key in ("warmup_fraction", "final_lr_fraction"):
            value = getattr(self, key)
            require(f"scheduler.{key}", value, 0 <= value <= 1, "from 0 to 1")

"""The recipe sections that say what is trained, on what, and by which rule."""

from dataclasses import dataclass, field
from typing import Any

from speed_strategy.recipe.config.builtin import CHATML, NO_TEMPLATE
from speed_strategy.recipe.config.deepspeed_schedule import check_schedule
from speed_strategy.recipe.config.lora import checked_options
from speed_strategy.recipe.config.ranges import at_least, one_of, positive, require
from speed_strategy.recipe.errors import RecipeError

OPTIMIZERS = ("adamw", "adam", "adamw_8bit", "lion", "lamb", "sgd", "adagrad")


@dataclass(kw_only=True)
class ModelSection:
    pretrained: str | None = None
    config: dict[str, Any] = field(default_factory=dict)
    lora: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.lora:
            self._check_lora()

    def require_model(self) -> None:
        if self.pretrained is None and "model_type" not in self.config:
            near = [key for key in self.config if "type" in key]
            hint = f" Did you mean 'model.config.model_type' by 'model.config.{near[0]}'?" if near else ""
            raise RecipeError(
                "The recipe names no model. Set model.pretrained to a name or folder, "
                f"or model.config.model_type to an architecture such as llama.{hint}"
            )

    def _check_lora(self) -> None:
        if self.pretrained is None:
            raise RecipeError("model.lora adapts a trained model. Set model.pretrained, or add model.lora=null.")
        self.lora = checked_options(self.lora)


@dataclass(kw_only=True)
class DataSection:
    # Each is a path or a list of them, for which omegaconf has no type.
    path: Any = None
    validation_path: Any = None
    format: str = "auto"
    text_field: str = "text"
    messages_field: str = "messages"
    prompt_field: str = "prompt"
    response_field: str = "response"
    ignore_fields: list[str] = field(default_factory=list)
    chat_template: str | None = None
    cache_dir: str | None = None
    tokenizer: str | None = None
    sequence_length: int = 512
    packing: bool = True
    batch_size: int = 8
    validation_fraction: float = 0.05

    def __post_init__(self) -> None:
        one_of("data.format", self.format, ("auto", "text", "chat"))
        if self.chat_template is not None and self.chat_template.startswith("builtin:"):
            one_of("data.chat_template", self.chat_template, (CHATML, NO_TEMPLATE))
        at_least("data.sequence_length", self.sequence_length, 2)
        at_least("data.batch_size", self.batch_size, 1)
        fraction = self.validation_fraction
        require("data.validation_fraction", fraction, 0 < fraction < 1, "above 0 and below 1")


@dataclass(kw_only=True)
class OptimizerSection:
    name: str = "adamw"
    lr: float = 3e-4
    betas: list[float] = field(default_factory=lambda: [0.9, 0.95])
    eps: float = 1e-8
    weight_decay: float = 0.1
    momentum: float = 0.9
    decay_vectors: bool = False

    def __post_init__(self) -> None:
        one_of("optimizer.name", self.name, OPTIMIZERS)
        require("optimizer.momentum", self.momentum, 0 <= self.momentum < 1, "at least 0 and below 1")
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
    deepspeed: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        check_schedule(self.deepspeed)
        one_of("scheduler.name", self.name, ("cosine", "linear", "constant"))
        for key in ("warmup_fraction", "final_lr_fraction"):
            value = getattr(self, key)
            require(f"scheduler.{key}", value, 0 <= value <= 1, "from 0 to 1")

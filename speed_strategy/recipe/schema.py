"""Every recipe key with its type, default and range. docs/recipes.md describes each one."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from omegaconf import MISSING

from speed_strategy.config import SpeedConfig, unknown_name_message
from speed_strategy.recipe.errors import RecipeError
from speed_strategy.recipe.techniques import SECTIONS, Sections, check_sections, metrics_of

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
        _at_least("data.sequence_length", self.sequence_length, 2)
        _at_least("data.batch_size", self.batch_size, 1)
        fraction = self.validation_fraction
        _require("data.validation_fraction", fraction, 0 < fraction < 1, "above 0 and below 1")


@dataclass(kw_only=True)
class OptimizerSection:
    lr: float = 3e-4
    betas: list[float] = field(default_factory=lambda: [0.9, 0.95])
    eps: float = 1e-8
    weight_decay: float = 0.1

    def __post_init__(self) -> None:
        _positive("optimizer.lr", self.lr)
        _positive("optimizer.eps", self.eps)
        _at_least("optimizer.weight_decay", self.weight_decay, 0)
        valid = len(self.betas) == 2 and all(isinstance(beta, float) and 0 <= beta < 1 for beta in self.betas)
        _require("optimizer.betas", self.betas, valid, "two numbers, each at least 0 and below 1")


@dataclass(kw_only=True)
class SchedulerSection:
    name: str = "cosine"
    warmup_fraction: float = 0.1
    final_lr_fraction: float = 0.1

    def __post_init__(self) -> None:
        _one_of("scheduler.name", self.name, ("cosine", "linear", "constant"))
        for key in ("warmup_fraction", "final_lr_fraction"):
            value = getattr(self, key)
            _require(f"scheduler.{key}", value, 0 <= value <= 1, "from 0 to 1")


@dataclass(kw_only=True)
class TrainerSection:
    max_steps: int = MISSING
    strategy: str = "speed"
    accelerator: str = "auto"
    devices: int | str = "auto"
    precision: str = "auto"
    accumulate_grad_batches: int = 1
    gradient_clip_val: float | None = 1.0
    validate_every_n_steps: int = 500

    def __post_init__(self) -> None:
        for key in ("max_steps", "accumulate_grad_batches", "validate_every_n_steps"):
            _at_least(f"trainer.{key}", getattr(self, key), 1)
        _one_of("trainer.accelerator", self.accelerator, ("auto", "cpu", "cuda", "gpu"))
        _one_of("trainer.precision", self.precision, ("auto", "32-true", "bf16-mixed", "16-mixed", "bf16-true"))
        valid = self.devices == "auto" or (isinstance(self.devices, int) and self.devices >= 1)
        _require("trainer.devices", self.devices, valid, "auto or a whole number from 1")
        if self.gradient_clip_val is not None:
            _at_least("trainer.gradient_clip_val", self.gradient_clip_val, 0)


@dataclass(kw_only=True)
class SampleSection:
    prompt: str = ""
    max_new_tokens: int = 100

    def __post_init__(self) -> None:
        _at_least("sample.max_new_tokens", self.max_new_tokens, 0)


@dataclass(kw_only=True)
class Recipe:
    model: ModelSection
    data: DataSection
    optimizer: OptimizerSection
    scheduler: SchedulerSection
    trainer: TrainerSection
    sample: SampleSection
    speed: dict[str, Any] = field(default_factory=dict)
    curriculum: dict[str, Any] = field(default_factory=dict)
    sequence_length_warmup: dict[str, Any] = field(default_factory=dict)
    token_budget: dict[str, Any] = field(default_factory=dict)
    token_dropping: dict[str, Any] = field(default_factory=dict)
    backend: str = "lightning"
    algorithms: list[Any] = field(default_factory=list)
    seed: int = 0
    output_dir: str = "runs"
    resume: str | None = None

    def __post_init__(self) -> None:
        _require("seed", self.seed, 0 <= self.seed < 2**32, f"from 0 to {2**32 - 1}")
        _one_of("backend", self.backend, ("lightning", "composer"))
        for entry in self.algorithms:
            single = isinstance(entry, dict) and len(entry) == 1 and isinstance(next(iter(entry.values())), dict | None)
            expected = "a name, or a name with its options, as in `EMA: {half_life: 100ba}`"
            _require("Each of algorithms", entry, single or isinstance(entry, str), expected)
        if self.algorithms and self.backend != "composer":
            raise RecipeError("algorithms are Composer's. Add backend=composer, or algorithms=[] to leave them out.")
        try:
            SpeedConfig.from_options(self.speed)
        except (TypeError, ValueError) as error:
            raise RecipeError(f"In the speed section: {error}") from error
        self._check_techniques()

    def techniques(self) -> Sections:
        """The data-efficiency sections that aren't empty."""
        return {name: getattr(self, name) for name in SECTIONS if getattr(self, name)}

    def _check_techniques(self) -> None:
        check_sections(self.techniques())
        metrics = metrics_of(self.techniques())
        if "seqlen" in metrics and self.data.packing:
            user = "token_budget" if self.token_budget else "The curriculum's seqlen"
            raise RecipeError(f"{user} needs sequences of different lengths. Add data.packing=false.")
        if "loss" in metrics and self.model.pretrained is None:
            raise RecipeError(
                "The curriculum's loss is that of the model before training, which needs model.pretrained. "
                "From random weights, use vocab_rarity."
            )


def _require(key: str, value: object, holds: bool, expected: str) -> None:
    if not holds:
        raise RecipeError(f"{key} must be {expected}, but is {value!r}.")


def _at_least(key: str, value: float, least: int) -> None:
    _require(key, value, least <= value < math.inf, f"at least {least}" if value < least else "finite")


def _positive(key: str, value: float) -> None:
    _require(key, value, 0 < value < math.inf, "above 0" if value <= 0 else "finite")


def _one_of(key: str, value: str, choices: Sequence[str]) -> None:
    if value not in choices:
        raise RecipeError(unknown_name_message(key, value, choices))

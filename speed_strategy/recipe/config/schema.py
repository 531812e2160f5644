"""A recipe's keys, with their types, defaults and ranges. docs/reference/recipes.md describes each one."""

import re
from dataclasses import dataclass, field
from typing import Any

from omegaconf import MISSING

from speed_strategy.deepspeed_config import configure
from speed_strategy.recipe.config.builtin import MAX_NEW_TOKENS
from speed_strategy.recipe.config.ranges import at_least, one_of, require
from speed_strategy.recipe.config.sections import DataSection, ModelSection, OptimizerSection, SchedulerSection
from speed_strategy.recipe.config.techniques import SECTIONS, Sections, check_sections, metrics_of
from speed_strategy.recipe.errors import RecipeError

OBJECT_SECTIONS = ("module", "datamodule", "logger")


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
    checkpoint_every_n_steps: int | None = None
    log_every_n_steps: int | None = None
    timeout_seconds: float = 1800
    peak_flops: float | None = None

    def __post_init__(self) -> None:
        for key in ("max_steps", "accumulate_grad_batches", "validate_every_n_steps"):
            at_least(f"trainer.{key}", getattr(self, key), 1)
        for key in ("checkpoint_every_n_steps", "log_every_n_steps"):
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

    def validates(self, step: int) -> bool:
        return step % self.validate_every_n_steps == 0 or step == self.max_steps


@dataclass(kw_only=True)
class SampleSection:
    prompt: str = ""
    max_new_tokens: int = MAX_NEW_TOKENS

    def __post_init__(self) -> None:
        at_least("sample.max_new_tokens", self.max_new_tokens, 0)


@dataclass(kw_only=True)
class ObjectSection:
    """An object by its import path, under the names that LightningCLI uses."""

    class_path: str | None = None
    init_args: dict[str, Any] = field(default_factory=dict)
    folder: str | None = None


@dataclass(kw_only=True)
class Recipe:
    model: ModelSection
    data: DataSection
    optimizer: OptimizerSection
    scheduler: SchedulerSection
    trainer: TrainerSection
    sample: SampleSection
    module: ObjectSection = field(default_factory=ObjectSection)
    datamodule: ObjectSection = field(default_factory=ObjectSection)
    logger: ObjectSection = field(default_factory=ObjectSection)
    speed: dict[str, Any] = field(default_factory=dict)
    curriculum: dict[str, Any] = field(default_factory=dict)
    sequence_length_warmup: dict[str, Any] = field(default_factory=dict)
    token_budget: dict[str, Any] = field(default_factory=dict)
    token_dropping: dict[str, Any] = field(default_factory=dict)
    backend: str = "lightning"
    algorithms: list[Any] = field(default_factory=list)
    seed: int = 0
    output_dir: str = "runs"
    name: str | None = None
    resume: bool | str | None = None
    tensorboard: bool = False

    def __post_init__(self) -> None:
        self._check_task()
        plain = self.name is None or not re.search(r"[/\\\x00-\x1f]", self.name)
        require("name", self.name, plain, "a folder's name, without slashes")
        require("seed", self.seed, 0 <= self.seed < 2**32, f"from 0 to {2**32 - 1}")
        one_of("backend", self.backend, ("lightning", "composer"))
        for entry in self.algorithms:
            single = isinstance(entry, dict) and len(entry) == 1 and isinstance(next(iter(entry.values())), dict | None)
            expected = "a name, or a name with its options, as in `EMA: {half_life: 100ba}`"
            require("Each of algorithms", entry, single or isinstance(entry, str), expected)
        if self.algorithms and self.backend != "composer":
            raise RecipeError("algorithms are Composer's. Add backend=composer, or algorithms=[] to leave them out.")
        try:
            configure(self.speed)
        except (TypeError, ValueError) as error:
            raise RecipeError(f"In the speed section: {error}") from error
        self._check_techniques()

    def techniques(self) -> Sections:
        """The data-efficiency sections that aren't empty."""
        return {name: getattr(self, name) for name in SECTIONS if getattr(self, name)}

    def _check_task(self) -> None:
        for key in OBJECT_SECTIONS:
            if (section := getattr(self, key)).init_args and section.class_path is None:
                raise RecipeError(f"{key}.init_args needs {key}.class_path. Set that, or add {key}=null.")
        if self.module.class_path is None:
            if self.datamodule.class_path is not None:
                raise RecipeError("datamodule is for a module of your own. Set module.class_path, or use data.path.")
            self.model.require_model()
            if self.data.path is None:
                raise RecipeError(
                    "data.path has no value. Set it in the recipe, or add data.path=VALUE to the command."
                )
            return
        unused = [key for key in ("model", "data", "sample") if (section := getattr(self, key)) != type(section)()]
        for key in (*unused, *self.techniques()):
            raise RecipeError(
                f"The {key} section is for the built-in language model, and has no effect on module.class_path. "
                f"Remove it, or add {key}=null."
            )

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

"""A recipe's keys, with their types, defaults and ranges. docs/reference/recipes.md describes each one."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field, fields, is_dataclass
from typing import Any

from omegaconf import MISSING

from speed_strategy.config import unknown_name_message
from speed_strategy.deepspeed_config import configure
from speed_strategy.deepspeed_config.scheduler import OneCycle, Schedule, read_scheduler
from speed_strategy.deepspeed_config.section import Section, Source
from speed_strategy.recipe.config.builtin import CHATML, MAX_NEW_TOKENS, NO_TEMPLATE
from speed_strategy.recipe.config.lora import checked_options
from speed_strategy.recipe.config.techniques import SECTIONS, Sections, check_sections, metrics_of
from speed_strategy.recipe.errors import RecipeError, at_least, one_of, positive, require

OBJECT_SECTIONS = ("module", "datamodule", "logger")
# Each holds a path or a list of them.
FILES_KEYS = ("data.path", "data.validation_path")
_FOLDER_KEYS = ("data.cache_dir", "output_dir", *(f"{key}.folder" for key in OBJECT_SECTIONS))
PATH_KEYS = (*FILES_KEYS, *_FOLDER_KEYS, "data.chat_template", "resume", "speed.config")
NAME_OR_FOLDER_KEYS = ("model.pretrained", "data.tokenizer")
OPTIMIZERS = ("adamw", "adam", "adamw_8bit", "lion", "lamb", "sgd", "adagrad")


@dataclass(kw_only=True)
class ModelSection:
    pretrained: str | None = None
    config: dict[str, Any] = field(default_factory=dict)
    lora: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.lora:
            if self.pretrained is None:
                raise RecipeError("model.lora adapts a trained model. Set model.pretrained, or add model.lora=null.")
            self.lora = checked_options(self.lora)

    def require_model(self) -> None:
        if self.pretrained is None and "model_type" not in self.config:
            near = [key for key in self.config if "type" in key]
            hint = f" Did you mean 'model.config.model_type' by 'model.config.{near[0]}'?" if near else ""
            raise RecipeError(
                "The recipe names no model. Set model.pretrained to a name or folder, "
                f"or model.config.model_type to an architecture such as llama.{hint}"
            )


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
                raise RecipeError(missing_key_message("data.path"))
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


def _walk_schema(section: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for each in fields(section):
        yield prefix + each.name, each.type
        if is_dataclass(each.type):
            yield from _walk_schema(each.type, f"{prefix}{each.name}.")


# Every key, by its dotted name.
KEY_TYPES = dict(_walk_schema(Recipe))


def is_section(key: str) -> bool:
    return is_dataclass(KEY_TYPES.get(key)) or KEY_TYPES.get(key) == dict[str, Any]


def unknown_keys(values: dict[str, Any], parents: tuple[str, ...] = ()) -> Iterator[tuple[str, ...]]:
    """Each as the names that lead to it."""
    for name, value in values.items():
        key = ".".join(names := (*parents, name))
        if key not in KEY_TYPES or "." in name:
            yield names
        elif is_dataclass(KEY_TYPES[key]) and isinstance(value, dict):
            yield from unknown_keys(value, names)


def unknown_key_message(names: tuple[str, ...]) -> str:
    key, name = ".".join(names), names[-1]
    prefix = key.removesuffix(name)
    if key == "extends":
        return "extends belongs in a recipe's file, not in an override."
    if key in KEY_TYPES:
        section, _, leaf = key.partition(".")
        return f"Unknown key {key!r}. In a file, write `{leaf}:` indented under `{section}:`."
    for known in KEY_TYPES:
        if known.rpartition(".")[2] == name:
            return f"Unknown key {key!r}. Did you mean {known!r}?"
    siblings = [known for known in KEY_TYPES if known.startswith(prefix) and "." not in known[len(prefix) :]]
    return unknown_name_message("key", key, siblings if prefix else [*siblings, "extends"])


def missing_key_message(key: str) -> str:
    return f"{key} has no value. Set it in the recipe, or add {key}=VALUE to the command."

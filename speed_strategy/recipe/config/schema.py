"""A recipe's keys, with their types, defaults and ranges. docs/reference/recipes.md describes each one."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field, fields, is_dataclass
from typing import Any

from speed_strategy.config import unknown_name_message
from speed_strategy.deepspeed_config import configure
from speed_strategy.recipe.config.builtin import MAX_NEW_TOKENS
from speed_strategy.recipe.config.data import FILES_KEYS, DataSection
from speed_strategy.recipe.config.model import ModelSection
from speed_strategy.recipe.config.objective import ObjectiveSection
from speed_strategy.recipe.config.optimizer import OptimizerSection, SchedulerSection
from speed_strategy.recipe.config.techniques import SECTIONS, Sections, check_sections, metrics_of, selection_metrics
from speed_strategy.recipe.config.trainer import TrainerSection
from speed_strategy.recipe.errors import RecipeError, at_least, one_of, require

OBJECT_SECTIONS = ("module", "datamodule", "logger")
_FOLDER_KEYS = ("data.cache_dir", "output_dir", *(f"{key}.folder" for key in OBJECT_SECTIONS))
PATH_KEYS = (*FILES_KEYS, *_FOLDER_KEYS, "data.chat_template", "resume", "speed.config")
_OF_LANGUAGE_MODELS = ("model", "data", "objective", "sample")
NAME_OR_FOLDER_KEYS = ("model.pretrained", "data.tokenizer", "objective.teacher")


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
    objective: ObjectiveSection = field(default_factory=ObjectiveSection)
    module: ObjectSection = field(default_factory=ObjectSection)
    datamodule: ObjectSection = field(default_factory=ObjectSection)
    logger: ObjectSection = field(default_factory=ObjectSection)
    speed: dict[str, Any] = field(default_factory=dict)
    select: dict[str, Any] = field(default_factory=dict)
    curriculum: dict[str, Any] = field(default_factory=dict)
    sequence_length_warmup: dict[str, Any] = field(default_factory=dict)
    token_budget: dict[str, Any] = field(default_factory=dict)
    token_dropping: dict[str, Any] = field(default_factory=dict)
    loss_pruning: dict[str, Any] = field(default_factory=dict)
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
        self._check_objective()

    def techniques(self) -> Sections:
        """The data-efficiency sections that aren't empty, and act on the sequences that `select` and packing leave."""
        return {name: section for name, section in self._sections().items() if name != "select"}

    def _sections(self) -> Sections:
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
        unused = [key for key in _OF_LANGUAGE_MODELS if (section := getattr(self, key)) != type(section)()]
        for key in (*unused, *self._sections()):
            raise RecipeError(
                f"The {key} section is for the built-in language model, and has no effect on module.class_path. "
                f"Remove it, or add {key}=null."
            )

    def _check_objective(self) -> None:
        name = self.objective.name
        if name == "dpo" and self.model.pretrained is None:
            raise RecipeError("objective.name=dpo compares with the model before training. Set model.pretrained.")
        for section in self.techniques():
            if name == "dpo" or (name == "distill" and section in ("token_dropping", "loss_pruning")):
                raise RecipeError(
                    f"The {section} section can't be used with objective.name={name}. Add {section}=null."
                )

    def _check_techniques(self) -> None:
        check_sections(self._sections())
        if self.token_dropping and self.trainer.strategy != "ddp" and self.speed.get("sequence_parallel", 1) > 1:
            raise RecipeError("token_dropping needs whole sequences. Remove it, or speed.sequence_parallel.")
        for section in self.techniques() if self.data.padding_free else ():
            raise RecipeError(f"The {section} section needs an example to each row. Remove data.padding_free.")
        metrics = metrics_of(self.techniques())
        if "seqlen" in metrics and self.data.packing:
            user = "token_budget" if self.token_budget else "The curriculum's seqlen"
            raise RecipeError(f"{user} needs sequences of different lengths. Add data.packing=false.")
        if self.loss_pruning.get("start") == "analysis" and self.model.pretrained is None:
            raise RecipeError("loss_pruning.start=analysis scores the data with model.pretrained. Remove it.")
        selects_by_loss = "loss" in selection_metrics(self.select)
        if selects_by_loss and self.objective.name == "dpo":
            raise RecipeError("A pair has no one loss for the select section to go by. Choose another metric.")
        if ("loss" in metrics or selects_by_loss) and self.model.pretrained is None:
            raise RecipeError(
                "The metric loss is that of the model before training, which needs model.pretrained. "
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
        # Every section could have one of these three, with a meaning of its own.
        if known.rpartition(".")[2] == name and not (prefix and name in ("name", "path", "config")):
            return f"Unknown key {key!r}. Did you mean {known!r}?"
    siblings = [known for known in KEY_TYPES if known.startswith(prefix) and "." not in known[len(prefix) :]]
    return unknown_name_message("key", key, siblings if prefix else [*siblings, "extends"])


def missing_key_message(key: str) -> str:
    return f"{key} has no value. Set it in the recipe, or add {key}=VALUE to the command."

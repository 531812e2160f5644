"""The recipe's data-efficiency sections. Each holds the keywords of a class that both trainers have."""

import inspect
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from speed_strategy.config import unknown_name_message
from speed_strategy.data.curriculum import CurriculumOptions
from speed_strategy.data.length_warmup import LengthWarmupOptions
from speed_strategy.data.select import SelectOptions
from speed_strategy.data.token_budget import TokenBudgetOptions
from speed_strategy.data.token_dropping import TokenDroppingOptions
from speed_strategy.recipe.config.pruning import SequencePruning
from speed_strategy.recipe.errors import RecipeError, one_of

METRICS = ("seqlen", "vocab_rarity", "loss")
# Only whole documents have these.
_DUPLICATES = ("exact_duplicate", "near_duplicate", "validation_overlap")
SECTIONS: dict[str, type] = {
    "select": SelectOptions,
    "curriculum": CurriculumOptions,
    "sequence_length_warmup": LengthWarmupOptions,
    "token_budget": TokenBudgetOptions,
    "token_dropping": TokenDroppingOptions,
    "loss_pruning": SequencePruning,
}
# The run decides these.
_NOT_KEYS = ("analysis", "seed", "metric", "keys", "pad_to_multiple_of")

Sections = Mapping[str, Mapping[str, Any]]


def check_sections(sections: Sections) -> None:
    """Refuse what is wrong with the sections whatever the data and the model are."""
    for name, section in sections.items():
        keywords = inspect.signature(SECTIONS[name]).parameters
        keys = {key: param for key, param in keywords.items() if key not in _NOT_KEYS}
        for key in section:
            one_of("key", f"{name}.{key}", [f"{name}.{known}" for known in keys])
        for key, param in keys.items():
            if param.default is param.empty and key not in section:
                raise RecipeError(f"{name}.{key} has no value. Set it, or turn the section off with {name}=null.")
        with in_section(name):
            options = build_options(name, section, Path(), 0)
            if isinstance(options, LengthWarmupOptions):
                _check_lengths(options)
    if "loss_pruning" in sections and sections.get("sequence_length_warmup", {}).get("mode") == "reshape":
        raise RecipeError("loss_pruning needs a row for each sequence. Set sequence_length_warmup.mode=truncate.")
    for metric in metrics_of(sections):
        if metric not in METRICS:
            raise RecipeError(f"In the curriculum section: {unknown_name_message('metric', metric, METRICS)}")
    for metric in selection_metrics(sections.get("select", {})):
        if metric not in (known := METRICS + _DUPLICATES):
            raise RecipeError(f"In the select section: {unknown_name_message('metric', metric, known)}")


def _check_lengths(options: LengthWarmupOptions) -> None:
    for step in (1, *(last + 1 for last in options.schedule.until or ())):
        if options.length(step) < 2:
            raise ValueError(f"The length at step {step} is 1, which leaves no token to predict. Give at least 2.")


def metrics_of(sections: Sections) -> list[str]:
    """What the analysis has to measure."""
    curriculum = sections.get("curriculum", {})
    names = [name for key in ("by_percentile", "by_value") for name in curriculum.get(key) or ()]
    if sections.get("loss_pruning", {}).get("start") == "analysis":
        names.append("loss")
    return list(dict.fromkeys([*names, "seqlen"] if "token_budget" in sections else names))


def selection_metrics(section: Mapping[str, Any]) -> list[str]:
    return SelectOptions(Path(), **section).metrics if section else []


def build_options(name: str, section: Mapping[str, Any], analysis: Path, seed: int) -> Any:
    takes = inspect.signature(SECTIONS[name]).parameters
    decided = {key: value for key, value in (("analysis", analysis), ("seed", seed)) if key in takes}
    return SECTIONS[name](**section, **decided)


@contextmanager
def in_section(name: str) -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError) as error:
        raise RecipeError(f"In the {name} section: {error}") from error

"""The recipe's `algorithms` list, as Composer's objects."""

import inspect
from collections.abc import Sequence
from typing import Any

from composer import algorithms as shipped
from composer.core import Algorithm

from speed_strategy.composer import TokenDropping
from speed_strategy.config import unknown_name_message
from speed_strategy.recipe.config.schema import Recipe
from speed_strategy.recipe.config.techniques import SECTIONS
from speed_strategy.recipe.data.loader import TrainingData
from speed_strategy.recipe.errors import RecipeError, blame, one_of

_USABLE = ("EMA", "GradientClipping", "LowPrecisionGroupNorm", "LowPrecisionLayerNorm", "SAM", "SeqLengthWarmup", "SWA")
_REFUSED = {
    **dict.fromkeys(
        ("Alibi", "Factorize", "GatedLinearUnits", "NoOpModel"),
        "changes the architecture, so that the checkpoint would no longer be a transformers model",
    ),
    "GyroDropout": "needs a duration in epochs and a single rank",
    "LayerFreezing": "leaves an optimizer that Composer can neither save nor resume",
}
_OF_ANY_MODEL = tuple(
    name
    for name in shipped.__all__
    if issubclass(getattr(shipped, name), Algorithm) and name not in ("GyroDropout", "LayerFreezing")
)
_SECTIONS = {section.title().replace("_", ""): section for section in SECTIONS}


def build_algorithms(recipe: Recipe) -> list[Algorithm]:
    entries = [(entry, None) if isinstance(entry, str) else next(iter(entry.items())) for entry in recipe.algorithms]
    names = [str(name) for name, _ in entries]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise RecipeError(f"algorithms has {repeated[0]} more than once. Keep one.")
    if "SeqLengthWarmup" in names and not has_one_shape(recipe):
        raise RecipeError(
            "Composer's SeqLengthWarmup needs full-length, packed sequences. Remove it from algorithms, and use the "
            "sequence_length_warmup section."
        )
    if "SeqLengthWarmup" in names and recipe.loss_pruning:
        raise RecipeError(
            "loss_pruning would record the losses of SeqLengthWarmup's trial batch. Remove that from algorithms, and "
            "use the sequence_length_warmup section."
        )
    usable = _OF_ANY_MODEL if recipe.module.class_path else _USABLE
    algorithms = [_build(str(name), options or {}, usable) for name, options in entries]
    if recipe.token_dropping:
        algorithms.append(TokenDropping(**recipe.token_dropping, seed=recipe.seed))
    if recipe.trainer.gradient_clip_val and "GradientClipping" not in names:
        algorithms.append(shipped.GradientClipping("norm", recipe.trainer.gradient_clip_val))
    return algorithms


def has_one_shape(recipe: Recipe) -> bool:
    return recipe.data.packing and not recipe.sequence_length_warmup and recipe.objective.name != "dpo"


def check_length_warmup(algorithms: Sequence[Algorithm], data: TrainingData) -> None:
    for warmup in (each for each in algorithms if isinstance(each, shipped.SeqLengthWarmup)):
        if data.layout.by_length:
            raise RecipeError(
                f"Composer's SeqLengthWarmup needs packed sequences, but {data.layout.by_length}. Remove it from "
                "algorithms, and use the sequence_length_warmup section."
            )
        if data.is_chats and (not warmup.truncate or warmup.preserve_end_of_sequence):
            raise RecipeError(
                "With truncate=false or preserve_end_of_sequence=true, SeqLengthWarmup would part answers from their "
                "prompts. Remove that option."
            )


def _build(name: str, options: dict[str, Any], usable: tuple[str, ...]) -> Algorithm:
    if name not in usable:
        raise RecipeError(_refusal(name, usable))
    kind = getattr(shipped, name)
    for key in options:
        one_of(f"option of {name}", str(key), inspect.signature(kind).parameters)
    if options.get("schedule_swa_lr"):
        raise RecipeError("SWA's schedule_swa_lr would have no effect: the scheduler section sets the learning rate.")
    if name == "GradientClipping":
        one_of("clipping_type", str(options.get("clipping_type", "norm")), ("adaptive", "norm", "value"))
    with blame(f"Cannot make {name} from its entry in algorithms", "Correct its options."):
        return kind(**options)


def _refusal(name: str, usable: tuple[str, ...]) -> str:
    if name == "Speed":
        return "Remove Speed from algorithms: trainer.strategy adds it, with the options of the speed section."
    if name in _SECTIONS:
        return f"Remove {name} from algorithms, and give its options in the {_SECTIONS[name]} section."
    if name not in shipped.__all__:
        return unknown_name_message("algorithm", name, usable)
    reason = _REFUSED.get(name, "is made for images or class labels, and a recipe trains a language model")
    return f"{name} {reason}. Remove it from algorithms, or use it with Speed in a script of your own."

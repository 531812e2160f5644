"""The keys of model.lora."""

from typing import Any

from speed_strategy.recipe.ranges import one_of, positive, require

# The names are peft's.
LORA_DEFAULTS: dict[str, Any] = {
    "r": 16,
    "lora_alpha": 32,
    "lora_dropout": 0.0,
    "target_modules": "all-linear",
    "use_rslora": False,
}


def checked_options(options: dict[str, Any]) -> dict[str, Any]:
    for key in options:
        one_of("key of model.lora", key, tuple(LORA_DEFAULTS))
    # A checkpoint's adapters must not depend on what a later version's defaults are.
    options = LORA_DEFAULTS | options
    rank, alpha, dropout, targets, rslora = options.values()
    require("model.lora.r", rank, type(rank) is int and rank >= 1, "a whole number from 1")
    require("model.lora.lora_alpha", alpha, type(alpha) in (int, float), "a number")
    positive("model.lora.lora_alpha", alpha)
    valid = type(dropout) in (int, float) and 0 <= dropout < 1
    require("model.lora.lora_dropout", dropout, valid, "at least 0 and below 1")
    names = isinstance(targets, list) and bool(targets) and all(isinstance(name, str) for name in targets)
    require("model.lora.target_modules", targets, names or targets == "all-linear", "all-linear or a list of names")
    require("model.lora.use_rslora", rslora, isinstance(rslora, bool), "true or false")
    return options

"""The keys of model.lora, which are those of peft's LoraConfig. A key that isn't listed here never reaches peft."""

from collections.abc import Callable
from typing import Any

from speed_strategy.recipe.errors import RecipeError, one_of, require

ALL_LINEAR = "all-linear"
# The name of the one adapter that a run adds.
ADAPTER = "default"
# In a checkpoint: model.lora with every layer, parameter and token spelt out.
LORA_KEY = "lora"
LORA_DEFAULTS: dict[str, Any] = {
    "r": 16,
    "lora_alpha": 32,
    "lora_dropout": 0.0,
    "target_modules": ALL_LINEAR,
    "use_rslora": False,
}

_Test = Callable[[Any], bool]


def _list_of(test: _Test) -> _Test:
    return lambda value: isinstance(value, list) and all(map(test, value))


def _by_name(test: _Test) -> _Test:
    return lambda value: isinstance(value, dict) and all(map(_is_name, value)) and all(map(test, value.values()))


def _either(first: _Test, second: _Test) -> _Test:
    return lambda value: first(value) or second(value)


def _is_name(value: Any) -> bool:
    return isinstance(value, str) and bool(value)


def _is_pattern(value: Any) -> bool:
    """peft matches it against full names, so a bare `q_proj` would find nothing."""
    return _is_name(value) and not value.isidentifier()


def _is_index(value: Any) -> bool:
    return type(value) is int and value >= 0


def _is_rank(value: Any) -> bool:
    return _is_index(value) and value >= 1


def _is_alpha(value: Any) -> bool:
    return type(value) in (int, float) and 0 < value < float("inf")


def _are_tokens(value: Any) -> bool:
    return _list_of(_is_index)(value) and len(set(value)) == len(value)


_NAMES = _list_of(_is_name)
_FLAG = (lambda value: isinstance(value, bool), "true or false")
_LAYERS = "a list of names, or a regular expression for full names"
_PASSED: dict[str, tuple[_Test, str]] = {
    "r": (_is_rank, "a whole number from 1"),
    "lora_alpha": (_is_alpha, "a number above 0"),
    "lora_dropout": (lambda value: type(value) in (int, float) and 0 <= value < 1, "at least 0 and below 1"),
    "target_modules": (_either(_NAMES, _is_pattern), f"{ALL_LINEAR} or {_LAYERS}"),
    "exclude_modules": (_either(_NAMES, _is_pattern), _LAYERS),
    "target_parameters": (_NAMES, "a list of names"),
    "modules_to_save": (_NAMES, "a list of names"),
    "layers_to_transform": (_either(_is_index, _list_of(_is_index)), "a block's number, or a list of them"),
    "layers_pattern": (_either(_is_name, _NAMES), "a name, or a list of them"),
    "rank_pattern": (_by_name(_is_rank), "names with their ranks, as in {q_proj: 8}"),
    "alpha_pattern": (_by_name(_is_alpha), "names with their alphas, as in {q_proj: 16}"),
    "trainable_token_indices": (
        _either(_are_tokens, _by_name(lambda value: _are_tokens(value) and bool(value))),
        "a list of different token ids, or names of layers with such a list each",
    ),
    "bias": (lambda value: value in ("none", "all", "lora_only"), "none, all or lora_only"),
    "init_lora_weights": (
        lambda value: isinstance(value, bool) or value in ("gaussian", "orthogonal", "nora"),
        "true, false, gaussian, orthogonal or nora (peft's others change the base's weights, freeze some of their own, "
        "or need data)",
    ),
    **dict.fromkeys(("use_rslora", "use_dora", "lora_bias", "ensure_weight_tying"), _FLAG),
}
_REFUSED = {
    "it has peft import other code": ("megatron_config", "megatron_core", "auto_mapping"),
    "it changes the base, which an export loads again": ("loftq_config", "kasa_config", "layer_replication"),
    "it needs a pass over data before training": ("eva_config", "corda_config", "astra_config", "lora_ga_config"),
    "such adapters can't be merged into the weights": ("alora_invocation_tokens", "arrow_config"),
    "it needs a training loop of its own": ("monteclora_config", "velora_config"),
    "it is for quantised or tensor-parallel bases": ("use_qalora", "qalora_group_size", "use_bdlora"),
    "the recipe sets it": ("fan_in_fan_out", "task_type", "peft_type", "inference_mode", "base_model_name_or_path"),
}


def checked_options(options: dict[str, Any]) -> dict[str, Any]:
    # A checkpoint's adapters must not depend on what a later version's defaults are.
    options = LORA_DEFAULTS | options
    for key, value in list(options.items()):
        for reason in (reason for reason, keys in _REFUSED.items() if key in keys):
            raise RecipeError(f"model.lora.{key} can't be used in a recipe, since {reason}. Remove it.")
        one_of("key of model.lora", key, _PASSED)
        if value is None and key not in LORA_DEFAULTS:
            del options[key]
        else:
            test, expected = _PASSED[key]
            require(f"model.lora.{key}", value, test(value), expected)
    return options


def stored_options(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """What a run gave peft, if it had adapters. A checkpoint without `LORA_KEY` gave it model.lora unchanged."""
    asked = checkpoint["recipe"].get("model", {}).get("lora")
    return checked_options(dict(checkpoint.get(LORA_KEY, asked))) if asked else {}

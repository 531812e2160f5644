"""Every private name of transformers that this package uses. tests/test_transformers_names.py checks each one.

The engine calls some of these on any model, so transformers is imported only by those that need it.
"""

import sys
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torch import nn


def attention_implementation(module: nn.Module) -> Any:
    """Such as "sdpa". None if the module has no transformers configuration."""
    return configured_attention(getattr(module, "config", None))


def configured_attention(config: Any) -> Any:
    return getattr(config, "_attn_implementation", None)


def set_attention(config: Any, name: str | None) -> None:
    """Also for the parts of a multimodal model. It checks and loads nothing."""
    config._attn_implementation = name


def only_flash_kernels(model: nn.Module) -> Collection[str] | None:
    """Those that can compute the model's attention, if not all can, as when it has sinks."""
    return getattr(model, "_compatible_flash_implementations", None)


def own_loss_function(function: Any) -> dict[str, Any]:
    """The attribute that makes this a model's `loss_function`."""
    return {"_loss_function": function}


@contextmanager
def leaving_no_recorders(model: nn.Module) -> Iterator[None]:
    """A pass that asks for hidden states hooks the layers for good, which stops their fusion and their pickling."""
    hooks = {module: {*module._forward_hooks} for module in model.modules()}
    unhooked = [module for module in hooks if "_output_capturing_hooks_installed" not in vars(module)]
    try:
        yield
    finally:
        for module, earlier in hooks.items():
            for key in module._forward_hooks.keys() - earlier:
                del module._forward_hooks[key]
        for module in unhooked:
            vars(module).pop("_output_capturing_hooks_installed", None)


def recorded_router_logits() -> list[Any]:
    """Those that the forward pass under way has recorded so far, if it was asked for them."""
    capturing = sys.modules.get("transformers.utils.output_capturing")
    recorded = None if capturing is None else capturing._active_collector.get()
    return (recorded or {}).get("router_logits", [])


def experts_implementation(config: Any) -> Any:
    return getattr(config, "_experts_implementation", None)


def set_experts_implementation(config: Any, name: str) -> None:
    config._experts_implementation = name


def initializes_itself(module: nn.Module) -> bool:
    """Whether it is a transformers model, whose `initialize_weights` covers all its layers."""
    return hasattr(module, "initialize_weights") and hasattr(module, "_init_weights")


def mark_initialized(weight: nn.Parameter) -> None:
    vars(weight)["_is_hf_initialized"] = True


def mark_uninitialized(model: nn.Module) -> None:
    """`initialize_weights` skips what it has marked as done, even if that was on the meta device."""
    for member in (*model.modules(), *model.parameters(), *model.buffers()):
        vars(member).pop("_is_hf_initialized", None)


def weight_conversions(model: nn.Module) -> list[Any] | None:
    """The renamings and fusions that loading applied, which saving reverses. None if the model wasn't loaded."""
    return getattr(model, "_weight_conversions", None)


def set_weight_conversions(model: Any, conversions: list[Any] | None) -> None:
    model._weight_conversions = conversions


def optional_weights(module: nn.Module) -> Collection[str]:
    """Patterns for the weights that a model's files may lack."""
    return getattr(module, "_keys_to_ignore_on_load_missing", None) or ()


def unsaved_weights(model: Any) -> Collection[str]:
    """The names of the weights that `save_pretrained` leaves out."""
    return model._keys_to_ignore_on_save or ()


def weights_kept_in_fp32(model: Any, dtype: Any) -> Collection[str]:
    """Patterns for the weights that stay in fp32 when the model is loaded in `dtype`."""
    return model._get_dtype_plan(dtype)


def keep_as_saved(generation_config: Any) -> None:
    """Or a reader may derive the settings again from config.json."""
    generation_config._from_model_config = False


def decode_special_floats(config: dict[str, Any]) -> dict[str, Any]:
    """config.json stores an infinity or a NaN in a wrapper."""
    from transformers import PreTrainedConfig

    return PreTrainedConfig._decode_special_floats(config)


def find_model_file(name: str, file: str) -> Path | None:
    """A file of a folder or of a model on the Hub. None if it is missing or out of reach."""
    from transformers.utils import cached_file

    path = cached_file(
        name, file, _raise_exceptions_for_missing_entries=False, _raise_exceptions_for_connection_errors=False
    )
    return None if path is None else Path(path)

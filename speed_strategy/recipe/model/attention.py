"""`model.attn_implementation`. transformers is never asked to build a model with FlashAttention.

It would fetch a kernel from the Hub in place of a missing package, and the model couldn't run on the CPU, as it does in
the probe, the memory estimate and the sample. So the model has its default, and switches for each pass that can use it.
"""

import copy
import importlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.utils import is_flash_attn_2_available, is_flash_attn_3_available, is_kernels_available

from speed_strategy._transformers_compat import configured_attention, only_flash_kernels, set_attention
from speed_strategy.overrides import overriding
from speed_strategy.recipe.config.model import FLASH
from speed_strategy.recipe.config.schema import Recipe
from speed_strategy.recipe.errors import RecipeError, blame

_REMEDY = "Remove model.attn_implementation."
# Whether it is installed, its module, and its package.
_PACKAGES = {
    "flash_attention_2": (is_flash_attn_2_available, "flash_attn", "flash-attn"),
    "flash_attention_3": (is_flash_attn_3_available, "flash_attn_interface", "flash-attn-3"),
}


def choose_attention(recipe: Recipe, config: PreTrainedConfig) -> None:
    """This asks nothing of the machine, since an estimate may be for another."""
    if (name := recipe.model.attn_implementation) is None:
        return
    trainer, text = recipe.trainer, config.get_text_config()
    dropouts = [key for key in ("attention_dropout", "attn_pdrop") if getattr(text, key, 0)]
    if name in FLASH and trainer.accelerator == "cpu":
        raise _refusal(name, "needs a GPU, but trainer.accelerator is cpu")
    if name in FLASH and trainer.precision == "32-true":
        raise _refusal(name, "computes in 16 bits, but trainer.precision is 32-true")
    if name in FLASH and recipe.token_dropping:
        raise _refusal(name, "takes no mask, which token_dropping needs")
    if name == "flash_attention_3" and dropouts:
        raise _refusal(name, f"has no dropout, but model.config.{dropouts[0]} is {getattr(text, dropouts[0])}")
    set_attention(config, name)


def without_flash(config: PreTrainedConfig) -> PreTrainedConfig:
    if configured_attention(config) in FLASH:
        set_attention(config := copy.deepcopy(config), None)
    return config


@contextmanager
def without_hub_kernels() -> Iterator[None]:
    """Some families try to fetch a kernel unasked, GPT-Neo on import and RWKV when it is built, and do without it."""

    def refuse(name: str, *args: Any, **kwargs: Any) -> None:
        raise ImportError(f"A recipe runs no code from the Hub, such as {name}.")

    names = ("kernels", "transformers.integrations.hub_kernels") if is_kernels_available() else ()
    with ExitStack() as stack:
        for module in [*map(importlib.import_module, names)]:
            stack.enter_context(overriding(module, get_kernel=refuse))
        yield


def require_flash(name: str, model: PreTrainedModel) -> None:
    """Refuse a FlashAttention that this model, which may be on the meta device, or this machine can't run."""
    parts = [*_text_parts(model)]
    if not all(part.is_backend_compatible() and name in (only_flash_kernels(part) or [name]) for part in parts):
        raise _refusal(name, f"can't compute the attention of a {model.config.model_type}")
    if not torch.cuda.is_available() or torch.cuda.get_device_capability() < (8, 0):
        raise _refusal(name, "needs a GPU (Ampere or later), and torch finds none")
    is_installed, module, package = _PACKAGES[name]
    if not is_installed():
        raise _refusal(name, f"needs the package {package}, which isn't installed")
    with blame(f"model.attn_implementation={name} cannot run", _REMEDY):
        importlib.import_module(module)
        for part in parts:
            part.get_correct_attn_implementation(name, is_init_check=True)


def use_flash_where_it_runs(name: str, model: PreTrainedModel) -> None:
    switch = partial(_switch, name, configured_attention(model.config.get_text_config()))
    for part in _text_parts(model):
        part.register_forward_pre_hook(switch, with_kwargs=True)


def _switch(flash: str, default: str, model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """The choice stays after the pass, for the blocks that backward recomputes."""
    on_gpu = any(isinstance(value, Tensor) and value.is_cuda for value in (*args, *kwargs.values()))
    name = flash if on_gpu and (torch.is_autocast_enabled("cuda") or model.dtype.itemsize == 2) else default
    if configured_attention(model.config) != name:
        set_attention(model.config, name)


def _text_parts(model: PreTrainedModel) -> Iterator[PreTrainedModel]:
    configs = (model.config, model.config.get_text_config())
    parts = (module for module in model.modules() if isinstance(module, PreTrainedModel))
    return (part for part in parts if any(part.config is config for config in configs))


def _refusal(name: str, reason: str) -> RecipeError:
    return RecipeError(f"model.attn_implementation={name} {reason}. {_REMEDY}")

"""Chooses the weights to quantise, and quantises each as it arrives, so that the full model is never in memory."""

import os
import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.pytorch_utils import Conv1D

from speed_strategy._transformers_compat import mark_initialized, weights_kept_in_fp32
from speed_strategy.hosts.environment import setting
from speed_strategy.recipe.errors import RecipeError
from speed_strategy.recipe.model.causal_lm import from_config
from speed_strategy.recipe.model.quantization.layers import quantize
from speed_strategy.recipe.model.quantization.packing import require_bitsandbytes
from speed_strategy.recipe.model.structure import (
    acts_as_its_kind,
    is_among,
    is_reached_in_a_loop,
    is_read_directly,
    stacked_experts,
)

_ONE_AT_A_TIME = "HF_DEACTIVATE_ASYNC_LOAD"


def one_at_a_time() -> AbstractContextManager[Any]:
    """transformers' threads would convert weights to fp32 faster than they are quantised or moved to files."""
    return setting(**{_ONE_AT_A_TIME: os.environ.get(_ONE_AT_A_TIME, "1")})


@dataclass(frozen=True)
class Quantization:
    """A format, and the names of the weights that get it. The default leaves a model as it is."""

    format: str = ""
    names: Collection[str] = ()

    def apply(self, model: PreTrainedModel) -> PreTrainedModel:
        """To a model on the meta device, before it gets adapters."""
        for name in self.names:
            owner, _, own = name.rpartition(".")
            quantize(model.get_submodule(owner), own, model.get_parameter(name), self.format)
        return model

    @contextmanager
    def loading(self) -> Iterator[None]:
        """Quantises the model that `from_pretrained` loads in the block."""
        if not self.names:
            yield
            return
        models: list[nn.Module] = []
        places: dict[tuple[nn.Module, str], str] = {}
        left = set(self.names)

        def note(parent: nn.Module, name: str, child: nn.Module | None) -> None:
            # The outermost model is the last to be given a child.
            if isinstance(parent, PreTrainedModel):
                models[:] = [parent]
                places.clear()

        def arrive(layer: nn.Module, name: str, weight: nn.Parameter) -> None:
            if weight.is_meta or not models or not left:
                return
            if not places:
                owners = models[0].named_modules()
                places.update({(m, own): f"{prefix}.{own}" for prefix, m in owners for own in m._parameters})
            if (full := places.get((layer, name))) in left and type(weight) is nn.Parameter and weight.itemsize > 1:
                left.remove(full)
                quantize(layer, name, weight, self.format)
                mark_initialized(weight)  # One that the files lack is reported later, and can't be written to.

        hooks = nn.modules.module
        with (
            hooks.register_module_module_registration_hook(note),
            hooks.register_module_parameter_registration_hook(arrive),
            one_at_a_time(),
        ):
            yield
        if left:
            raise RecipeError(
                f"The model's files are quantised already, so {min(left)} can't be quantised to {self.format}. "
                "Name the model that they were made from."
            )


def plan_quantization(format: str | None, config: PreTrainedConfig, lora: Mapping[str, Any]) -> Quantization:
    """The linear layers and experts that text passes through, except the head. `lora` are the adapters' options."""
    if format is None:
        return Quantization()
    require_bitsandbytes(f"Quantising to {format}")
    with torch.device("meta"):
        model = from_config(config)
    copied = (m for name, m in model.named_modules() if is_among(name, lora.get("modules_to_save") or ()))
    whole = (module for module in (model.get_output_embeddings(), *copied) if module is not None)
    spared = {param for module in whole for param in module.parameters()}
    holders = Counter(param for _, param in model.named_parameters(remove_duplicate=False))
    sensitive = weights_kept_in_fp32(model, torch.float16)

    def suits(name: str) -> bool:
        weight = model.get_parameter(name)
        is_own = weight.requires_grad and holders[weight] == 1 and weight not in spared
        return is_own and not any(re.search(pattern, name) for pattern in sensitive)

    linear = (
        f"{name}.weight"
        for name, layer in model.named_modules()
        if isinstance(layer, nn.Linear | Conv1D) and acts_as_its_kind(layer)
        if not (is_read_directly(model, name) or is_reached_in_a_loop(model, name))
        if not is_among(f"{name}.weight", lora.get("target_parameters") or ())
    )
    return Quantization(format, tuple(filter(suits, dict.fromkeys([*linear, *stacked_experts(model)]))))

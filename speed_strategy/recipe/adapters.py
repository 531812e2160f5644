"""LoRA, by peft. The model stays a transformers model, with some of its linear layers wrapped."""

import importlib.util
from collections.abc import Mapping
from typing import Any

from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from speed_strategy.recipe.errors import RecipeError, blame

ADAPTER = "default"


def add_adapters(model: PreTrainedModel, options: Mapping[str, Any]) -> dict[str, Any]:
    """Freeze all but the new adapters. Returns the layers that have one, by name."""
    if importlib.util.find_spec("peft") is None:
        raise RecipeError("model.lora needs peft. Install it with: pip install peft")
    import peft
    from peft.tuners import lora

    head = model.get_output_embeddings()
    tied = getattr(head, "weight", None) is model.get_input_embeddings().weight
    with blame("Cannot add the adapters of model.lora", "Set model.lora.target_modules to names of linear layers."):
        transposed = any(isinstance(module, Conv1D) for module in model.modules())
        config = peft.LoraConfig(**options, fan_in_fan_out=transposed, task_type="CAUSAL_LM")
        peft.inject_adapter_in_model(config, model, ADAPTER)
    layers = {name: module for name, module in model.named_modules() if isinstance(module, lora.LoraLayer)}
    for name, layer in layers.items():
        # An export could not merge these into the weights.
        if not isinstance(layer, lora.Linear) or (tied and layer.base_layer is head):
            raise RecipeError(
                f"model.lora.target_modules takes in {name}, which is no linear layer with a weight of its own. "
                "List only such layers, as in [q_proj, v_proj]."
            )
    targets = options["target_modules"]
    for target in targets if isinstance(targets, list) else ():
        # peft complains only if no name at all is found.
        if not any(f".{name}".endswith(f".{target}") for name in layers):
            raise RecipeError(f"model.lora.target_modules has {target!r}, but the model has no layer of that name.")
    return layers

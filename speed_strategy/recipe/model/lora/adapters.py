"""LoRA, by peft. The model stays a transformers model, with some of its layers wrapped.

Only a recipe with model.lora needs peft, so it is imported late.
"""

import copy
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from speed_strategy.recipe.config.lora import ADAPTER, LORA_KEY
from speed_strategy.recipe.errors import blame, require_package
from speed_strategy.recipe.model.quantization.layers import drop_placeholders
from speed_strategy.recipe.model.quantization.packing import import_bitsandbytes


@contextmanager
def asking_peft() -> Iterator[None]:
    """Its warnings are about choices that the recipe has made."""
    with blame("Cannot add the adapters of model.lora", "Correct its keys."), warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="peft")
        yield


def peft_config(options: Mapping[str, Any]) -> Any:
    """peft changes the lists and dicts that it is given."""
    import peft

    return peft.LoraConfig(**copy.deepcopy(dict(options)), task_type="CAUSAL_LM")


def add_adapters(model: PreTrainedModel, options: Mapping[str, Any]) -> None:
    """Freeze all but what `options` train. What was frozen stays so."""
    require_package("peft", "model.lora")
    import peft
    from peft.tuners import lora

    from speed_strategy.recipe.model.lora.packed import prepare_packed
    from speed_strategy.recipe.model.lora.token_rows import prepare_rows

    import_bitsandbytes()  # Or peft would.
    frozen = [param for param in model.parameters() if not param.requires_grad]
    if options.get("use_dora"):  # Its magnitudes start as the weights' norms.
        drop_placeholders(model)
    with asking_peft():
        # An adapter on a bare parameter has no input to drop, and peft refuses to give only the others a dropout.
        peft.inject_adapter_in_model(peft_config({**options, "lora_dropout": 0.0}), model, ADAPTER)
    for layer in model.modules():
        if isinstance(layer, lora.LoraLayer) and not isinstance(layer, lora.ParamWrapper) and options["lora_dropout"]:
            layer.lora_dropout[ADAPTER] = nn.Dropout(options["lora_dropout"])
    for param in frozen:
        param.requires_grad_(False)
    if copies := getattr(model.get_output_embeddings(), "modules_to_save", None):
        # peft's copy of a tied head has these the wrong way round, and the fused loss finds a head by them.
        copies[ADAPTER].out_features, copies[ADAPTER].in_features = copies[ADAPTER].weight.shape
    prepare_rows(model)
    prepare_packed(model)
    vars(model)[LORA_KEY] = dict(options)

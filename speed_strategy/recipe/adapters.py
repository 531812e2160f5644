"""LoRA, by peft. The model stays a transformers model, with some of its layers wrapped."""

import copy
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from speed_strategy.recipe.errors import blame
from speed_strategy.recipe.lora_options import LORA_KEY
from speed_strategy.recipe.packages import require_package

ADAPTER = "default"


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

    from speed_strategy.recipe.token_rows import prepare_rows

    frozen = [param for param in model.parameters() if not param.requires_grad]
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
    vars(model)[LORA_KEY] = dict(options)


def adapter_entries(model: PreTrainedModel) -> dict[str, Any]:
    """For a checkpoint."""
    return {LORA_KEY: vars(model)[LORA_KEY]} if LORA_KEY in vars(model) else {}

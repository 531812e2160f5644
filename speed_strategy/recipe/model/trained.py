"""A trained model to generate with or to evaluate: that of a run's checkpoint, or of a folder or a name on the Hub."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedConfig, PreTrainedModel

from speed_strategy.recipe.config.lora import stored_options
from speed_strategy.recipe.config.model import ModelSection
from speed_strategy.recipe.data.chat.template import Template
from speed_strategy.recipe.data.fingerprint import DATA_KEY, DataRecord
from speed_strategy.recipe.data.tokenizer import Tokenizer, choose_tokenizer
from speed_strategy.recipe.errors import RecipeError, blame, require_package
from speed_strategy.recipe.model.causal_lm import build_model, from_config
from speed_strategy.recipe.model.configuration import read_pretrained_config, stored_config, vetted
from speed_strategy.recipe.model.lora.adapters import add_adapters
from speed_strategy.recipe.model.lora.merge import QUANTIZATION_FILE, plain_weights
from speed_strategy.recipe.model.probe import compute_buffers
from speed_strategy.recipe.model.quantization.layers import drop_placeholders, quantized_layers
from speed_strategy.recipe.model.quantization.loading import Quantization, plan_quantization
from speed_strategy.recipe.model.quantization.packing import import_bitsandbytes
from speed_strategy.recipe.model.run_weights import run_weights, stored_quantization
from speed_strategy.zero import give_values

_UNBUILT = "Cannot build the checkpoint's model", "Use the version of transformers in the run's versions.yaml."


@dataclass(frozen=True, kw_only=True)
class TrainedModel:
    """
    Attributes:
        load: Reads the weights, into a dtype and onto a device. It merges adapters, since those aren't fused, unless
            the weights are quantised: that would round most of an update away.
        template: The chat template that it answers after, if any.
        settings: The name or folder that has its generation_config.json, if any.
        recipe: That of its run, as plain values.
        data: What its run knew of its data.
    """

    config: PreTrainedConfig
    tokenizer: Tokenizer
    load: Callable[[torch.dtype, str], PreTrainedModel]
    template: Template | None
    settings: str | None
    recipe: dict[str, Any] = field(default_factory=dict)
    data: DataRecord | None = None


def of_checkpoint(checkpoint: dict[str, Any], quantization: str | None = None) -> TrainedModel:
    """`quantization` is a format or "none". By default it is the run's."""
    checkpoint = vetted(checkpoint)
    with blame(*_UNBUILT):
        recipe, config = checkpoint["recipe"], stored_config(checkpoint)
        base = recipe["model"]["pretrained"]
        tokenizer = choose_tokenizer(recipe["data"]["tokenizer"], base)

    def load(dtype: torch.dtype, device: str) -> PreTrainedModel:
        with blame(*_UNBUILT):
            wanted = stored_quantization(checkpoint)
            if quantization not in (None, wanted.format):
                wanted = plan_quantization(_format(quantization), config, stored_options(checkpoint))
            if wanted.names:
                return _quantized(checkpoint, wanted, dtype).to(device)
            with torch.device(device):
                model = from_config(config, dtype)
            model.load_state_dict(plain_weights(checkpoint))
        return model

    of_run = {"template": checkpoint.get("chat_template"), "recipe": recipe, "data": checkpoint.get(DATA_KEY)}
    return TrainedModel(config=config, tokenizer=tokenizer, load=load, settings=base, **of_run)


def _quantized(checkpoint: dict[str, Any], wanted: Quantization, dtype: torch.dtype) -> PreTrainedModel:
    with torch.device("meta"):
        model = from_config(stored_config(checkpoint))
    compute_buffers(model)
    with torch.device("meta"):
        wanted.apply(model)
        if options := stored_options(checkpoint):
            add_adapters(model, options)
    drop_placeholders(model)
    give_values(model, None, initialises=False)
    _cast(model, dtype).load_state_dict(run_weights(checkpoint, wanted))
    return model


def of_pretrained(name: str, quantization: str | None = None) -> TrainedModel:
    """A folder may also hold a LoRA adapter, with the name of its base and the format that it was trained on."""
    adapter = _adapter_config(Path(name))
    base = adapter["base_model_name_or_path"] if adapter else name
    section = ModelSection(pretrained=base, quantization=_format(quantization or adapter.get("quantization")))
    config = read_pretrained_config(section)
    assert config is not None
    has_tokenizer = not adapter or Path(name, "tokenizer_config.json").is_file()
    source = name if has_tokenizer else section.pretrained
    tokenizer = choose_tokenizer(None, source)

    def load(dtype: torch.dtype, device: str) -> PreTrainedModel:
        wanted = plan_quantization(section.quantization, config, adapter)
        with wanted.loading():
            model = build_model(section, config, torch.float32 if adapter else dtype)
        if adapter:
            _cast(model := _with_adapter(model, name, merges=not wanted.names), dtype)
        drop_placeholders(model)
        return model.to(device)

    return TrainedModel(
        config=config, tokenizer=tokenizer, load=load, template=tokenizer.chat_template, settings=source
    )


def _format(quantization: str | None) -> str | None:
    return None if quantization == "none" else quantization


def _with_adapter(base: PreTrainedModel, folder: str, merges: bool) -> PreTrainedModel:
    import peft

    from speed_strategy.recipe.model.lora.packed import prepare_packed

    import_bitsandbytes()  # Or peft would.
    with blame(f"Cannot load the adapter in {folder}", "Give a folder that `speed export --adapter` wrote."):
        adapted = peft.PeftModel.from_pretrained(base, folder)
        if merges:
            return adapted.merge_and_unload()
    prepare_packed(base)
    return base


def _cast(model: PreTrainedModel, dtype: torch.dtype) -> PreTrainedModel:
    """Unlike `to`, this leaves buffers such as rotary frequencies in fp32."""
    for param in (param for param in model.parameters() if param.is_floating_point()):
        param.data = param.data.to(dtype)
    for layer in quantized_layers(model):
        layer.weight_dtype = dtype
    return model


def _adapter_config(folder: Path) -> dict[str, Any]:
    if not (path := folder / "adapter_config.json").is_file():
        return {}
    require_package("peft", f"The adapter in {folder}")
    with blame(f"Cannot read {path}", "Give a folder that `speed export --adapter` wrote."):
        config = json.loads(path.read_bytes())
        # With megatron_config, peft imports a module that the file names.
        if config["peft_type"] != "LORA" or config.get("megatron_config") or not config["base_model_name_or_path"]:
            raise RecipeError(f"{path} is not of a plain LoRA adapter with a base. Merge it into its base with peft.")
        noted = folder / QUANTIZATION_FILE
        return config | {"quantization": json.loads(noted.read_bytes())["quantization"] if noted.is_file() else None}

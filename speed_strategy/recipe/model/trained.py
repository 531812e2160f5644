"""A trained model to generate with or to evaluate: that of a run's checkpoint, or of a folder or a name on the Hub."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedConfig, PreTrainedModel

from speed_strategy.recipe.config.model import ModelSection
from speed_strategy.recipe.data.chat.template import Template
from speed_strategy.recipe.data.fingerprint import DATA_KEY, DataRecord
from speed_strategy.recipe.data.tokenizer import Tokenizer, choose_tokenizer
from speed_strategy.recipe.errors import RecipeError, blame, require_package
from speed_strategy.recipe.model.causal_lm import build_model, from_config
from speed_strategy.recipe.model.configuration import read_pretrained_config, stored_config, vetted
from speed_strategy.recipe.model.lora.merge import plain_weights

_UNBUILT = "Cannot build the checkpoint's model", "Use the version of transformers in the run's versions.yaml."


@dataclass(frozen=True, kw_only=True)
class TrainedModel:
    """
    Attributes:
        load: Reads the weights, into a dtype and onto a device. It merges adapters, since those aren't fused.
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


def of_checkpoint(checkpoint: dict[str, Any]) -> TrainedModel:
    checkpoint = vetted(checkpoint)
    with blame(*_UNBUILT):
        recipe, config = checkpoint["recipe"], stored_config(checkpoint)
        base = recipe["model"]["pretrained"]
        tokenizer = choose_tokenizer(recipe["data"]["tokenizer"], base)

    def load(dtype: torch.dtype, device: str) -> PreTrainedModel:
        with blame(*_UNBUILT):
            with torch.device(device):
                model = from_config(config, dtype)
            model.load_state_dict(plain_weights(checkpoint))
        return model

    of_run = {"template": checkpoint.get("chat_template"), "recipe": recipe, "data": checkpoint.get(DATA_KEY)}
    return TrainedModel(config=config, tokenizer=tokenizer, load=load, settings=base, **of_run)


def of_pretrained(name: str) -> TrainedModel:
    """A folder may also hold a LoRA adapter, with the name of its base."""
    adapter = _adapter_config(Path(name))
    section = ModelSection(pretrained=adapter["base_model_name_or_path"] if adapter else name)
    config = read_pretrained_config(section)
    assert config is not None
    has_tokenizer = not adapter or Path(name, "tokenizer_config.json").is_file()
    source = name if has_tokenizer else section.pretrained
    tokenizer = choose_tokenizer(None, source)

    def load(dtype: torch.dtype, device: str) -> PreTrainedModel:
        if not adapter:
            return build_model(section, config, dtype).to(device)
        import peft

        with blame(f"Cannot load the adapter in {name}", "Give a folder that `speed export --adapter` wrote."):
            model = peft.PeftModel.from_pretrained(build_model(section, config), name).merge_and_unload()
        for param in model.parameters():
            param.data = param.data.to(dtype)
        return model.to(device)

    return TrainedModel(
        config=config, tokenizer=tokenizer, load=load, template=tokenizer.chat_template, settings=source
    )


def _adapter_config(folder: Path) -> dict[str, Any]:
    if not (path := folder / "adapter_config.json").is_file():
        return {}
    require_package("peft", f"The adapter in {folder}")
    with blame(f"Cannot read {path}", "Give a folder that `speed export --adapter` wrote."):
        config = json.loads(path.read_bytes())
        # With megatron_config, peft imports a module that the file names.
        if config["peft_type"] != "LORA" or config.get("megatron_config") or not config["base_model_name_or_path"]:
            raise RecipeError(f"{path} is not of a plain LoRA adapter with a base. Merge it into its base with peft.")
    return config

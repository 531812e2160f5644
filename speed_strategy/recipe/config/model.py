"""A recipe's `model` section."""

from dataclasses import dataclass, field
from typing import Any

from speed_strategy.config import misspelt_name
from speed_strategy.recipe.config.builtin import QUANTIZATIONS
from speed_strategy.recipe.config.lora import checked_options
from speed_strategy.recipe.errors import RecipeError, one_of

PORTABLE = ("sdpa", "eager")
FLASH = ("flash_attention_2", "flash_attention_3")


@dataclass(kw_only=True)
class ModelSection:
    pretrained: str | None = None
    config: dict[str, Any] = field(default_factory=dict)
    lora: dict[str, Any] = field(default_factory=dict)
    quantization: str | None = None
    attn_implementation: str | None = None

    def __post_init__(self) -> None:
        for key in (key for key in self.config if str(key).endswith("attn_implementation")):
            raise RecipeError(f"model.config.{key} is no part of the architecture. Use model.attn_implementation.")
        if self.attn_implementation == "flex_attention":
            raise RecipeError(
                "model.attn_implementation=flex_attention isn't supported, since it can't train on the CPU, nor in "
                "mixed precision on every version of torch. Use sdpa, which keeps packed examples apart too."
            )
        if self.attn_implementation is not None:
            one_of("model.attn_implementation", self.attn_implementation, (*PORTABLE, *FLASH))
        if self.quantization is not None:
            one_of("model.quantization", self.quantization, QUANTIZATIONS)
        if self.lora:
            if self.pretrained is None:
                raise RecipeError("model.lora adapts a trained model. Set model.pretrained, or add model.lora=null.")
            self.lora = checked_options(self.lora)

    def require_model(self) -> None:
        if self.pretrained is None and "model_type" not in self.config:
            near = [key for key in self.config if misspelt_name(str(key), ["model_type"])]
            hint = f" Did you mean 'model.config.model_type' by 'model.config.{near[0]}'?" if near else ""
            raise RecipeError(
                "The recipe names no model. Set model.pretrained to a name or folder, "
                f"or model.config.model_type to an architecture such as llama.{hint}"
            )

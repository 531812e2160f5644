"""A recipe's `model` section."""

from dataclasses import dataclass, field
from typing import Any

from speed_strategy.recipe.config.lora import checked_options
from speed_strategy.recipe.errors import RecipeError


@dataclass(kw_only=True)
class ModelSection:
    pretrained: str | None = None
    config: dict[str, Any] = field(default_factory=dict)
    lora: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.lora:
            if self.pretrained is None:
                raise RecipeError("model.lora adapts a trained model. Set model.pretrained, or add model.lora=null.")
            self.lora = checked_options(self.lora)

    def require_model(self) -> None:
        if self.pretrained is None and "model_type" not in self.config:
            near = [key for key in self.config if "type" in key]
            hint = f" Did you mean 'model.config.model_type' by 'model.config.{near[0]}'?" if near else ""
            raise RecipeError(
                "The recipe names no model. Set model.pretrained to a name or folder, "
                f"or model.config.model_type to an architecture such as llama.{hint}"
            )

"""The task of a recipe that names the user's own module: what is made before a fit, and what is said about it."""

from typing import Any

from lightning.fabric import seed_everything
from torch import nn

from speed_strategy.recipe.config.importing import instantiate
from speed_strategy.recipe.config.schema import Recipe
from speed_strategy.recipe.errors import RecipeError


class OwnModuleJob:
    data = None

    def __init__(self, recipe: Recipe, backend: Any) -> None:
        self._recipe = recipe
        seed_everything(recipe.seed, workers=True, verbose=False)
        self.task = instantiate("module", recipe.module)
        datamodule = None if recipe.datamodule.class_path is None else instantiate("datamodule", recipe.datamodule)
        backend.accept(self.task, datamodule)

    def describe(self, ranks: int) -> list[str]:
        count = sum(weight.numel() for weight in self.task.parameters() if not nn.parameter.is_lazy(weight))
        source = self._recipe.datamodule.class_path or self._recipe.module.class_path
        return [f"Model: {self._recipe.module.class_path}, {count:,} parameters", f"Data: {source}"]

    def results(self, validation: dict[str, float]) -> list[str]:
        return [f"{name}: {value:.6g}" for name, value in validation.items()]

    def sample(self) -> None:
        return None


def wrong_kind(key: str, found: object, wanted: str) -> RecipeError:
    kinds = {kind.__name__ for kind in type(found).__mro__}
    remedy = f"Name a {wanted}."
    if "ComposerModel" in kinds and key == "module":
        remedy = "Add backend=composer."
    elif "LightningModule" in kinds and key == "module":
        remedy = "Add backend=lightning, and derive it from lightning.pytorch's class, not pytorch_lightning's."
    return RecipeError(f"{key}.class_path gives a {type(found).__name__}, which is no {wanted}. {remedy}")


def no_data() -> RecipeError:
    return RecipeError(
        "There is no train_dataloader method. Give the module one, or set datamodule.class_path to a class that has."
    )

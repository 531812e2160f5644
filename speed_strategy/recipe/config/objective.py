"""A recipe's `objective` section."""

from dataclasses import dataclass

from speed_strategy.recipe.errors import RecipeError, one_of, positive, require

_OWN_KEYS = {"next_token": (), "dpo": ("beta", "label_smoothing"), "distill": ("teacher", "temperature", "alpha")}


@dataclass(kw_only=True)
class ObjectiveSection:
    name: str = "next_token"
    beta: float = 0.1
    label_smoothing: float = 0.0
    teacher: str | None = None
    temperature: float = 1.0
    alpha: float = 0.5

    def __post_init__(self) -> None:
        one_of("objective.name", self.name, _OWN_KEYS)
        for owner, keys in _OWN_KEYS.items():
            for key in keys:
                if owner != self.name and getattr(self, key) != getattr(ObjectiveSection, key):
                    raise RecipeError(
                        f"objective.{key} is for objective.name={owner}, and has no effect on {self.name}. Remove it."
                    )
        positive("objective.beta", self.beta)
        positive("objective.temperature", self.temperature)
        smoothing = self.label_smoothing
        require("objective.label_smoothing", smoothing, 0 <= smoothing < 0.5, "at least 0 and below 0.5")
        require("objective.alpha", self.alpha, 0 < self.alpha <= 1, "above 0, up to 1")
        if self.name == "distill" and self.teacher is None:
            raise RecipeError("objective.name=distill needs a teacher. Set objective.teacher to a name or a folder.")

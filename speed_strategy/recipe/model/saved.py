"""What a run knows of the checkpoint that it resumes from, before the model is built."""

from dataclasses import dataclass
from typing import Any

from speed_strategy.recipe.data.fingerprint import DataRecord


@dataclass(frozen=True, kw_only=True)
class Saved:
    """It holds no tensor, since Windows can't replace a file that is mapped."""

    path: str
    step: int
    stopped: bool
    # None in a checkpoint that has no count of them.
    epochs: float | None
    best: dict[str, Any]
    objective: str
    optimizer: str
    shapes: dict[str, tuple[int, ...]]
    left_out: tuple[str, ...]
    data: DataRecord | None
    model_type: str | None
    # How many parameters its optimizers have.
    optimized: int
    # The recipe's model.lora, and what the run made of it for peft.
    lora_asked: dict[str, Any]
    lora_given: dict[str, Any]

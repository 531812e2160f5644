"""A recipe's `data` section."""

from dataclasses import dataclass, field
from typing import Any

from speed_strategy.recipe.config.builtin import CHATML, NO_TEMPLATE
from speed_strategy.recipe.errors import at_least, one_of, require

# Each holds a path or a list of them.
FILES_KEYS = ("data.path", "data.validation_path")


@dataclass(kw_only=True)
class DataSection:
    # Each is a path or a list of them, for which omegaconf has no type.
    path: Any = None
    validation_path: Any = None
    format: str = "auto"
    text_field: str = "text"
    messages_field: str = "messages"
    prompt_field: str = "prompt"
    response_field: str = "response"
    ignore_fields: list[str] = field(default_factory=list)
    chat_template: str | None = None
    cache_dir: str | None = None
    tokenizer: str | None = None
    sequence_length: int = 512
    packing: bool = True
    batch_size: int = 8
    validation_fraction: float = 0.05

    def __post_init__(self) -> None:
        one_of("data.format", self.format, ("auto", "text", "chat"))
        if self.chat_template is not None and self.chat_template.startswith("builtin:"):
            one_of("data.chat_template", self.chat_template, (CHATML, NO_TEMPLATE))
        at_least("data.sequence_length", self.sequence_length, 2)
        at_least("data.batch_size", self.batch_size, 1)
        fraction = self.validation_fraction
        require("data.validation_fraction", fraction, 0 < fraction < 1, "above 0 and below 1")

"""The version of what this package adds to Lightning's format. docs/reference/formats.md describes each part."""

from collections.abc import Mapping
from typing import Any

from speed_strategy.checkpoint.errors import CheckpointError

FORMAT = 1
# In a checkpoint: the names of the optimizers' parameters, the frozen weights that were left out, and what was
# lost with a dead rank.
# In a sharded folder's index: the item that holds all but the tensors.
KEY = "speed_strategy"


def require_known(record: Mapping[str, Any], path: object) -> None:
    if record["format"] > FORMAT:
        raise CheckpointError(
            f"{path} has format {record['format']}, and this version of speed-strategy reads up to format {FORMAT}. "
            "Upgrade speed-strategy."
        )


def notes_in(checkpoint: Mapping[str, Any], topic: str) -> Any:
    return checkpoint.get(KEY, {}).get(topic)


def with_notes(checkpoint: dict[str, Any], **notes: Any) -> dict[str, Any]:
    given = {topic: note for topic, note in notes.items() if note}
    return checkpoint | {KEY: {"format": FORMAT, **given}} if given else checkpoint

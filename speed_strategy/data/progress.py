"""How far a fit has come through its data. Checkpoints store it, so its fields can't change their meaning."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

FORMAT_VERSION = 1


@dataclass
class Progress:
    """What the finished optimizer steps have used. It is the same on every rank.

    Attributes:
        lap, offset: The `Cursor` after the last step.
        order: Which order that is a position in.
        epoch: How the trainer counted an epoch: its batches, the batches in a step, and its batches before any limit.
        chosen: The samples that the position is among, if those differ from pass to pass. It is stored only then.
        draws: Those of the user's sampler, which a reloaded loader or a second fit goes on with. It is never stored.
    """

    step: int = 0
    samples: int = 0
    tokens: int = 0
    lap: int = 0
    offset: int = 0
    order: str = ""
    epoch: list[int] = field(default_factory=list)
    chosen: dict[str, Any] = field(default_factory=dict)
    draws: Any = field(default=None, compare=False, repr=False)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "draws"}

    def state_dict(self) -> dict[str, Any]:
        stored = {name: value for name, value in self.__getstate__().items() if name != "chosen" or value}
        return {"format_version": FORMAT_VERSION, **stored}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if (version := state.get("format_version", 0)) > FORMAT_VERSION:
            raise ValueError(
                f"The checkpoint's position in the data has format version {version}, but this speed-strategy reads "
                f"only up to {FORMAT_VERSION}. Upgrade speed-strategy."
            )
        state = {"chosen": {}, **state}
        if missing := self.__getstate__().keys() - state.keys():
            raise ValueError(
                f"The checkpoint's position in the data lacks {', '.join(sorted(missing))}: another class of the same "
                "name wrote it, or it is damaged. Resume from another checkpoint, or load only the weights."
            )
        vars(self).update({name: state[name] for name in self.__getstate__()})

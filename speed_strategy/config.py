"""The options that every front end shares."""

import difflib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields
from typing import Any


def unknown_name_message(kind: str, name: str, valid: Iterable[str]) -> str:
    """Say that `name` is no valid `kind`, and which valid one is nearest."""
    names = sorted(valid)
    nearest = difflib.get_close_matches(name, names, n=1, cutoff=0.0)
    hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
    return f"Unknown {kind} {name!r}.{hint} Valid: {', '.join(names)}."


@dataclass(frozen=True, kw_only=True)
class SpeedConfig:
    """How the engine partitions and steps a model. docs/lightning.md describes each option."""

    stage: int = 2
    accumulate_locally: bool = True
    param_dtype: str = "auto"
    elementwise_optimizer: bool = False
    bucket_size: int = 2**21
    broadcast_buffers: bool = True
    max_skipped_steps: int = 50
    fuse: bool = True

    def __post_init__(self) -> None:
        for field in fields(self):
            value, expected = getattr(self, field.name), type(field.default)
            if type(value) is not expected:
                raise TypeError(f"{field.name} must be of type {expected.__name__}, but is {value!r}.")
        if self.stage not in (1, 2):
            raise ValueError(f"stage must be 1 or 2, but is {self.stage}.")
        if self.param_dtype not in _PARAM_DTYPES:
            raise ValueError(unknown_name_message("param_dtype", self.param_dtype, _PARAM_DTYPES))
        if self.stage == 1 and not self.accumulate_locally:
            raise ValueError("accumulate_locally=False needs stage=2, but stage=1, which keeps whole gradients.")
        for name in ("bucket_size", "max_skipped_steps"):
            if getattr(self, name) < 1:
                raise ValueError(f"{name} must be at least 1, but is {getattr(self, name)}.")

    @classmethod
    def from_options(cls, options: Mapping[str, Any], also_valid: Iterable[str] = ()) -> "SpeedConfig":
        """Validate keyword options. `also_valid` names the caller's own keywords, for suggestions."""
        names = [field.name for field in fields(cls)]
        for name in options:
            if name not in names:
                raise TypeError(unknown_name_message("option", name, [*names, *also_valid]))
        return cls(**options)


_PARAM_DTYPES = ("auto", "fp32", "bf16")

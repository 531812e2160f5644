"""What `fuse` did to a model."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from speed_strategy.fusion import patch


@dataclass(repr=False)
class FusionReport:
    """Print it for a summary. Modules go by their names in `model.named_modules()`.

    What only a call can show, such as a loss that reads all the logits, is in it after the first training step.

    Attributes:
        fp8: The linear layers that run in fp8, under a strategy with `fp8=True`.
        not_fp8: Why each other linear layer stays in 16 bits.
    """

    fp8: list[str] = field(default_factory=list)
    not_fp8: dict[str, str] = field(default_factory=dict)
    _fused: dict[str, str] = field(default_factory=dict)
    _skipped: dict[str, str] = field(default_factory=dict)
    _claims: dict[str, tuple[patch.Claim, ...]] = field(default_factory=dict)
    _patched: list[nn.Module] = field(default_factory=list)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A stored report may lack some fields, and have `fused` and `skipped` as fields."""
        renamed = {f"_{name}" if name in ("fused", "skipped") else name: value for name, value in state.items()}
        vars(self).update(vars(FusionReport()) | renamed)

    @property
    def fused(self) -> dict[str, str]:
        """The ops that each fused module runs on."""
        idle = {(name, claim.op) for name, claim in self._idle()}
        left = {name: [op for op in ops.split(" and ") if (name, op) not in idle] for name, ops in self._fused.items()}
        return {name: " and ".join(ops) for name, ops in left.items() if ops}

    @property
    def skipped(self) -> dict[str, str]:
        """Why each module that looked fusable, or a part of it, was left as it is."""
        return self._skipped | {name: claim.reason for name, claim in self._idle() if claim.reason}

    def _idle(self) -> list[tuple[str, patch.Claim]]:
        return [(name, claim) for name, claims in self._claims.items() for claim in claims if claim.is_idle]

    def undo(self) -> None:
        """Give the modules their own forward back. Those that an earlier call had fused stay fused."""
        while self._patched:
            patch.remove(self._patched.pop())

    def lines(self) -> list[str]:
        """The summary, which is empty if there was nothing to fuse."""
        lines = []
        if self.fused or self.skipped:
            counts = ", ".join(f"{count} x {op}" for op, count in Counter(self.fused.values()).items())
            lines += [f"fused: {counts or 'nothing'}", *_by_reason("not fused", self.skipped)]
        if total := len(self.fp8) + len(self.not_fp8):
            lines += [f"fp8: {len(self.fp8)} of {total} linear layers", *_by_reason("not in fp8", self.not_fp8)]
        return lines

    def __repr__(self) -> str:
        return "\n".join(self.lines()) or "fused: nothing"


def _by_reason(heading: str, reasons: dict[str, str]) -> Iterator[str]:
    names = defaultdict(list)
    for name, reason in reasons.items():
        names[reason].append(name or "the model")
    for reason, (first, *others) in names.items():
        yield f"{heading}: {first}{f' and {len(others)} more' if others else ''}: {reason}"

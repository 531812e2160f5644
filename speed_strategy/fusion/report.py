"""What `fuse` did to a model."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field

from torch import nn

from speed_strategy.fusion import patch


@dataclass(repr=False)
class FusionReport:
    """Print it for a summary. Both dicts are keyed by the names in `model.named_modules()`.

    Attributes:
        fused: The op that each fused module now runs on.
        skipped: Why each module that looked fusable was left as it is.
    """

    fused: dict[str, str] = field(default_factory=dict)
    skipped: dict[str, str] = field(default_factory=dict)
    _patched: list[nn.Module] = field(default_factory=list)

    def undo(self) -> None:
        """Give the modules their own forward back. Those that an earlier call had fused stay fused."""
        while self._patched:
            patch.remove(self._patched.pop())

    def __repr__(self) -> str:
        counts = ", ".join(f"{count} x {op}" for op, count in Counter(self.fused.values()).items())
        lines = [f"fused: {counts or 'nothing'}"]
        by_reason = defaultdict(list)
        for name, reason in self.skipped.items():
            by_reason[reason].append(name or "the model")
        for reason, (first, *others) in by_reason.items():
            lines.append(f"not fused: {first}{f' and {len(others)} more' if others else ''}: {reason}")
        return "\n".join(lines)

"""The time, tokens and memory of some consecutive training steps."""

from dataclasses import dataclass

from speed_strategy.monitor.timeline import Phase


@dataclass(frozen=True, kw_only=True)
class Reading:
    """The `steps` up to and including `step`.

    Attributes:
        tokens: Over all ranks.
        seconds: This rank's time in each phase, over all the steps.
        peak_memory: In bytes, on the rank that has used most.
        flops_per_token: Of forward and backward, if known.
        peak_flops: What all ranks together can do in a second.
    """

    step: int
    steps: int
    tokens: int
    seconds: dict[str, float]
    peak_memory: int
    flops_per_token: float | None
    peak_flops: float | None

    @property
    def elapsed(self) -> float:
        return sum(self.seconds.values())

    def metrics(self) -> dict[str, float]:
        """As they are logged. If a coarse clock hasn't moved, there are no rates."""
        metrics = {}
        if self.elapsed > 0:
            metrics["tokens_per_second"] = self.tokens / self.elapsed
            if self.flops_per_token and self.peak_flops:
                metrics["mfu"] = metrics["tokens_per_second"] * self.flops_per_token / self.peak_flops
        metrics["peak_memory_gib"] = self.peak_memory / 2**30
        metrics["step_ms"] = 1000 * self.elapsed / self.steps
        return metrics | {f"{phase.value}_ms": 1000 * self.seconds[phase.value] / self.steps for phase in Phase}

"""What the monitor measures, for either trainer. docs/guides/tuning.md describes it."""

from speed_strategy.monitor.reading import Reading

__all__ = ["Reading"]

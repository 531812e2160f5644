"""Reads DeepSpeed's configs, and the keywords of Lightning's `DeepSpeedStrategy`. Nothing here knows a trainer."""

from speed_strategy.deepspeed_config.keywords import configure
from speed_strategy.deepspeed_config.reading import ConfigLike
from speed_strategy.deepspeed_config.translation import Translation

__all__ = ["ConfigLike", "Translation", "configure"]

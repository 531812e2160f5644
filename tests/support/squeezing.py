"""Options under which stage="auto" has to choose a stage for a tiny model."""

from dataclasses import replace
from unittest.mock import patch

from speed_strategy.memory.footprint import Estimator

AUTO = {"stage": "auto", "min_sharded_size": 40}


def too_large_below_stage_3(fitting=()):
    """Stages 1 and 2 then need more than any machine has, unless the optimizer is one of the `fitting` classes."""
    footprint = Estimator.footprint

    def inflated(estimator, config, *args):
        real = footprint(estimator, config, *args)
        fits = config.stage == 3 or any(type(o) in fitting for o in estimator.workload.optimizers or ())
        return real if fits else replace(real, device=2**60)

    return patch.object(Estimator, "footprint", inflated)

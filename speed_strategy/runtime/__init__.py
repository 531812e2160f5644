"""One run, for any trainer. An adapter turns its trainer's events into calls of a `Runtime`, and knows no engine."""

from speed_strategy.runtime.checkpoints import Checkpoints, PathLike
from speed_strategy.runtime.ema import EMAOptions
from speed_strategy.runtime.passes import differentiable
from speed_strategy.runtime.run import Runtime, TrainerInfo, build_in_files
from speed_strategy.runtime.script import ScriptRuntime, at_exit
from speed_strategy.zero.comm.control import SyncPoint
from speed_strategy.zero.ema import AVERAGE, TRAINING, Average
from speed_strategy.zero.offload.placement import offloads
from speed_strategy.zero.optim.registry import register as register_optimizer
from speed_strategy.zero.params.init import shards_weights
from speed_strategy.zero.plan import parameters_of

__all__ = [
    "AVERAGE",
    "TRAINING",
    "Average",
    "Checkpoints",
    "EMAOptions",
    "PathLike",
    "Runtime",
    "ScriptRuntime",
    "SyncPoint",
    "TrainerInfo",
    "at_exit",
    "build_in_files",
    "differentiable",
    "offloads",
    "parameters_of",
    "register_optimizer",
    "shards_weights",
]

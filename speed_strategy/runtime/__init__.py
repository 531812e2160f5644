"""One run, for any trainer. An adapter turns its trainer's events into calls of a `Runtime`, and knows no engine."""

from speed_strategy.runtime.checkpoints import Checkpoints
from speed_strategy.runtime.run import Runtime, build_in_files
from speed_strategy.runtime.script import ScriptRuntime
from speed_strategy.runtime.trainer_info import TrainerInfo
from speed_strategy.zero.comm.control import SyncPoint
from speed_strategy.zero.offload.placement import offloads
from speed_strategy.zero.optim.registry import register as register_optimizer
from speed_strategy.zero.params.init import shards_weights
from speed_strategy.zero.plan import parameters_of

__all__ = [
    "Checkpoints",
    "Runtime",
    "ScriptRuntime",
    "SyncPoint",
    "TrainerInfo",
    "build_in_files",
    "offloads",
    "parameters_of",
    "register_optimizer",
    "shards_weights",
]

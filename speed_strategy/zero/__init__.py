"""The ZeRO engine. It knows no trainer: `speed_strategy.runtime` drives it. Start reading at engine.py.

The adapters import nothing from here, and recipes only these names.
"""

from speed_strategy.zero.activation_checkpointing import recompute
from speed_strategy.zero.engine import Engine
from speed_strategy.zero.grads.lazy_grad import full_grad
from speed_strategy.zero.offload.buffer_pool import trim_growth
from speed_strategy.zero.offload.mmap_weights import MmapWeights
from speed_strategy.zero.params.init import give_values
from speed_strategy.zero.params.sharded_parameter import gathered
from speed_strategy.zero.state_dict.lazy_tensor import LazyTensor, blocks, copy_of, flat
from speed_strategy.zero.state_dict.sharded import checksum
from speed_strategy.zero.units import find_units

__all__ = [
    "Engine",
    "LazyTensor",
    "MmapWeights",
    "blocks",
    "checksum",
    "copy_of",
    "find_units",
    "flat",
    "full_grad",
    "gathered",
    "give_values",
    "recompute",
    "trim_growth",
]

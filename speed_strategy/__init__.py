"""ZeRO partitioning and fused kernels. Importing this registers the `speed*` strategy names with Lightning.

It imports neither torch nor a trainer: each name below is imported at its first use. So the `speed` command starts
at once, and the ops and each adapter work even if another adapter can't be loaded.
"""

import sys
from importlib import import_module as _import_module
from importlib.util import find_spec as _find_spec
from typing import TYPE_CHECKING, Any

from speed_strategy import registry

_MODULES = {
    "CheckpointError": "checkpoint.errors",
    "FusionReport": "fusion",
    "SpeedStrategy": "lightning",
    "full_grad": "zero",
    "fuse": "fusion",
    "gathered": "zero",
    "load_safetensors": "checkpoint.pretrained",
}
__all__ = ["CheckpointError", "FusionReport", "SpeedStrategy", "full_grad", "fuse", "gathered", "load_safetensors"]

if TYPE_CHECKING:
    from speed_strategy.checkpoint.errors import CheckpointError
    from speed_strategy.checkpoint.pretrained import load_safetensors
    from speed_strategy.fusion import FusionReport, fuse
    from speed_strategy.lightning import SpeedStrategy
    from speed_strategy.zero import full_grad, gathered


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        globals()[name] = value = getattr(_import_module(f"{__name__}.{_MODULES[name]}"), name)
        return value
    if name.isidentifier() and not name.startswith("_") and _find_spec(f"{__name__}.{name}"):
        return _import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


# Migrates stored pickles of `load_safetensors`, `gathered` and `full_grad`, as ops/__init__.py does for its names.
_PICKLED_MODULES = ("pretrained", "zero.gathering", "zero.lazy_grad")
sys.modules.update({f"{__name__}.{module}": sys.modules[__name__] for module in _PICKLED_MODULES})

registry.install()

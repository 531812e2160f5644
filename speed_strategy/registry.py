"""The strategy's names, and their entry into Lightning's registries.

Lightning has no entry point for strategies, and importing it takes seconds. So the names are registered with each of
its packages at once if it has been imported, and otherwise as soon as it is.
"""

import os
import sys
from collections.abc import Sequence
from functools import partial
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType
from typing import Any

_STAGE_2 = {"stage": 2, "accumulate_locally": False}
_OFFLOAD_STATE = {"offload_optimizer": True}
_OFFLOAD_ALL: dict[str, Any] = {"stage": 3, "offload_parameters": True} | _OFFLOAD_STATE
PRESETS: dict[str, tuple[str, dict[str, Any]]] = {
    "speed": ("ZeRO stage 2, summing micro-batches locally", {}),
    "speed_stage_1": ("ZeRO stage 1", {"stage": 1}),
    "speed_stage_2": ("ZeRO stage 2, reducing every micro-batch", _STAGE_2),
    "speed_stage_2_offload": ("ZeRO stage 2, with optimizer state in host memory", _STAGE_2 | _OFFLOAD_STATE),
    "speed_stage_3": ("ZeRO stage 3", {"stage": 3}),
    "speed_stage_3_offload": ("ZeRO stage 3, with all shards in host memory", _OFFLOAD_ALL),
    "speed_stage_3_offload_nvme": ("ZeRO stage 3, with all shards in a file", _OFFLOAD_ALL | {"nvme_path": "."}),
}
# For each of Lightning's packages: its registry, and our adapter for it.
_PACKAGES = {
    "lightning.pytorch": ("StrategyRegistry", "lightning"),
    "lightning.fabric": ("STRATEGY_REGISTRY", "fabric"),
    "pytorch_lightning": ("StrategyRegistry", "pytorch_lightning"),
    "lightning_fabric": ("STRATEGY_REGISTRY", "lightning_fabric"),
}
# This module is imported with the package, while the ops that read this may first be imported after a fork.
IMPORTING_PROCESS = os.getpid()


def install() -> None:
    sys.meta_path.insert(0, _Finder())
    for package in _PACKAGES.keys() & sys.modules.keys():
        _register(package)


def _register(package: str) -> None:
    # It notes torch's thread count, which a script may change before it makes the first strategy.
    import_module("speed_strategy.hosts.thread_count")
    attribute, adapter = _PACKAGES[package]
    # Early versions have no registry. They must go on working beside this package.
    if (registry := getattr(sys.modules.get(f"{package}.strategies"), attribute, None)) is not None:
        for name, (description, options) in PRESETS.items():
            registry.register(name, partial(_make_strategy, adapter), description=description, override=True, **options)


def _make_strategy(adapter: str, **options: Any) -> Any:
    return import_module(f"speed_strategy.{adapter}").SpeedStrategy(**options)


class _Finder(MetaPathFinder):
    """Lets the other finders find a package of Lightning's, and wraps its loader."""

    def __init__(self) -> None:
        self._searching: set[str] = set()

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in _PACKAGES or name in self._searching:
            return None
        self._searching.add(name)
        try:
            spec = find_spec(name)
        finally:
            self._searching.discard(name)
        if spec is not None and spec.loader is not None and name not in sys.modules:
            spec.loader = _RegisteringLoader(spec.loader)
        return spec


class _RegisteringLoader(Loader):
    """The package ends up with its own loader."""

    def __init__(self, loader: Loader) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__ is not None
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        _register(module.__name__)

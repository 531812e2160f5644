"""The adapters, a second time, for the standalone packages `pytorch_lightning` and `lightning_fabric`.

Those have the code of `lightning.pytorch` and `lightning.fabric`, but classes and registries of their own. So
`speed_strategy.pytorch_lightning` is the source of `speed_strategy.lightning` with its imports renamed, and
`speed_strategy.lightning_fabric` that of `speed_strategy.fabric`. Nothing is imported until it is used.
"""

import ast
import sys
from collections.abc import Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import find_spec, spec_from_file_location
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

_REGISTRIES = {"pytorch_lightning": "StrategyRegistry", "lightning_fabric": "STRATEGY_REGISTRY"}
_TWINS = {
    "speed_strategy.lightning": "speed_strategy.pytorch_lightning",
    "speed_strategy.fabric": "speed_strategy.lightning_fabric",
}
_ORIGINALS = {twin: original for original, twin in _TWINS.items()}
_RENAMED = {"lightning.pytorch": "pytorch_lightning", "lightning.fabric": "lightning_fabric"} | _TWINS


def install() -> None:
    sys.meta_path.insert(0, _Finder())


def _renamed(module: str, names: dict[str, str]) -> str:
    old = next((name for name in names if f"{module}.".startswith(f"{name}.")), None)
    return module if old is None else names[old] + module.removeprefix(old)


class _Finder(MetaPathFinder):
    def __init__(self) -> None:
        self._asking_others: set[str] = set()

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if (original := _renamed(name, _ORIGINALS)) == name:
            return None
        stem = Path(__file__).parents[1].joinpath(*original.split("."))
        file = stem / "__init__.py" if stem.is_dir() else stem.with_suffix(".py")
        return spec_from_file_location(name, file, loader=_Renaming(name, str(file))) if file.exists() else None

    def _registering_spec(self, name: str) -> ModuleSpec | None:
        self._asking_others.add(name)
        try:
            spec = find_spec(name)
        finally:
            self._asking_others.discard(name)
        if spec is not None and spec.loader is not None and name not in sys.modules:
            spec.loader = _Registering(spec.loader)
        return spec


class _Registering(Loader):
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


class _Renaming(SourceFileLoader):
    def get_code(self, fullname: str) -> CodeType:
        """Never cached: the cache file is the original module's."""
        tree = ast.parse(self.get_data(self.path), self.path)
        for node in ast.walk(tree):
            if isinstance(node, ast.ImportFrom) and node.module and not node.level:
                node.module = _renamed(node.module, _RENAMED)
            for alias in node.names if isinstance(node, ast.Import) else ():
                alias.name = _renamed(alias.name, _RENAMED)
        return compile(tree, self.path, "exec", dont_inherit=True)

"""Python imports this as it starts, since simulate.py puts its folder on PYTHONPATH.

It imports nothing of the program's. The simulator's Python parts are installed when the program itself imports torch,
and the package's CUDA library.
"""

import importlib
import importlib.machinery
import importlib.util
import os
import sys

_HERE = os.path.dirname(__file__)
_PACKAGE = "_gpu_simulator"


class _InstallAfterImport:
    """An import hook, which calls `install` of the simulator's part for a module once that module has run."""

    def __init__(self):
        self._parts = {"torch": "aten", "speed_strategy.ops.native.cuda": "kernels"}

    def find_spec(self, name, path=None, target=None):
        if name not in self._parts:
            return None
        others = (finder for finder in sys.meta_path if type(finder).__name__ != type(self).__name__)
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec is not None:
            execute = spec.loader.exec_module

            def execute_and_install(module):
                execute(module)
                importlib.import_module(f"{_PACKAGE}.{self._parts[name]}").install()

            spec.loader.exec_module = execute_and_install
        return spec


def _register_package():
    """Putting tests/ on the path instead would let its folders hide the program's modules."""
    spec = importlib.util.spec_from_file_location(_PACKAGE, os.path.join(os.path.dirname(_HERE), "__init__.py"))
    sys.modules[_PACKAGE] = importlib.util.module_from_spec(spec)


def _run_hidden_sitecustomize():
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", [entry for entry in sys.path if entry != _HERE])
    if spec is not None:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


_register_package()
sys.meta_path.insert(0, _InstallAfterImport())
_run_hidden_sitecustomize()

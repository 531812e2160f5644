"""Loads an adapter a second time, for Lightning's standalone packages `pytorch_lightning` and `lightning_fabric`.

Those have the code of `lightning.pytorch` and `lightning.fabric`, but classes and registries of their own. An adapter's
modules import one another relatively, and Lightning only through their `_compat`, which goes by its package's name.
"""

import sys
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path


def load_adapter(folder: str, name: str) -> None:
    """Make the module `name`, which is being imported, a package with the files in `folder`."""
    spec = spec_from_file_location(name, Path(__file__).with_name(folder) / "__init__.py")
    assert spec is not None and spec.loader is not None
    sys.modules[name] = package = module_from_spec(spec)
    spec.loader.exec_module(package)

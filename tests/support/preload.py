"""What the fork server does before it forks its first process. It must start no thread and touch no GPU."""

import importlib
import pkgutil

from support.pages import HAS_COMPOSER
from support.startup import freeze_imports, scan_entry_points_once

_MODULES = [
    "speed_strategy.lightning", "speed_strategy.fabric", "torch._dynamo", "torch._subclasses.schema_check_mode",
    "torch.distributed.run", "cloudpickle", "pytest", "peft", "transformers.models.llama.modeling_llama",
    "transformers.models.gpt2.modeling_gpt2", *["speed_strategy.composer"] * HAS_COMPOSER,
]  # fmt: skip

for name in _MODULES:
    importlib.import_module(name)
for package in "speed_strategy.cli", "speed_strategy.recipe":
    for module in pkgutil.walk_packages(importlib.import_module(package).__path__, f"{package}."):
        if HAS_COMPOSER or "composer" not in module.name:
            importlib.import_module(module.name)
scan_entry_points_once()
freeze_imports()

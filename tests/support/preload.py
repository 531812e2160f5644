"""What the fork server does before it forks its first process. It must start no thread and touch no GPU."""

import importlib
from contextlib import suppress
from pathlib import Path

import speed_strategy
from support.pages import HAS_COMPOSER
from support.startup import freeze_imports, scan_entry_points_once

_MODULES = [
    "speed_strategy.lightning", "speed_strategy.fabric", "torch._dynamo", "torch._subclasses.schema_check_mode",
    "torch.distributed.run", "cloudpickle", "pytest", "peft", "transformers.models.llama.modeling_llama",
    "transformers.models.gpt2.modeling_gpt2", "speed_strategy.composer",
]  # fmt: skip

# Not by pkgutil: an editable install puts the whole repository on the path of speed_strategy.recipe.
package = Path(speed_strategy.__file__).parent
paths = sorted([*package.glob("cli/[!_]*.py"), *package.glob("recipe/**/[!_]*.py")])
for name in *_MODULES, *(".".join(path.relative_to(package.parent).with_suffix("").parts) for path in paths):
    # The GPU tests also run without the extras. Without Composer, its name would find the folder tests/composer.
    if HAS_COMPOSER or "composer" not in name:
        with suppress(ImportError):
            importlib.import_module(name)
if HAS_COMPOSER:
    with suppress(ImportError):
        # It spares each rank's first Trainer a search for the CPU's name.
        importlib.import_module("support.composing")
        # Composer's HuggingFaceModel imports every causal language model, which takes seconds.
        importlib.import_module("transformers").MODEL_FOR_CAUSAL_LM_MAPPING.values()
scan_entry_points_once()
freeze_imports()

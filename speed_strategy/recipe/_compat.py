"""Every private name of peft that this package uses. tests/test_transformers_names.py checks each one."""

from typing import Any

from peft.tuners import tuners_utils


def is_refused_in_mamba(config: Any, model: Any, layer: str) -> bool:
    """Whether peft refuses to adapt layers of this name, since Mamba's kernels read their weights directly."""
    try:
        tuners_utils._check_lora_target_modules_mamba(config, model, layer)
    except ValueError:
        return True
    return False

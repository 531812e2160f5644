"""Every private name of peft that this package uses. tests/test_transformers_names.py checks each one."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from peft.tuners import tuners_utils
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils import AuxiliaryTrainingWrapper


def is_refused_in_mamba(config: Any, model: Any, layer: str) -> bool:
    """Whether peft refuses to adapt layers of this name, since Mamba's kernels read their weights directly."""
    try:
        tuners_utils._check_lora_target_modules_mamba(config, model, layer)
    except ValueError:
        return True
    return False


@contextmanager
def adapters_off(model: Any) -> Iterator[None]:
    """peft's own switch also freezes the adapters, and afterwards unfreezes those that were frozen before."""
    layers = [layer for layer in model.modules() if isinstance(layer, BaseTunerLayer | AuxiliaryTrainingWrapper)]
    for layer in layers:
        vars(layer)["_disable_adapters"] = True
    try:
        yield
    finally:
        for layer in layers:
            vars(layer)["_disable_adapters"] = False

"""The strategy's names, each with a description and its options."""

from collections.abc import Callable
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
    "speed_stage_3_offload": ("ZeRO stage 3, with all shares in host memory", _OFFLOAD_ALL),
    "speed_stage_3_offload_nvme": ("ZeRO stage 3, with all shares in a file", _OFFLOAD_ALL | {"nvme_path": "."}),
}


def register_names(registry: Any, make_strategy: Callable[..., Any]) -> None:
    for name, (description, options) in PRESETS.items():
        registry.register(name, make_strategy, description=description, override=True, **options)

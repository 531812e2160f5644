"""The config's precision, for the Trainer and for Fabric. Each passes its own classes."""

import inspect
from typing import Any

import torch

from speed_strategy.deepspeed_config.precision import MIXED, Precision
from speed_strategy.deepspeed_config.scaler import GradScaler

_CONNECTORS = ("_AcceleratorConnector", "_Connector")


def settle_precision(config: Precision, plugin: Any, mixed: type, device: torch.device, owner: str) -> Any:
    """The plugin to train with. `mixed` is the stock class for mixed precision."""
    given = _precision_argument() if config.stated else None
    if given is None and plugin.precision == "32-true" and config.wanted:
        plugin = mixed(MIXED[config.wanted], device.type)
    # On a CPU, Lightning has put bf16 in the place of fp16, and has said so.
    stated = "16-mixed" if str(given) in ("16", "16-mixed") else plugin.precision
    config.check(stated, f"{owner} has precision={stated!r}")
    if config.loss_scale is not None and type(getattr(plugin, "scaler", None)) is torch.amp.GradScaler:
        if plugin.scaler.is_enabled() and plugin.scaler.state_dict() != torch.amp.GradScaler("cpu").state_dict():
            raise ValueError(f"{config.source.label('fp16')} sets the loss scale, but {owner} has a scaler. Keep one.")
        plugin.scaler = GradScaler(device.type, config.loss_scale)
    return plugin


def _precision_argument() -> object:
    """Lightning gives a strategy the same plugin for "32-true" as for no choice. Only its caller knows which."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_name == "__init__" and type(frame.f_locals.get("self")).__name__ in _CONNECTORS:
            return frame.f_locals.get("precision")
        frame = frame.f_back
    return None

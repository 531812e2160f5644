"""What the Trainer's strategy and Fabric's refuse before any rank starts."""

import multiprocessing
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from speed_strategy.config import SpeedConfig, unknown_name_message

_START_METHODS = ("popen", "spawn", "fork", "forkserver")


def check_launching(timeout: timedelta, start_method: str) -> None:
    if not isinstance(timeout, timedelta):
        raise TypeError(f"timeout must be a datetime.timedelta, but is {timeout!r}.")
    if start_method not in _START_METHODS:
        raise ValueError(unknown_name_message("start_method", str(start_method), _START_METHODS))


def usable_backend(requested: str | None) -> str | None:
    """Lightning asks for NCCL on GPUs, which torch for Windows lacks."""
    return requested or (None if dist.is_nccl_available() else "gloo")


def usable_start_method(requested: str) -> Any:
    """Windows can't fork."""
    return requested if requested in ("popen", *multiprocessing.get_all_start_methods()) else "spawn"


def check_run(config: SpeedConfig, device: torch.device, precision: str, world_size: int) -> None:
    if device.type not in ("cpu", "cuda"):
        raise ValueError(f'speed runs on CPUs and CUDA GPUs, not on {device.type}. Set accelerator="cpu".')
    if config.param_dtype == "bf16" and precision != "bf16-mixed":
        raise ValueError(f'param_dtype="bf16" needs precision="bf16-mixed", but precision="{precision}".')
    config.check_fp8(device.type, precision, ("bf16-mixed", "bf16-true", "16-mixed", "16-true"))
    config.check_world_size(world_size)

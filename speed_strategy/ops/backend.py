"""Chooses between an op's native kernels and its plain-torch reference."""

import torch


def describe_kernels(device: torch.device) -> str:
    return f"plain torch (no kernels for {device.type})"

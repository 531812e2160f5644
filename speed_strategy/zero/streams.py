"""The CUDA streams of the engine's background threads."""

import functools

import torch


@functools.cache
def side_stream(device: torch.device, purpose: str) -> torch.cuda.Stream:
    """torch hands out streams from a small pool in turn, so a new one may be the very one that NCCL is waiting on.

    NCCL draws from the pool of ordinary priority, and each purpose draws just once from the other.
    """
    return torch.cuda.Stream(device, priority=-1)


def use_device(device: torch.device) -> None:
    """A new thread starts on GPU 0, and would open a context there."""
    if device.type == "cuda":
        torch.cuda.set_device(device)

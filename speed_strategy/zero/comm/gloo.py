"""Helpers for using gloo's point-to-point messages directly."""

from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor

# For a thread that sleeps until it is asked for something. gloo has no wait without a timeout.
FOREVER = timedelta(days=3650)
# gloo counts the tags of its own collectives up from zero, so ours start far above those.
FIRST_TAG = 2**30


def integers(*values: int) -> Tensor:
    return torch.tensor(values, dtype=torch.int64, device="cpu")


def close_connections(group: Any) -> None:
    """Have every rank that waits on a gloo group raise, now or later. gloo does that when a receive times out."""
    for backend in {group._get_backend(device) for device in group._device_types}:
        # With several network interfaces, each has the tags of one remainder.
        for tag in range(2**29, 2**29 + 8) if backend.name() == "gloo" else ():
            with suppress(RuntimeError):
                backend.recv_anysource([torch.empty(1, device="cpu")], tag).wait(timedelta(milliseconds=1))

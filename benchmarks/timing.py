"""Times peers in turn within one run, so that the machine's drift falls on all of them alike."""

import statistics
import time
from collections.abc import Callable, Mapping

import torch


def time_once(step: Callable[[], object], device: torch.device) -> float:
    """Seconds for one call. On a GPU that is the device's time, without the host's."""
    if device.type != "cuda":
        start = time.perf_counter()
        step()
        return time.perf_counter() - start
    # In training the host queues work while the GPU is still busy. These products stand in for that, and empty the L2.
    busy = torch.ones(4096, 4096, device=device)
    for _ in range(4):
        busy @ busy
    begin, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    begin.record()
    step()
    end.record()
    end.synchronize()
    return begin.elapsed_time(end) / 1e3


def median_seconds(
    peers: Mapping[str, Callable[[], object]], device: torch.device, *, rounds: int, warmup: int = 3
) -> dict[str, float]:
    """Each peer's median time over `rounds` calls, after `warmup` calls that may compile or allocate."""
    names = list(peers)
    seconds: dict[str, list[float]] = {name: [] for name in names}
    for index in range(warmup + rounds):
        # Each round starts with another peer, so that none always inherits the same cache and clock state.
        first = index % len(names)
        for name in names[first:] + names[:first]:
            seconds[name].append(time_once(peers[name], device))
    return {name: statistics.median(values[warmup:]) for name, values in seconds.items()}

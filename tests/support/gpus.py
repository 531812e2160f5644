"""Runs a function on ranks that have a GPU each, or share one. The GPUs may be those of tests/gpu/simulate.py."""

import os
from functools import partial

import pytest
import torch
from gpu.simulator import probes
from lightning.pytorch.accelerators import CUDAAccelerator

from support.ranks import on_ranks, rank

# The number of ranks and their back end. gloo also carries CUDA tensors, and is all that Windows has.
LAYOUTS = {"one": (1, "gloo"), "nccl": (2, "nccl"), "gloo": (2, "gloo"), "four": (4, "nccl")}

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
needs_simulator = pytest.mark.skipif(not probes.active(), reason="needs the simulated GPU")
every_layout = pytest.mark.parametrize("layout", ["one", "nccl", "gloo"])


def gpu_index():
    return rank() % torch.cuda.device_count()


class SharedGpus(CUDAAccelerator):
    @staticmethod
    def parse_devices(devices):
        return [index % torch.cuda.device_count() for index in range(devices)]


def accelerator():
    return SharedGpus()


def on_gpus(layout, function, timeout=240):
    """Each rank's result, in one of the LAYOUTS."""
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    size, backend = LAYOUTS[layout]
    return on_ranks(size, partial(prepared, function, size), timeout, backend)


def prepared(function, size):
    """Runs the function on this rank's GPU."""
    torch.backends.cudnn.allow_tf32 = False
    torch.cuda.set_device(gpu_index())
    if torch.cuda.device_count() < size:
        # NCCL refuses two ranks on one GPU of one host. These take themselves for different hosts.
        os.environ.update(NCCL_HOSTID=f"rank-{rank()}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    result = function()
    # Ranks end abruptly, and a peer may still need what this one has queued. An error in that work shows here too.
    torch.cuda.synchronize()
    return result

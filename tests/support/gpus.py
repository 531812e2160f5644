"""Runs a function on ranks that have a GPU each, or share one. With no GPU the CPU stands in, as a rehearsal."""

import os
from functools import partial

import pytest
import torch
from lightning.pytorch.accelerators import CUDAAccelerator

from support.ranks import on_ranks, rank

REHEARSING = not torch.cuda.is_available()
DEVICE = "cpu" if REHEARSING else "cuda"

needs_gpu = pytest.mark.skipif(REHEARSING, reason="needs a GPU")
# gloo also carries CUDA tensors, and is all that Windows has.
every_layout = pytest.mark.parametrize("layout", ["one", "nccl"] if REHEARSING else ["one", "nccl", "gloo"])


def gpu_index():
    return rank() % torch.cuda.device_count()


class SharedGpus(CUDAAccelerator):
    @staticmethod
    def parse_devices(devices):
        return [index % torch.cuda.device_count() for index in range(devices)]


def accelerator():
    return "cpu" if REHEARSING else SharedGpus()


def on_gpus(layout, function):
    """On one rank, or on two over the back end named."""
    if REHEARSING and layout != "one" and "SPEED_REHEARSE" not in os.environ:
        pytest.skip("tests/gpu/check.py --rehearse runs this on CPU ranks")
    # Composer refuses a group whose back end goes by any other name than its device's.
    backend = "nccl" if layout == "nccl" and not REHEARSING else "gloo"
    on_ranks(1 if layout == "one" else 2, partial(_prepared, function), timeout=240, backend=backend)


def _prepared(function):
    if not REHEARSING:
        torch.backends.cudnn.allow_tf32 = False
        torch.cuda.set_device(gpu_index())
    if torch.cuda.device_count() == 1:
        # NCCL refuses two ranks on one GPU of one host. These take themselves for two hosts.
        os.environ.update(NCCL_HOSTID=f"rank-{rank()}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    function()

"""Runs a function on ranks that have a GPU each, or share one. With SPEED_REHEARSE=1 the CPU stands in."""

import os

import pytest
import torch
from lightning.pytorch.accelerators import CUDAAccelerator

from support.ranks import on_ranks, rank

REHEARSING = os.environ.get("SPEED_REHEARSE") == "1"
DEVICE = "cpu" if REHEARSING else "cuda"

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
on_gpu = [pytest.mark.gpu, *([] if REHEARSING else [needs_gpu])]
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

    def run():
        torch.backends.cudnn.allow_tf32 = False
        if not REHEARSING:
            torch.cuda.set_device(gpu_index())
        if torch.cuda.device_count() == 1:
            # NCCL refuses two ranks on one GPU of one host. These take themselves for two hosts.
            os.environ.update(NCCL_HOSTID=f"rank-{rank()}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
        function()

    backend = "cpu:gloo,cuda:nccl" if layout == "nccl" and not REHEARSING else "gloo"
    on_ranks(1 if layout == "one" else 2, run, timeout=240, backend=backend)

"""Runs a function on ranks that have a GPU each, or share one. The GPUs may be those of tests/gpu/simulate.py."""

import os
from functools import partial
from unittest.mock import patch

import pytest
import torch
from gpu.simulator import probes
from lightning.fabric.accelerators import CUDAAccelerator as FabricCUDAAccelerator
from lightning.fabric.strategies import DDPStrategy as FabricDDPStrategy
from lightning.pytorch.accelerators import CUDAAccelerator
from lightning.pytorch.strategies import DDPStrategy

from speed_strategy.zero.offload import pipeline
from support.fitting import BEYOND_STAGE_2, STAGES, assert_close
from support.live_ranks import on_live_ranks, once
from support.models import MLP
from support.ranks import on_ranks, rank

# The number of ranks and their back end. gloo also carries CUDA tensors, and is all that Windows has.
LAYOUTS = {"one": (1, "gloo"), "nccl": (2, "nccl"), "gloo": (2, "gloo"), "four": (4, "nccl")}
# Options for each trainer's `speed()`. Only on a GPU does offload without a file move anything.
MODES = STAGES | BEYOND_STAGE_2
MODES["stage 2, state on the host"] = {"offload_optimizer": True}
MODES["stage 3, all on the host"] = MODES["stage 3"] | {"offload_optimizer": True, "offload_parameters": True}
MAIN_MODES = ("speed", "stage 3", "stage 2, state on the host", "stage 3, all on the host")
# A simulated step is slow. Six are enough for the ranks to agree on a step's collectives ahead, and to repeat them.
STEPS = 6 if probes.active() else 20

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
needs_simulator = pytest.mark.skipif(not probes.active(), reason="needs the simulated GPU")


def gpu_index():
    return rank() % torch.cuda.device_count()


class SharedGpus(CUDAAccelerator, FabricCUDAAccelerator):
    """For the Trainer and for Fabric. Ranks share GPUs if there are too few."""

    @staticmethod
    def parse_devices(devices):
        return [index % torch.cuda.device_count() for index in range(devices)]


def accelerator():
    return SharedGpus()


class GpuMLP(MLP):
    """For Fabric, which leaves a batch where it is."""

    def batch(self, generator):
        return [tensor.cuda() for tensor in super().batch(generator)]


def assert_mode_matches(train, speed, oracle, mode, *depends_on, tolerance=1e-5):
    """`train` takes `oracle` or what `speed` makes of the mode's options, and returns what is compared."""
    expected = once(lambda: train(oracle), *depends_on)
    # So that even a small model's offloaded step has reads and writes under way beside it.
    with patch.object(pipeline, "CHUNK_SIZE", 1024):
        assert_close(train(speed(**MODES[mode])), expected, tolerance)


def on_gpus(layout, function, timeout=240, run=on_ranks):
    """Each rank's result, in one of the LAYOUTS."""
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    size, backend = LAYOUTS[layout]
    return run(size, partial(prepared, function, size), timeout, backend)


# For tests that leave nothing behind, and that don't depend on which kernels have been loaded.
on_live_gpus = partial(on_gpus, run=on_live_ranks)


def recipe_on_gpus(train, samples):
    """Calls `train` with overrides for `samples` in a step. A recipe's ranks can't share a GPU, so one GPU runs one."""
    layout = "nccl" if torch.cuda.device_count() > 1 else "one"
    devices = LAYOUTS[layout][0]
    overrides = ["trainer.accelerator=cuda", f"trainer.devices={devices}", f"data.batch_size={samples // devices}"]
    on_gpus(layout, partial(train, *overrides))


def _waited_for(strategy, name):
    """Lightning builds DDP on a side stream and doesn't wait, so a forward may precede the weights' broadcast."""
    wrap = getattr(strategy, name)

    def wrap_and_wait(self, *args, **kwargs):
        wrapped = wrap(self, *args, **kwargs)
        torch.cuda.synchronize()
        return wrapped

    return patch.object(strategy, name, wrap_and_wait)


def prepared(function, size):
    """Runs the function on this rank's GPU."""
    torch.backends.cudnn.allow_tf32 = False
    torch.cuda.set_device(gpu_index())
    if torch.cuda.device_count() < size:
        # NCCL refuses two ranks on one GPU of one host. These take themselves for different hosts.
        os.environ.update(NCCL_HOSTID=f"rank-{rank()}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    with _waited_for(FabricDDPStrategy, "setup_module"), _waited_for(DDPStrategy, "_setup_model"):
        result = function()
    # Ranks end abruptly, and a peer may still need what this one has queued. An error in that work shows here too.
    torch.cuda.synchronize()
    return result

"""Run the ops through the real NVRTC and cuda-bindings, onto fake_driver.cpp. A script: a process loads one driver."""

import ctypes
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from ops.emulator import EmulatedGpu

from speed_strategy.ops import FusedAdamW, backend, rms_norm
from speed_strategy.ops.native import driver
from speed_strategy.ops.native.cuda import CudaLibrary
from speed_strategy.ops.native.driver import Gpu
from speed_strategy.ops.native.interface import KernelError

fake = ctypes.CDLL(sys.argv[1])
fake.fake_last_stream.restype = ctypes.c_void_p
DEVICE = torch.device("cuda", 1)
streams = {DEVICE.index: 0}
torch.cuda.get_device_capability = lambda device: (9, 0)
torch.cuda.get_device_name = lambda device: "fake"
driver.cuda_current_raw_stream = streams.__getitem__


class GpuWithEmulatedImages(Gpu):
    def compile(self, source):
        assert super().compile(source).startswith(b"\x7fELF")
        return EmulatedGpu(Path(sys.argv[2])).compile(source)


def step():
    parameter = torch.nn.Parameter(torch.ones(5000))
    parameter.grad = torch.full((5000,), 3.0)
    FusedAdamW([parameter], lr=0.5, weight_decay=0, max_grad_norm=1.0).step()
    torch.testing.assert_close(parameter.detach(), torch.full((5000,), 0.5))
    assert fake.fake_context_depth() == 0


gpu = GpuWithEmulatedImages(DEVICE)
library = CudaLibrary(gpu)
assert library.description == "native CUDA (sm_90)"
backend._library = lambda device: library

step()
assert (fake.fake_last_device(), fake.fake_last_stream()) == (1, None)

streams[DEVICE.index] = 0x7F00_1234_5678
ThreadPoolExecutor().submit(step).result()
assert fake.fake_last_stream() == 0x7F00_1234_5678

# The backward sizes its grid by asking the driver how many blocks fit.
weight = torch.ones(128, requires_grad=True)
rms_norm(torch.ones(300, 128), weight, 0.0).sum().backward()
assert weight.grad.tolist() == [300] * 128
assert fake.fake_context_depth() == 0

with pytest.raises(KernelError, match="cuModuleLoadData failed with CUDA_ERROR_INVALID_IMAGE"):
    gpu.load(b"not an image")
assert fake.fake_context_depth() == 0

torch.cuda.get_device_capability = lambda device: (99, 0)
with pytest.raises(KernelError, match="doesn't know sm_990"):
    Gpu(DEVICE)
print("driven")

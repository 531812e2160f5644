import os
import subprocess
import sys

import pytest
import torch
from ops.cases import BF16, F16, F32
from ops.emulator import HERE, build_library

from speed_strategy.ops import FusedAdamW
from speed_strategy.ops.compile_check import compile_strictly
from speed_strategy.ops.native.interface import KernelError
from speed_strategy.ops.native.source import Source

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture
def nvrtc():
    try:
        pytest.importorskip("cuda.bindings.nvrtc").nvrtcVersion()
    except RuntimeError:
        pytest.skip("needs NVRTC")


def test_nvrtc_builds_a_kernel_with_few_registers(nvrtc):
    # 64 leave room for 1,024 threads on each multiprocessor, enough to keep memory busy.
    assert compile_strictly(Source.read("adamw", (F16, F32, F32, F32)), "sm_80") <= 64


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("misspelt();", r'(?s)can\'t compile bad\.cu for sm_80.*"misspelt" is undefined'),
        ("int unused;", "NVRTC warns"),
        ("int a[99]; for (int i = 0; i < 99; ++i) a[x[i]] = i; *x = a[*x];", "uses local memory"),
    ],
)
def test_compile_check_rejects_bad_source(nvrtc, body, message):
    with pytest.raises(KernelError, match=message):
        compile_strictly(Source("bad.cu", f'extern "C" __global__ void bad(int* x) {{ {body} }}', {}), "sm_80")


@pytest.mark.skipif(sys.platform != "linux" or torch.cuda.is_available(), reason="stands in for Linux's driver")
def test_launches_reach_the_driver_on_the_right_context_and_stream(nvrtc, tmp_path, kernel_folder):
    driver = tmp_path / "libcuda.so.1"
    build_library(HERE / "fake_driver.cpp", driver, "-Wl,-soname,libcuda.so.1")
    result = subprocess.run(
        [sys.executable, "-m", "ops.emulator.drive_fake", driver, kernel_folder],
        env=os.environ | {"PYTHONPATH": str(HERE.parents[1]), "SPEED_CACHE_DIR": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert (result.returncode, result.stdout) == (0, "driven\n"), result.stderr


def gpu_optimizer(device):
    parameters = [torch.ones(5000, dtype=dtype, device=device) for dtype in (F32, BF16, F16)]
    for parameter in parameters:
        parameter.grad = torch.ones_like(parameter)
    optimizer = FusedAdamW(parameters, lr=0.25, weight_decay=0, max_grad_norm=1.0)
    optimizer.step()
    return parameters, optimizer


@needs_gpu
def test_step_does_not_wait_for_the_gpu():
    parameters, optimizer = gpu_optimizer("cuda")
    torch.cuda.set_sync_debug_mode("error")
    try:
        optimizer.step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    for parameter in parameters:
        torch.testing.assert_close(parameter, torch.full_like(parameter, 0.5))


@needs_gpu
def test_step_queues_behind_work_on_the_current_stream_of_its_device():
    device = torch.device("cuda", torch.cuda.device_count() - 1)
    parameters, optimizer = gpu_optimizer(device)
    torch.cuda.synchronize(device)
    with torch.cuda.stream(torch.cuda.Stream(device)):
        torch.cuda._sleep(100_000_000)
        parameters[0].fill_(5)
        optimizer.step()
    torch.cuda.synchronize(device)
    torch.testing.assert_close(parameters[0], torch.full_like(parameters[0], 4.75))

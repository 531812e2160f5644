import dataclasses
import subprocess
import sys

import pytest
import torch

from speed_strategy.ops import FusedAdamW
from speed_strategy.ops.backend import FallbackWarning, describe_kernels
from speed_strategy.ops.native.cuda import CudaLibrary
from speed_strategy.ops.native.interface import KernelError
from speed_strategy.ops.native.source import ROOT
from speed_strategy.ops.optim.grad_norm import sum_of_squares

ONES = [torch.ones(5)]


@pytest.fixture
def cache(monkeypatch, tmp_path):
    monkeypatch.setenv("SPEED_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def compiles_in_new_process(use_library, emulated_gpu):
    def run():
        use_library(CudaLibrary(emulated_gpu))
        emulated_gpu.compiles = 0
        assert sum_of_squares(ONES) == 5
        return emulated_gpu.compiles

    return run


def test_fallback_works_and_warns_once(monkeypatch, use_library):
    monkeypatch.delenv("SPEED_REQUIRE_NATIVE")
    use_library("it wasn't built")
    parameter = torch.ones(3)
    parameter.grad = torch.ones(3)
    optimizer = FusedAdamW([parameter], lr=0.25, weight_decay=0)
    with pytest.warns(FallbackWarning, match="plain torch ops on cpu, because it wasn't built") as caught:
        optimizer.step()
        optimizer.step()
    assert len(caught) == 1
    torch.testing.assert_close(parameter, torch.full((3,), 0.5))
    assert describe_kernels(torch.device("cpu")) == "plain torch (it wasn't built)"


def test_require_native_makes_every_fallback_an_error(use_library):
    use_library("it wasn't built")
    for _ in range(2):
        with pytest.raises(KernelError, match=r"SPEED_REQUIRE_NATIVE is set.*sum_of_squares.*it wasn't built"):
            sum_of_squares(ONES)


def test_other_devices_are_described():
    assert describe_kernels(torch.device("meta")).startswith("plain torch (there are kernels only for cpu and cuda")
    expected = "native CUDA (sm_" if torch.cuda.is_available() else "plain torch (the CUDA kernels need an NVIDIA GPU"
    assert describe_kernels(torch.device("cuda")).startswith(expected)


def test_compiled_kernel_is_cached_for_its_kind_of_gpu(cache, emulated_gpu, compiles_in_new_process):
    assert [compiles_in_new_process(), compiles_in_new_process()] == [1, 0]
    emulated_gpu.identity = "another card"
    assert compiles_in_new_process() == 1
    assert [path.suffix for path in cache.iterdir()] == [".kernel"] * 2


@pytest.mark.parametrize("keep", [0, 10, -1])
def test_truncated_cache_entry_is_replaced(cache, compiles_in_new_process, keep):
    compiles_in_new_process()
    (entry,) = cache.iterdir()
    entry.write_bytes(entry.read_bytes()[:keep])
    assert [compiles_in_new_process(), compiles_in_new_process()] == [1, 0]


def test_unwritable_cache_costs_only_a_compile(cache, compiles_in_new_process):
    cache.write_text("a file, where the folder should be")
    assert [compiles_in_new_process(), compiles_in_new_process()] == [1, 1]


def test_first_use_leaves_the_random_stream_alone(cache, compiles_in_new_process):
    state = torch.get_rng_state()
    assert compiles_in_new_process() == 1
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        ("sum = block_sum(sum);", "", "sum_of_squares<f32> gave a wrong result"),
        ("sum = block_sum(sum);", "if (threadIdx.x) __syncthreads();", "wait at a barrier"),
        ("double* sums", "double* sums, int more", "sizes of the kernel's parameters"),
        ("block_sum", "misspelt", "doesn't compile"),
    ],
    ids=["wrong result", "hang", "wrong arguments", "compile error"],
)
def test_broken_kernel_falls_back_and_is_not_cached(monkeypatch, cache, emulated_gpu, old, new, reason):
    monkeypatch.delenv("SPEED_REQUIRE_NATIVE")
    compile_source = emulated_gpu.compile
    emulated_gpu.compile = lambda source: compile_source(
        dataclasses.replace(source, text=source.text.replace(old, new))
    )
    with pytest.warns(FallbackWarning, match=reason):
        assert [sum_of_squares(ONES), sum_of_squares(ONES)] == [5, 5]
    assert emulated_gpu.compiles == 1
    assert not cache.exists()


def test_every_op_with_a_kernel_file_is_listed_in_a_new_process():
    code = "from speed_strategy.ops.core.verification import all_ops; print(*(op.name for op in all_ops()))"
    listed = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert sorted(listed) == sorted(file.stem for file in ROOT.glob("cuda/*.cu"))

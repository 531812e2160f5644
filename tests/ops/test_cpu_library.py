import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch
from ops.cases import BF16, F16, F32, adam_step, assert_same_bits, make_entry, options
from ops.stepping import masters, set_grads
from support.optimizers import PAIRS
from torch.nn import Parameter

from speed_strategy.ops import FusedAdamW8bit
from speed_strategy.ops.accumulate import sum_into
from speed_strategy.ops.backend import describe_kernels
from speed_strategy.ops.native import cpu
from speed_strategy.ops.native.cpu import CpuLibrary
from speed_strategy.ops.native.interface import KernelError
from speed_strategy.ops.optim.adamw import ADAMW
from speed_strategy.ops.optim.grad_norm import sum_of_squares


def run_every_kernel(numel, threads=1):
    torch.set_num_threads(1)
    torch.manual_seed(0)
    entries = [make_entry(variant, numel, offsets=(1, 0, 2, 0, 3), step=3) for variant in ADAMW.variants]
    sources = [[torch.randn(numel).to(dtype) for _ in range(3)] for dtype in (F32, BF16, F16)]
    outs = list(torch.randn(3, numel))
    kinds = [FusedAdamW8bit, *(make for make, _ in PAIRS.values())]
    optimizers = [make([Parameter(torch.randn(numel).bfloat16())]) for make in kinds]
    set_grads(*optimizers)

    torch.set_num_threads(threads)
    adam_step([(options(), entries)])
    adam_step([(options(decoupled=False), entries)], grad_scale=torch.tensor(0.3), grad_limit=0.4)
    for out, tensors in zip(outs, sources, strict=True):
        sum_into(out, tensors, scale=0.3, add=True)
    sums = [sum_of_squares(tensors) for tensors in sources]
    for optimizer in optimizers * 2:
        optimizer.step()
    torch.set_num_threads(1)
    weights = [master for optimizer in reversed(optimizers) for master in masters(optimizer)]
    return [*sums, *weights, *outs, *(tensor for entry in entries for tensor in entry if tensor is not None)]


def assert_same_results(actual, expected):
    for tensor, other in zip(actual, expected, strict=True):
        assert_same_bits(tensor, other)


@pytest.fixture(params=["torch's threads", "own pool"])
def threaded(request, use_library):
    library = CpuLibrary()
    use_library(library)
    library.share_threads(request.param != "own pool")
    yield
    library.share_threads(True)


@pytest.mark.parametrize("instruction_set", ["baseline", "avx2", "avx512", "neon"])
def test_every_instruction_set_gives_the_same_bits(use_library, instruction_set):
    if instruction_set not in CpuLibrary().instruction_sets:
        pytest.skip(f"this CPU has no {instruction_set}")
    expected = run_every_kernel(5003)
    use_library(CpuLibrary(instruction_set))
    assert_same_results(run_every_kernel(5003), expected)


def test_emulated_cuda_updates_give_the_cpus_bits(request):
    expected = run_every_kernel(5003)
    request.getfixturevalue("emulated_gpu")
    # The sums of squares and LAMB's weight come first: their sums are added in another order there.
    assert_same_results(run_every_kernel(5003)[4:], expected[4:])


def test_dispatch_agrees_with_torchs():
    label = {"AVX512": "AVX-512", "AVX2": "AVX2"}.get(torch.backends.cpu.get_cpu_capability())
    if label is None or "ATEN_CPU_CAPABILITY" in os.environ:
        pytest.skip("torch names no x86 instruction set here")
    assert describe_kernels(torch.device("cpu")) == f"native CPU ({label})"


def test_results_do_not_depend_on_the_number_of_threads(threaded):
    assert_same_results(run_every_kernel(200_003, threads=3), run_every_kernel(200_003))


def test_reference_sum_does_not_depend_on_the_number_of_threads():
    tensors = [torch.randn(200_003, dtype=torch.float64).exp()]
    expected = sum_of_squares(tensors)
    torch.set_num_threads(3)
    assert sum_of_squares(tensors) == expected


def test_all_threads_flush_subnormals_as_the_caller_does(threaded):
    tiny, out = torch.full((1 << 22,), 1e-40), torch.empty(1 << 22)
    torch.set_num_threads(3)
    sum_into(out, [tiny, tiny])
    try:
        if not torch.set_flush_denormal(True):
            pytest.skip("this CPU can't flush subnormals")
        sum_into(out, [tiny, tiny])
    finally:
        torch.set_flush_denormal(False)
    assert not out.any()
    assert (tiny + tiny).all()


def test_several_python_threads_may_call_at_once(threaded):
    tensors = [torch.randn(300_000) for _ in range(4)]
    expected = [sum_of_squares([tensor]) for tensor in tensors]
    torch.set_num_threads(2)
    with ThreadPoolExecutor(4) as executor:
        assert list(executor.map(lambda tensor: sum_of_squares([tensor]), tensors * 10)) == expected * 10


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_forked_child_gets_as_many_new_threads_as_torch_allows(threaded):
    tensors = [torch.ones(1 << 20)]
    torch.set_num_threads(3)
    assert sum_of_squares(tensors) == 1 << 20
    if (child := os.fork()) == 0:
        started = 99
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(60)
            before = psutil.Process().num_threads()
            if sum_of_squares(tensors) == 1 << 20:
                started = psutil.Process().num_threads() - before
        finally:
            os._exit(started)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 2


@pytest.mark.skipif(sys.platform != "linux", reason="only there do the kernels run on torch's threads")
def test_forked_child_that_is_first_to_import_the_ops_does_not_hang():
    script = """
import os, signal, torch, speed_strategy
torch.set_num_threads(2)
weight = torch.ones(1 << 20)
weight.grad = weight.abs()
if (child := os.fork()) == 0:
    grad_norm = speed_strategy.ops.grad_norm
    signal.alarm(20)
    os._exit(int(grad_norm(weight) != 1024))
assert os.waitpid(child, 0)[1] == 0
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_unusable_library_says_how_to_rebuild(monkeypatch, tmp_path):
    with pytest.raises(KernelError, match=r"has no speed_newer_f32_\w+: reinstall"):
        CpuLibrary().load("newer", (F32,))
    monkeypatch.setattr(cpu, "_ABI", 0)
    with pytest.raises(KernelError, match="another version of the source: reinstall"):
        CpuLibrary()
    (tmp_path / "broken").write_bytes(b"not a library")
    monkeypatch.setattr(cpu, "library_path", lambda: tmp_path / "broken")
    with pytest.raises(KernelError, match=r"doesn't load .*: reinstall"):
        CpuLibrary()

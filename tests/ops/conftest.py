import functools
from collections import Counter

import pytest
import torch
from ops.emulator import EmulatedGpu

from speed_strategy.ops import backend
from speed_strategy.ops.core import plans
from speed_strategy.ops.loss import linear_chunks
from speed_strategy.ops.loss.linear_chunks import Method
from speed_strategy.ops.native.cpu import CpuLibrary, Trait
from speed_strategy.ops.native.cuda import CudaLibrary
from speed_strategy.ops.products import kernels

_UNCACHED_NATIVE = backend._native.__wrapped__


@pytest.fixture(scope="session")
def kernel_folder(tmp_path_factory):
    return tmp_path_factory.mktemp("kernels")


@pytest.fixture(autouse=True)
def _strict_and_seeded(monkeypatch, kernel_folder):
    monkeypatch.setenv("SPEED_REQUIRE_NATIVE", "1")
    monkeypatch.setenv("SPEED_CACHE_DIR", str(kernel_folder / "cache"))
    monkeypatch.setattr(plans, "_plans", {})
    torch.manual_seed(0)
    threads = torch.get_num_threads()
    # OpenMP crawls when other processes hold the cores. The tests of threads ask for more.
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def use_library(monkeypatch):
    """Serve every device from this library (or this reason for having none), as a new process would."""

    def use(library):
        monkeypatch.setattr(backend, "_library", lambda device: library)
        monkeypatch.setattr(backend, "_native", functools.cache(_UNCACHED_NATIVE))
        monkeypatch.setattr(backend, "_warned_device_types", set())
        monkeypatch.setattr(plans, "_plans", {})

    return use


@pytest.fixture
def use_cpu(use_library, monkeypatch):
    """Multiply every dtype on this instruction set. With "baseline", torch's products are only widened."""

    def use(instruction_set):
        if instruction_set not in (*CpuLibrary().instruction_sets, "baseline"):
            pytest.skip(f"this CPU has no {instruction_set}")
        library = CpuLibrary(None if instruction_set == "baseline" else instruction_set)
        as_zen_4 = library.traits & ~Trait.AMX | Trait.AMD | Trait.AVX512
        library.traits = Trait(0) if instruction_set == "baseline" else as_zen_4
        use_library(library)
        monkeypatch.setattr(kernels, "cpu_multiplies_bf16", lambda: Trait.BF16 in library.traits)

    return use


@pytest.fixture(params=["avx2", "avx512"])
def each_cpu(request, use_cpu):
    use_cpu(request.param)


@pytest.fixture
def kernel_calls(monkeypatch):
    """How often each kernel for products and attention has run, so that a test can't pass by falling back."""
    counts, load = Counter(), kernels._load
    monkeypatch.setattr(kernels, "_load", lambda library, name: counts.update([name]) or load(library, name))
    return counts


@pytest.fixture
def emulated_gpu(use_library, kernel_folder):
    """Run the CUDA kernels on CPU tensors."""
    gpu = EmulatedGpu(kernel_folder)
    use_library(CudaLibrary(gpu))
    return gpu


@pytest.fixture(params=["cpu", "emulated", "reference", "cuda"])
def device(request, monkeypatch):
    """Where a test puts its tensors, once for each implementation of the ops."""
    if request.param == "cuda":
        if not torch.cuda.is_available():
            pytest.skip("needs a GPU")
        return torch.device("cuda", 0)
    if request.param == "emulated":
        request.getfixturevalue("emulated_gpu")
    if request.param == "reference":
        monkeypatch.setattr(backend, "_native", lambda op, variant, device: op.reference)
    return torch.device("cpu")


@pytest.fixture
def out_dtype_on_cpu():
    """Give the CPU the products with an `out_dtype` that only CUDA has. Returns those that it is to refuse."""
    if "dtype" not in torch.ops.aten.mm.overloads():
        pytest.skip("this torch has no out_dtype")
    refused = set()

    def product(name, left, right, out=None, start=0):
        if name in refused:
            raise RuntimeError("refused")
        assert left.dtype == right.dtype != torch.float32
        result = start + left.float() @ right.float()
        return result if out is None else out.copy_(result)

    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("mm.dtype", lambda left, right, dtype: product("mm", left, right), "CPU")
        library.impl("mm.dtype_out", lambda left, right, dtype, *, out: product("mm", left, right, out), "CPU")
        library.impl("addmm.dtype_out", lambda c, a, b, dtype, *, out: product("addmm", a, b, out, c), "CPU")
        yield refused


@pytest.fixture
def use_method(request, monkeypatch):
    """Multiply CPU tensors as a GPU does with this method."""

    def use(method):
        if method in (Method.ACCUMULATE, Method.ADD_FP32):
            request.getfixturevalue("out_dtype_on_cpu")
        if method is Method.OURS and Trait.PRODUCTS not in kernels.traits():
            pytest.skip("needs AVX2")
        slices = linear_chunks.class_slices
        device = torch.device("cpu" if method is Method.OURS else "cuda")
        monkeypatch.setattr(linear_chunks, "choose_method", lambda device, dtype: method)
        monkeypatch.setattr(linear_chunks, "products_reach_fp32", lambda device: method is not Method.ADD_16_BIT)
        monkeypatch.setattr(linear_chunks, "class_slices", lambda classes, _, method: slices(classes, device, method))
        monkeypatch.setattr(linear_chunks, "_WIDENED_CLASSES", 32)
        monkeypatch.setattr(linear_chunks, "_CPU_PIECE", 1)

    return use

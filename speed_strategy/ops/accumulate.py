"""Sum gradients from several ranks or micro-batches in fp32."""

import ctypes
import functools
from collections.abc import Callable, Sequence
from threading import get_ident
from typing import Any

import torch
from torch import Tensor

from speed_strategy.ops.backend import CudaOp, Op
from speed_strategy.ops.core.table import checked_pointers
from speed_strategy.ops.core.tensors import KERNEL_DTYPES, divide_up, pack_width, pieces, sample
from speed_strategy.ops.native.cpu import CpuKernel
from speed_strategy.ops.native.cuda import THREADS, CudaModule

# kChunk and kMostSources in csrc/cuda/sum_into.cu.
_CUDA_CHUNK = 8 * THREADS
_CUDA_SOURCES = 256


def sum_into(out: Tensor, sources: Sequence[Tensor], *, scale: float = 1.0, add: bool = False) -> None:
    """Set `out = (out if add else 0) + scale * sum(sources)`, summing in fp32 or wider, in the order given.

    All tensors are contiguous and have the same number of elements. `out` may itself be one of the sources.
    """
    if not sources:
        raise ValueError("sum_into got no sources. Pass at least one.")
    checked_pointers("out", [out], [out.numel()], out.device)
    checked_pointers("Each source", sources, [out.numel()] * len(sources), out.device)
    if out.dtype == torch.float32 and len({source.dtype for source in sources}) == 1:
        SUM_INTO.select((sources[0].dtype,), out.device)(out, sources, float(scale), add)
        torch.autograd.graph.increment_version(out)
    else:
        _reference(out, sources, scale, add)


@torch.no_grad()
def _reference(out: Tensor, sources: Sequence[Tensor], scale: float, add: bool) -> None:
    dtype = torch.promote_types(out.dtype, torch.float32)
    out, sources = out.view(-1), [source.view(-1) for source in sources]
    if not out.is_cpu and out.dtype == dtype and len(sources) == 1 and scale == 1:
        (out.add_ if add else out.copy_)(sources[0])
        return
    for piece in pieces(out):
        total = sources[0][piece].to(dtype, copy=True)
        for source in sources[1:]:
            total += source[piece]
        if not add:
            torch.mul(total, scale, out=out[piece])
        else:
            out[piece].add_(total if scale == 1 else total.mul_(scale))


def _cpu(kernel: CpuKernel, out: Tensor, sources: Sequence[Tensor], scale: float, add: bool) -> None:
    pointers = (ctypes.c_void_p * len(sources))(*map(Tensor.data_ptr, sources))
    kernel(out, pointers, len(sources), out.numel(), scale, int(add), elements=out.numel())


@functools.lru_cache(1024)
def _prepared(module: CudaModule, thread: int, count: int, numel: int, *options: Any) -> tuple[Any, Callable[[], None]]:
    """A launch, and the array that it reads its pointers from. That is written in place, so each thread has its own."""
    pointers = (ctypes.c_void_p * (2 + _CUDA_SOURCES))()
    target, earlier = ctypes.c_void_p.from_buffer(pointers), ctypes.c_void_p.from_buffer(pointers, 8)
    sources = (ctypes.c_void_p * _CUDA_SOURCES).from_buffer(pointers, 16)
    blocks = divide_up(numel, _CUDA_CHUNK)
    return pointers, module.prepare("sum_into", target, earlier, sources, count, numel, *options, blocks=blocks)


def _cuda(module: CudaModule, out: Tensor, sources: Sequence[Tensor], scale: float, add: bool) -> None:
    def launch(target: Tensor, earlier: Tensor | None, some: Sequence[Tensor], scale: float, add: bool) -> None:
        aligned = pack_width(0, target, earlier, *some) > 1
        pointers, run = _prepared(module, get_ident(), len(some), out.numel(), scale, add, aligned)
        addresses = [target.data_ptr(), None if earlier is None else earlier.data_ptr(), *map(Tensor.data_ptr, some)]
        pointers[: len(addresses)] = addresses
        run()

    # What doesn't fit the last launch is summed beforehand, and not in `out`, which may be a later source.
    earlier, last = None, (len(sources) - 1) // _CUDA_SOURCES * _CUDA_SOURCES
    for start in range(0, last, _CUDA_SOURCES):
        total = torch.empty_like(out) if earlier is None else earlier
        launch(total, earlier, sources[start : start + _CUDA_SOURCES], 1.0, False)
        earlier = total
    launch(out, earlier, sources[last:], scale, add)


def _example(run: Callable[..., None], variant: Any, device: torch.device) -> list[Tensor]:
    results, numel = [], _CUDA_CHUNK + 1003
    for offset, count, add in ((0, 1, False), (0, 5, True), (1, 2, True)):
        results.append(sample(numel, torch.float32, device, seed=0))
        sources = [sample(numel, variant[0], device, seed=seed + 1, offset=offset) for seed in range(count)]
        run(results[-1], sources, 0.3, add)
    return results


SUM_INTO = Op(
    name="sum_into",
    variants=[(dtype,) for dtype in KERNEL_DTYPES],
    reference=_reference,
    cpu=_cpu,
    cuda=CudaOp(_cuda, _example),
)

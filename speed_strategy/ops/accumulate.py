"""Sum gradients from several ranks or micro-batches in fp32."""

import ctypes
from collections.abc import Sequence

import torch
from torch import Tensor

from speed_strategy.ops.backend import Op
from speed_strategy.ops.native.cpu import CpuKernel
from speed_strategy.ops.table import checked_pointers
from speed_strategy.ops.tensors import KERNEL_DTYPES, pieces


def sum_into(out: Tensor, sources: Sequence[Tensor], *, scale: float = 1.0, add: bool = False) -> None:
    """Set `out = (out if add else 0) + scale * sum(sources)`, summing in fp32 or wider, in the order given.

    All tensors are contiguous and have the same number of elements. `out` may itself be one of the sources.
    """
    if not sources:
        raise ValueError("sum_into got no sources. Pass at least one.")
    checked_pointers("out", [out], [out.numel()], out.device)
    checked_pointers("Each source", sources, [out.numel()] * len(sources), out.device)
    # Only on the CPU does torch make temporaries to add one dtype to another, so only there is a kernel needed.
    if out.is_cpu and out.dtype == torch.float32 and len({source.dtype for source in sources}) == 1:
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


SUM_INTO = Op(name="sum_into", variants=[(dtype,) for dtype in KERNEL_DTYPES], reference=_reference, cpu=_cpu)

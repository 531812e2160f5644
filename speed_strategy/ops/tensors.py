"""Ways of walking over tensors that the ops share."""

from collections.abc import Iterator

import torch
from torch import Tensor

KERNEL_DTYPES = (torch.float32, torch.bfloat16, torch.float16)

# Plain torch makes a temporary for each operation, and pieces bound their size. A GPU needs longer ones to stay busy.
_CPU_PIECE = 1 << 20
_GPU_PIECE = 1 << 24


def pieces(tensor: Tensor) -> Iterator[slice]:
    """Cut a flat tensor's range into slices short enough for plain torch to work on."""
    length = _CPU_PIECE if tensor.is_cpu else _GPU_PIECE
    return (slice(start, start + length) for start in range(0, tensor.numel(), length))


def memory_order(tensor: Tensor) -> list[int]:
    """The permutation that makes a dense tensor (channels_last, transposed) contiguous without a copy."""
    return sorted(range(tensor.dim()), key=tensor.stride, reverse=True)


def sample(numel: int, dtype: torch.dtype, device: torch.device, *, seed: int, offset: int = 0) -> Tensor:
    """Normal values for an op's example, `offset` elements into their memory. The user's random stream is untouched."""
    values = torch.randn(
        offset + numel, dtype=torch.float32, device="cpu", generator=torch.Generator().manual_seed(seed)
    )
    return values.to(device, dtype)[offset:]


def widened(tensor: Tensor) -> Tensor:
    """The tensor in the dtype that references compute in: fp32, or float64 if it is that."""
    return tensor if tensor.dtype == torch.float64 else tensor.float()

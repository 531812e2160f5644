"""Ways of walking over tensors that the ops share."""

from collections.abc import Iterator

import torch
from torch import Tensor

KERNEL_DTYPES = (torch.float32, torch.bfloat16, torch.float16)

# Plain torch makes a temporary for each operation. At this length they stay at a few MiB, however large the tensor.
_PIECE = 1 << 20


def pieces(numel: int) -> Iterator[slice]:
    """Cut a flat tensor's range into slices short enough for plain torch to work on."""
    return (slice(start, start + _PIECE) for start in range(0, numel, _PIECE))


def memory_order(tensor: Tensor) -> list[int]:
    """The permutation that makes a dense tensor (channels_last, transposed) contiguous without a copy."""
    return sorted(range(tensor.dim()), key=tensor.stride, reverse=True)

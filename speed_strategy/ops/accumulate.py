"""Sum gradients from several ranks or micro-batches in fp32."""

from collections.abc import Sequence

import torch
from torch import Tensor

from speed_strategy.ops.tensors import pieces


def sum_into(out: Tensor, sources: Sequence[Tensor], *, scale: float = 1.0, add: bool = False) -> None:
    """Set `out = (out if add else 0) + scale * sum(sources)`, summing in fp32 or wider, in the order given.

    All tensors are contiguous and have the same number of elements. `out` may itself be one of the sources.
    """
    reference(out, sources, scale, add)


@torch.no_grad()
def reference(out: Tensor, sources: Sequence[Tensor], scale: float, add: bool) -> None:
    dtype = torch.promote_types(out.dtype, torch.float32)
    out, sources = out.view(-1), [source.view(-1) for source in sources]
    for piece in pieces(out.numel()):
        total = sources[0][piece].to(dtype, copy=True)
        for source in sources[1:]:
            total += source[piece]
        total *= scale
        if add:
            total += out[piece]
        out[piece] = total

"""The 2-norm of many tensors in one pass."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from speed_strategy.ops.tensors import pieces


def grad_norm(parameters: Tensor | Iterable[Tensor]) -> Tensor:
    grads = [p.grad for p in ([parameters] if isinstance(parameters, Tensor) else parameters) if p.grad is not None]
    return sum_of_squares(grads).sqrt().float() if grads else torch.zeros(())


def sum_of_squares(tensors: Sequence[Tensor]) -> Tensor:
    return reference(tensors)


@torch.no_grad()
def reference(tensors: Sequence[Tensor]) -> Tensor:
    total = tensors[0].new_zeros((), dtype=torch.float64)
    for tensor in tensors:
        values = (torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor).reshape(-1)
        dtype = torch.promote_types(values.dtype, torch.float32)
        for piece in pieces(values.numel()):
            total += values[piece].to(dtype).square().sum(dtype=torch.float64)
    return total

"""What the tensor subclasses that stand in for absent values share."""

import torch
from torch import Tensor

# Calls that a tensor can answer without its values.
METADATA = frozenset(
    [
        *(
            getattr(Tensor, name).__get__
            for name in (
                "shape", "dtype", "device", "layout", "ndim", "itemsize", "requires_grad", "grad_fn", "is_leaf",
                "is_cpu", "is_cuda", "is_meta", "is_sparse", "is_nested", "is_quantized", "grad",
            )
        ),
        *(
            getattr(Tensor, name)
            for name in (
                "size", "dim", "ndimension", "numel", "nelement", "element_size", "get_device", "is_floating_point",
                "is_complex", "__len__",
            )
        ),
        torch.numel,
        torch.is_floating_point,
        torch.is_complex,
    ]
)  # fmt: skip

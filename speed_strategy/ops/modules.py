"""The norms as modules. They are subclasses of torch's, so state dicts and rules that go by class still apply."""

from typing import Any

import torch
from torch import Tensor, nn

from speed_strategy.ops.norm import layer_norm, rms_norm


class RMSNorm(nn.RMSNorm):
    """`torch.nn.RMSNorm` over the last dimension, on `rms_norm`. `forward` takes that function's keywords."""

    eps: float

    def __init__(
        self,
        normalized_shape: int,
        eps: float = 1e-6,
        elementwise_affine: bool = True,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(normalized_shape, eps, elementwise_affine, device, dtype)
        _check_one_dimension(self)

    def forward(self, input: Tensor, *, residual: Tensor | None = None, out_dtype: torch.dtype | None = None) -> Any:
        _check_width(self, input)
        return rms_norm(input, self.weight, self.eps, residual=residual, out_dtype=out_dtype)


class LayerNorm(nn.LayerNorm):
    """`torch.nn.LayerNorm` over the last dimension, on `layer_norm`. `forward` takes that function's keywords."""

    def __init__(
        self,
        normalized_shape: int,
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(normalized_shape, eps, elementwise_affine, bias, device, dtype)
        _check_one_dimension(self)

    def forward(self, input: Tensor, *, residual: Tensor | None = None, out_dtype: torch.dtype | None = None) -> Any:
        _check_width(self, input)
        return layer_norm(input, self.weight, self.bias, self.eps, residual=residual, out_dtype=out_dtype)


def _check_one_dimension(module: RMSNorm | LayerNorm) -> None:
    if len(module.normalized_shape) != 1:
        name = type(module).__name__
        raise ValueError(
            f"{name} works along the last dimension only, but normalized_shape={module.normalized_shape}. "
            "Flatten those dimensions, or use torch's module."
        )


def _check_width(module: RMSNorm | LayerNorm, input: Tensor) -> None:
    # Without a weight, the function has nothing to compare the width with.
    if input.shape[-1:] != module.normalized_shape:
        raise ValueError(
            f"{type(module).__name__} needs input whose last dimension is {module.normalized_shape[0]}, "
            f"but got shape {list(input.shape)}."
        )

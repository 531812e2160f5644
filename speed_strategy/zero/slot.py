"""A parameter's place in its bucket."""

import torch
from torch import Tensor
from torch.nn import Parameter

from speed_strategy.ops.stand_ins import has_aliases
from speed_strategy.zero.layout import Layout


def can_leave_its_storage(param: Parameter) -> bool:
    return type(param) is Parameter and not _is_watched(param)


def _is_watched(param: Parameter) -> bool:
    """Whether anything else looks at the parameter's memory, or at its gradient while autograd computes it."""
    return bool(param._backward_hooks or param._post_accumulate_grad_hooks) or has_aliases(param)


class Slot:
    """Elements are numbered in the parameter's memory order, so that a `channels_last` weight flattens to a view."""

    def __init__(self, name: str, param: Parameter, layout: Layout, index: int, rank: int, device: torch.device):
        self.name = name
        self.param = param
        self.shape = param.shape
        self.dtype = param.dtype
        self.device = device
        self.span = layout.spans[index]
        self.segments = {owner: segment for owner in layout.owners(index) if (segment := layout.segment(index, owner))}
        self.segment = self.segments.get(rank)
        dense = torch.empty_like(param, device="meta")
        self.strides = dense.stride()
        self.contiguous = dense.is_contiguous()
        self._references = 0

    def count_references(self) -> None:
        """Note how many in C++ refer to the parameter while only the engine uses it."""
        self._references = self.param._use_count()  # type: ignore[attr-defined]

    def is_in_use(self) -> bool:
        """Autograd, TorchScript and an op under way refer to the parameter itself, and not to its storage."""
        return _is_watched(self.param) or self.param._use_count() > self._references  # type: ignore[attr-defined]

    def require_unchanged(self) -> None:
        param = self.param
        if (param.shape, param.dtype, param.device) != (self.shape, self.dtype, self.device):
            raise RuntimeError(
                f"{self.name} changed from {tuple(self.shape)} {self.dtype} on {self.device} to "
                f"{tuple(param.shape)} {param.dtype} on {param.device} during training, and its optimizer "
                "state no longer fits. Make such changes before fit(), or between two fits."
            )

    def on_meta(self, dtype: torch.dtype | None = None) -> Tensor:
        return torch.empty_strided(self.shape, self.strides, dtype=dtype or self.dtype, device="meta")

    def flatten(self, tensor: Tensor) -> Tensor:
        """A view if `tensor` is laid out as the parameter was, else a copy."""
        if self.contiguous:
            return tensor.contiguous().view(-1)
        if tensor.stride() != self.strides:
            tensor = tensor.new_empty_strided(self.shape, self.strides).copy_(tensor)
        return tensor.as_strided((tensor.numel(),), (1,))

    def unflatten(self, flat: Tensor) -> Tensor:
        return flat.as_strided(self.shape, self.strides)

    def view_in(self, buffer: Tensor) -> Tensor:
        return self.unflatten(buffer[self.span])

    def owned(self, tensor: Tensor) -> Tensor:
        """This rank's elements of a tensor that is shaped like the parameter."""
        assert self.segment is not None
        return self.flatten(tensor)[self.segment.in_parameter]

"""What user code finds in `.grad` while the gradient is sharded."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from speed_strategy.ops.metadata import METADATA
from speed_strategy.zero.slot import Slot


class LazyGrad(Tensor):
    """A tensor without storage that, at first use, becomes the whole gradient that DDP would have left there."""

    value: Tensor | None
    fetch: Callable[[], Tensor] | None

    def __new__(cls, slot: Slot, fetch: Callable[[], Tensor]) -> "LazyGrad":
        grad = Tensor._make_wrapper_subclass(cls, slot.shape, slot.strides, dtype=slot.dtype, device=slot.device)
        grad.value = None
        grad.fetch = fetch
        return grad

    def resolve(self) -> Tensor:
        if self.value is None:
            assert self.fetch is not None
            with torch.inference_mode(False), torch.no_grad():
                self.value = self.fetch()
            self.fetch = None
        return self.value

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in METADATA and args and args[0].value is None:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **(kwargs or {}))
        return _call_resolved(func, args, kwargs)

    # C++ callers, autograd's accumulation among them, pass by __torch_function__.
    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return _call_resolved(func, args, kwargs)


def _call_resolved(func: Any, args: Any, kwargs: Any) -> Any:
    args, kwargs = tree_map_only(LazyGrad, LazyGrad.resolve, (args, kwargs or {}))
    return func(*args, **kwargs)

"""A lazy tensor stands in a state dict for a tensor whose values are on other ranks, or still in a file."""

import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from speed_strategy._compat import DisableTorchFunctionSubclass, tree_map_only
from speed_strategy.ops.core.stand_ins import METADATA, make_stand_in
from speed_strategy.zero.offload.placement import HOST

# How many elements are read, converted or written at a time.
BLOCK = 2**22

_WITHOUT_VALUES = METADATA | {Tensor.stride, Tensor.is_contiguous, Tensor.nbytes.__get__}  # type: ignore[attr-defined]


class LazyTensor(Tensor):
    """A dense host tensor without storage. It gets its values, and keeps them, if user code does more than copy it.

    `read(start, stop)` gives a new flat tensor of those elements, numbered in memory order.
    """

    fetched: Tensor | None
    _read: Callable[[int, int], Tensor]

    def __new__(cls, like: Tensor, read: Callable[[int, int], Tensor], requires_grad: bool = False) -> "LazyTensor":
        options = {"dtype": like.dtype, "device": HOST, "requires_grad": requires_grad}
        with torch.inference_mode(False):
            tensor = make_stand_in(cls, like.shape, like.stride(), lambda: itself().resolve(), **options)
        itself: Any = weakref.ref(tensor)
        tensor.fetched, tensor._read = None, read
        return tensor

    def span(self, start: int, stop: int) -> Tensor:
        with torch.inference_mode(False), torch.no_grad():
            if self.fetched is not None:
                return flat(self.fetched)[start:stop].clone()
            return self._read(start, stop) if stop > start else torch.empty(0, dtype=self.dtype, device=HOST)

    def full(self) -> Tensor:
        """The values, which this object doesn't keep."""
        if self.fetched is not None:
            return self.fetched
        with torch.inference_mode(False):
            return self.span(0, self.numel()).as_strided(self.shape, self.stride()).data

    def resolve(self) -> Tensor:
        self.fetched = self.full()
        return self.fetched

    def cast(self, dtype: torch.dtype) -> "LazyTensor":
        """As `to`, but it reads nothing yet."""
        like = torch.empty_strided(self.shape, self.stride(), dtype=dtype, device="meta")
        return LazyTensor(like, lambda start, stop: self.span(start, stop).to(dtype))

    def as_parameter(self, requires_grad: bool) -> "LazyTensor":
        """A lazy tensor that passes for a `Parameter`, and gives this object when it is detached."""
        param = LazyTensor(self, self.span, requires_grad)
        vars(param).update(_is_param=True, _detached=self)
        return param

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.resolve().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.full() if self.fetched is None else self.fetched.clone()

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if args and isinstance(args[0], LazyTensor):
            if func is Tensor.detach:
                return vars(args[0]).get("_detached", args[0])
            if func in _WITHOUT_VALUES and args[0].fetched is None:
                with DisableTorchFunctionSubclass():
                    return func(*args, **(kwargs or {}))
        elif func is Tensor.copy_ and len(args) > 1 and isinstance(args[1], LazyTensor):
            return func(args[0], args[1].full(), *args[2:], **(kwargs or {}))
        return cls.__torch_dispatch__(func, types, args, kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = tree_map_only(LazyTensor, LazyTensor.resolve, (args, kwargs or {}))
        return func(*args, **kwargs)


def fetching(like: Tensor, fetch: Callable[[], Tensor]) -> LazyTensor:
    """A lazy tensor for values that can only be fetched all at once."""
    return LazyTensor(like, lambda start, stop: flat_as(like, fetch())[start:stop].to(HOST, copy=True))


def dense_like(tensor: Tensor) -> Tensor:
    """A meta tensor with the same shape and dtype, and with the same strides unless they leave gaps or overlap."""
    like = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
    return torch.empty_like(like)


def flat(tensor: Tensor) -> Tensor:
    """The elements in the memory order of `dense_like(tensor)`. A view, if the tensor is dense."""
    return flat_as(dense_like(tensor), tensor)


def flat_as(like: Tensor, tensor: Tensor) -> Tensor:
    """The elements in the memory order of `like`, which is dense. A view, if the tensor has its strides."""
    tensor = tensor.detach()
    if tensor.stride() != like.stride():
        tensor = torch.empty_like(like, device=tensor.device).copy_(tensor)
    return tensor.as_strided((tensor.numel(),), (1,))


def blocks(tensor: Tensor) -> Iterator[Tensor]:
    """`flat(tensor)` in bounded pieces."""
    if isinstance(tensor, LazyTensor):
        size = tensor.numel()
        return (tensor.span(start, min(start + BLOCK, size)) for start in range(0, size, BLOCK))
    return iter(flat(tensor).split(BLOCK))


def copy_of(tensor: Tensor) -> Tensor:
    """An ordinary tensor that depends on no file."""
    if isinstance(tensor, LazyTensor):
        return tensor.full()
    with torch.inference_mode(False):
        return tensor.clone() if type(tensor) is Tensor and not tensor.requires_grad else tensor

"""What Python and the kernels agree on: the names of types, and how arguments are passed."""

import ctypes
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

# The template arguments that a kernel is compiled with: dtypes, and sizes such as a row's width.
Variant = tuple[torch.dtype | int, ...]

# The widest access of a GPU thread, in bytes.
ALIGNMENT = 16

_TYPE_NAMES = {torch.float32: "f32", torch.bfloat16: "bf16", torch.float16: "f16", torch.int16: "i16"}


class KernelError(RuntimeError):
    """A native kernel couldn't be loaded or run. The message is a phrase that says why, and what to do."""


def template_arguments(variant: Variant) -> list[str]:
    return [_TYPE_NAMES[item] if isinstance(item, torch.dtype) else str(int(item)) for item in variant]


def c_argument(value: Any) -> Any:
    """A tensor becomes a pointer, None a null pointer, an int an i64 and a float a float. ctypes values stay."""
    if isinstance(value, Tensor):
        return ctypes.c_void_p(value.data_ptr())
    if value is None:
        return ctypes.c_void_p()
    if isinstance(value, int):
        return ctypes.c_int64(value)
    if isinstance(value, float):
        return ctypes.c_float(value)
    return value


class Arguments(list):
    """A launch's arguments as ctypes values. `address` is that of an array of pointers to them, as CUDA takes it."""

    def __init__(self, values: Iterable[Any]) -> None:
        super().__init__(map(c_argument, values))
        self._pointers = (ctypes.c_void_p * len(self))(*map(ctypes.addressof, self))
        self.address = ctypes.addressof(self._pointers)

"""Chooses between an op's native kernels and its plain-torch reference."""

import functools
import os
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from speed_strategy.ops.native.cpu import CpuLibrary
from speed_strategy.ops.native.cuda import CudaLibrary, CudaModule
from speed_strategy.ops.native.interface import KernelError, Variant, template_arguments

OPS: list["Op"] = []

_warned_device_types: set[str] = set()


class FallbackWarning(RuntimeWarning):
    """An op runs on plain torch, because its native kernel isn't available."""


@dataclass(frozen=True)
class CudaOp:
    """An op's launch code, and what a newly compiled kernel is checked with.

    `example(run, variant, device)` calls `run` on small fixed inputs and returns the results. They have to be the same
    whether `run` is the kernel or the reference.

    An op may have too many variants to list. Then `specialize` takes the op's arguments and gives the variant to
    compile for them, and `samples` are those that the compile check builds.
    """

    launch: Callable[..., Any]
    example: Callable[[Callable[..., Any], Variant, torch.device], list[Tensor]]
    specialize: Callable[..., Variant] | None = None
    samples: Sequence[Variant] = ()


@dataclass(frozen=True, kw_only=True, eq=False)
class Op:
    """An op's implementations. All take the same arguments, the native ones after their loaded kernel.

    Attributes:
        name: The stem of its files, csrc/cpu/ops/NAME.cpp and csrc/cuda/NAME.cu.
        variants: The combinations of types that have kernels. An op that is called through `run` has none: its one CPU
            kernel reads the types at run time, and its CUDA kernel is specialised.
        cpu: None for an op that serves only GPUs.
    """

    name: str
    variants: Sequence[Variant] = ()
    reference: Callable[..., Any]
    cpu: Callable[..., Any] | None
    cuda: CudaOp

    def __post_init__(self) -> None:
        OPS.append(self)

    def select(self, variant: Variant, device: torch.device) -> Callable[..., Any]:
        """The implementation to call. Types with no kernel anywhere, such as float64, get the reference quietly."""
        return self._implementation(variant, device) if variant in self.variants else self.reference

    def run(self, device: torch.device, *arguments: Any) -> Any:
        """Call the implementation that suits these arguments, all of whose tensors have dtypes with kernels."""
        variant: Variant = ()
        if isinstance(_library(device), CudaLibrary) and self.cuda.specialize:
            variant = self.cuda.specialize(*arguments)
        return self._implementation(variant, device)(*arguments)

    def _implementation(self, variant: Variant, device: torch.device) -> Callable[..., Any]:
        native = _native(self, variant, device)
        if isinstance(native, str):
            _report_fallback(self.name, device, native)
            return self.reference
        return native


def describe_kernels(device: torch.device) -> str:
    """A short phrase that says what runs the ops on this device."""
    if device.type == "cuda" and device.index is None and torch.cuda.is_available():
        device = torch.device("cuda", torch.cuda.current_device())
    library = _library(device)
    return f"plain torch ({library})" if isinstance(library, str) else library.description


@functools.cache
def _library(device: torch.device) -> CpuLibrary | CudaLibrary | str:
    """The device's kernels, or the reason why it has none."""
    try:
        if device.type == "cpu":
            return CpuLibrary()
        if device.type == "cuda":
            return CudaLibrary.open(device)
    except KernelError as error:
        return str(error)
    return f"there are kernels only for cpu and cuda, not for {device.type}"


@functools.cache
def _native(op: Op, variant: Variant, device: torch.device) -> Callable[..., Any] | str:
    """The op bound to its kernel, or the reason why it has none."""
    library = _library(device)
    if isinstance(library, str):
        return library
    try:
        if isinstance(library, CpuLibrary):
            return op.reference if op.cpu is None else functools.partial(op.cpu, library.load(op.name, variant))
        module = library.load(op.name, variant, check=functools.partial(_check, op, variant, device))
        return functools.partial(op.cuda.launch, module)
    except KernelError as error:
        return str(error)


def _check(op: Op, variant: Variant, device: torch.device, module: CudaModule) -> None:
    check_kernel(op, functools.partial(op.cuda.launch, module), variant, device)


def check_kernel(op: Op, kernel: Callable[..., Any], variant: Variant, device: torch.device) -> None:
    """Raise a KernelError unless the kernel gives the reference's results on the op's example."""
    actual, expected = (op.cuda.example(run, variant, device) for run in (kernel, op.reference))
    try:
        torch.testing.assert_close(actual, expected)
    except AssertionError as error:
        name = f"{op.name}<{', '.join(template_arguments(variant))}>"
        detail = " ".join(str(error).split())
        raise KernelError(f"{name} gave a wrong result on {device}, which is a bug to report: {detail}") from error


def _report_fallback(name: str, device: torch.device, reason: str) -> None:
    if os.environ.get("SPEED_REQUIRE_NATIVE", "0") not in ("", "0"):
        raise KernelError(
            f"SPEED_REQUIRE_NATIVE is set, but {name} has no native kernel on {device}, because {reason}."
        )
    if device.type not in _warned_device_types:
        _warned_device_types.add(device.type)
        message = f"speed-strategy is using slower, plain torch ops on {device.type}, because {reason}."
        warnings.warn(message, FallbackWarning, stacklevel=5)

"""Runs each op's kernel beside its reference, on any device."""

import importlib
import pkgutil
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from speed_strategy import ops
from speed_strategy.ops import backend
from speed_strategy.ops.backend import OPS, Op
from speed_strategy.ops.native.cuda import CudaLibrary
from speed_strategy.ops.native.interface import KernelError, Variant


@dataclass(frozen=True)
class Verdict:
    """`checked` counts the variants whose kernels gave the reference's results. It stops at a `problem`."""

    op: str
    checked: int
    problem: str | None = None


def all_ops() -> list[Op]:
    # An op is listed once its module has been imported. `native` has none, and needs cuda-bindings.
    for module in pkgutil.walk_packages(ops.__path__, f"{ops.__name__}."):
        if not module.name.startswith(f"{ops.__name__}.native."):
            importlib.import_module(module.name)
    return OPS


def verify_ops(device: torch.device, *, most_variants: int | None = None) -> Iterator[Verdict]:
    """One for each op that serves this kind of device. A CUDA `device` needs its index."""
    on_gpu = isinstance(backend._library(device), CudaLibrary)
    for op in sorted(all_ops(), key=lambda op: op.name):
        if op.cpu is None and device.type == "cpu" and not on_gpu:
            continue
        checked, problem = 0, None
        for variant in (*op.variants, *op.cuda.samples)[:most_variants]:
            try:
                _verify(op, variant, device, variant if on_gpu or op.variants else ())
            except RuntimeError as error:
                problem = " ".join(str(error).split())
                break
            checked += 1
        yield Verdict(op.name, checked, problem)


def _verify(op: Op, variant: Variant, device: torch.device, compiled_for: Variant) -> None:
    if isinstance(kernel := backend._native(op, compiled_for, device), str):
        raise KernelError(kernel)
    backend.check_kernel(op, kernel, variant, device)

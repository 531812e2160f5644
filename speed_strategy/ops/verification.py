"""Runs each op's kernel beside its reference, on any device."""

import importlib
import pkgutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from speed_strategy import ops
from speed_strategy.ops import backend
from speed_strategy.ops.backend import OPS, Op
from speed_strategy.ops.native.cuda import CudaLibrary
from speed_strategy.ops.native.interface import KernelError, Variant, template_arguments
from speed_strategy.ops.tensors import sample


@dataclass(frozen=True)
class Verdict:
    """`checked` counts the variants whose kernels gave the reference's results. It stops at a `problem`."""

    op: str
    checked: int
    problem: str | None = None


def all_ops() -> list[Op]:
    # An op is listed once its module has been imported.
    for module in pkgutil.iter_modules(ops.__path__):
        importlib.import_module(f"{ops.__name__}.{module.name}")
    return OPS


def verify_ops(device: torch.device, *, most_variants: int | None = None) -> Iterator[Verdict]:
    """One for each op that has a kernel for this kind of device. A CUDA `device` needs its index."""
    on_gpu = isinstance(backend._library(device), CudaLibrary)
    for op in sorted(all_ops(), key=lambda op: op.name):
        if op.cuda is None and on_gpu:
            continue
        checked, problem = 0, None
        for variant in (*op.variants, *(op.cuda.samples if op.cuda else ()))[:most_variants]:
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
    example = op.cuda.example if op.cuda else _CPU_EXAMPLES[op.name]
    try:
        torch.testing.assert_close(example(kernel, variant, device), example(op.reference, variant, device))
    except AssertionError as error:
        name = f"{op.name}<{', '.join(template_arguments(variant))}>"
        raise KernelError(f"{name} gave a wrong result, which is a bug to report: {error}") from error


def _sum_example(run: Callable[..., None], variant: Any, device: torch.device) -> list[Tensor]:
    out = sample(1003, torch.float32, device, seed=0)
    run(out, [sample(1003, variant[0], device, seed=seed, offset=seed) for seed in (1, 2)], 0.5, True)
    return [out]


# For the ops that have no CUDA kernel, and so no example of their own.
_CPU_EXAMPLES = {"sum_into": _sum_example}

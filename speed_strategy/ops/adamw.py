"""One Adam or AdamW step over many tensors, with unscaling, clipping and skipping folded in."""

import ctypes
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from speed_strategy.ops.backend import CudaOp, Op
from speed_strategy.ops.master import EXTRA_DTYPES, join_master, split_master
from speed_strategy.ops.native.cpu import CpuKernel
from speed_strategy.ops.native.cuda import CudaModule
from speed_strategy.ops.native.interface import Variant
from speed_strategy.ops.table import TensorTable
from speed_strategy.ops.tensors import pieces, sample

_CPU_CHUNK = 1 << 16
_CUDA_CHUNK = 1 << 12

# The dtypes of the weight, the gradient, the moments and, if there is one, the extra.
_VARIANTS: list[Variant] = [
    (torch.float32, torch.float32, torch.float32),
    *((dtype, grad, torch.float32, extra) for dtype, extra in EXTRA_DTYPES.items() for grad in (dtype, torch.float32)),
    *((dtype, grad, dtype) for dtype in EXTRA_DTYPES for grad in (dtype, torch.float32)),
]
_FORMATS = {*_VARIANTS, (torch.float64, torch.float64, torch.float64), (torch.float64, torch.float32, torch.float64)}


@dataclass(frozen=True, kw_only=True)
class AdamOptions:
    lr: float
    beta1: float
    beta2: float
    eps: float
    weight_decay: float
    decoupled: bool
    maximize: bool
    # What decoupled decay multiplies `weight_decay` by, if that isn't `lr`.
    decay_rate: float | None = None

    @property
    def keep(self) -> float:
        """The part of a weight that decoupled decay leaves."""
        rate = self.lr if self.decay_rate is None else self.decay_rate
        return 1 - rate * self.weight_decay if self.decoupled else 1

    @classmethod
    def from_group(cls, group: Mapping[str, Any]) -> "AdamOptions":
        """Read a parameter group of torch's Adam or AdamW."""
        return cls(
            lr=float(group["lr"]),
            beta1=float(group["betas"][0]),
            beta2=float(group["betas"][1]),
            eps=float(group["eps"]),
            weight_decay=float(group["weight_decay"]),
            decoupled=group["decoupled_weight_decay"],
            maximize=group["maximize"],
        )


class AdamTensors(NamedTuple):
    """A parameter, or any slice of one: contiguous tensors of equal length, and a 0-dim fp32 `step` of its own.

    `grad` is fp32 or has the weight's dtype. A 16-bit weight either has an `extra` from `split_master` and fp32
    moments, or, as in torch, no extra and moments of its own dtype.
    """

    weight: Tensor
    grad: Tensor
    exp_avg: Tensor
    exp_avg_sq: Tensor
    step: Tensor
    extra: Tensor | None = None


def adam_step(
    groups: Sequence[tuple[AdamOptions, Sequence[AdamTensors]]],
    *,
    grad_scale: Tensor | None = None,
    grad_limit: float | None = None,
    skip: Tensor | None = None,
) -> None:
    """Advance each entry's step count, and update its moments and weight, without waiting for the device.

    Args:
        groups: Options, each with the entries that they apply to. All tensors are on one device.
        grad_scale: A 0-dim fp32 tensor that gradients are multiplied by as they are read. They are never written.
        grad_limit: Scaled gradients are clamped to plus or minus this.
        skip: A 0-dim fp32 tensor. If it isn't zero, nothing changes.
    """
    device = next((entries[0].weight.device for _, entries in groups if entries), None)
    if device is None:
        return
    for name, scalar in (("grad_scale", grad_scale), ("skip", skip)):
        if scalar is not None and (scalar.dtype, scalar.device, scalar.dim()) != (torch.float32, device, 0):
            raise ValueError(
                f"{name} must be a 0-dim torch.float32 tensor on {device}, but it is a {scalar.dim()}-dim "
                f"{scalar.dtype} tensor on {scalar.device}."
            )
    # Whatever can fail does so here, so that an error never leaves half a step behind.
    calls = [
        (ADAMW.select(variant, device), table, options)
        for options, entries in groups
        for variant, table in _tables(entries, device)
    ]
    for run, table, options in calls:
        run(table, options, grad_scale, math.inf if grad_limit is None else grad_limit, skip)
        written = (column for name, column in table.columns.items() if name != "grad")
        torch.autograd.graph.increment_version(itertools.chain.from_iterable(written))


def _tables(entries: Sequence[AdamTensors], device: torch.device) -> list[tuple[Variant, TensorTable]]:
    """Sort entries into one table for each format."""
    by_dtypes = defaultdict(list)
    for entry in entries:
        weight, grad, exp_avg, exp_avg_sq, step, extra = entry
        extra_dtype = None if extra is None else extra.dtype
        by_dtypes[weight.dtype, grad.dtype, exp_avg.dtype, exp_avg_sq.dtype, step.dtype, extra_dtype].append(entry)

    tables = []
    for dtypes, rows in by_dtypes.items():
        variant: Variant = dtypes[:3] if dtypes[5] is None else (*dtypes[:3], dtypes[5])
        if variant not in _FORMATS or dtypes[3] != dtypes[2] or dtypes[4] != torch.float32:
            found = ", ".join(f"{name}={dtype}" for name, dtype in zip(AdamTensors._fields, dtypes, strict=True))
            raise TypeError(f"adam_step has no format with {found}. Use one that AdamTensors describes.")
        names = AdamTensors._fields[: 5 if dtypes[5] is None else 6]
        columns: dict[str, Sequence[Tensor]] = dict(zip(names, zip(*rows, strict=True), strict=False))
        tables.append((variant, TensorTable(columns, device, scalars=("step",))))
    return tables


@torch.no_grad()
def _reference(
    table: TensorTable, options: AdamOptions, grad_scale: Tensor | None, grad_limit: float, skip: Tensor | None
) -> None:
    def store(target: Tensor, value: Tensor) -> None:
        # Branching on `skip` would wait for the device.
        target.copy_(value if skip is None else torch.where(skip != 0, target, value.to(target.dtype)))

    for entry in itertools.starmap(AdamTensors, table.rows()):
        dtype = torch.promote_types(entry.weight.dtype, torch.float32)
        step = entry.step + 1
        root = (1 - options.beta2 ** step.double()).sqrt()
        step_size = (options.lr * root / (1 - options.beta1 ** step.double())).to(dtype)
        eps = (options.eps * root).to(dtype)
        store(entry.step, step)

        for piece in pieces(entry.weight):
            weight, grad, exp_avg, exp_avg_sq = (tensor.view(-1)[piece] for tensor in entry[:4])
            extra = None if entry.extra is None else entry.extra.view(-1)[piece]
            w = weight.to(dtype) if extra is None else join_master(weight, extra)
            g, m, v = grad.to(dtype), exp_avg.to(dtype), exp_avg_sq.to(dtype)

            g = (g if grad_scale is None else g * grad_scale).clamp(-grad_limit, grad_limit)
            if options.maximize:
                g = -g
            if options.decoupled:
                w = w * options.keep
            elif options.weight_decay:
                g = g + options.weight_decay * w
            m = m + (1 - options.beta1) * (g - m)
            v = options.beta2 * v + (1 - options.beta2) * g * g
            w = w - step_size * m / (v.sqrt() + eps)

            store(exp_avg, m)
            store(exp_avg_sq, v)
            if extra is not None:
                w, rest = split_master(w, weight.dtype)
                store(extra, rest)
            store(weight, w)


class _KernelOptions(ctypes.Structure):
    """AdamOptions in csrc/common/adamw.h."""

    _fields_ = (
        *((name, ctypes.c_double) for name in ("lr", "beta1", "beta2", "eps")),
        *((name, ctypes.c_float) for name in ("keep", "l2", "blend1", "keep2", "blend2", "sign", "limit")),
    )


def _kernel_options(options: AdamOptions, grad_limit: float) -> _KernelOptions:
    return _KernelOptions(
        lr=options.lr,
        beta1=options.beta1,
        beta2=options.beta2,
        keep=options.keep,
        l2=0 if options.decoupled else options.weight_decay,
        blend1=1 - options.beta1,
        keep2=options.beta2,
        blend2=1 - options.beta2,
        eps=options.eps,
        sign=-1 if options.maximize else 1,
        limit=grad_limit,
    )


def _cpu(
    kernel: CpuKernel,
    table: TensorTable,
    options: AdamOptions,
    grad_scale: Tensor | None,
    grad_limit: float,
    skip: Tensor | None,
) -> None:
    corrections = torch.empty(len(table), 2, dtype=torch.float32, device=table.device)
    packed = _kernel_options(options, grad_limit)
    kernel(table.for_cpu(_CPU_CHUNK), packed, corrections, grad_scale, skip, elements=table.elements)


def _cuda(
    module: CudaModule,
    table: TensorTable,
    options: AdamOptions,
    grad_scale: Tensor | None,
    grad_limit: float,
    skip: Tensor | None,
) -> None:
    # The stream runs launches in order, so each part can overwrite the corrections of the one before.
    corrections = torch.empty(len(table), 2, dtype=torch.float32, device=table.device)
    packed = _kernel_options(options, grad_limit)
    for rows, chunks in table.for_cuda(_CUDA_CHUNK):
        module.launch("adamw_advance", rows, packed, corrections, skip, blocks=1)
        module.launch("adamw_update", rows, packed, corrections, grad_scale, skip, blocks=chunks)


def _example(run: Callable[..., None], variant: Any, device: torch.device) -> list[Tensor]:
    weight_dtype, grad_dtype, moment_dtype, *has_extra = variant
    entries = []
    for offset in (0, 1):
        weight, grad, exp_avg, exp_avg_sq = (
            sample(_CUDA_CHUNK + 1003, dtype, device, seed=seed, offset=offset)
            for seed, dtype in enumerate(
                (torch.float32 if has_extra else weight_dtype, grad_dtype, *[moment_dtype] * 2)
            )
        )
        weight, extra = split_master(weight, weight_dtype) if has_extra else (weight, None)
        step = torch.full((), 3 * offset, dtype=torch.float32, device=device)
        entries.append(AdamTensors(weight, grad, exp_avg, exp_avg_sq.abs_().add_(0.5), step, extra))

    ((_, table),) = _tables(entries, device)
    options = AdamOptions(lr=0.1, beta1=0.8, beta2=0.9, eps=1e-3, weight_decay=0.1, decoupled=True, maximize=False)
    for limit, skip in ((1.0, 0), (math.inf, 0), (math.inf, 1)):
        scalars = torch.tensor([0.5, skip], dtype=torch.float32, device=device)
        run(table, options, scalars[0], limit, scalars[1])
    masters = [join_master(entry.weight, entry.extra) for entry in entries if entry.extra is not None]
    weights = [] if masters else [entry.weight for entry in entries]
    return [*masters, *weights, *(tensor for entry in entries for tensor in entry[1:5])]


ADAMW = Op(name="adamw", variants=_VARIANTS, reference=_reference, cpu=_cpu, cuda=CudaOp(_cuda, _example))

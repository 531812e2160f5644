"""One step of any `Rule` over many tensors, with unscaling, clipping and skipping folded in."""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from speed_strategy.ops.backend import CudaOp, Op
from speed_strategy.ops.core.table import TensorTable
from speed_strategy.ops.core.tensors import pieces, sample
from speed_strategy.ops.native.cpu import CpuKernel
from speed_strategy.ops.native.cuda import CudaModule
from speed_strategy.ops.native.interface import Variant
from speed_strategy.ops.optim.master_weights import REMAINDER_DTYPES, join_master, split_master
from speed_strategy.ops.optim.rule import Rule

_CPU_CHUNK = 1 << 16
_CUDA_CHUNK = 1 << 12
# Room for any rule's Rates.
_RATES = 4

# The dtypes of the weight, the gradient, the moments and, if there is one, the master remainder.
MASTER_FORMATS: list[Variant] = [
    (torch.float32, torch.float32, torch.float32),
    *(
        (dtype, grad, torch.float32, remainder)
        for dtype, remainder in REMAINDER_DTYPES.items()
        for grad in (dtype, torch.float32)
    ),
]
# A rule that stands in for one of torch's optimizers also meets 16-bit weights with no master.
TORCH_FORMATS = MASTER_FORMATS + [(dtype, grad, dtype) for dtype in REMAINDER_DTYPES for grad in (dtype, torch.float32)]
_DOUBLE_FORMATS = [(torch.float64, grad, torch.float64) for grad in (torch.float64, torch.float32)]


class Entry(NamedTuple):
    """A parameter, or any slice of one, as contiguous tensors. `state` has the rule's moments and scalars by name.

    `grad` is fp32 or has the weight's dtype. A 16-bit weight either has a master `remainder` from `split_master` and
    fp32 moments, or, as in torch, no remainder and moments of its own dtype.
    """

    weight: Tensor
    grad: Tensor
    state: Mapping[str, Tensor]
    remainder: Tensor | None = None


class Launch(NamedTuple):
    """One of the tables that `tables` makes for a rule, and how its gradients are read."""

    rule: Rule
    variant: Variant
    table: TensorTable
    grad_scale: Tensor | None
    grad_limit: float | None


def update(
    groups: Sequence[tuple[Rule, Sequence[Entry]]],
    *,
    grad_scale: Tensor | None = None,
    grad_limit: float | None = None,
    skip: Tensor | None = None,
) -> None:
    """Update each entry's state and weight, without waiting for the device.

    Args:
        groups: Rules, each with the entries that it applies to. All tensors are on one device.
        grad_scale: A 0-dim fp32 tensor that gradients are multiplied by as they are read. They are never written.
        grad_limit: Scaled gradients are clamped to plus or minus this.
        skip: A 0-dim fp32 tensor. If it isn't zero, nothing changes.
    """
    device = next((entries[0].weight.device for _, entries in groups if entries), None)
    if device is None:
        return
    found = ((rule, variant, table) for rule, entries in groups for variant, table, _ in tables(rule, entries, device))
    launch([Launch(*each, grad_scale, grad_limit) for each in found], skip)


def launch(launches: Sequence[Launch], skip: Tensor | None) -> None:
    """`update`, for tables that are already made."""
    # Whatever can fail does so here, so that an error never leaves half a step behind.
    for each in launches:
        check_scalars(each.table.device, grad_scale=each.grad_scale, skip=skip)
    runs = [each.rule.op.select(each.variant, each.table.device) for each in launches]
    for run, (rule, _, table, grad_scale, grad_limit) in zip(runs, launches, strict=True):
        run(table, rule, grad_scale, math.inf if grad_limit is None else grad_limit, skip)
        written = (column for name, column in table.columns.items() if name != "grad")
        torch.autograd.graph.increment_version(itertools.chain.from_iterable(written))


def check_scalars(device: torch.device, **scalars: Tensor | None) -> None:
    for name, scalar in scalars.items():
        if scalar is not None and (scalar.dtype, scalar.device, scalar.dim()) != (torch.float32, device, 0):
            raise ValueError(
                f"{name} must be a 0-dim torch.float32 tensor on {device}, but it is a {scalar.dim()}-dim "
                f"{scalar.dtype} tensor on {scalar.device}."
            )


def tables(rule: Rule, entries: Sequence[Entry], device: torch.device) -> Iterator[tuple[Variant, TensorTable, list]]:
    """Sort entries into one table for each format. Each comes with the positions of its rows in `entries`."""
    by_dtypes = defaultdict(list)
    for position, (weight, grad, _, remainder) in enumerate(entries):
        by_dtypes[weight.dtype, grad.dtype, None if remainder is None else remainder.dtype].append(position)

    for (weight_dtype, grad_dtype, remainder_dtype), positions in by_dtypes.items():
        dtype = weight_dtype if remainder_dtype is None else torch.float32
        variant = (weight_dtype, grad_dtype, dtype, *filter(None, [remainder_dtype]))
        if variant not in rule.op.variants and variant not in _DOUBLE_FORMATS:
            raise _no_format(rule, f"weight={weight_dtype}, grad={grad_dtype}, remainder={remainder_dtype}")
        weights, grads, states, remainders = zip(*(entries[position] for position in positions), strict=True)
        columns: dict[str, Sequence[Tensor]] = {"weight": weights, "grad": grads}
        moments = rule.moments(dtype)
        dtypes = {moment.name: moment.dtype for moment in moments} | dict.fromkeys(rule.scalars, torch.float32)
        for name, wanted in dtypes.items():
            columns[name] = [state[name] for state in states]
            if others := {tensor.dtype for tensor in columns[name]} - {wanted}:
                raise _no_format(rule, f"weight={weight_dtype}, remainder={remainder_dtype}, {name}={others.pop()}")
        if remainder_dtype is not None:
            columns["remainder"] = remainders
        blocks = {moment.name: moment.block for moment in moments}
        yield variant, TensorTable(columns, device, rule.scalars, blocks), positions


def _no_format(rule: Rule, found: str) -> TypeError:
    return TypeError(f"{rule.op.name} has no format with {found}. Use one that Entry describes.")


def read_pieces(
    row: Mapping[str, Tensor], rule: Rule, grad_scale: Tensor | None, grad_limit: float
) -> Iterator[tuple[dict[str, Tensor], Tensor, Tensor, dict[str, Tensor]]]:
    """For references: views of a piece of each of a row's arrays, then the `w`, `g` and moments that a rule sees."""
    dtype = torch.promote_types(row["weight"].dtype, torch.float32)
    moments = rule.moments(dtype)
    for piece in pieces(row["weight"]):
        views = {name: row[name].view(-1)[piece] for name in ("weight", "grad", "remainder") if name in row}
        views |= {moment.name: row[moment.name].view(-1)[moment.span(piece)] for moment in moments}
        w = join_master(views["weight"], views["remainder"]) if "remainder" in views else views["weight"].to(dtype)
        g = views["grad"].to(dtype)
        g = (g if grad_scale is None else g * grad_scale).clamp(-grad_limit, grad_limit)
        g = -g if rule.maximize else g
        state = {moment.name: views[moment.name].to(moment.dtype) for moment in moments}
        yield views, w, g + rule.l2 * w if rule.l2 else g, state


@torch.no_grad()
def _reference(
    table: TensorTable, rule: Rule, grad_scale: Tensor | None, grad_limit: float, skip: Tensor | None
) -> None:
    def store(target: Tensor, value: Tensor) -> None:
        # Branching on `skip` would wait for the device.
        target.copy_(value if skip is None else torch.where(skip != 0, target, value.to(target.dtype)))

    for row in table.named_rows():
        scalars = {name: row[name] for name in rule.scalars}
        if "step" in scalars:
            scalars["step"] = row["step"] + 1
            store(row["step"], scalars["step"])
        for views, w, g, state in read_pieces(row, rule, grad_scale, grad_limit):
            w, *moments = rule.reference(w, g, state | scalars)
            for name, value in zip(state, moments, strict=True):
                store(views[name], value)
            if "remainder" in views:
                w, remainder = split_master(w, views["weight"].dtype)
                store(views["remainder"], remainder)
            store(views["weight"], w)


def _cpu(
    kernel: CpuKernel, table: TensorTable, rule: Rule, grad_scale: Tensor | None, grad_limit: float, skip: Tensor | None
) -> None:
    rates = torch.empty(len(table), _RATES, dtype=torch.float32, device=table.device)
    kernel(table.for_cpu(_CPU_CHUNK), rule.pack(grad_limit), rates, grad_scale, skip, elements=table.elements)


def _cuda(
    module: CudaModule, table: TensorTable, rule: Rule, scale: Tensor | None, grad_limit: float, skip: Tensor | None
) -> None:
    # The stream runs launches in order, so each part can overwrite the rates of the one before.
    rates = torch.empty(len(table), _RATES, dtype=torch.float32, device=table.device)
    options = rule.pack(grad_limit)
    for rows, chunks in table.for_cuda(_CUDA_CHUNK):
        if rule.scalars:
            module.launch("optimizer_advance", rows, options, rates, skip, blocks=1)
        module.launch("optimizer_update", rows, options, rates, scale, skip, blocks=chunks)


def example_table(rule: Rule, variant: Any, device: torch.device, numel: int = _CUDA_CHUNK + 1003) -> TensorTable:
    """An aligned and an unaligned row, with fixed values."""
    weight_dtype, grad_dtype, moment_dtype, *has_remainder = variant
    entries = []
    for offset in (0, 1):
        weight = sample(numel, moment_dtype, device, seed=0, offset=offset)
        weight, remainder = split_master(weight, weight_dtype) if has_remainder else (weight, None)
        state = {name: torch.full((), 1 + 3 * offset, dtype=torch.float32, device=device) for name in rule.scalars}
        for seed, moment in enumerate(rule.moments(moment_dtype), start=2):
            values = sample(moment.numel(numel), torch.float32, device, seed=seed).abs_().add_(0.5)
            state[moment.name] = (values if moment.dtype.is_floating_point else values * 20).to(moment.dtype)
        entries.append(Entry(weight, sample(numel, grad_dtype, device, seed=1, offset=offset), state, remainder))
    ((_, table, _),) = tables(rule, entries, device)
    return table


def _example(rule: Rule, run: Callable[..., None], variant: Any, device: torch.device) -> list[Tensor]:
    results: list[Tensor] = []
    for limit, skip in ((1.0, 0), (math.inf, 0), (math.inf, 1)):
        table = example_table(rule, variant, device)
        scalars = torch.tensor([0.5, skip], dtype=torch.float32, device=device)
        run(table, rule, scalars[0], limit, scalars[1])
        for row in table.named_rows():
            if "remainder" in row:
                row["weight"] = join_master(row["weight"], row.pop("remainder"))
            # A GPU's fused multiply-adds may tip a value into the next code. This makes a code a tolerable error.
            results += [each if each.is_floating_point() else each * 6e-6 for each in row.values()]
    return results


def update_op(name: str, formats: Sequence[Variant], example: Rule) -> Op:
    """The kernels in csrc/cpu/ops/NAME.cpp and csrc/cuda/NAME.cu. A new CUDA one is checked with the `example` rule."""
    cuda = CudaOp(_cuda, partial(_example, example))
    return Op(name=name, variants=formats, reference=_reference, cpu=_cpu, cuda=cuda)

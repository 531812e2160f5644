"""LAMB, from "Large Batch Optimization for Deep Learning" (You et al., 2020): its rule, and a torch optimizer.

It is AdamW with the learning rate of each tensor multiplied by a trust ratio: the norm of the weight, over that of the
direction that AdamW would take. `lamb_squares` measures both before the step.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from speed_strategy.ops.backend import CudaOp, Op
from speed_strategy.ops.core.table import TensorTable
from speed_strategy.ops.native.cpu import CpuKernel
from speed_strategy.ops.native.cuda import CudaModule
from speed_strategy.ops.optim.adamw import EXAMPLE, AdamOptions
from speed_strategy.ops.optim.base import FusedOptimizer, Groups
from speed_strategy.ops.optim.grad_norm import sum_of_squares
from speed_strategy.ops.optim.rule import Rule
from speed_strategy.ops.optim.update import (
    MASTER_FORMATS,
    Entry,
    check_scalars,
    example_table,
    read_pieces,
    tables,
    update_op,
)

_CPU_CHUNK = 1 << 15
# Long enough to spread the cost of a block's reduction, and short enough that its fp32 sums stay accurate.
_CUDA_CHUNK = 1 << 14


@dataclass(frozen=True, kw_only=True)
class LambOptions(AdamOptions):
    scalars: ClassVar[tuple[str, ...]] = ("step", "trust")

    @property
    def op(self) -> Op:
        return LAMB

    def reference(self, w: Tensor, g: Tensor, state: Mapping[str, Tensor]) -> Sequence[Tensor]:
        lr = self.lr * state["trust"].double()
        change, m, v = self.change(lr, g, state)
        return w * (1 - lr * self.weight_decay).to(w.dtype) - change, m, v


def lamb_squares(
    rule: Rule, entries: Sequence[Entry], grad_scale: Tensor | None = None, grad_limit: float | None = None
) -> Tensor:
    """A float64 row for each entry: the sums of the squares of its weight and of its next direction."""
    device = entries[0].weight.device
    check_scalars(device, grad_scale=grad_scale)
    # The table is the update's, but its trust ratios aren't read.
    entries = _with_trust(entries, torch.empty(len(entries), dtype=torch.float32, device=device))
    rows: dict[int, Tensor] = {}
    for variant, table, positions in tables(rule, entries, device):
        run = LAMB_NORMS.select(variant, device)
        squares = run(table, rule, grad_scale, math.inf if grad_limit is None else grad_limit)
        rows.update(zip(positions, squares, strict=True))
    return torch.stack([rows[position] for position in range(len(entries))])


def trust_ratios(squares: Tensor) -> Tensor:
    """From the sums of `lamb_squares` over unsharded tensors. A weight or a direction of zeros has the ratio one."""
    weight, direction = squares.unbind(1)
    return torch.where((weight > 0) & (direction > 0), (weight / direction).sqrt(), 1).float()


def _with_trust(entries: Sequence[Entry], ratios: Tensor) -> list[Entry]:
    return [each._replace(state={**each.state, "trust": ratio}) for each, ratio in zip(entries, ratios, strict=True)]


class FusedLAMB(FusedOptimizer):
    """LAMB on fused kernels, with the clipping, masters and skipping of `FusedAdamW`.

    Args:
        params, lr, betas, eps, weight_decay, maximize, max_grad_norm: As for `FusedAdamW`.
        always_adapt: Apply the trust ratio in groups without weight decay too. Otherwise they take AdamW's step.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 1e-2,
        *,
        always_adapt: bool = False,
        maximize: bool = False,
        max_grad_norm: float | None = None,
    ) -> None:
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        super().__init__(params, defaults | {"always_adapt": always_adapt, "maximize": maximize}, max_grad_norm)

    @staticmethod
    def _rule(group: Mapping[str, Any]) -> Rule:
        kind = LambOptions if group["always_adapt"] or group["weight_decay"] else AdamOptions
        return kind.from_group({**group, "decoupled_weight_decay": True})

    def _launch(self, groups: Groups, scale: Tensor | None, skip: Tensor) -> None:
        def trusted(rule: Rule, entries: Sequence[Entry]) -> Sequence[Entry]:
            if not isinstance(rule, LambOptions):
                return entries
            return _with_trust(entries, trust_ratios(lamb_squares(rule, entries, scale)))

        super()._launch([(rule, trusted(rule, entries)) for rule, entries in groups], scale, skip)


@torch.no_grad()
def _reference(table: TensorTable, rule: LambOptions, grad_scale: Tensor | None, grad_limit: float) -> Tensor:
    totals = torch.zeros(len(table), 2, dtype=torch.float64, device=table.device)
    for total, row in zip(totals, table.named_rows(), strict=True):
        for _, w, g, state in read_pieces(row, rule, grad_scale, grad_limit):
            direction = rule.change(1.0, g, state | {"step": row["step"] + 1})[0] + rule.weight_decay * w
            total += torch.stack([sum_of_squares([w]), sum_of_squares([direction])])
    return totals


def _cpu(kernel: CpuKernel, table: TensorTable, rule: Rule, grad_scale: Tensor | None, grad_limit: float) -> Tensor:
    rows = table.for_cpu(_CPU_CHUNK)
    sums = torch.empty(rows.chunk_count, 2, dtype=torch.float64, device=table.device)
    totals = sums.new_empty(len(table), 2)
    kernel(rows, rule.pack(grad_limit), grad_scale, sums, totals, elements=table.elements)
    return totals


def _cuda(module: CudaModule, table: TensorTable, rule: Rule, grad_scale: Tensor | None, grad_limit: float) -> Tensor:
    totals = torch.empty(len(table), 2, dtype=torch.float64, device=table.device)
    rates, options, done = torch.empty_like(totals, dtype=torch.float32), rule.pack(grad_limit), 0
    for rows, chunks in table.for_cuda(_CUDA_CHUNK):
        sums, row_count = rates.new_empty(chunks, 2), rows[0]
        module.launch("lamb_rates", rows, options, rates, blocks=1)
        module.launch("lamb_chunk_sums", rows, options, rates, grad_scale, sums, blocks=chunks)
        module.launch("lamb_row_sums", rows, sums, totals[done:], blocks=row_count)
        done += row_count
    return totals


def _example(run: Callable[..., Tensor], variant: Any, device: torch.device) -> list[Tensor]:
    table = example_table(_EXAMPLE, variant, device, _CUDA_CHUNK + 1003)
    return [run(table, _EXAMPLE, torch.full((), 0.5, dtype=torch.float32, device=device), 1.0).float()]


_EXAMPLE = LambOptions(**EXAMPLE)
LAMB = update_op("lamb", MASTER_FORMATS, _EXAMPLE)
LAMB_NORMS = Op(
    name="lamb_norms", variants=MASTER_FORMATS, reference=_reference, cpu=_cpu, cuda=CudaOp(_cuda, _example)
)

"""The kernels under `rms_norm` and `layer_norm`. Their tensors aren't empty."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from speed_strategy.ops.backend import CudaOp, Op
from speed_strategy.ops.core.plans import Plan
from speed_strategy.ops.core.tensors import (
    aligned,
    as_rows,
    cpu_part_rows,
    cpu_workspace,
    describe,
    divide_up,
    pack_width,
    run_plan,
    sample,
    sum_workspace,
    widened,
)
from speed_strategy.ops.native.cpu import CpuKernel
from speed_strategy.ops.native.cuda import THREADS, WARP, CudaModule
from speed_strategy.ops.native.interface import Variant

# Elements of a row in one GPU thread. The first keeps enough loads in flight; past the second, registers run out.
_PER_THREAD = 16
_MOST_PER_THREAD = 32
_SMALLEST_TEAM = 8


class NormForward(NamedTuple):
    """`total` is `input + residual`, in the residual's dtype. `statistics` has each row's mean and scale, in fp32."""

    input: Tensor
    residual: Tensor | None
    weight: Tensor | None
    bias: Tensor | None
    total: Tensor | None
    output: Tensor
    statistics: Tensor


class NormBackward(NamedTuple):
    """`input` is what was normalised. `grad_input` includes `grad_total`, and `grad_copy` is it in a narrower dtype."""

    grad_output: Tensor
    grad_total: Tensor | None
    input: Tensor
    weight: Tensor | None
    statistics: Tensor
    grad_input: Tensor | None
    grad_copy: Tensor | None
    grad_weight: Tensor | None
    grad_bias: Tensor | None


def reference(
    input: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, centered: bool, out_dtype: torch.dtype
) -> Tensor:
    x = input.double() if out_dtype == torch.float64 else widened(input)
    return _normalize(x, weight, bias, eps, centered)[0].to(out_dtype)


def _normalize(x: Tensor, weight: Any, bias: Any, eps: float, centered: bool) -> tuple[Tensor, Any, Tensor]:
    mean = x.mean(-1, keepdim=True) if centered else 0.0
    x = x - mean if centered else x
    scale = ((x * x).mean(-1, keepdim=True) + eps).rsqrt()
    x = x * scale if weight is None else x * scale * weight
    return x if bias is None else x + bias, mean, scale


def _forward_reference(t: NormForward, eps: float, centered: bool) -> None:
    width = t.input.shape[-1]
    x, statistics = as_rows(t.input, width), as_rows(t.statistics, 2)
    if t.residual is not None:
        x = torch.add(x, as_rows(t.residual, width), out=as_rows(t.total, width))
    normed, statistics[:, :1], statistics[:, 1:] = _normalize(x.float(), t.weight, t.bias, eps, centered)
    as_rows(t.output, width).copy_(normed)


def _backward_reference(t: NormBackward, centered: bool) -> None:
    width = t.input.shape[-1]
    mean, scale = as_rows(t.statistics, 2).split(1, dim=1)
    normal = (as_rows(t.input, width).float() - mean) * scale
    grad = as_rows(t.grad_output, width).float()
    if t.grad_weight is not None:
        t.grad_weight.copy_((grad * normal).sum(0))
    if t.grad_bias is not None:
        t.grad_bias.copy_(grad.sum(0))
    if t.grad_input is not None:
        grad = grad if t.weight is None else grad * t.weight
        along = normal * (grad * normal).mean(1, keepdim=True)
        grad = ((grad - grad.mean(1, keepdim=True) if centered else grad) - along) * scale
        grad = grad if t.grad_total is None else grad + as_rows(t.grad_total, width)
        for target in (t.grad_input, t.grad_copy):
            if target is not None:
                as_rows(target, width).copy_(grad)


def _size(input: Tensor) -> tuple[int, int]:
    width = input.shape[-1]
    return input.numel() // width, width


def _forward_cpu(kernel: CpuKernel, t: NormForward, eps: float, centered: bool) -> Plan:
    rows, width = _size(t.input)
    struct = describe(t, width, rows, width, centered)
    return run_plan(struct, t, kernel.prepare(struct, eps, elements=2 * rows * width))


def _backward_cpu(kernel: CpuKernel, t: NormBackward, centered: bool) -> Plan:
    rows, width = _size(t.input)
    part_rows = cpu_part_rows(rows, width, summed=t.grad_weight is not None or t.grad_bias is not None)
    workspaces = [cpu_workspace(grad, rows, part_rows) for grad in (t.grad_weight, t.grad_bias)]
    struct = describe(t, width, rows, width, centered)
    launch = kernel.prepare(struct, part_rows, *workspaces, elements=4 * rows * width)
    return run_plan(struct, t, launch, workspaces=workspaces)


class _Team(NamedTuple):
    """The template arguments of Team in csrc/cuda/teams.h, with which both kernels' variants end."""

    pack: int
    threads: int
    packs: int
    one_tile: bool


@functools.cache
def _team(width: int, pack: int) -> _Team:
    # Elements that are loaded one by one each need an address, too.
    if width > THREADS * (_MOST_PER_THREAD if pack > 1 else _PER_THREAD):
        return _Team(pack, THREADS, _PER_THREAD // pack, False)
    threads = min(max(1 << (divide_up(width, _PER_THREAD) - 1).bit_length(), _SMALLEST_TEAM), THREADS)
    return _Team(pack, threads, divide_up(width, threads * pack), True)


def _row_groups(module: CudaModule, rows: int) -> int:
    threads: Any = module.variant[-3]
    return divide_up(rows * threads, THREADS)


def _specialize_forward(t: NormForward, eps: float, centered: bool) -> Variant:
    width = t.input.shape[-1]
    parameter = t.bias if t.weight is None else t.weight
    return (
        t.input.dtype,
        (t.input if t.total is None else t.total).dtype,
        t.output.dtype,
        (t.input if parameter is None else parameter).dtype,
        centered,
        t.residual is not None,
        *_team(width, pack_width(width, t.input, t.residual, t.output)),
    )


def _forward_cuda(module: CudaModule, t: NormForward, eps: float, centered: bool) -> Plan:
    rows, width = _size(t.input)
    struct = describe(t, width, rows, width, centered)
    return run_plan(struct, t, module.prepare("norm_forward", struct, eps, blocks=_row_groups(module, rows)))


def _specialize_backward(t: NormBackward, centered: bool) -> Variant:
    width = t.input.shape[-1]
    return (
        (t.input if t.grad_copy is None else t.grad_copy).dtype,
        t.input.dtype,
        t.grad_output.dtype,
        (t.input if t.weight is None else t.weight).dtype,
        centered,
        t.grad_weight is not None or t.grad_bias is not None,
        *_team(width, pack_width(width, t.grad_output, t.grad_total, t.input)),
    )


def _backward_cuda(module: CudaModule, t: NormBackward, centered: bool) -> Plan:
    rows, width = _size(t.input)
    struct = describe(t, width, rows, width, centered)
    blocks = min(_row_groups(module, rows), module.resident_blocks("norm_backward"))
    partials = [sum_workspace(grad, blocks) for grad in (t.grad_weight, t.grad_bias)]
    summed = sum(partial is not None for partial in partials)
    gradients = module.prepare("norm_backward", struct, *partials, blocks=blocks)
    sums = module.prepare("norm_sums", struct, *partials, blocks, blocks=summed * divide_up(width, WARP))
    return run_plan(struct, t, gradients, sums, workspaces=partials)


def _example_maker(variant: Any, device: torch.device) -> tuple[Callable[[torch.dtype, int], Tensor], int]:
    """A source of matrices whose last block, tile and pack of threads are all partly filled, and their rows."""
    team = _Team(*variant[-4:])
    rows = THREADS // team.threads + 1
    width = team.pack * (team.threads * team.packs * (1 if team.one_tile else 2) - 1)
    return lambda dtype, seed: sample(rows * width, dtype, device, seed=seed).view(rows, width), rows


def _forward_example(run: Callable[..., None], variant: Any, device: torch.device) -> list[Tensor]:
    input_dtype, sum_dtype, out_dtype, parameter_dtype, centered, adds = variant[:6]
    make, rows = _example_maker(variant, device)
    weight, bias = map(aligned, make(parameter_dtype, 0)[:2])
    residual, total = (make(sum_dtype, 1), make(sum_dtype, 2)) if adds else (None, None)
    output, statistics = make(out_dtype, 3), sample(2 * rows, torch.float32, device, seed=4)
    tensors = NormForward(make(input_dtype, 5), residual, weight, bias if centered else None, total, output, statistics)
    run(tensors, 0.01, centered)
    return [tensor for tensor in tensors[4:] if tensor is not None]


def _backward_example(run: Callable[..., None], variant: Any, device: torch.device) -> list[Tensor]:
    copy_dtype, dtype, out_dtype, parameter_dtype, centered, sums = variant[:6]
    make, rows = _example_maker(variant, device)
    statistics = sample(2 * rows, torch.float32, device, seed=0).view(rows, 2) / 4
    statistics[:, 0] *= centered
    tensors = NormBackward(
        make(out_dtype, 1),
        make(dtype, 2),
        make(dtype, 3),
        make(parameter_dtype, 4)[0],
        statistics,
        make(dtype, 5),
        make(copy_dtype, 6) if copy_dtype != dtype else None,
        make(parameter_dtype, 7)[0] if sums else None,
        make(parameter_dtype, 8)[0] if sums and centered else None,
    )
    run(tensors, centered)
    return [tensor for tensor in tensors[5:] if tensor is not None]


_F32, _BF16, _F16 = torch.float32, torch.bfloat16, torch.float16

# Every kind of team, and the variants that need the most registers.
_SAMPLES: list[Variant] = [
    (_BF16, _BF16, _BF16, _BF16, False, True, *_team(4096, 8)),
    (_BF16, _BF16, _BF16, _F32, False, False, *_team(128, 8)),
    (_F32, _F32, _BF16, _F32, False, False, *_team(2048, 4)),
    (_BF16, _F32, _BF16, _F32, True, True, *_team(768, 4)),
    (_F16, _F16, _F16, _F32, True, True, *_team(8192, 8)),
    (_F32, _F32, _F32, _F32, True, True, *_team(4096, 4)),
    (_F32, _F32, _F32, _F32, True, True, *_team(8192, 4)),
    (_F16, _F32, _F16, _F32, True, True, *_team(4095, 1)),
    (_BF16, _F32, _F32, _F32, True, True, *_team(8191, 1)),
    (_BF16, _BF16, _BF16, _BF16, True, True, *_team(16384, 8)),
]

NORM_FORWARD = Op(
    name="norm_forward",
    reference=_forward_reference,
    cpu=_forward_cpu,
    cuda=CudaOp(_forward_cuda, _forward_example, _specialize_forward, _SAMPLES),
)
NORM_BACKWARD = Op(
    name="norm_backward",
    reference=_backward_reference,
    cpu=_backward_cpu,
    cuda=CudaOp(_backward_cuda, _backward_example, _specialize_backward, _SAMPLES),
)

"""The kernels under `swiglu`, `geglu` and `bias_gelu`. Their tensors aren't empty."""

import ctypes
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from speed_strategy.ops.backend import CudaOp, Op
from speed_strategy.ops.core.plans import Plan
from speed_strategy.ops.core.tensors import (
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
    words,
)
from speed_strategy.ops.native.cpu import CpuKernel
from speed_strategy.ops.native.cuda import THREADS, WARP, CudaModule
from speed_strategy.ops.native.interface import Variant

# The order of Activation in csrc/common/activation.h.
SILU, GELU, GELU_TANH = range(3)

_APPROXIMATE = {GELU: "none", GELU_TANH: "tanh"}

# Rows for each GPU thread. With a bias's gradient there are more, so that the partial sums are few beside the rows.
_THREAD_ROWS = 4
_SUMMED_THREAD_ROWS = 8
_MOST_PARTS = 512

# A whole number of any block's packs. Dense tensors refolded to this width are read from start to end.
_FOLDED_WIDTH = 256


class ActivationForward(NamedTuple):
    """`output = activation(input + bias) * up`. There is at most one of `bias` and `up`, and `up` has input's dtype."""

    input: Tensor
    up: Tensor | None
    bias: Tensor | None
    output: Tensor


class ActivationBackward(NamedTuple):
    """With `up`, it can write forward's `output` again."""

    grad_output: Tensor
    input: Tensor
    up: Tensor | None
    bias: Tensor | None
    grad_input: Tensor | None
    grad_up: Tensor | None
    grad_bias: Tensor | None
    output: Tensor | None = None


Tensors = ActivationForward | ActivationBackward


def reference(input: Tensor, up: Tensor | None, bias: Tensor | None, kind: int) -> Tensor:
    x = plain_activation(widened(input if bias is None else input + bias), kind)
    return (x if up is None else x * up).to(input.dtype)


def plain_activation(x: Tensor, kind: int) -> Tensor:
    return functional.silu(x) if kind == SILU else functional.gelu(x, approximate=_APPROXIMATE[kind])


def plain_gradient(grad: Tensor, x: Tensor, kind: int) -> Tensor:
    if kind == SILU:
        return torch.ops.aten.silu_backward(grad, x)
    return torch.ops.aten.gelu_backward(grad, x, approximate=_APPROXIMATE[kind])


def _forward_reference(t: ActivationForward, kind: int) -> None:
    _, width = _size(t)
    as_rows(t.output, width).copy_(reference(as_rows(t.input, width), as_rows(t.up, width), t.bias, kind))


def _backward_reference(t: ActivationBackward, kind: int) -> None:
    _, width = _size(t)
    grad, x = as_rows(t.grad_output, width).float(), as_rows(t.input, width)
    x = (x if t.bias is None else x + t.bias).float()
    if t.output is not None:
        as_rows(t.output, width).copy_(reference(x, as_rows(t.up, width), None, kind))
    if t.grad_up is not None:
        as_rows(t.grad_up, width).copy_(grad * plain_activation(x, kind))
    grad = grad if t.up is None else grad * as_rows(t.up, width)
    grad = plain_gradient(grad, x, kind)
    if t.grad_input is not None:
        as_rows(t.grad_input, width).copy_(grad)
    if t.grad_bias is not None:
        t.grad_bias.copy_(grad.sum(0))


def _size(t: Tensors) -> tuple[int, int]:
    """Rows and width. Where only the count of elements matters, they are one row, so no width is too odd or narrow."""
    numel = t.input.numel()
    if t.bias is None and all([tensor is None or tensor.is_contiguous() for tensor in t]):
        return 1, numel
    width = t.input.shape[-1]
    return numel // width, width


def _forward_cpu(kernel: CpuKernel, t: ActivationForward, kind: int) -> Plan:
    rows, width = _size(t)
    struct = describe(t, width, rows, width, kind)
    return run_plan(struct, t, kernel.prepare(struct, elements=4 * rows * width))


def _backward_cpu(kernel: CpuKernel, t: ActivationBackward, kind: int) -> Plan:
    rows, width = _size(t)
    part_rows = cpu_part_rows(rows, width, summed=t.grad_bias is not None)
    workspace = cpu_workspace(t.grad_bias, rows, part_rows)
    struct = describe(t, width, rows, width, kind)
    launch = kernel.prepare(struct, part_rows, workspace, elements=4 * rows * width)
    return run_plan(struct, t, launch, workspaces=[workspace])


def _specialize(t: Tensors, kind: int) -> Variant:
    pack = pack_width(_size(t)[1], t[0], t.input, t.up)
    return t.input.dtype, (t.input if t.bias is None else t.bias).dtype, kind, t.up is not None, pack


class _Grid(NamedTuple):
    """How a matrix is cut among blocks. The first three fields are Patches in csrc/cuda/patches.h."""

    lane_bits: int
    strips: int
    part_rows: int
    parts: int


def _cut(module: CudaModule, t: Tensors, kind: int, *, summed: bool) -> tuple[ctypes.Array, _Grid]:
    rows, width = _size(t)
    if rows == 1 and t.bias is None and width % _FOLDED_WIDTH == 0:
        rows, width = width // _FOLDED_WIDTH, _FOLDED_WIDTH
    pack: Any = module.variant[-1]
    # A warp across, or more threads if there are too few rows for the others, or fewer if the rows are short.
    lane_bits = (min(max(WARP, THREADS // rows), width // pack) - 1).bit_length()
    down = THREADS >> lane_bits
    part_rows = down * (max(_SUMMED_THREAD_ROWS, divide_up(rows, down * _MOST_PARTS)) if summed else _THREAD_ROWS)
    grid = _Grid(lane_bits, divide_up(width // pack, 1 << lane_bits), part_rows, divide_up(rows, part_rows))
    return describe(t, width, rows, width, kind), grid


def _forward_cuda(module: CudaModule, t: ActivationForward, kind: int) -> Plan:
    struct, grid = _cut(module, t, kind, summed=False)
    launch = module.prepare("activation_forward", struct, words(*grid[:3]), blocks=grid.parts * grid.strips)
    return run_plan(struct, t, launch)


def _backward_cuda(module: CudaModule, t: ActivationBackward, kind: int) -> Plan:
    struct, grid = _cut(module, t, kind, summed=t.grad_bias is not None)
    partials, blocks = sum_workspace(t.grad_bias, grid.parts), grid.parts * grid.strips
    launches = [module.prepare("activation_backward", struct, words(*grid[:3]), partials, blocks=blocks)]
    if t.grad_bias is not None:
        blocks = divide_up(t.grad_bias.numel(), WARP)
        launches.append(module.prepare("activation_sums", struct, partials, grid.parts, blocks=blocks))
    return run_plan(struct, t, *launches, workspaces=[partials])


def _example_tensors(variant: Any, device: torch.device) -> ActivationBackward:
    """Strided rows, of which the last block's and the last strip's are partly filled."""
    dtype, bias_dtype, _, gated, pack = variant
    rows, width = 67, 35 * pack
    grad_output, grad_input, grad_up = sample(3 * rows * width, dtype, device, seed=0).view(3, rows, width) / 4
    input, up = sample(2 * rows * width, dtype, device, seed=1).view(rows, -1).chunk(2, dim=1)
    if gated:
        return ActivationBackward(grad_output, input, up, None, grad_input, grad_up, None, torch.zeros_like(up))
    bias, grad_bias = sample(2 * width, bias_dtype, device, seed=2).view(2, width)
    return ActivationBackward(grad_output, input, None, bias, grad_input, None, grad_bias)


def _forward_example(run: Callable[..., None], variant: Any, device: torch.device) -> list[Tensor]:
    t = _example_tensors(variant, device)
    run(ActivationForward(t.input, t.up, t.bias, t.grad_output), variant[2])
    return [t.grad_output]


def _backward_example(run: Callable[..., None], variant: Any, device: torch.device) -> list[Tensor]:
    t = _example_tensors(variant, device)
    run(t, variant[2])
    return [tensor for tensor in t[4:] if tensor is not None]


_F32, _BF16, _F16 = torch.float32, torch.bfloat16, torch.float16
_SAMPLES: list[Variant] = [
    (_BF16, _BF16, SILU, True, 8),
    (_F32, _F32, GELU, True, 4),
    (_F16, _F16, GELU_TANH, True, 1),
    (_BF16, _F32, GELU, False, 8),
    (_F16, _F16, GELU_TANH, False, 8),
    (_F32, _BF16, GELU_TANH, False, 1),
]

ACTIVATION_FORWARD = Op(
    name="activation_forward",
    reference=_forward_reference,
    cpu=_forward_cpu,
    cuda=CudaOp(_forward_cuda, _forward_example, _specialize, _SAMPLES),
)
ACTIVATION_BACKWARD = Op(
    name="activation_backward",
    reference=_backward_reference,
    cpu=_backward_cpu,
    cuda=CudaOp(_backward_cuda, _backward_example, _specialize, _SAMPLES),
)

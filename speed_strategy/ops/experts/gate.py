"""The kernel between an expert's two products. It also applies the router's weight, so no pass is spent on that."""

import ctypes
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from speed_strategy.ops.activation_kernel import GELU, GELU_TANH, SILU, plain_activation, plain_gradient
from speed_strategy.ops.backend import CudaOp, Op
from speed_strategy.ops.core.library import define
from speed_strategy.ops.core.tensors import KERNEL_DTYPES, divide_up, sample, widened
from speed_strategy.ops.native.cpu import CpuKernel
from speed_strategy.ops.native.cuda import THREADS, WARP, CudaModule

_STOPS_AT_THE_LIMIT = torch.__version__ >= "2.14"


class Gate(NamedTuple):
    """`activation(sharpness * gate) / sharpness * (up + shift)`, with gate and the size of up clamped to `limit`.

    A row has all its gates and then all its ups, unless they are `interleaved`.
    """

    kind: int = SILU
    interleaved: bool = False
    limit: float = math.inf
    sharpness: float = 1.0
    shift: float = 0.0

    @property
    def edge(self) -> float:
        """No gradient passes beyond this. From torch 2.14, `clamp` passes none at the limit itself."""
        return self.limit * (1 - 2**-23) if _STOPS_AT_THE_LIMIT else self.limit

    def halves(self, both: Tensor) -> tuple[Tensor, ...]:
        return (both[..., 0::2], both[..., 1::2]) if self.interleaved else both.chunk(2, -1)

    def activate(self, gate: Tensor) -> Tensor:
        return plain_activation(gate.clamp(max=self.limit) * self.sharpness, self.kind) / self.sharpness

    def factor(self, up: Tensor) -> Tensor:
        return up.clamp(-self.limit, self.limit) + self.shift

    def reference(self, both: Tensor, scales: Tensor) -> Tensor:
        """In plain torch, which can be differentiated any number of times."""
        gate, up = self.halves(widened(both))
        return (self.activate(gate) * self.factor(up) * scales[:, None]).to(both.dtype)


class _Rows(NamedTuple):
    """Contiguous tensors that start on a 16-byte boundary. The scales and their gradient are fp32."""

    both: Tensor
    scales: Tensor
    output: Tensor | None
    grad: Tensor | None = None
    grad_both: Tensor | None = None
    grad_scales: Tensor | None = None


class _Arguments(ctypes.Structure):
    """ExpertGate in csrc/common/expert_gate.h."""

    _fields_ = (
        *((name, ctypes.c_void_p) for name in _Rows._fields),
        *((name, ctypes.c_int64) for name in ("rows", "width", "kind", "interleaved")),
        *((name, ctypes.c_float) for name in ("limit", "sharpness", "shift", "edge")),
    )


def _arguments(rows: _Rows, gate: Gate) -> _Arguments:
    addresses = (None if tensor is None else tensor.data_ptr() for tensor in rows)
    return _Arguments(*addresses, len(rows.both), rows.both.shape[1] // 2, *gate, gate.edge)


def _cpu(kernel: CpuKernel, rows: _Rows, gate: Gate) -> None:
    kernel(_arguments(rows, gate), elements=2 * rows.both.numel())


def _cuda(module: CudaModule, rows: _Rows, gate: Gate) -> None:
    name = "forward" if rows.grad is None else "backward"
    module.launch(name, _arguments(rows, gate), blocks=divide_up(len(rows.both), THREADS // WARP))


def _reference(rows: _Rows, shape: Gate) -> None:
    if rows.output is not None:
        rows.output.copy_(shape.reference(rows.both, rows.scales))
    if rows.grad is None or rows.grad_both is None or rows.grad_scales is None:
        return
    (gate, up), grad = shape.halves(rows.both.float()), rows.grad.float()
    opening, factor, sharp = shape.activate(gate), shape.factor(up), gate * shape.sharpness
    rows.grad_scales.copy_((grad * opening * factor).sum(1))
    grad = grad * rows.scales[:, None]
    grad_gate = plain_gradient(grad * factor, sharp, shape.kind)
    to_gate, to_up = shape.halves(rows.grad_both)
    to_gate.copy_(grad_gate.masked_fill(gate > shape.edge, 0))
    to_up.copy_((grad * opening).masked_fill(up.abs() > shape.edge, 0))


def _example(run: Callable[..., None], variant: Any, device: torch.device) -> list[Tensor]:
    results = []
    gates = Gate(), Gate(SILU, True, 1.0, 1.702, 1.0), Gate(GELU, True), Gate(GELU_TANH, False, 0.5)
    for gate, width in zip(gates, (280, 272, 37, 35), strict=True):
        both = sample(22 * width, variant[0], device, seed=0).view(11, -1)
        grad, scales = (
            sample(11 * width, variant[0], device, seed=1).view(11, -1) / 16,
            sample(11, torch.float32, device, seed=2),
        )
        output, again, grad_both, grad_scales = map(torch.zeros_like, (grad, grad, both, scales))
        run(_Rows(both, scales, output), gate)
        run(_Rows(both, scales, again, grad, grad_both, grad_scales), gate)
        results += [output, again, grad_both, grad_scales]
    return results


EXPERT_GATE = Op(
    name="expert_gate",
    variants=[(dtype,) for dtype in KERNEL_DTYPES],
    reference=_reference,
    cpu=_cpu,
    cuda=CudaOp(_cuda, _example),
)


def _output(both: Tensor, *_: Any) -> Tensor:
    return both.new_empty(len(both), both.shape[1] // 2)


def _forward(both: Tensor, scales: Tensor, *gate: Any) -> Tensor:
    output = _output(both)
    EXPERT_GATE.select((both.dtype,), both.device)(_Rows(both.contiguous(), scales.contiguous(), output), Gate(*gate))
    return output


def _gradients(grad: Tensor, both: Tensor, scales: Tensor, needs_output: bool, *_: Any) -> tuple[Any, ...]:
    return both.new_empty(both.shape), scales.new_empty(scales.shape), _output(both) if needs_output else None


def _backward(grad: Tensor, both: Tensor, scales: Tensor, needs_output: bool, *gate: Any) -> tuple[Any, ...]:
    grad_both, grad_scales, output = results = _gradients(grad, both, scales, needs_output)
    rows = _Rows(both.contiguous(), scales.contiguous(), output, grad.contiguous(), grad_both, grad_scales)
    EXPERT_GATE.select((both.dtype,), both.device)(rows, Gate(*gate))
    return results


_GATE = "int kind, bool interleaved, float limit, float sharpness, float shift"
# These take matrices that aren't empty, and the fields of a `Gate`. Backward can write forward's output again.
expert_gate = define(f"expert_gate(Tensor both, Tensor scales, {_GATE}) -> Tensor", kernel=_forward, fake=_output)
expert_gate_backward = define(
    f"expert_gate_backward(Tensor grad, Tensor both, Tensor scales, bool needs_output, {_GATE})"
    " -> (Tensor grad_both, Tensor grad_scales, Tensor output)",
    kernel=_backward,
    fake=_gradients,
)

"""The kernel that takes rows of a student's and a teacher's logits, and writes their divergence and its gradient."""

import ctypes
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from speed_strategy.ops.backend import CudaOp, Op
from speed_strategy.ops.core.tensors import KERNEL_DTYPES, pieces, sample
from speed_strategy.ops.loss.linear_chunks import new_logits
from speed_strategy.ops.loss.options import softened
from speed_strategy.ops.native.cpu import CpuKernel
from speed_strategy.ops.native.cuda import CudaModule


class Softening(NamedTuple):
    """What is done to each model's logits: first the cap, if it isn't 0, and then the temperature."""

    temperature: float
    teacher_temperature: float
    cap: float = 0.0
    teacher_cap: float = 0.0

    def of(self, student: Tensor, teacher: Tensor) -> tuple[Tensor, Tensor]:
        return (
            softened(student, self.cap or None, self.temperature),
            softened(teacher, self.teacher_cap or None, self.teacher_temperature),
        )


class DivergenceRows(NamedTuple):
    """What the kernel reads and writes, for `count` tokens.

    Attributes:
        student, teacher: [count, classes], from `new_logits`, which aligns their rows.
        losses: [count], contiguous fp32, and written.
        upstream: [count] fp32 of any stride. If it is given, the student's logits are replaced by their gradient.
    """

    student: Tensor
    teacher: Tensor
    losses: Tensor
    upstream: Tensor | None


def run_divergence_kernel(rows: DivergenceRows, softening: Softening) -> None:
    student, teacher = (logits if rows.student.dtype == rows.teacher.dtype else _in_fp32(logits) for logits in rows[:2])
    KL_DIV.select((student.dtype,), student.device)(rows._replace(student=student, teacher=teacher), softening)
    if rows.upstream is not None and student is not rows.student:
        rows.student.copy_(student)


def _in_fp32(logits: Tensor) -> Tensor:
    if logits.dtype == torch.float32:
        return logits
    return new_logits(logits, len(logits), logits.shape[1], torch.float32).copy_(logits)


def reference_divergences(student: Tensor, teacher: Tensor, softening: Softening) -> Tensor:
    """Each row's divergence in plain torch, which can be differentiated any number of times."""
    student, teacher = (logits.log_softmax(-1) for logits in softening.of(student, teacher.detach()))
    probabilities = teacher.exp()
    return (probabilities * (teacher - student).masked_fill(probabilities == 0, 0)).sum(-1)


class _Arguments(ctypes.Structure):
    """DivergenceRows in csrc/common/kl_div.h."""

    _fields_ = (
        *((name, ctypes.c_void_p) for name in DivergenceRows._fields),
        *((name, ctypes.c_int64) for name in ("count", "classes")),
        *((name, ctypes.c_int64) for name in ("student_stride", "teacher_stride", "upstream_stride")),
        *((name, ctypes.c_float) for name in ("student_scale", "teacher_scale", "student_cap", "teacher_cap")),
    )


def _arguments(rows: DivergenceRows, softening: Softening) -> _Arguments:
    return _Arguments(
        *(None if tensor is None else tensor.data_ptr() for tensor in rows),
        *rows.student.shape,
        *(0 if tensor is None else tensor.stride(0) for tensor in (rows.student, rows.teacher, rows.upstream)),
        1 / softening.temperature,
        1 / softening.teacher_temperature,
        softening.cap,
        softening.teacher_cap,
    )


def _cpu(kernel: CpuKernel, rows: DivergenceRows, softening: Softening) -> None:
    kernel(_arguments(rows, softening), elements=rows.student.numel())


def _cuda(module: CudaModule, rows: DivergenceRows, softening: Softening) -> None:
    module.launch("block_for_each_row", _arguments(rows, softening), blocks=len(rows.student))


def _reference(rows: DivergenceRows, softening: Softening) -> None:
    for piece in pieces(rows.student, rows.student.shape[1]):
        student, teacher = rows.student[piece], rows.teacher[piece]
        rows.losses[piece] = reference_divergences(student, teacher, softening)
        if rows.upstream is not None:
            ours, wanted = (logits.softmax(-1) for logits in softening.of(student, teacher))
            grad = (ours - wanted) * (rows.upstream[piece, None] / softening.temperature)
            student.copy_(grad * (1 - (student.float() / softening.cap).tanh().square()) if softening.cap else grad)


def _example(run: Callable[..., None], variant: Any, device: torch.device) -> list[Tensor]:
    results = []
    upstream = sample(3, torch.float32, device, seed=0)
    capped = [(77, Softening(0.7, 1.3, *caps)) for caps in ((2.0, 3.0), (2.0, 0.0), (0.0, 0.0))]
    for classes, softening in ((9001, Softening(0.7, 0.7)), *capped):
        values = sample(6 * classes, variant[0], device, seed=classes).view(6, classes)
        values[2:, 5] = -math.inf
        student, teacher = new_logits(values, 6, classes).copy_(values).split(3)
        losses = upstream.new_empty(2, 3)
        run(DivergenceRows(student, teacher, losses[0], None), softening)
        run(DivergenceRows(student, teacher, losses[1], upstream), softening)
        results += [losses, student, teacher]
    return results


KL_DIV = Op(
    name="kl_div",
    variants=[(dtype,) for dtype in KERNEL_DTYPES],
    reference=_reference,
    cpu=_cpu,
    cuda=CudaOp(_cuda, _example),
)

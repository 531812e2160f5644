"""Casts a 16-bit matrix to fp8, with one scale that follows from the matrix's own values."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from speed_strategy.ops.activation_kernel import (
    ACTIVATION_BACKWARD,
    ACTIVATION_FORWARD,
    GELU,
    GELU_TANH,
    SILU,
    ActivationBackward,
    ActivationForward,
)
from speed_strategy.ops.backend import CudaOp, Op
from speed_strategy.ops.core.plans import Plan, Planned, Workspace
from speed_strategy.ops.core.tensors import divide_up, new_like, sample, words
from speed_strategy.ops.native.cuda import CudaModule
from speed_strategy.ops.native.interface import Variant

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
# cuBLAS multiplies fp8 matrices only along a dimension that is a multiple of this.
ALIGNMENT = 16

# Format and kTile in csrc/cuda/fp8_cast.cu.
_EXPONENT_BITS, _TOP, _STEP = {E4M3: 4, E5M2: 5}, {E4M3: 8, E5M2: 15}, {E4M3: 2, E5M2: 8}
_LEAST_EXPONENT = -120
_TILE = 128


class Quantized(NamedTuple):
    """A matrix that is about `rows * scale`. The scale is NaN if any value wasn't finite.

    `columns` is the transpose, padded with zeros to a multiple of ALIGNMENT. A copy that wasn't asked for is None.
    """

    rows: Any
    columns: Any
    scale: Tensor


class _Cast(NamedTuple):
    """The pointers that Cast in csrc/cuda/fp8_cast.cu starts with. Those that aren't used are None."""

    first: Tensor
    second: Any
    third: Any
    guess: Tensor
    rows: Any
    columns: Any
    scale: Tensor
    second_rows: Any
    second_columns: Any
    second_scale: Any

    @property
    def inputs(self) -> list[Tensor]:
        return [matrix for matrix in self[:3] if matrix is not None]

    @property
    def outputs(self) -> list[Quantized]:
        return [Quantized._make(parts) for parts in (self[4:7], self[7:]) if parts[2] is not None]


def quantize(
    inputs: Sequence[Tensor], dtype: torch.dtype, guess: Tensor, rows: bool, columns: bool, kind: int = SILU
) -> list[Quantized]:
    """Cast a matrix, or what a gated activation makes of several, which then never reaches memory in 16 bits.

    Args:
        inputs: `[matrix]` gives that matrix. `[gate, up]` gives `activation(gate) * up`. `[gate, up, grad]` gives the
            gradients of `gate` and of `up`. They have one shape, which isn't empty, and a width that ALIGNMENT divides.
        dtype: E4M3 or E5M2.
        guess: Two int32 values that the caller keeps for its next call. They change the time taken, never the result.
        rows, columns: Which copies to make.
        kind: The activation.
    """
    tensors, outputs = _allocate(inputs, dtype, guess, rows, columns)
    _run_cast(*tensors, dtype, kind)
    return outputs


def _allocate(
    inputs: Sequence[Tensor], dtype: torch.dtype, guess: Tensor, rows: bool, columns: bool
) -> tuple[list[Any], list[Quantized]]:
    """The fields of a `_Cast`, and its results."""
    (count, width), device = inputs[0].shape, guess.device
    tensors: list[Any] = [*inputs, None, None][:3] + [guess] + [None] * 6
    outputs = []
    for start in (4, 7) if len(inputs) == 3 else (4,):
        tensors[start : start + 3] = output = Quantized(
            torch.empty(count, width, dtype=dtype, device=device) if rows else None,
            torch.empty(width, count + -count % ALIGNMENT, dtype=dtype, device=device) if columns else None,
            torch.empty((), dtype=torch.float32, device=device),
        )
        outputs.append(output)
    return tensors, outputs


def _arrange(*arguments: Any) -> tuple[_Cast, torch.dtype, int]:
    *tensors, dtype, kind = arguments
    inputs = [each if each is None or _is_aligned(each) else new_like(each).copy_(each) for each in tensors[:3]]
    return _Cast._make([*inputs, *tensors[3:]]), dtype, kind


def _is_aligned(matrix: Tensor) -> bool:
    stride, step = matrix.stride()
    return step == 1 and (matrix.data_ptr() | 2 * stride) % 16 == 0


def _reference(t: _Cast, dtype: torch.dtype, kind: int) -> None:
    for matrix, output in zip(_activated(t.inputs, kind), t.outputs, strict=True):
        largest = matrix.abs().amax().float()
        needed = (largest.view(torch.int32) >> 23 & 0xFF) - 126 - _TOP[dtype]
        exponent = ((needed + _STEP[dtype] - 1) & -_STEP[dtype]).clamp(min=_LEAST_EXPONENT)
        scale = (exponent + 127 << 23).view(torch.float32)
        output.scale.copy_(scale.where(largest.isfinite(), torch.nan))
        codes = (matrix.float() / scale).to(dtype).view(torch.uint8)
        if output.rows is not None:
            output.rows.view(torch.uint8).copy_(codes)
        if output.columns is not None:
            output.columns.view(torch.uint8).zero_()[:, : len(codes)].copy_(codes.T)


def _activated(inputs: list[Tensor], kind: int) -> list[Tensor]:
    if len(inputs) == 1:
        return inputs
    gate, up, *grad = inputs
    results = [new_like(gate) for _ in inputs[1:]]
    if grad:
        ACTIVATION_BACKWARD.reference(ActivationBackward._make([*grad, gate, up, None, *results, None, None]), kind)
    else:
        ACTIVATION_FORWARD.reference(ActivationForward(gate, up, None, *results), kind)
    return results


def _specialize(t: _Cast, dtype: torch.dtype, kind: int) -> Variant:
    return t.first.dtype, _EXPONENT_BITS[dtype], len(t.inputs), kind


def _cuda(module: CudaModule, t: _Cast, dtype: torch.dtype, kind: int) -> Plan:
    count, width = t.first.shape
    tiles = divide_up(count, _TILE) * divide_up(width, _TILE)
    # No more blocks than run at once, since each of the second launch reads what all of the first have found.
    blocks = divide_up(tiles, divide_up(tiles, module.resident_blocks("fp8_cast")))
    addresses = [0 if tensor is None else tensor.data_ptr() for tensor in t]
    struct = words(*addresses, *(0 if matrix is None else matrix.stride(0) for matrix in t[:3]), count, width)
    # A Finding is as large as `guess`.
    findings = Workspace(t.guess, blocks * len(t.outputs))
    launches = [module.prepare(name, struct, findings, blocks=blocks) for name in ("fp8_cast", "fp8_recast")]
    return Plan(struct, slice(len(t)), launches, [findings]).run()


def _example(run: Callable[..., None], variant: Any, device: torch.device) -> list[Tensor]:
    source, exponent_bits, count, kind = variant
    dtype = E4M3 if exponent_bits == 4 else E5M2
    inputs = [sample(133 * 144, source, device, seed=seed).view(133, 144) for seed in range(count)]
    if count > 1:
        # Every activation is exact out here. Elsewhere a last bit that differs from torch's could change a code.
        inputs[0] = inputs[0] + 32
    guess, results = torch.zeros(2, dtype=torch.int32, device=device), []
    for _wrong_guess_and_then_right in range(2):
        tensors, outputs = _allocate(inputs, dtype, guess, True, True)
        run(_Cast._make(tensors), dtype, kind)
        results += [tensor.view(-1).view(torch.uint8) for output in outputs for tensor in output]
    return results


_SAMPLES: list[Variant] = [
    (torch.bfloat16, 4, 1, SILU),
    (torch.float16, 5, 1, SILU),
    (torch.bfloat16, 4, 2, GELU_TANH),
    (torch.bfloat16, 5, 3, GELU),
]

FP8_CAST = Op(name="fp8_cast", reference=_reference, cpu=None, cuda=CudaOp(_cuda, _example, _specialize, _SAMPLES))

_run_cast = Planned(FP8_CAST, len(_Cast._fields), lambda *_: (), _arrange)

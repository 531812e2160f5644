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
from speed_strategy.ops.matrices import divide_up, new_like, words
from speed_strategy.ops.native.cuda import CudaModule
from speed_strategy.ops.native.interface import Variant
from speed_strategy.ops.tensors import sample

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
    inputs = [matrix if _is_aligned(matrix) else new_like(matrix).copy_(matrix) for matrix in inputs]
    outputs = _allocate(inputs, dtype, rows, columns)
    FP8_CAST.run(guess.device, inputs, outputs, dtype, guess, kind)
    return outputs


def _is_aligned(matrix: Tensor) -> bool:
    stride, step = matrix.stride()
    return step == 1 and (matrix.data_ptr() | 2 * stride) % 16 == 0


def _allocate(inputs: Sequence[Tensor], dtype: torch.dtype, rows: bool, columns: bool) -> list[Quantized]:
    (count, width), device = inputs[0].shape, inputs[0].device
    return [
        Quantized(
            torch.empty(count, width, dtype=dtype, device=device) if rows else None,
            torch.empty(width, count + -count % ALIGNMENT, dtype=dtype, device=device) if columns else None,
            torch.empty((), dtype=torch.float32, device=device),
        )
        for _ in range(2 if len(inputs) == 3 else 1)
    ]


def _reference(inputs: list[Tensor], outputs: list[Quantized], dtype: torch.dtype, guess: Tensor, kind: int) -> None:
    for matrix, output in zip(_activated(inputs, kind), outputs, strict=True):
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
        ACTIVATION_BACKWARD.reference(ActivationBackward._make([*grad, gate, up, None, *results, None]), kind)
    else:
        ACTIVATION_FORWARD.reference(ActivationForward(gate, up, None, *results), kind)
    return results


def _specialize(
    inputs: list[Tensor], outputs: list[Quantized], dtype: torch.dtype, guess: Tensor, kind: int
) -> Variant:
    return inputs[0].dtype, _EXPONENT_BITS[dtype], len(inputs), kind


def _cuda(
    module: CudaModule, inputs: list[Tensor], outputs: list[Quantized], dtype: torch.dtype, guess: Tensor, kind: int
) -> None:
    count, width = inputs[0].shape
    tiles = divide_up(count, _TILE) * divide_up(width, _TILE)
    # No more blocks than run at once, since each of the second launch reads what all of the first have found.
    blocks = divide_up(tiles, divide_up(tiles, module.resident_blocks("fp8_cast")))
    findings = guess.new_empty(2 * blocks * len(outputs))
    # Cast in csrc/cuda/fp8_cast.cu.
    fields = [0] * 17
    for index, matrix in enumerate(inputs):
        fields[3 * index : 3 * index + 2] = matrix.data_ptr(), matrix.stride(0)
    for index, output in enumerate(outputs):
        addresses = [0 if tensor is None else tensor.data_ptr() for tensor in output]
        fields[9 + 4 * index : 13 + 4 * index] = *addresses, guess.data_ptr() + 4 * index
    arguments = words(*fields, findings.data_ptr(), count, width)
    module.launch("fp8_cast", arguments, blocks=blocks)
    module.launch("fp8_recast", arguments, blocks=blocks)


def _example(run: Callable[..., None], variant: Any, device: torch.device) -> list[Tensor]:
    source, exponent_bits, count, kind = variant
    dtype = E4M3 if exponent_bits == 4 else E5M2
    inputs = [sample(133 * 144, source, device, seed=seed).view(133, 144) for seed in range(count)]
    if count > 1:
        # Every activation is exact out here. Elsewhere a last bit that differs from torch's could change a code.
        inputs[0] = inputs[0] + 32
    guess, results = torch.zeros(2, dtype=torch.int32, device=device), []
    for _wrong_guess_and_then_right in range(2):
        outputs = _allocate(inputs, dtype, True, True)
        run(inputs, outputs, dtype, guess, kind)
        results += [tensor.view(-1).view(torch.uint8) for output in outputs for tensor in output]
    return results


_SAMPLES: list[Variant] = [
    (torch.bfloat16, 4, 1, SILU),
    (torch.float16, 5, 1, SILU),
    (torch.bfloat16, 4, 2, GELU_TANH),
    (torch.bfloat16, 5, 3, GELU),
]

FP8_CAST = Op(name="fp8_cast", reference=_reference, cpu=None, cuda=CudaOp(_cuda, _example, _specialize, _SAMPLES))

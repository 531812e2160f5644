"""Inputs and comparisons that the tests of the ops share."""

import dataclasses
import mmap
from collections import namedtuple

import pytest
import torch

from speed_strategy.ops.native.interface import template_arguments
from speed_strategy.ops.optim.adamw import ADAMW, AdamOptions
from speed_strategy.ops.optim.master_weights import join_master, split_master
from speed_strategy.ops.optim.update import Entry, update

F32, BF16, F16 = torch.float32, torch.bfloat16, torch.float16
OPTIONS = AdamOptions(lr=0.01, beta1=0.9, beta2=0.999, eps=1e-8, weight_decay=0.1, decoupled=True, maximize=False)

each_format = pytest.mark.parametrize("variant", ADAMW.variants, ids=lambda v: "-".join(template_arguments(v)))


AdamTensors = namedtuple("AdamTensors", "weight grad exp_avg exp_avg_sq step remainder", defaults=[None])


def adam_step(groups, **edits):
    def entries(rows):
        return [Entry(row.weight, row.grad, row._asdict(), row.remainder) for row in rows]

    update([(rule, entries(rows)) for rule, rows in groups], **edits)


def options(**changes):
    return dataclasses.replace(OPTIONS, **changes)


def placed(tensor, offset, device):
    """A copy that starts `offset` elements into a buffer, with a margin after it. `margins` returns the rest."""
    buffer = torch.full((offset + tensor.numel() + 16,), 7, dtype=tensor.dtype, device=device)
    return buffer[offset : offset + tensor.numel()].copy_(tensor)


def margins(tensor):
    return torch.cat(
        [tensor._base[: tensor.storage_offset()], tensor._base[tensor.storage_offset() + tensor.numel() :]]
    )


def make_entry(variant, numel, device="cpu", *, offsets=(0,) * 5, step=0, master=None):
    weight_dtype, grad_dtype, moment_dtype, *has_remainder = variant
    master = torch.randn(numel) if master is None else master
    weight, *remainder = split_master(master, weight_dtype) if has_remainder else [master.to(weight_dtype)]
    moments = [torch.randn(numel) / 10, torch.rand(numel) + 0.1] if step else [torch.zeros(numel)] * 2
    tensors = [weight, torch.randn(numel).to(grad_dtype), *(moment.to(moment_dtype) for moment in moments), *remainder]
    tensors = [placed(tensor, offset, device) for tensor, offset in zip(tensors, offsets, strict=False)]
    return AdamTensors(*tensors[:4], torch.tensor(float(step), device=device), *tensors[4:])


def clone_entry(entry):
    return AdamTensors(*(None if tensor is None else tensor.clone() for tensor in entry))


def master_of(entry):
    return entry.weight if entry.remainder is None else join_master(entry.weight, entry.remainder)


def every_kind_of_float(random_count=50_000):
    """Every bf16 and fp16 value with its neighbours and the ties around it, then random bit patterns."""
    patterns = torch.arange(-(1 << 15), 1 << 15, dtype=torch.int32)
    halves = patterns.short().view(F16).float().view(torch.int32)
    tiny_ties = ((torch.arange(-1024, 1024) + 0.5) * 2.0**-24).view(torch.int32)
    bits = [
        *((patterns << 16) + low for low in (0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF)),
        *(halves + low for low in (0, 0xFFF, 0x1000, 0x1001)),
        *(tiny_ties + low for low in (-1, 0, 1)),
        torch.randint(-(1 << 31), 1 << 31, (random_count,)).int(),
    ]
    return torch.cat(bits).view(F32)


def assert_same_bits(actual, expected):
    """NaNs have to be in the same places, but their payloads may differ."""
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    actual, expected = actual.detach().cpu(), expected.detach().cpu()
    integer = {2: torch.int16, 4: torch.int32, 8: torch.int64}[actual.itemsize]
    same = (actual.view(integer) == expected.view(integer)) | (actual.isnan() & expected.isnan())
    assert same.all(), f"{actual[~same][:5]} != {expected[~same][:5]}, in {(~same).sum()} places"


def assert_same_entry(actual, expected):
    for tensor, other in zip(actual, expected, strict=True):
        if tensor is not None:
            assert_same_bits(tensor, other)


def untouched_zeros(numel, dtype):
    """Zeros that take up no memory until they are written."""
    if not hasattr(mmap, "MADV_HUGEPAGE"):
        pytest.skip("needs Linux's lazily mapped memory")
    memory = mmap.mmap(-1, numel * dtype.itemsize, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    memory.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(memory, dtype=dtype)

import math
import random

import pytest
import torch
from ops.accuracy import assert_as_accurate_as_torch, outputs_and_gradients
from ops.cases import BF16, F16, F32
from support.cases import slow
from torch.profiler import profile

from speed_strategy.ops import rotary, rotation


def torch_rotary(query, key, cos, sin):
    cos, sin = cos.unsqueeze(-3), sin.unsqueeze(-3)

    def rotate(x):
        first, second = x.chunk(2, dim=-1)
        return (x * cos + torch.cat([-second, first], dim=-1) * sin).to(x.dtype)

    return rotate(query), rotate(key)


def make(batch, heads, length, width, device="cpu", dtype=F32, angle_dtype=F32, angle_batch=(1,), order=(0, 2, 1)):
    """Queries and keys with their first dimensions in this `order` in memory, and angles whose halves differ."""
    tensors = [
        torch.empty_permuted((batch, count, length, width), (*order, 3)).normal_().to(device, dtype).requires_grad_()
        for count in heads
    ]
    angles = torch.rand(*angle_batch, length, width, device=device) * 7
    return [*tensors, angles.cos().to(angle_dtype), angles.sin().to(angle_dtype)]


@pytest.mark.parametrize(
    ("shape", "dtype", "angle_dtype", "angle_batch"),
    [
        ((2, (9, 3), 13, 64), BF16, F32, (1,)),
        ((3, (4, 1), 7, 48), F32, F32, (3,)),
        ((2, (2, 5), 9, 22), F16, F16, ()),
        ((1, (1, 1), 2, 2400), F32, F32, ()),
        ((1, (2, 1), 2, 2400), BF16, F32, ()),
    ],
    ids=str,
)
def test_is_as_accurate_as_torch(device, shape, dtype, angle_dtype, angle_batch):
    assert_as_accurate_as_torch(rotary, torch_rotary, make(*shape, device, dtype, angle_dtype, angle_batch))


def torch_pairs(layout):
    """Picks each pair's columns by index."""

    def places(pairs, interleaved, start=0):
        first = torch.arange(pairs) * (2 if layout & interleaved else 1) + start
        return first, first + (1 if layout & interleaved else pairs)

    def rotate(x, cos, sin):
        shared = layout & rotation.SHARED_ANGLES
        pairs = cos.shape[-1] // (1 if shared else 2)
        start = x.shape[-1] - 2 * pairs if layout & rotation.PASSES_BEFORE else 0
        x1, x2 = (x[..., columns] for columns in places(pairs, rotation.INTERLEAVED_INPUT, start))
        a1, a2 = [slice(None)] * 2 if shared else places(pairs, rotation.INTERLEAVED_ANGLES)
        (y1, y2), result = places(pairs, rotation.INTERLEAVED_OUTPUT, start), x.clone()
        result[..., y1] = (x1 * cos[:, None, :, a1] - x2 * sin[:, None, :, a1]).to(x.dtype)
        result[..., y2] = (x2 * cos[:, None, :, a2] + x1 * sin[:, None, :, a2]).to(x.dtype)
        return result

    return lambda query, key, cos, sin: (rotate(query, cos, sin), rotate(key, cos, sin))


@pytest.mark.parametrize(
    ("layout", "width", "columns", "dtype"),
    [
        (rotation.PASSES_AFTER, 80, 32, BF16),
        (rotation.INTERLEAVED | rotation.INTERLEAVED_ANGLES | rotation.PASSES_BEFORE, 1200, 600, F32),
        (rotation.INTERLEAVED_INPUT | rotation.SHARED_ANGLES, 48, 24, F16),
        (rotation.INTERLEAVED | rotation.SHARED_ANGLES | rotation.PASSES_AFTER, 22, 7, BF16),
    ],
)
def test_other_layouts_are_as_accurate_as_torch(device, layout, width, columns, dtype):
    query, key, *tables = make(2, (5, 2), 3, width, device, dtype, angle_batch=(2,))
    inputs = [query, key, *(table[..., :columns] for table in tables)]
    assert_as_accurate_as_torch(lambda *x: rotation.unchecked_rotary(*x, layout, None), torch_pairs(layout), inputs)


def test_rotary_dim_and_interleaved():
    query, key, *tables = make(2, (3, 1), 5, 10)
    inputs = [query, key, *(table[..., :6].requires_grad_() for table in tables)]
    expected = torch_pairs(rotation.INTERLEAVED | rotation.INTERLEAVED_ANGLES)
    assert_as_accurate_as_torch(lambda *x: rotary(*x, rotary_dim=6, interleaved=True), expected, inputs)
    with pytest.raises(ValueError, match="an even rotary_dim from 2 to the heads' width, 10, but got 12"):
        rotary(*inputs, rotary_dim=12)


# On a GPU, nearly every draw is a new kernel to compile.
@pytest.mark.parametrize("device", ["cpu", "reference", slow("cuda")], indirect=True)
def test_random_shapes_and_dtypes_are_as_accurate_as_torch(device):
    rng = random.Random(0)
    for _ in range(30):
        batch, length, *heads = (rng.randint(1, 7) for _ in range(4))
        dtypes = [rng.choice([F32, BF16, F16]) for _ in range(4)]
        angle_batch, order = rng.choice([(), (1,), (batch,)]), rng.sample(range(3), 3)
        inputs = make(batch, heads, length, 2 * rng.randint(4, 70), device, *dtypes[:2], angle_batch, order)
        if rng.random() < 0.2:
            inputs[1], inputs[3] = inputs[1].to(dtypes[2]), inputs[3].to(dtypes[3])
        assert_as_accurate_as_torch(rotary, torch_rotary, inputs)


@pytest.mark.parametrize("order", [(0, 2, 1), (0, 1, 2), (2, 0, 1)], ids=str)
def test_results_and_gradients_keep_the_inputs_order_with_no_copy(order):
    inputs = make(2, (4, 2), 5, 16, order=order)
    upstream = [torch.randn(tensor.shape) for tensor in inputs[:2]]
    with profile() as profiler:
        outputs, gradients, _ = outputs_and_gradients(rotary, inputs, upstream)
    assert [tensor.stride() for tensor in outputs + gradients] == [tensor.stride() for tensor in inputs[:2]] * 2
    names = [event.name for event in profiler.events()]
    assert (names.count("speed_strategy::rotary"), names.count("aten::copy_")) == (2, 0)


def test_queries_and_keys_take_one_launch(emulated_gpu):
    inputs = make(2, (4, 2), 5, 16)
    rotary(*inputs)
    emulated_gpu.launches.clear()
    rotary(*inputs)
    assert emulated_gpu.launches == ["rotary"]


def test_slices_of_one_projection_and_expanded_tensors_are_read(device):
    packed = torch.randn(2, 5, 7, 16, device=device).requires_grad_()
    cos, sin = torch.randn(2, 1, 5, 32, device=device)
    cos, sin = cos[..., ::2].expand(2, 5, 16), sin[..., 1:17].expand(2, 5, 16)
    upstream = [torch.ones((), device=device).expand(2, 4, 5, 16), torch.randn(16, device=device).expand(2, 2, 5, 16)]

    def on_slices(function):
        return lambda packed, *angles: function(*packed.transpose(1, 2).split([4, 2, 1], dim=1)[:2], *angles)

    assert_as_accurate_as_torch(on_slices(rotary), on_slices(torch_rotary), [packed, cos, sin], upstream=upstream)


@pytest.mark.parametrize("learned", [(0,), (2, 3), (0, 1, 2, 3), (1, 3)], ids=str)
def test_any_of_the_tensors_may_need_a_gradient(learned):
    inputs = [tensor.requires_grad_(i in learned) for i, tensor in enumerate(make(2, (4, 2), 5, 16, angle_batch=()))]
    assert_as_accurate_as_torch(rotary, torch_rotary, inputs)


def test_nan_and_infinity_spread_as_in_torch(device):
    inputs = make(1, (2, 1), 3, 16, device)
    inputs[0].data[0, 0, 0, 1], inputs[1].data[0, 0, 1, 9], inputs[3][0, 2, 4] = math.nan, math.inf, -math.inf
    assert_as_accurate_as_torch(rotary, torch_rotary, inputs)


@pytest.mark.parametrize("shape", [(0, (2, 1), 3, 8), (2, (2, 1), 0, 8), (2, (2, 0), 3, 8), (2, (0, 2), 3, 8)], ids=str)
def test_empty_tensors_pass_through(device, shape):
    assert_as_accurate_as_torch(rotary, torch_rotary, make(*shape, device))


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ([(2, 4, 5, 7), (2, 2, 5, 7), (5, 7), (5, 7)], "an even width"),
        ([(4, 5, 8), (2, 5, 8), (5, 8), (5, 8)], r"\[batch, heads, sequence, width\]"),
        ([(2, 4, 5, 8), (2, 2, 6, 8), (5, 8), (5, 8)], r"key of shape \[2, 2, 5, 8\]"),
        ([(2, 4, 5, 8), (2, 2, 5, 8), (5, 4), (5, 4)], r"cos of shape \[2, 5, 8\]"),
        ([(2, 4, 5, 8), (2, 2, 5, 8), (3, 5, 8), (3, 5, 8)], r"cos of shape \[2, 5, 8\]"),
        ([(2, 4, 5, 8), (2, 2, 5, 8), (5, 8), (4, 8)], r"sin of shape \[5, 8\]"),
    ],
)
def test_mismatched_shapes_are_named(shapes, message):
    with pytest.raises(ValueError, match=f"rotary needs .*{message}"):
        rotary(*map(torch.ones, shapes))

import math
import random

import pytest
import torch
from ops.accuracy import assert_as_accurate_as_torch, outputs_and_gradients
from ops.cases import BF16, F16, F32
from support.cases import slow
from torch.nn import functional
from torch.profiler import profile

from speed_strategy.ops import bias_gelu, geglu, swiglu


def torch_bias_gelu(input, bias, approximate):
    return functional.gelu(input if bias is None else input + bias, approximate=approximate).to(input.dtype)


PAIRS = {
    "swiglu": (swiglu, lambda gate, up: functional.silu(gate) * up),
    "geglu": (geglu, lambda gate, up: functional.gelu(gate) * up),
    "geglu tanh": (lambda *x: geglu(*x, "tanh"), lambda gate, up: functional.gelu(gate, approximate="tanh") * up),
    "bias_gelu": (bias_gelu, lambda *x: torch_bias_gelu(*x, "none")),
    "bias_gelu tanh": (lambda *x: bias_gelu(*x, "tanh"), lambda *x: torch_bias_gelu(*x, "tanh")),
}


def make(name, shape, device="cpu", dtype=F32, other=F32):
    shapes = [shape, shape[-1:] if name.startswith("bias") else shape]
    return [
        None if kind is None else (2 * torch.randn(size)).to(device, kind).requires_grad_()
        for size, kind in zip(shapes, (dtype, other), strict=True)
    ]


@pytest.mark.parametrize(
    ("name", "dtype", "other", "shapes"),
    [
        ("swiglu", BF16, BF16, [(3, 37, 256), (5, 1000), (8,)]),
        ("geglu", F32, F32, [(7, 1000), (9, 4)]),
        ("geglu tanh", F16, F16, [(7, 333), ()]),
        ("bias_gelu", F32, F32, [(131, 260), (2, 1100), (300, 8)]),
        ("bias_gelu tanh", BF16, F32, [(2, 67, 264), (1, 2056)]),
        ("bias_gelu", F16, F16, [(70, 35), (2100, 3)]),
    ],
    ids=str,
)
def test_is_as_accurate_as_torch(device, name, dtype, other, shapes):
    for shape in shapes:
        assert_as_accurate_as_torch(*PAIRS[name], make(name, shape, device, dtype, other))


# On a GPU, nearly every draw is a new kernel to compile.
@pytest.mark.parametrize("device", ["cpu", "reference", slow("cuda")], indirect=True)
@pytest.mark.parametrize("name", PAIRS)
def test_random_shapes_and_dtypes_are_as_accurate_as_torch(device, name):
    rng = random.Random(name)
    for _ in range(15):
        shape = rng.choice([(rng.randint(30, 99), rng.randint(8, 70)), (2, 3, rng.randint(71, 20_000))])
        dtype = rng.choice([F32, BF16, F16])
        other = rng.choice([dtype, dtype, F32, BF16, *([None] if name.startswith("bias") else [])])
        assert_as_accurate_as_torch(*PAIRS[name], make(name, shape, device, dtype, other))


@pytest.mark.parametrize("device", ["cpu", "cuda"], indirect=True)
@pytest.mark.parametrize("name", PAIRS)
@pytest.mark.parametrize("dtype", [BF16, F16], ids=str)
def test_every_16_bit_value_rounds_as_the_exact_result_does(device, name, dtype):
    x = torch.arange(-(2**15), 2**15, device=device).short().view(dtype)
    x = x[x.abs() < 1e12].requires_grad_()
    other = None if name.startswith("bias") else torch.ones_like(x)
    ours, torchs = PAIRS[name]
    *actual, upstream = outputs_and_gradients(ours, [x, other], [torch.ones_like(x)])
    *exact, _ = outputs_and_gradients(torchs, [x.double(), None if other is None else other.double()], upstream)
    # One unit in the last place, and fp32's own error where the slope crosses zero.
    torch.testing.assert_close(actual, exact, check_dtype=False, rtol=torch.finfo(dtype).eps, atol=2e-6)


def test_bias_gradient_of_many_rows_does_not_drift():
    upstream = [torch.rand(200_003, 8)]
    assert_as_accurate_as_torch(*PAIRS["bias_gelu"], make("bias_gelu", (200_003, 8)), upstream=upstream)


def test_halves_of_a_chunked_tensor_are_read_in_place(device):
    both = torch.randn(3, 11, 2 * 72, device=device).bfloat16().requires_grad_()
    assert_as_accurate_as_torch(*(lambda x, f=f: f(*x.chunk(2, dim=-1)) for f in PAIRS["swiglu"]), [both])


def test_chunked_halves_are_not_copied():
    gate, up = torch.randn(3, 11, 2 * 72).requires_grad_().chunk(2, dim=-1)
    upstream = torch.randn(3, 11, 72)
    with profile() as profiler:
        torch.autograd.grad(swiglu(gate, up), [gate, up], upstream)
    names = {event.name for event in profiler.events()}
    assert "speed_strategy::activation_backward" in names
    assert "aten::copy_" not in names


@pytest.mark.parametrize("name", ["geglu", "bias_gelu"])
def test_strided_and_misaligned_tensors_give_the_same_result(device, name):
    inputs, upstream = make(name, (5, 9, 40), device), torch.ones((), device=device).expand(5, 9, 40)
    expected = outputs_and_gradients(PAIRS[name][0], inputs, [upstream.contiguous()])[:2]
    inputs[0] = inputs[0].transpose(0, 2).contiguous().transpose(0, 2)
    inputs[1] = functional.pad(inputs[1], (1, 0) if name == "bias_gelu" else (4, 0))[..., -40:]
    torch.testing.assert_close(outputs_and_gradients(PAIRS[name][0], inputs, [upstream])[:2], expected)


@pytest.mark.parametrize("name", ["geglu", "bias_gelu"])
@pytest.mark.parametrize("frozen", [0, 1])
def test_frozen_tensor_leaves_the_other_gradient_right(device, name, frozen):
    inputs = make(name, (33, 40), device)
    inputs[frozen].requires_grad_(False)
    assert_as_accurate_as_torch(*PAIRS[name], inputs)


@pytest.mark.parametrize(("name", "dtype"), [("swiglu", BF16), ("geglu", F32), ("geglu tanh", F16)], ids=str)
def test_nan_and_infinity_spread_as_in_torch(device, name, dtype):
    special = [math.nan, math.inf, -math.inf, 0.0, -200.0, 200.0, 1.0]
    gate, up = torch.cartesian_prod(*[torch.tensor(special, device=device).to(dtype)] * 2).T.contiguous()
    # oneDNN's GELU of infinity is NaN, unlike that of torch's other kernels.
    with torch.backends.mkldnn.flags(enabled=False):
        inputs, upstream = [gate.requires_grad_(), up.requires_grad_()], [torch.ones_like(up)]
        actual, expected = (outputs_and_gradients(function, inputs, upstream) for function in PAIRS[name])
    torch.testing.assert_close(actual, expected, equal_nan=True)


@pytest.mark.parametrize("name", ["swiglu", "bias_gelu"])
@pytest.mark.parametrize("shape", [(0, 8), (3, 0)], ids=str)
def test_empty_input_gives_a_zero_bias_gradient(device, name, shape):
    inputs = make(name, shape, device)
    (output,), gradients, _ = outputs_and_gradients(PAIRS[name][0], inputs)
    assert output.shape == shape
    torch.testing.assert_close(gradients, [torch.zeros_like(tensor) for tensor in inputs])


def test_bad_arguments_are_named():
    x = torch.ones(2, 8)
    with pytest.raises(ValueError, match=r"swiglu needs up of shape \[2, 8\], that of gate, but got \[8\]"):
        swiglu(x, x[0])
    with pytest.raises(TypeError, match="swiglu needs a tensor as up"):
        swiglu(x, None)
    with pytest.raises(ValueError, match="geglu got gate on cpu but up on meta"):
        geglu(x, x.to("meta"))
    with pytest.raises(ValueError, match=r"bias_gelu needs bias of shape \[8\]"):
        bias_gelu(x, x)
    with pytest.raises(ValueError, match="bias_gelu got approximate='new'"):
        bias_gelu(x, approximate="new")

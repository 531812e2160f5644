"""The fp8 cast against its reference, and the layers that are built on it against 16 bits."""

import pytest
import torch
import torch.nn.functional as F

from speed_strategy import ops
from speed_strategy.ops.activation_kernel import GELU_TANH, SILU
from speed_strategy.ops.fp8 import linear as fp8_products
from speed_strategy.ops.fp8.cast import E4M3, E5M2, quantize
from speed_strategy.ops.fp8.linear import Fp8Products, fp8_gated_mlp, fp8_linear

every_format = pytest.mark.parametrize("dtype", [E4M3, E5M2], ids=["e4m3", "e5m2"])
# There is no CPU kernel.
every_device = pytest.mark.parametrize("device", ["emulated", "reference", "cuda"], indirect=True)


def normal(device, *shape, scale=1.0):
    return (torch.randn(shape) * scale).to(device, torch.bfloat16)


def cast(matrix, dtype, guess=0, rows=True, columns=True):
    guess = torch.full((2,), guess, dtype=torch.int32, device=matrix.device)
    return quantize([matrix], dtype, guess, rows, columns)[0]


def assert_is_torchs_cast(quantized, matrix, dtype):
    codes = (matrix.cpu().float() / quantized.scale.cpu()).to(dtype).view(torch.uint8)
    if quantized.rows is not None:
        assert torch.equal(quantized.rows.view(torch.uint8).cpu(), codes)
    if quantized.columns is not None:
        assert torch.equal(quantized.columns.view(torch.uint8).cpu(), F.pad(codes.T, (0, -len(codes) % 16)))


@every_format
@every_device
def test_every_value_in_range_is_rounded_as_torch_rounds_it(device, dtype):
    values = torch.arange(-(2**15), 2**15).short().view(torch.bfloat16)
    matrix = values.where(values.abs() < (256 if dtype == E4M3 else 2**15), 0).view(256, 256).to(device)
    quantized = cast(matrix, dtype)
    assert quantized.scale == 1
    assert_is_torchs_cast(quantized, matrix, dtype)


@pytest.mark.parametrize(("rows", "columns"), [(True, True), (True, False), (False, True)])
@every_device
def test_any_height_and_layout_is_cast(device, rows, columns):
    wide = normal(device, 261, 296)
    for matrix in wide[:1, :16], wide[:, 8:280], wide[:67, 3:51], wide[:32, :7].T, wide[0, 0].expand(129, 16):
        quantized = cast(matrix, E4M3, 0, rows, columns)
        assert (quantized.rows is not None, quantized.columns is not None) == (rows, columns)
        assert_is_torchs_cast(quantized, matrix, E4M3)


@every_format
@pytest.mark.parametrize("largest", [1e-30, 1.0, 255.0, 256.0, 3e38])
@every_device
def test_the_scale_fits_the_largest_value_whatever_the_guess(device, dtype, largest):
    matrix = normal(device, 400, 16, scale=largest / 64)
    matrix[399, 15] = -largest
    first, *others = (cast(matrix, dtype, guess) for guess in (0, -8, 2**31 - 1))
    top, step = (2**8, 2**2) if dtype == E4M3 else (2**15, 2**8)
    assert top / step <= largest / first.scale.item() < top
    for quantized in first, *others:
        assert quantized.scale == first.scale
        assert_is_torchs_cast(quantized, matrix, dtype)


def layer_results(function, tensors, grad):
    leaves = [tensor.detach().requires_grad_(tensor.requires_grad) for tensor in tensors]
    output = function(*leaves)
    output.backward(grad)
    return [output.detach(), *(leaf.grad for leaf in leaves)]


def linear(input, weight, bias=None, transposed=False, keeps_weight=True):
    return fp8_linear(input, weight, bias, Fp8Products(transposed, keeps_weight))


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("trained", ["all", "input", "weight"])
@every_device
def test_a_layer_is_as_close_to_16_bits_as_its_formats_allow(device, transposed, trained):
    input, bias, grad = normal(device, 3, 23, 48), normal(device, 81)[1:], normal(device, 3, 23, 80, scale=1e-7)
    weight = normal(device, *((48, 80) if transposed else (80, 48)), scale=0.02)
    tensors = [input.requires_grad_(trained != "weight"), weight.requires_grad_(trained != "input"), bias]
    bias.requires_grad_(trained == "all")
    expected = layer_results(lambda x, w, b: F.linear(x, w.T if transposed else w, b), tensors, grad)
    kept, cast_again = (
        layer_results(lambda *leaves, keeps=keeps: linear(*leaves, transposed, keeps), tensors, grad)
        for keeps in (True, False)
    )
    torch.testing.assert_close(kept, cast_again, rtol=0, atol=0)
    # Rounding to 3 and to 2 bits errs by 2.7% and 5.3% on average, and a product has two such errors.
    for actual, wanted, bound in zip(kept, expected, (0.045, 0.07, 0.07, 1e-2), strict=True):
        assert (actual is None) == (wanted is None)
        assert wanted is None or (actual - wanted).float().norm() <= bound * wanted.float().norm()


@pytest.mark.parametrize("value", [torch.inf, -torch.inf, torch.nan])
@pytest.mark.parametrize(("place", "reached"), [(0, [0, 2]), (1, [0, 1]), (2, [1, 2])], ids=["input", "weight", "grad"])
@every_device
def test_a_value_that_is_not_finite_reaches_the_products_that_read_it(device, value, place, reached):
    tensors = [normal(device, 32, 32) for _ in range(3)]
    tensors[place][5, 7] = value
    results = layer_results(linear, [tensor.requires_grad_() for tensor in tensors[:2]], tensors[2])
    assert [index for index, result in enumerate(results) if not result.isfinite().all()] == reached


@every_device
def test_zeros_give_zeros(device):
    zeros = torch.zeros(32, 32, dtype=torch.bfloat16, device=device)
    assert not any(result.any() for result in layer_results(linear, [zeros.clone().requires_grad_()] * 2, zeros))


@pytest.mark.parametrize(
    ("kind", "trained"), [(SILU, "xgud"), (SILU, "x"), (SILU, "u"), (SILU, "d"), (GELU_TANH, "xgud")]
)
@every_device
def test_a_gated_mlp_gives_the_bits_of_its_parts(device, kind, trained):
    def by_parts(input, gate, up, down):
        gate, up = linear(input, gate), linear(input, up)
        return linear(ops.swiglu(gate, up) if kind == SILU else ops.geglu(gate, up, "tanh"), down)

    def as_one(input, *weights):
        return fp8_gated_mlp(input, weights, [Fp8Products(False, True) for _ in weights], kind)

    shapes = {"x": (2, 35, 32), "g": (144, 32), "u": (144, 32), "d": (48, 144)}
    tensors = [normal(device, *shape, scale=0.5).requires_grad_(name in trained) for name, shape in shapes.items()]
    grad = normal(device, 2, 35, 48)
    expected = layer_results(by_parts, tensors, grad)
    torch.testing.assert_close(layer_results(as_one, tensors, grad), expected, rtol=0, atol=0)


def test_layers_share_the_cast_of_an_input_until_it_changes():
    input, (first, second, third) = normal("cpu", 32, 32), (Fp8Products(False, True) for _ in range(3))

    def cast_for(reader):
        return fp8_products.cast_input(input, reader, torch.bfloat16, True)

    shared = cast_for(first)
    assert cast_for(second) is shared
    again = cast_for(first)
    assert again is not shared
    input += 1
    assert cast_for(third) is not again
    input = None
    assert not fp8_products._last_input


def test_the_output_may_be_changed_in_place_but_not_differentiated_twice():
    input = normal("cpu", 2, 16, 32).requires_grad_()
    total = linear(input, normal("cpu", 32, 32)).relu_().sum()
    total.backward(retain_graph=True)
    with pytest.raises(RuntimeError, match="Remove fp8=True"):
        torch.autograd.grad(total, input, create_graph=True)

import math
import random

import pytest
import torch
from ops.accuracy import assert_accurate, assert_as_accurate_as_torch, outputs_and_gradients
from ops.cases import BF16, F16, F32
from support.cases import slow
from torch.nn import functional

from speed_strategy.ops import LayerNorm, RMSNorm, layer_norm, rms_norm

EPS = 1e-5

each_norm = pytest.mark.parametrize("centered", [False, True], ids=["rms", "layer"])


def ours(centered, out_dtype=None):
    def run(input, residual, weight, bias):
        if centered:
            return layer_norm(input, weight, bias, EPS, residual=residual, out_dtype=out_dtype)
        return rms_norm(input, weight, EPS, residual=residual, out_dtype=out_dtype)

    return run


def torchs(centered, out_dtype=None):
    """torch's norms take one dtype, so mixed ones are promoted, as autocast does."""

    def run(input, residual, weight, bias):
        total = input if residual is None else input + residual
        dtypes = {tensor.dtype for tensor in (total, weight, bias) if tensor is not None} | {out_dtype or total.dtype}
        dtype = total.dtype if len(dtypes) == 1 or total.dtype == torch.float64 else F32
        x, weight, bias = (None if tensor is None else tensor.to(dtype) for tensor in (total, weight, bias))
        if centered:
            normed = functional.layer_norm(x, x.shape[-1:], weight, bias, EPS)
        else:
            normed = functional.rms_norm(x, x.shape[-1:], weight, EPS)
        normed = normed if dtype == torch.float64 else normed.to(out_dtype or total.dtype)
        return normed if residual is None else (normed, total)

    return run


def make(shape, centered, device="cpu", input=F32, residual=F32, weight=F32, bias="as weight"):
    bias = (weight if bias == "as weight" else bias) if centered else None
    specs = [(input, shape, 0.5), (residual, shape, 0), (weight, shape[-1:], 1), (bias, shape[-1:], 0)]
    return [
        None if dtype is None else (torch.randn(size) + mean).to(device, dtype).requires_grad_()
        for dtype, size, mean in specs
    ]


def check(centered, inputs, out_dtype=None, upstream=None):
    assert_as_accurate_as_torch(ours(centered, out_dtype), torchs(centered, out_dtype), inputs, upstream=upstream)


# One case for each kind of CUDA team, since each is a compile: part of a warp, a warp, several, a block, many tiles.
@pytest.mark.parametrize(
    ("centered", "shape", "input", "residual", "weight", "out_dtype"),
    [
        (False, (2, 67, 128), BF16, None, F32, None),
        (True, (29, 389), F16, F16, F16, None),
        (True, (19, 776), BF16, F32, F32, BF16),
        (False, (7, 2048), F32, None, F32, F16),
        (False, (7, 5120), BF16, BF16, BF16, None),
        (True, (5, 8200), F32, F32, F32, None),
        (False, (5, 8195), BF16, None, None, None),
    ],
    ids=str,
)
def test_is_as_accurate_as_torch(device, centered, shape, input, residual, weight, out_dtype):
    check(centered, make(shape, centered, device, input, residual, weight), out_dtype)


# On a GPU, nearly every draw is a new kernel to compile.
@pytest.mark.parametrize("device", ["cpu", "reference", slow("cuda")], indirect=True)
@each_norm
def test_random_shapes_and_dtypes_are_as_accurate_as_torch(device, centered):
    rng = random.Random(centered)
    for _ in range(40):
        width = rng.choice([rng.randint(8, 70), rng.randint(71, 3000), 2 ** rng.randint(5, 12)])
        shape = (*(rng.randint(3, 7) for _ in range(rng.randint(1, 2))), width)
        dtypes = [F32, *[rng.choice([BF16, F16])] * 2, rng.choice([BF16, F16])]
        residual, weight, bias, out_dtype = (rng.choice([None, *dtypes]) for _ in range(4))
        check(centered, make(shape, centered, device, rng.choice(dtypes), residual, weight, bias), out_dtype)


@pytest.mark.parametrize("device", ["cpu", "cuda"], indirect=True)
@each_norm
def test_weight_gradient_of_many_rows_does_not_drift(device, centered):
    shape = (50_003, 16)
    check(centered, make(shape, centered, device, residual=None), upstream=[torch.rand(shape, device=device)])


def test_large_mean_does_not_swamp_the_variance(device):
    inputs = make((9, 128), True, device)
    inputs[0].data += 1000
    check(True, inputs)


@each_norm
def test_strided_and_misaligned_tensors_give_the_same_result(device, centered):
    inputs = make((3, 5, 128), centered, device)
    upstream = [torch.randn(128, device=device).expand(3, 5, 128), torch.ones((), device=device).expand(3, 5, 128)]
    expected = outputs_and_gradients(ours(centered), inputs, [grad.contiguous() for grad in upstream])[:2]
    inputs[0] = torch.cat([inputs[0]] * 2, dim=2)[..., 128:]
    inputs[1] = inputs[1].permute(2, 0, 1).contiguous().permute(1, 2, 0)
    inputs[2] = functional.pad(inputs[2], (1, 0))[1:]
    inputs[3] = inputs[3].repeat_interleave(2)[::2] if centered else None
    actual = outputs_and_gradients(ours(centered), inputs, upstream)[:2]
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_rows_off_a_16_byte_boundary_are_read(device):
    inputs = make((5, 128), False, device, residual=None)
    inputs[0] = functional.pad(inputs[0], (1, 0))[:, 1:]
    check(False, inputs)


@pytest.mark.parametrize("frozen", [(0,), (0, 1), (2,), (3,), (2, 3)], ids=str)
def test_frozen_tensors_leave_the_other_gradients_right(device, frozen):
    inputs = make((9, 128), True, device)
    for index in frozen:
        inputs[index].requires_grad_(False)
    check(True, inputs)


def test_frozen_parameters_cost_no_second_launch(emulated_gpu):
    for requires_grad, launches in ((True, ["norm_backward", "norm_sums"]), (False, ["norm_backward"])):
        input, residual, weight, bias = make((9, 128), True)
        normed, _ = ours(True)(input, residual, weight.requires_grad_(requires_grad), bias.requires_grad_(False))
        normed.sum().backward(retain_graph=True)
        emulated_gpu.launches.clear()
        normed.sum().backward()
        assert emulated_gpu.launches == launches


@pytest.mark.parametrize("used", [0, 1], ids=["normed", "sum"])
def test_either_output_may_go_unused(used):
    inputs = make((4, 40), True, input=BF16)
    inputs[2:] = [tensor.requires_grad_(used == 0) for tensor in inputs[2:]]
    assert_as_accurate_as_torch(lambda *x: ours(True)(*x)[used], lambda *x: torchs(True)(*x)[used], inputs)


@each_norm
def test_nan_and_infinity_spread_as_in_torch(device, centered):
    inputs = make((5, 128), centered, device)
    inputs[0].data[0, 3], inputs[0].data[1, 127], inputs[0].data[2, 0] = math.nan, math.inf, -math.inf
    check(centered, inputs)


@each_norm
def test_rows_of_zeros_and_of_one_element_are_finite(centered):
    for input in (torch.zeros(3, 40), torch.randn(3, 1)):
        assert_accurate(
            *(
                norm(x, None, None, None)
                for norm, x in ((ours(centered), input), (torchs(centered), input), (torchs(centered), input.double()))
            )
        )


@each_norm
@pytest.mark.parametrize("shape", [(0, 8), (2, 0, 8), (3, 0)], ids=str)
def test_empty_input_gives_zero_parameter_gradients(device, centered, shape):
    inputs = make(shape, centered, device)
    outputs, gradients, _ = outputs_and_gradients(ours(centered), inputs)
    assert [tensor.shape for tensor in outputs] == [shape] * 2
    torch.testing.assert_close(gradients, [torch.zeros_like(tensor) for tensor in inputs if tensor is not None])


@pytest.mark.parametrize(
    ("keywords", "error", "message"),
    [
        ({"weight": torch.ones(7)}, ValueError, r"weight of shape \[8\], the last dimension of input, but got \[7\]"),
        ({"bias": torch.ones(1, 8)}, ValueError, r"bias of shape \[8\]"),
        ({"residual": torch.ones(8)}, ValueError, r"residual of shape \[2, 8\]"),
        ({"weight": torch.ones(8, device="meta")}, ValueError, "input on cpu but weight on meta"),
        ({"weight": (8,)}, TypeError, "a tensor as weight, but got tuple"),
        ({"input": torch.ones(8, dtype=torch.int64)}, TypeError, "floating-point input"),
        ({"input": torch.ones(2, 8).to_sparse()}, TypeError, "dense input"),
        ({"input": torch.ones(())}, ValueError, "input has none"),
        ({"eps": None}, ValueError, "eps to be a number"),
        ({"out_dtype": torch.int8}, TypeError, "floating-point out_dtype"),
    ],
)
def test_bad_arguments_are_named(keywords, error, message):
    with pytest.raises(error, match=f"layer_norm .*{message}"):
        layer_norm(**{"input": torch.ones(2, 8), **keywords})


@pytest.mark.parametrize("kind", [RMSNorm, LayerNorm])
def test_modules_exchange_state_with_torchs(kind):
    theirs, module = kind.__base__(24, eps=0.1), kind(24, eps=0.1)
    for parameter in theirs.parameters():
        torch.nn.init.normal_(parameter)
    module.load_state_dict(theirs.state_dict())
    input, residual = torch.randn(2, 5, 24)
    torch.testing.assert_close(module(input), theirs(input))
    normed, total = module(input, residual=residual, out_dtype=BF16)
    torch.testing.assert_close((normed, total), (theirs(input + residual).bfloat16(), input + residual))


@pytest.mark.parametrize("kind", [RMSNorm, LayerNorm])
def test_modules_refuse_other_shapes(kind):
    with pytest.raises(ValueError, match="last dimension only"):
        kind((4, 8))
    with pytest.raises(ValueError, match=r"last dimension is 8, but got shape \[2, 9\]"):
        kind(8, elementwise_affine=False)(torch.ones(2, 9))

import math
import random
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from ops.accuracy import assert_as_accurate_as_torch, outputs_and_gradients
from ops.cases import BF16, F16, F32
from ops.losses import REDUCTIONS, each_dtype, head, torch_loss

from speed_strategy.ops import linear_kl_div, linear_log_probs
from speed_strategy.ops.loss.linear_chunks import HeadProducts, Method


def logits_of(input, weight, bias, temperature):
    logits = input if weight is None else F.linear(input, weight, bias)
    return logits.to(torch.promote_types(logits.dtype, F32)) / temperature


def torch_log_probs(input, weight, target, bias=None, *, temperature=1.0, chunk_size=None, **options):
    return -torch_loss(logits_of(input, weight, bias, temperature), target, reduction="none", **options)


def torch_kl_div(
    input, weight, other, other_weight, bias=None, other_bias=None, *, temperature=1.0, reduction="mean", chunk_size=0
):
    student = logits_of(input, weight, bias, temperature).log_softmax(-1)
    teacher = logits_of(other, other_weight, other_bias, temperature).log_softmax(-1).detach()
    losses = F.kl_div(student, teacher, reduction="none", log_target=True).sum(-1)
    return losses if reduction == "none" else getattr(losses, reduction)()


def heads(shape=(3, 7), features=16, classes=75, dtype=F32, device="cpu"):
    """The arguments of `linear_kl_div`, with a wider teacher."""
    input, weight, _, bias = head(shape, features, classes, dtype, device)
    other, other_weight, _, other_bias = (each.detach() for each in head(shape, features + 5, classes, dtype, device))
    return [input, weight, other, other_weight, bias, other_bias]


OPS = {"log_probs": (linear_log_probs, torch_log_probs, head), "kl_div": (linear_kl_div, torch_kl_div, heads)}
each_op = pytest.mark.parametrize("op", OPS)


def both(op, **options):
    return [partial(function, **options) for function in OPS[op][:2]]


def arguments(op, *args, **kwargs):
    return OPS[op][2](*args, **kwargs)


def assert_like(ours, torchs, inputs):
    *actual, upstream = outputs_and_gradients(ours, inputs)
    torch.testing.assert_close(actual, outputs_and_gradients(torchs, inputs, upstream)[:2], equal_nan=True)


@each_op
@each_dtype
def test_is_as_accurate_as_torch_over_random_shapes(device, dtype, op):
    shapes = random.Random(0)
    for index, (temperature, classes) in enumerate([(1.0, 131), (2.0, 37), (0.7, 4507)]):
        inputs = arguments(op, (2, shapes.randint(8, 12)), shapes.randint(8, 40), classes, dtype, device)
        options = {"reduction": REDUCTIONS[index]} if op == "kl_div" else {}
        functions = both(op, temperature=temperature, chunk_size=[8, None, 13][index], **options)
        assert_as_accurate_as_torch(*functions, inputs if index else inputs[: 3 + (op == "kl_div")])


@each_op
@pytest.mark.parametrize("dtype", [BF16, F16], ids=["bf16", "f16"])
@pytest.mark.parametrize("method", Method)
def test_each_way_of_multiplying_is_accurate(use_method, method, dtype, op):
    use_method(method)
    assert_as_accurate_as_torch(*both(op, chunk_size=120), arguments(op, (200,), 16, 139, dtype))


@each_op
@pytest.mark.parametrize("dtype", [BF16, F16], ids=["bf16", "f16"])
def test_autocast_casts_as_for_linear(op, dtype):
    inputs, (ours, torchs) = arguments(op), both(op, chunk_size=8)
    with torch.autocast("cpu", dtype):
        assert_as_accurate_as_torch(ours, torchs, inputs)
        under_autocast = ours(*inputs)
    assert torch.equal(under_autocast, ours(*(each.to(dtype) if each.is_floating_point() else each for each in inputs)))


@each_op
def test_logits_may_stand_for_a_head_and_are_not_overwritten(device, op):
    inputs = arguments(op, device=device)
    inputs = [F.linear(*inputs[:2]), None, *inputs[2 : 3 + (op == "kl_div")]]
    before = inputs[0].clone()
    assert_like(*both(op, temperature=1.5, chunk_size=8), inputs)
    assert torch.equal(inputs[0], before)


@pytest.mark.parametrize(("student", "teacher"), [(F32, BF16), (BF16, F32)])
def test_teacher_may_have_another_dtype(device, student, teacher):
    inputs = heads(dtype=student, device=device)
    inputs[2:] = F.linear(*inputs[2:4]).to(teacher), None
    assert_as_accurate_as_torch(*both("kl_div", reduction="none", chunk_size=8), inputs)


def test_teacher_gets_no_gradient_and_may_come_from_inference_mode():
    input, weight, other, other_weight, *_ = heads()
    with torch.inference_mode():
        other = other.clone()
    linear_kl_div(input, weight, other, other_weight.requires_grad_()).backward()
    assert other_weight.grad is None and weight.grad.any()


def test_student_that_equals_its_teacher_has_no_loss_and_no_gradient(device):
    input, weight, *_ = heads(device=device)
    loss = linear_kl_div(input, weight, input, weight, temperature=0.7)
    assert loss == 0 and not torch.autograd.grad(loss, weight)[0].any()


@pytest.mark.parametrize("student_too", [False, True])
def test_class_that_the_teacher_rules_out_adds_nothing(device, student_too):
    def finite(input, weight, other, other_weight, bias, other_bias):
        return torch_kl_div(input, weight, other, other_weight, bias.clamp(min=-1e4), other_bias.clamp(min=-1e4))

    inputs = heads((5,), device=device)
    for bias in inputs[5 - student_too :]:
        bias.detach()[:40] = -math.inf
    assert_like(linear_kl_div, finite, inputs)


@each_op
@pytest.mark.parametrize(("argument", "value"), [("bias", -math.inf), (0, math.nan), (1, math.nan)])
def test_masked_classes_and_nan_behave_as_in_torch(device, op, argument, value):
    inputs = arguments(op, (5,), device=device)
    if op == "log_probs":
        inputs[2].clamp_(min=0)
    inputs[3 + (op == "kl_div") if argument == "bias" else argument].detach()[0] = value
    assert_like(*both(op, chunk_size=3), inputs)


@pytest.mark.parametrize("skipped", [False, True], ids=["as on a GPU", "skipped"])
def test_ignored_label_may_be_a_class(monkeypatch, skipped):
    if not skipped:
        monkeypatch.setattr("speed_strategy.ops.loss.log_probs.tokens_to_keep", lambda *_: None)
    inputs = head()
    inputs[2].clamp_(min=0)
    assert_like(*both("log_probs", ignore_index=0, chunk_size=4), inputs)


@each_op
@pytest.mark.parametrize("shape", [(2, 0), ()], ids=["no tokens", "one vector"])
def test_degenerate_shapes(device, op, shape):
    assert_like(*both(op), arguments(op, shape, device=device))


@each_op
def test_frozen_head_gets_no_product_and_logits_are_held_by_the_chunk(monkeypatch, op):
    seen, add = [], HeadProducts.add_gradients

    def watched(self, tokens, grad_logits, sums, **options):
        seen.append((grad_logits.numel() <= 8 * 75, sums.weight, sums.bias))
        add(self, tokens, grad_logits, sums, **options)

    monkeypatch.setattr(HeadProducts, "add_gradients", watched)
    input, *rest = arguments(op)
    assert_like(*both(op, chunk_size=8), [input, *(each.detach() for each in rest)])
    assert set(seen) == {(True, None, None)}


@pytest.mark.parametrize("temperature", [0.25, 4.0])
def test_fp16_gradients_survive_until_the_loss_scale_is_known(temperature):
    inputs, functions = heads((600,), dtype=F16), both("kl_div", temperature=temperature)
    assert_as_accurate_as_torch(*functions, inputs, upstream=[torch.tensor(2.0**12)])


@each_op
def test_backward_twice_and_double_backward_match_torch(op):
    inputs, results = arguments(op), []
    for function in both(op, temperature=2.0):
        loss = function(*inputs).square().mean()
        first = [torch.autograd.grad(loss * scale, inputs[:2], retain_graph=True) for scale in (3, 5)]
        grads = torch.autograd.grad(loss, inputs[:2], create_graph=True)
        results.append([first, torch.autograd.grad(sum(grad.square().sum() for grad in grads), inputs[:2])])
    torch.testing.assert_close(*results)


@each_op
def test_strided_arguments_and_float64(op):
    inputs = [each.mT.contiguous().mT if each.ndim > 1 else each for each in arguments(op)]
    assert_like(*both(op, chunk_size=4), inputs)
    assert_like(*both(op, temperature=2.0), arguments(op, dtype=torch.float64))


@pytest.mark.parametrize(
    ("op", "options"),
    [("log_probs", {}), ("kl_div", {}), pytest.param("kl_div", {"reduction": "none"}, marks=pytest.mark.slow)],
)
def test_compiles_to_one_graph_under_autocast(op, options):
    eager = both(op, chunk_size=8, temperature=2.0, **options)[0]
    with torch.autocast("cpu", BF16):
        assert_like(torch.compile(eager, fullgraph=True, backend="aot_eager"), eager, arguments(op))


@pytest.mark.slow
def test_opcheck():
    ops, check = torch.ops.speed_strategy, torch.library.opcheck
    input, weight, target, bias = head((9,), dtype=BF16)
    check(ops.linear_log_probs, (input, weight, bias, target, -100, 2.0, 4))
    check(ops.linear_kl_div, (input, weight, bias, input.detach(), weight.detach(), None, 2.0, "sum", [True] * 3, 4))
    check(ops.linear_kl_div, (input, None, None, input.detach() * 2, None, None, 2.0, "none", [False] * 3, 4))


@pytest.mark.parametrize(
    ("op", "change", "error", "message"),
    [
        ("log_probs", {"target": torch.tensor([0, 5])}, IndexError, "the label 5"),
        ("log_probs", {"target": torch.tensor([0, -100]), "ignore_index": None}, IndexError, r"from 0 to 4\.$"),
        ("log_probs", {"temperature": 0}, ValueError, "temperature is 0"),
        ("log_probs", {"weight": None, "bias": torch.zeros(3)}, ValueError, "bias was given without weight"),
        ("kl_div", {"temperature": math.nan}, ValueError, "temperature is nan"),
        ("kl_div", {"reduction": "batchmean"}, ValueError, "reduction is 'batchmean'"),
        ("kl_div", {"teacher_weight": torch.zeros(6, 4)}, ValueError, r"\(2, 5\) and the teacher's \(2, 6\)"),
        ("kl_div", {"teacher_weight": torch.zeros(5, 3)}, ValueError, r"Give teacher_weight the shape \(classes, 4\)"),
    ],
)
def test_bad_arguments_are_named(op, change, error, message):
    teacher = {"teacher_input": torch.zeros(2, 4), "teacher_weight": torch.zeros(5, 4)}
    given = {"input": torch.zeros(2, 3), "weight": torch.zeros(5, 3)}
    with pytest.raises(error, match=message):
        OPS[op][0](**given | (teacher if op == "kl_div" else {"target": torch.tensor([0, 1])}) | change)

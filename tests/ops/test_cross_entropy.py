import functools
import math
import random

import pytest
import torch
from ops.accuracy import assert_as_accurate_as_torch, outputs_and_gradients
from ops.cases import BF16, F16, F32, assert_same_bits, margins, placed, untouched_zeros
from ops.losses import ALL_OPTIONS, OPTION_SETS, REDUCTIONS, each_dtype, labels, leaf, torch_loss
from torch.utils.checkpoint import checkpoint

from speed_strategy.ops import CrossEntropyLoss, cross_entropy
from speed_strategy.ops.loss.cross_entropy import LossRows, run_loss_kernel
from speed_strategy.ops.loss.options import LossOptions, check_labels
from speed_strategy.ops.native.cpu import CpuLibrary


def assert_accurate(logits, target, **options):
    ours, torchs = (functools.partial(loss, **options) for loss in (cross_entropy, torch_loss))
    assert_as_accurate_as_torch(ours, torchs, [logits, target])


def assert_like_torch(logits, target, upstream=None, **options):
    *actual, upstream = outputs_and_gradients(functools.partial(cross_entropy, **options), [logits, target], upstream)
    *expected, _ = outputs_and_gradients(functools.partial(torch_loss, **options), [logits, target], upstream)
    torch.testing.assert_close(actual, expected, equal_nan=True)


@each_dtype
def test_is_as_accurate_as_torch_over_random_shapes(device, dtype):
    shapes = random.Random(0)
    for index, options in enumerate(OPTION_SETS * 3):
        wide = index in (0, 4)
        classes = shapes.randint(2049, 20_000) if wide else shapes.randint(2, 2 ** shapes.randint(2, 11))
        shape = (7,) if wide else (shapes.randint(2, 3), shapes.randint(4, 8))
        logits = leaf(*shape, classes, dtype=dtype, device=device, scale=shapes.choice([1, 4]))
        assert_accurate(logits, labels(shape, classes, device), reduction=REDUCTIONS[index % 3], **options)


@pytest.mark.parametrize("options", [{}, {"label_smoothing": 0.1}])
def test_large_logits_keep_the_low_bits_of_the_loss(device, options):
    logits = (torch.randn(16, 301, device=device) + 10_000).requires_grad_()
    assert_accurate(logits, labels((16,), 301, device), reduction="none", **options)


@pytest.mark.parametrize("classes", [1, 2, 7, 8, 9, 2048, 2049])
def test_every_alignment_stays_inside_its_row(device, classes):
    count = 8 if classes < 2048 else 2
    values, upstream = torch.randn(count * classes).bfloat16(), torch.randn(count, device=device)
    target = torch.tensor([0, classes - 1, -100, classes // 2] * 2, device=device)[:count]
    logits = placed(values, 3, device).view(count, classes)
    outputs = outputs_and_gradients(
        functools.partial(torch_loss, reduction="none"), [logits.detach().requires_grad_(), target], [upstream]
    )
    for flat in (placed(values, 4, device), logits._base[3 : 3 + values.numel()]):
        losses, grad = placed(upstream, 1, device), flat.view(count, classes)
        run_loss_kernel(LossRows(logits[None], target, losses, None, upstream, grad), LossOptions())
        torch.testing.assert_close(([losses], [grad]), outputs[:2])
        assert margins(flat).eq(7).all() and margins(losses).eq(7).all()


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x[:, :-1],
        lambda x: x[..., 1:-2],
        lambda x: x[..., ::2],
        lambda x: x.transpose(0, 1),
        lambda x: x.transpose(1, 2),
        lambda x: x[:1].expand(2, 2, -1, -1),
        lambda x: x[0, 0],
    ],
    ids=["shifted", "fewer classes", "every other", "transposed", "classes first", "expanded", "one token"],
)
def test_strided_logits_labels_and_gradients(device, view):
    logits = view(torch.randn(2, 4, 22, device=device).bfloat16()).requires_grad_()
    before = logits.clone()
    shape = (*logits.shape[:-1], 2)
    target, upstream = labels(shape, logits.shape[-1], device)[..., 0], torch.randn(shape, device=device)[..., 0]
    assert_like_torch(logits, target, [upstream], reduction="none")
    assert torch.equal(logits, before)


@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize("shape", [(0,), (2, 0), (0, 2), (3,)])
def test_no_counted_tokens_give_torchs_result(device, shape, reduction):
    target = torch.full(shape, -100, device=device)
    assert_like_torch(leaf(*shape, 5, device=device), target, reduction=reduction, label_smoothing=0.1)


@pytest.mark.parametrize("options", [*OPTION_SETS[:4], {"label_smoothing": 1.0}], ids=str)
def test_infinities_and_nan_behave_as_in_torch(device, options):
    logits = torch.randn(8, 150)
    logits[0, :100] = logits[1, 120] = logits[2] = -math.inf
    logits[3, 5], logits[4, 5], logits[5, 149] = math.inf, math.nan, math.nan
    logits[6, :100] = -1e30
    for label in (120, -100):
        target = torch.full((8,), label, device=device)
        assert_like_torch(logits.to(device).requires_grad_(), target, reduction="none", **options)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int32])
def test_other_integer_labels_and_an_ignored_class(dtype):
    assert_like_torch(leaf(9, 200), torch.tensor([0, 156, 199] * 3, dtype=dtype), ignore_index=0)


def test_fp16_gradient_is_scaled_before_it_is_rounded(device):
    logits, target = leaf(4, 500, dtype=F16, device=device, scale=6), labels((4,), 500, device)
    (grad,), (expected,) = (torch.autograd.grad(f(logits, target) * 65536, logits) for f in (cross_entropy, torch_loss))
    torch.testing.assert_close(grad, expected, rtol=1e-3, atol=2.0**-24)


@pytest.mark.parametrize(("label", "reduction"), [(5, "mean"), (-1, "none"), (1 << 40, "sum")])
def test_label_out_of_range_is_an_error(label, reduction):
    with pytest.raises(IndexError, match=rf"target has the label {label}\. Labels must be from 0 to 4"):
        cross_entropy(leaf(2, 5), torch.tensor([0, label]), reduction=reduction)


def test_other_devices_check_labels_without_reading_them(monkeypatch):
    asserted = []
    monkeypatch.setattr("speed_strategy.ops.loss.options.assert_async", lambda _, message: asserted.append(message))
    check_labels(torch.zeros(3, dtype=torch.int64, device="meta"), 5, -100, torch.zeros((), device="meta"))
    assert len(asserted) == 1 and "from 0 to 4" in asserted[0]


def test_kernel_gives_nan_for_a_label_out_of_range(device):
    logits, target = torch.randn(1, 5, 9, device=device), torch.tensor([9, -1, 1 << 50, -(1 << 63), 8], device=device)
    losses = logits.new_empty(5)
    run_loss_kernel(LossRows(logits, target, losses, None, torch.ones_like(losses), logits[0]), LossOptions())
    assert losses.isnan().tolist() == logits[0].isnan().all(1).tolist() == [True] * 4 + [False]


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"target": torch.zeros(3, dtype=torch.int64)}, ValueError, r"shape \(2, 5\) and target \(3,\)"),
        ({"target": torch.zeros(2)}, TypeError, "class indices"),
        ({"target": torch.zeros(2, dtype=torch.int64, device="meta")}, ValueError, "one device"),
        ({"logits": torch.zeros(2, 0)}, ValueError, "at least one class"),
        ({"logits": torch.zeros(2, 5, dtype=torch.int64)}, TypeError, "floating-point"),
        ({"reduction": "average"}, ValueError, "reduction is 'average'"),
        ({"label_smoothing": 1.5}, ValueError, "label_smoothing is 1.5"),
        ({"z_loss": math.nan}, ValueError, "z_loss is nan"),
        ({"logit_cap": 0}, ValueError, "logit_cap is 0"),
    ],
)
def test_bad_arguments_are_named(change, error, message):
    with pytest.raises(error, match=message):
        cross_entropy(**{"logits": torch.zeros(2, 5), "target": torch.zeros(2, dtype=torch.int64), **change})


@pytest.mark.parametrize("device", ["cpu", "emulated"], indirect=True)
def test_offsets_past_2_to_the_31(device):
    stride = (1 << 31) + 3
    logits = untouched_zeros(stride + 9, BF16).as_strided((2, 9), (stride, 1)).copy_(torch.randn(2, 9))
    target, losses = torch.tensor([1, 8]), torch.empty(2)
    expected = outputs_and_gradients(
        functools.partial(torch_loss, reduction="none"), [logits.clone().requires_grad_(), target], [torch.ones(2)]
    )
    run_loss_kernel(LossRows(logits[None], target, losses, None, torch.ones(2), logits), LossOptions())
    torch.testing.assert_close(([losses], [logits]), expected[:2])


@each_dtype
def test_threads_and_instruction_sets_give_the_same_bits(use_library, dtype):
    inputs = [leaf(70, 2003, dtype=dtype), labels((70,), 2003)]

    def results():
        losses = [functools.partial(cross_entropy, **options) for options in ({"reduction": "none"}, ALL_OPTIONS)]
        runs = [outputs_and_gradients(loss, inputs, [torch.ones_like(loss(*inputs))]) for loss in losses]
        return [tensor for outputs, grads, _ in runs for tensor in (*outputs, *grads)]

    expected = results()
    torch.set_num_threads(3)
    for instruction_set in CpuLibrary().instruction_sets:
        use_library(CpuLibrary(instruction_set))
        for actual, other in zip(results(), expected, strict=True):
            assert_same_bits(actual, other)


def test_backward_keeps_only_the_logits_and_a_few_numbers_a_token():
    logits, saved = leaf(2, 5, 300, dtype=BF16)[:, :-1], []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda x: x):
        loss = cross_entropy(logits, labels((2, 4), 300))
    assert loss.dtype == F32
    assert [tensor.data_ptr() for tensor in saved if tensor.numel() > 16] == [logits.data_ptr()]


def test_double_backward_matches_torch():
    logits, target = leaf(6, 11), labels((6,), 11)

    def penalty_gradient(loss):
        (grad,) = torch.autograd.grad(loss(logits, target, **ALL_OPTIONS) ** 2, logits, create_graph=True)
        return torch.autograd.grad(grad.square().sum(), logits)

    torch.testing.assert_close(penalty_gradient(cross_entropy), penalty_gradient(torch_loss))


def test_float64_and_torch_func_use_the_reference():
    logits, target = leaf(6, 11, dtype=torch.float64), labels((6,), 11)
    assert_like_torch(logits, target, **ALL_OPTIONS)
    actual, expected = (torch.func.grad(loss)(logits.float(), target) for loss in (cross_entropy, torch_loss))
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(reentrant):
    logits, target = leaf(6, 11), labels((6,), 11)
    checkpoint(cross_entropy, logits, target, use_reentrant=reentrant).backward()
    torch.testing.assert_close(logits.grad, torch.autograd.grad(torch_loss(logits, target), logits)[0])


def test_opcheck():
    ops, options = torch.ops.speed_strategy, LossOptions(**ALL_OPTIONS)
    logits, target = leaf(2, 3, 11, dtype=BF16), labels((2, 3), 11)
    torch.library.opcheck(ops.cross_entropy, (logits, target, "mean", *options))
    losses, softmax, _ = ops.cross_entropy(logits.detach(), target, "none", *options)
    torch.library.opcheck(ops.cross_entropy_backward, (losses, logits.detach(), target, softmax, *options))


def test_module_compiles_to_one_graph():
    options = {"ignore_index": 2, "reduction": "sum", **ALL_OPTIONS}
    compiled = torch.compile(CrossEntropyLoss(**options), fullgraph=True, backend="aot_eager", dynamic=True)
    inputs = [leaf(3, 4, 11), labels((3, 4), 11, ignore_index=2)]
    *actual, upstream = outputs_and_gradients(compiled, inputs)
    *expected, _ = outputs_and_gradients(functools.partial(torch_loss, **options), inputs, upstream)
    torch.testing.assert_close(actual, expected)

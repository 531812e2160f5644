import functools
import math
import random

import pytest
import torch
from ops.accuracy import assert_as_accurate_as_torch, outputs_and_gradients
from ops.cases import BF16, F16, F32
from ops.losses import ALL_OPTIONS, OPTION_SETS, REDUCTIONS, each_dtype, head, labels, torch_linear_loss
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from speed_strategy.ops import LinearCrossEntropyLoss, linear_cross_entropy
from speed_strategy.ops.loss import linear_chunks
from speed_strategy.ops.loss.linear_chunks import Method
from speed_strategy.ops.loss.options import LossOptions

aten = torch.ops.aten
GPU = torch.device("cuda")


def both(**options):
    return [functools.partial(loss, **options) for loss in (linear_cross_entropy, torch_linear_loss)]


def assert_like_torch(inputs, upstream=None, ours=None, **options):
    eager, torchs = both(**options)
    *actual, upstream = outputs_and_gradients(ours or eager, inputs, upstream)
    *expected, _ = outputs_and_gradients(torchs, inputs, upstream)
    torch.testing.assert_close(actual, expected, equal_nan=True)


class Work(TorchDispatchMode):
    """Counts the multiplications of matrix products, and finds the largest tensor made."""

    multiplications = largest = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if func.overloadpacket in (aten.mm, aten.addmm, aten.addmm_):
            self.multiplications += result.numel() * len(args[-1])
        if isinstance(result, torch.Tensor):
            self.largest = max(self.largest, result.numel())
        return result


@pytest.fixture
def work(monkeypatch):
    """A mode that was entered outside a registered op is switched off inside it, so enter it there."""
    mode, run_all = Work(), linear_chunks._run_all

    def watched(*arguments):
        with mode:
            return run_all(*arguments)

    monkeypatch.setattr(linear_chunks, "_run_all", watched)
    # The mode sees only torch's products.
    monkeypatch.setattr(linear_chunks, "matmul_dtypes", tuple)
    return mode


@each_dtype
def test_is_as_accurate_as_torch_over_random_shapes(device, dtype):
    shapes = random.Random(0)
    for index, options in enumerate(OPTION_SETS):
        shape = (shapes.randint(2, 3), shapes.randint(8, 12))
        inputs = head(shape, shapes.randint(8, 70), shapes.randint(30, 400), dtype, device)
        losses = both(reduction=REDUCTIONS[index % 3], chunk_size=shapes.choice([None, 8, 13]), **options)
        assert_as_accurate_as_torch(*losses, inputs if index % 2 else inputs[:3])


@pytest.mark.parametrize("dtype", [BF16, F16], ids=["bf16", "f16"])
@pytest.mark.parametrize("method", Method)
def test_each_way_of_multiplying_is_accurate(use_method, method, dtype):
    use_method(method)
    for reduction in ("mean", "none"):
        assert_as_accurate_as_torch(*both(reduction=reduction, chunk_size=70), head((200,), 16, 139, dtype))


@pytest.mark.parametrize(
    ("refuse", "method"), [((), Method.ACCUMULATE), (("addmm",), Method.ADD_FP32), (("mm", "addmm"), None)]
)
def test_probe_finds_what_out_dtype_can_do(out_dtype_on_cpu, refuse, method):
    out_dtype_on_cpu.update(refuse)
    assert linear_chunks.probe_out_dtype.__wrapped__(torch.device("cpu"), BF16) is method


def test_weight_gradient_does_not_saturate_over_many_chunks():
    input, weight = torch.ones(600, 1, dtype=BF16), torch.zeros(2, 1, dtype=BF16, requires_grad=True)
    linear_cross_entropy(input, weight, torch.zeros(600, dtype=torch.int64), reduction="sum", chunk_size=1).backward()
    assert weight.grad.flatten().tolist() == [-300, 300]


@pytest.mark.parametrize("method", [Method.OURS, Method.WIDEN, Method.ACCUMULATE, Method.ADD_16_BIT])
@pytest.mark.parametrize(
    ("size", "loss_scale", "options", "nonzero"),
    [(1, 2.0**15, {}, 20), (4000, 2.0**-4, {}, 10), (1, 2.0**8, {"z_loss": 0.5}, 20)],
    ids=["tiny gradients", "huge sums", "z-loss"],
)
def test_fp16_gradients_stay_in_range_where_torchs_do(use_method, method, size, loss_scale, options, nonzero):
    use_method(method)
    input, weight = torch.ones(64, 1, dtype=F16) * size, (torch.arange(20.0)[:, None] / size).half()
    inputs = [input.requires_grad_(), weight.requires_grad_(), torch.full((64,), 18)]
    (_, actual, _), (_, expected, _) = (
        outputs_and_gradients(loss, inputs, [torch.tensor(loss_scale)]) for loss in both(chunk_size=24, **options)
    )
    assert expected[1].count_nonzero() == nonzero and expected[1].isfinite().all()
    # Each of the 64 equal terms of torch's sum may be half of the smallest fp16 number off.
    torch.testing.assert_close(actual[1], expected[1], rtol=2e-3, atol=64 * size * 2.0**-25)
    assert actual[1][expected[1] != 0].all() and actual[0].isfinite().all()


@pytest.mark.parametrize("dtype", [BF16, F16], ids=["bf16", "f16"])
@pytest.mark.parametrize("dtypes", [(F32, F32), (None, F32), (F32, None)], ids=["fp32", "fp32 head", "fp32 input"])
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_autocast_casts_as_for_linear(dtype, dtypes, reduction):
    input, weight, target, bias = head()
    inputs = [input.to(dtypes[0] or dtype), weight.to(dtypes[1] or dtype), target, bias]
    ours, torchs = both(reduction=reduction, chunk_size=8)
    with torch.autocast("cpu", dtype):
        assert_as_accurate_as_torch(ours, torchs, inputs)
        under_autocast = ours(*inputs)
    assert torch.equal(under_autocast, ours(input.to(dtype), weight.to(dtype), target, bias.to(dtype)))


@pytest.mark.parametrize(
    ("frozen", "reduction", "products"),
    [((), "mean", 3), ((), "sum", 3), ((), "none", 4), ((0,), "mean", 2), ((1,), "mean", 2), ((0, 1), "mean", 1)],
)
def test_multiplies_only_counted_tokens_for_wanted_gradients(work, frozen, reduction, products):
    inputs = head((40,), 4, 128)
    for index in frozen:
        inputs[index].requires_grad_(False)
    assert_like_torch(inputs, reduction=reduction, chunk_size=8)
    assert work.multiplications == products * 30 * 4 * 128
    assert work.largest == 8 * 128


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_inference_makes_one_product_and_saves_nothing(work, mode):
    inputs = head((40,), 4, 128)
    with mode(), torch.autograd.graph.saved_tensors_hooks(pytest.fail, pytest.fail):
        loss = linear_cross_entropy(*inputs)
    torch.testing.assert_close(loss, torch_linear_loss(*inputs))
    assert work.multiplications == 30 * 4 * 128


def test_ignored_tokens_that_are_not_skipped_add_nothing(device):
    input, weight, target, bias = head((12,), device=device)
    upstream = torch.randn(12, device=device)
    actual = linear_chunks._run_all(
        input.detach(), weight.detach(), bias.detach(), target, upstream, [True] * 3, 5, LossOptions()
    )
    (losses,), grads, _ = outputs_and_gradients(both(reduction="none")[1], [input, weight, target, bias], [upstream])
    torch.testing.assert_close(actual, (losses, grads))


def test_default_chunks_are_large_and_even():
    sizes = [
        linear_chunks.default_chunk_size(*shape, GPU) for shape in [(8192, 128256), (16384, 50257), (2100, 262144)]
    ]
    assert sizes == [2048, 4096, 1152]


def test_tied_head():
    _, weight, target, _ = head()
    ids = torch.randint(len(weight), target.shape)
    actual, expected = (torch.autograd.grad(loss(weight[ids], weight, target), weight) for loss in both(chunk_size=4))
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_backward_twice_with_retain_graph(reduction):
    results = []
    for loss in both(reduction=reduction):
        torch.manual_seed(0)
        inputs = head()
        total = loss(*inputs).sum()
        (total * 3).backward(retain_graph=True)
        (total * 5).backward()
        results.append([tensor.grad for tensor in inputs])
    torch.testing.assert_close(*results, rtol=1e-5, atol=1e-4)


def test_last_backward_hands_over_the_weight_gradient_without_a_copy():
    inputs = head()
    loss = linear_cross_entropy(*inputs)
    saved = [tensor.data_ptr() for tensor in loss.grad_fn.saved_tensors]
    loss.backward()
    assert inputs[1].grad.data_ptr() in saved


def test_strided_arguments():
    input, weight, target, bias = head((3, 8), 32, 150)
    inputs = [input[:, :-1, ::2], weight.T.contiguous().T[::2, ::2], target[:, 1:] // 2, bias[::2]]
    assert_like_torch(inputs, [torch.randn(7, 3).T], reduction="none", ignore_index=-50, chunk_size=4)
    assert_like_torch([input[0], weight, labels((8, 2), 150)[:, 0]])
    assert_like_torch([input[0, 0], weight, target[0, 0]], reduction="none")


@pytest.mark.parametrize("dtype", [F32, F16], ids=["f32", "f16"])
@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize("shape", [(2, 0), (3,)])
def test_no_counted_tokens_give_torchs_result(shape, reduction, dtype):
    inputs = head(shape, dtype=dtype)
    inputs[2].fill_(-100)
    assert_like_torch(inputs, reduction=reduction, z_loss=0.1)


@pytest.mark.parametrize(("argument", "value"), [(3, -math.inf), (0, math.nan), (1, math.nan)])
def test_masked_classes_and_nan_behave_as_in_torch(device, argument, value):
    inputs = head((5,), device=device)
    inputs[2].clamp_(min=1)
    inputs[argument].detach()[0] = value
    assert_like_torch(inputs, chunk_size=3)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"target": torch.tensor([0, 5])}, IndexError, "target has the label 5"),
        ({"target": torch.tensor([0])}, ValueError, r"input has shape \(2, 3\) and target \(1,\)"),
        ({"weight": torch.zeros(3, 5)}, ValueError, r"Give weight the shape \(classes, 3\)"),
        ({"weight": torch.zeros(0, 3)}, ValueError, "at least one class"),
        ({"weight": torch.zeros(5, 3, dtype=BF16)}, TypeError, "Cast them to one dtype, or use autocast"),
        ({"weight": torch.zeros(5, 3, device="meta")}, ValueError, "one device"),
        ({"bias": torch.zeros(1)}, ValueError, "one element for each class: 5"),
        ({"chunk_size": 0}, ValueError, "chunk_size is 0"),
    ],
)
def test_bad_arguments_are_named(change, error, message):
    arguments = {"input": torch.zeros(2, 3), "weight": torch.zeros(5, 3), "target": torch.tensor([0, 1])}
    with pytest.raises(error, match=message):
        linear_cross_entropy(**{**arguments, **change})


def test_double_backward_matches_torch():
    input, weight, _, bias = inputs = head()

    def penalty_gradients(loss):
        grads = torch.autograd.grad(loss(*inputs) ** 2, [input, weight], create_graph=True)
        return torch.autograd.grad(sum(grad.square().sum() for grad in grads), [input, weight, bias])

    torch.testing.assert_close(*map(penalty_gradients, both(**ALL_OPTIONS)))


def test_float64_uses_the_reference():
    assert_like_torch(head(dtype=torch.float64), **ALL_OPTIONS)


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(reentrant):
    input, weight, _, bias = inputs = head()
    (checkpoint(linear_cross_entropy, *inputs, use_reentrant=reentrant) * 3).backward()
    expected = torch.autograd.grad(torch_linear_loss(*inputs) * 3, [input, weight, bias])
    torch.testing.assert_close((input.grad, weight.grad, bias.grad), expected)


def test_weight_subclass_can_stand_in_for_itself():
    input, weight, target, _ = head()

    class Absent(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            assert func is linear_cross_entropy
            return func(args[0], weight, *args[2:], **kwargs)

    actual = linear_cross_entropy(input, torch.empty(0).as_subclass(Absent), target, reduction="sum", **ALL_OPTIONS)
    torch.testing.assert_close(actual, torch_linear_loss(input, weight, target, reduction="sum", **ALL_OPTIONS))


def test_opcheck():
    ops, options = torch.ops.speed_strategy, LossOptions(**ALL_OPTIONS)
    input, weight, target, bias = head((9,))
    torch.library.opcheck(
        ops.linear_cross_entropy, (input, weight, bias, target, BF16, "mean", [True] * 3, 4, *options)
    )
    arguments = (
        torch.randn(9),
        input.detach(),
        weight.detach(),
        None,
        target,
        F32,
        [True, True, False],
        None,
        *options,
    )
    torch.library.opcheck(ops.linear_cross_entropy_backward, arguments)


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_module_compiles_to_one_graph_under_autocast(reduction):
    options = {"reduction": reduction, "chunk_size": 8, **ALL_OPTIONS}
    compiled = torch.compile(LinearCrossEntropyLoss(**options), fullgraph=True, backend="aot_eager", dynamic=True)
    inputs = head()
    with torch.autocast("cpu", BF16):
        *actual, upstream = outputs_and_gradients(compiled, inputs)
        *expected, _ = outputs_and_gradients(both(**options)[0], inputs, upstream)
    torch.testing.assert_close(actual, expected)

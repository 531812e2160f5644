"""torch's own products and attention, while they run on our kernels or are widened."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from ops.accuracy import assert_accurate
from ops.cases import BF16, F32
from support.ranks import on_ranks
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.profiler import profile
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from speed_strategy.ops.products import dispatch, kernels, widening
from speed_strategy.ops.products.dispatch import quicker_products


@pytest.fixture
def widened(use_cpu, monkeypatch):
    """How many operands have been widened, on a CPU that has no better way."""
    use_cpu("baseline")
    wide, seen = widening._wide, []
    monkeypatch.setattr(widening, "_TILE", 100)
    monkeypatch.setattr(widening, "_wide", lambda value: seen.append(1) or wide(value))
    return seen


def causal(query, key, value):
    return F.scaled_dot_product_attention(*(each.transpose(1, 2) for each in (query, key, value)), is_causal=True)


def masked(query, key, value, fill=None):
    mask = torch.arange(96).expand(96, 96) % 3 > 0
    mask = mask if fill is None else torch.zeros(96, 96, dtype=query.dtype).masked_fill(~mask, fill)
    return F.scaled_dot_product_attention(query, key, value, mask, scale=0.1, enable_gqa=True)


# Older versions compute grouped attention in fp32 themselves.
KEY_HEADS = 2 if torch.__version__ >= "2.13" else 4
CASES = {
    "mm": (torch.mm, [(90, 80), (80, 97)]),
    "tiled": (lambda left, right: left.T @ right.T, [(33, 230), (101, 33)]),
    "linear": (F.linear, [(2, 70, 64), (201, 64), (201,)]),
    "addmm": (lambda *each: torch.addmm(*each, beta=0.5, alpha=3), [(130, 1), (130, 64), (64, 70)]),
    "bmm": (torch.matmul, [(2, 3, 50, 40), (2, 3, 40, 60)]),
    "baddbmm": (lambda *each: torch.baddbmm(*each, alpha=2), [(50, 60), (6, 50, 40), (6, 40, 60)]),
    "convolution": (lambda *each: F.conv2d(*each, padding=1), [(2, 16, 24, 24), (24, 16, 3, 3), (24,)]),
    "causal attention": (causal, [(2, 96, 2, 32)] * 3),
    "masked attention": (masked, [(1, 4, 96, 32), *[(1, KEY_HEADS, 96, 32)] * 2]),
    "biased attention": (lambda *each: masked(*each, fill=-2.0), [(1, 4, 96, 32)] * 3),
}


def results(function, shapes, dtype):
    generator = torch.Generator().manual_seed(0)
    inputs = [torch.randn(shape, generator=generator).bfloat16().to(dtype).requires_grad_() for shape in shapes]
    out = function(*inputs)
    return [out, *torch.autograd.grad(out, inputs, torch.randn(out.shape, generator=generator).bfloat16().to(dtype))]


def count_widened(function):
    with profile() as profiler:
        function()
    return sum(event.name == "aten::_to_copy" for event in profiler.events())


def layouts(tensors):
    return [(each.dtype, each.shape, each.stride()) for each in tensors]


@pytest.mark.parametrize("case", CASES)
def test_widened_results_are_laid_out_as_torchs_and_are_no_further_from_exact(widened, case):
    exact, plain = (results(*CASES[case], dtype) for dtype in (torch.float64, BF16))
    with quicker_products():
        ours = results(*CASES[case], BF16)
    assert widened and layouts(ours) == layouts(plain)
    for actual, theirs, expected in zip(ours, plain, exact, strict=True):
        assert (actual - expected).norm() <= 1.02 * (theirs - expected).norm()


@pytest.mark.parametrize("dtype", [F32, BF16], ids=["f32", "bf16"])
@pytest.mark.parametrize("case", [name for name in CASES if name != "convolution"])
def test_our_results_are_laid_out_as_torchs_and_are_as_accurate(each_cpu, kernel_calls, case, dtype):
    exact, plain = (results(*CASES[case], each) for each in (torch.float64, dtype))
    with quicker_products():
        ours = results(*CASES[case], dtype)
    assert kernel_calls == ({"attention_forward": 1, "attention_backward": 1} if "attention" in case else {"matmul": 3})
    assert layouts(ours) == layouts(plain)
    for tensors in zip(ours, plain, exact, strict=True):
        assert_accurate(*tensors)


@pytest.mark.parametrize("cpu", ["baseline", "avx2"])
def test_products_into_buffers(use_cpu, kernel_calls, cpu):
    use_cpu(cpu)
    left, right = torch.randint(3, (230, 33)).bfloat16(), torch.randint(3, (33, 101)).bfloat16()
    expected, buffer = left @ right, torch.zeros(230 * 101 + 2, dtype=BF16)
    with quicker_products():
        assert count_widened(lambda: torch.mm(left, right, out=buffer[1:-1].view(230, 101))) or kernel_calls
        assert torch.equal(buffer, F.pad(expected.flatten(), (1, 1)))
        for out in (left.new_empty(0), left.new_empty(101, 230).T, left.new_empty(230, 110)[:, :101]):
            assert torch.mm(left, right, out=out) is out and torch.equal(out, expected)
        total = torch.ones_like(expected)
        assert torch.equal(torch.addmm(total, left, right, out=total), expected + 1)
        assert torch.equal(torch.addmm(total * torch.nan, left, right, beta=0), expected)


def test_it_ends_with_its_last_user_and_leaves_other_products_alone(use_cpu, kernel_calls):
    use_cpu("avx2")
    large, small = torch.ones(99, 99), torch.ones(8, 8)
    first, second = quicker_products(), quicker_products()
    first.__enter__(), second.__enter__(), first.__exit__(None, None, None)
    try:
        assert torch.equal(large @ large, large * 99) and kernel_calls.total() == 1
        assert (small @ small).sum() == 8**3 and (large[:1] @ large).sum() == 99**2
        assert (large.to("meta") @ large.to("meta")).is_meta
        assert torch.equal(large.to_sparse() @ large, large * 99)
        assert torch.equal(large.long() @ large.long(), large.long() * 99)
        with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
            large @ large[1:]
        with pytest.raises(RuntimeError, match="same dtype"):
            large @ large.bfloat16()
        with pytest.raises(RuntimeError, match="expanded size"):
            torch.addmm(small, large, large)
    finally:
        second.__exit__(None, None, None)
    assert torch.equal(large @ large, large * 99) and kernel_calls.total() == 1


def test_narrow_models_products_are_only_widened(use_cpu, kernel_calls):
    use_cpu("avx2")
    large = torch.ones(99, 99)
    with quicker_products(narrow=True):
        assert (large @ large).eq(99).all() and not kernel_calls
        assert (large.bfloat16() @ large.bfloat16()).eq(99).all() and kernel_calls


def test_only_the_dtypes_of_some_use_are_met(use_cpu, kernel_calls):
    use_cpu("avx2")
    large = torch.ones(99, 99, dtype=BF16)
    with quicker_products([F32], narrow=True):
        assert "mm" not in dispatch._routes
        assert (large @ large).eq(99).all() and not kernel_calls
        with quicker_products([BF16]):
            assert (large @ large).eq(99).all() and kernel_calls.total() == 1


@pytest.mark.parametrize("ours_first", [True, False])
def test_either_pass_of_attention_goes_with_torchs_other_one(each_cpu, kernel_calls, ours_first):
    inputs = [torch.randn(2, 96, 2, 32, requires_grad=True) for _ in range(3)]
    expected = torch.autograd.grad(causal(*inputs).sum(), inputs)
    with quicker_products() if ours_first else nullcontext():
        out = causal(*inputs)
    with nullcontext() if ours_first else quicker_products():
        torch.testing.assert_close(torch.autograd.grad(out.sum(), inputs), expected)
    assert kernel_calls.total() == 1


@pytest.mark.parametrize("value_width", [32, 16])
def test_grouped_heads_and_other_value_widths_never_hold_the_scores(each_cpu, value_width):
    shapes = (1, 4, 512, 32), (1, 2, 512, 32), (1, 2, 512, value_width)

    def grouped(*each):
        return F.scaled_dot_product_attention(*each, is_causal=True, enable_gqa=True)

    expected = results(grouped, shapes, F32)
    with quicker_products():
        results(grouped, shapes, F32)
        with profile(profile_memory=True) as profiler:
            actual = results(grouped, shapes, F32)
    assert max(event.self_cpu_memory_usage for event in profiler.events()) < 512 * 512 * 4
    torch.testing.assert_close(actual, expected)
    assert actual[0].stride() == expected[0].stride()


def test_calls_that_torch_would_run_in_fp32_keep_that_accuracy_and_their_flop_count(each_cpu, kernel_calls):
    shapes = (1, 4, 96, 32), (1, 4, 96, 32), (1, 4, 96, 16)
    left_padded = torch.ones(96, 96).triu(1).bool() | (torch.arange(96) < 8)

    def off_centre(query, key, value):
        bias = torch.zeros(96, 96, dtype=query.dtype).masked_fill(left_padded, -(2.0**100))
        return F.scaled_dot_product_attention(query, key + 4, value + 4, bias)

    exact = results(off_centre, shapes, torch.float64)
    with FlopCounterMode(display=False) as torchs:
        plain = results(off_centre, shapes, BF16)
    with quicker_products(), FlopCounterMode(display=False) as counter:
        ours = results(off_centre, shapes, BF16)
    assert kernel_calls.total() == 2 and counter.get_total_flops() == torchs.get_total_flops()
    for actual, theirs, expected in zip(ours, plain, exact, strict=True):
        assert_accurate(actual, theirs, expected)
        assert (actual - theirs).norm() < 2**-9 * theirs.norm()


def test_backward_runs_no_code_of_a_subclass(use_cpu, kernel_calls):
    class OnlyLinear(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            assert func is F.linear
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args)

    use_cpu("avx2")
    weight = torch.ones(99, 99, requires_grad=True)
    with quicker_products():
        F.linear(torch.ones(99, 99).as_subclass(OnlyLinear), weight).sum().backward()
    assert weight.grad.eq(99).all() and kernel_calls.total() == 2


def test_tensors_that_torch_would_not_save_may_still_be_changed(each_cpu, kernel_calls):
    def run():
        torch.manual_seed(0)
        leaves = [torch.randn(1, 2, 96, width, requires_grad=True) for width in (32, 32, 16)]
        with torch.inference_mode():
            cached = torch.rand(96, 96) < 0.5
        mask, inputs = cached.clone(), [each * 1 for each in leaves]
        outs = [F.scaled_dot_product_attention(*inputs, mask), F.scaled_dot_product_attention(*[leaves[0]] * 3, cached)]
        mask.logical_not_(), outs[0].mul_(2), inputs[0].zero_()
        return torch.autograd.grad(sum(each.square().sum() for each in outs), leaves)

    expected = run()
    with quicker_products():
        torch.testing.assert_close(run(), expected, atol=1e-4, rtol=1e-4)
    assert kernel_calls == {"attention_forward": 2, "attention_backward": 2}


def test_dropout_and_a_chosen_backend_stay_with_torch(each_cpu, kernel_calls):
    query, mask = torch.randn(1, 2, 96, 32), torch.rand(96, 96) < 0.5

    def run():
        torch.manual_seed(0)
        with sdpa_kernel(SDPBackend.MATH):
            chosen = F.scaled_dot_product_attention(query, query, query, mask)
        return chosen, F.scaled_dot_product_attention(query, query, query, mask, dropout_p=0.5)

    expected = run()
    with quicker_products():
        torch.testing.assert_close(run(), expected)
    assert "attention_forward" not in kernel_calls


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_compiled_code_gets_the_kernels(use_cpu, kernel_calls, backend):
    use_cpu("avx2")

    def block(x, weight):
        return masked(*[(x @ weight).view(1, 96, 4, 32).transpose(1, 2)] * 3)

    shapes = (96, 128), (128, 128)
    expected = results(block, shapes, F32)
    torch.compiler.reset()
    with quicker_products():
        actual = results(torch.compile(block, backend=backend, fullgraph=True), shapes, F32)
    assert kernel_calls == {"matmul": 3, "attention_forward": 1, "attention_backward": 1}
    for ours, theirs in zip(actual, expected, strict=True):
        assert (ours - theirs).norm() < 1e-4 * theirs.norm()


def test_code_that_is_compiled_after_its_end_has_attentions_gradient():
    def run():
        shapes = [(2, 96, 2, 32)] * 3
        expected = results(causal, shapes, F32)
        for context in (quicker_products, nullcontext):
            torch.compiler.reset()
            with context():
                torch.testing.assert_close(results(torch.compile(causal, backend="aot_eager"), shapes, F32), expected)

    # In a process where no other thread has kept the kernels from being removed.
    on_ranks(1, run)


def test_kernels_that_stay_idle_do_not_decide_for_the_next_use(use_cpu, kernel_calls, monkeypatch):
    use_cpu("avx2")
    large = torch.ones(99, 99)
    with monkeypatch.context() as patch:
        patch.setattr(dispatch, "_callers", {0})
        with quicker_products(narrow=True):
            assert (large @ large).eq(99).all() and not kernel_calls
    assert dispatch._libraries
    with quicker_products():
        assert (large @ large).eq(99).all() and kernel_calls


@pytest.mark.parametrize("options", [{}, {"padding_idx": 3}, {"padding_idx": -1}, {"scale_grad_by_freq": True}])
def test_gradient_of_a_large_embedding_is_torchs(monkeypatch, options):
    monkeypatch.setattr(dispatch, "LARGEST_BLOCK", 0)
    tokens = torch.randint(9, (40, 6)).T

    def run():
        return [results(lambda x, each=each: F.embedding(each, x, **options), [(9, 20)], F32) for each in variants]

    variants = tokens, tokens.int(), tokens[0, 0], tokens[:0]
    expected = run()
    with quicker_products():
        torch.testing.assert_close(run(), expected, rtol=0, atol=0)


def test_a_thread_that_keeps_multiplying_outlives_its_end():
    def run():
        kernels.cpu_multiplies_bf16, kernels.matmul_dtypes = lambda: False, tuple
        small, large, stop = torch.ones(8, 8), torch.ones(99, 99, dtype=torch.bfloat16), threading.Event()

        def multiply():
            while not stop.is_set():
                small @ small

        with ThreadPoolExecutor(1) as pool:
            thread = pool.submit(multiply)
            for _ in range(60):
                with quicker_products():
                    while not dispatch._callers:
                        time.sleep(0.001)
                    time.sleep(0.001)
            stop.set()
            thread.result()
        return count_widened(lambda: large @ large)

    assert on_ranks(1, run) == [0]


def test_a_batch_of_products_and_a_broadcast_mask_are_not_widened_whole(widened):
    tall, query = torch.ones(40, 100, 8, dtype=torch.bfloat16), torch.ones(4, 8, 96, 4, dtype=torch.bfloat16)
    mask = torch.zeros(96, 96, dtype=torch.bfloat16).expand(4, 8, 96, 96)
    with quicker_products(), profile(profile_memory=True) as profiler:
        scores = tall @ tall.mT
        F.scaled_dot_product_attention(query, query, query, mask)
    assert max(event.self_cpu_memory_usage for event in profiler.events()) == scores.nbytes


@pytest.mark.parametrize("cpu", ["baseline", "avx512"])
def test_autocast_checkpointing_and_second_derivatives_work_through_it(use_cpu, cpu):
    use_cpu(cpu)

    def run():
        torch.manual_seed(0)
        layer, input = torch.nn.Linear(96, 96), torch.randn(96, 96, requires_grad=True)
        with torch.autocast("cpu"):
            out = checkpoint(lambda value: layer(value).tanh(), input, use_reentrant=False)
            (grad,) = torch.autograd.grad(out.sum(), input, create_graph=True)
            grad.square().sum().backward()
        return out, grad.bfloat16(), layer.weight.grad.bfloat16()

    expected = run()
    with quicker_products():
        for actual, theirs in zip(run(), expected, strict=True):
            assert actual.dtype == theirs.dtype and (actual - theirs).norm() < 2**-8 * theirs.norm()

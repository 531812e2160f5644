"""bf16 products that run in fp32."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from support.ranks import on_ranks
from torch.profiler import profile
from torch.utils.checkpoint import checkpoint

from speed_strategy.ops import cpu_bf16
from speed_strategy.ops.cpu_bf16 import widened_products


@pytest.fixture(autouse=True)
def without_bf16_instructions(monkeypatch):
    monkeypatch.setattr(cpu_bf16, "cpu_multiplies_bf16", lambda: False)
    monkeypatch.setattr(cpu_bf16, "_TILE", 100)


def causal(query, key, value):
    return F.scaled_dot_product_attention(*(each.transpose(1, 2) for each in (query, key, value)), is_causal=True)


def masked(query, key, value):
    mask = torch.arange(96).expand(96, 96) % 3 > 0
    return F.scaled_dot_product_attention(query, key, value, mask, enable_gqa=True)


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


@pytest.mark.parametrize("case", CASES)
def test_results_are_laid_out_as_torchs_and_are_no_further_from_exact(case, monkeypatch):
    exact, plain = (results(*CASES[case], dtype) for dtype in (torch.float64, torch.bfloat16))
    wide, seen = cpu_bf16._wide, []
    monkeypatch.setattr(cpu_bf16, "_wide", lambda value: seen.append(1) or wide(value))
    with widened_products():
        ours = results(*CASES[case], torch.bfloat16)
    assert seen
    for actual, theirs, expected in zip(ours, plain, exact, strict=True):
        assert (actual.dtype, actual.shape, actual.stride()) == (theirs.dtype, theirs.shape, theirs.stride())
        assert (actual - expected).norm() <= 1.02 * (theirs - expected).norm()


def test_product_into_a_buffer_is_widened_too():
    left, right = torch.randn(230, 33).bfloat16(), torch.randn(33, 101).bfloat16()
    buffer = torch.zeros(230 * 101 + 2, dtype=torch.bfloat16)
    with widened_products():
        assert count_widened(lambda: torch.mm(left, right, out=buffer[1:-1].view(230, 101)))
        assert torch.equal(buffer, F.pad((left @ right).flatten(), (1, 1)))


def test_it_ends_with_its_last_user_and_leaves_other_products_alone():
    large, small = torch.ones(99, 99, dtype=torch.bfloat16), torch.ones(8, 8, dtype=torch.bfloat16)
    first, second = widened_products(), widened_products()
    first.__enter__(), second.__enter__(), first.__exit__(None, None, None)
    try:
        assert count_widened(lambda: large @ large) == 3
        assert count_widened(lambda: small @ small) == count_widened(lambda: large[:1] @ large) == 0
        assert (large.to("meta") @ large.to("meta")).is_meta
        assert torch.equal(large.float().to_sparse() @ large.float(), torch.full((99, 99), 99.0))
        with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
            large @ large[1:]
        with pytest.raises(RuntimeError, match="same dtype"):
            large @ large.float()
    finally:
        second.__exit__(None, None, None)
    assert count_widened(lambda: large @ large) == 0


def test_a_thread_that_keeps_multiplying_outlives_its_end():
    def run():
        cpu_bf16.cpu_multiplies_bf16 = lambda: False
        small, large, stop = torch.ones(8, 8), torch.ones(99, 99, dtype=torch.bfloat16), threading.Event()

        def multiply():
            while not stop.is_set():
                small @ small

        with ThreadPoolExecutor(1) as pool:
            thread = pool.submit(multiply)
            for _ in range(60):
                with widened_products():
                    while not cpu_bf16._callers:
                        time.sleep(0.001)
                    time.sleep(0.001)
            stop.set()
            thread.result()
        return count_widened(lambda: large @ large)

    assert on_ranks(1, run) == [0]


def test_a_batch_of_products_and_a_broadcast_mask_are_not_widened_whole():
    tall, query = torch.ones(40, 100, 8, dtype=torch.bfloat16), torch.ones(4, 8, 96, 4, dtype=torch.bfloat16)
    mask = torch.zeros(96, 96, dtype=torch.bfloat16).expand(4, 8, 96, 96)
    with widened_products(), profile(profile_memory=True) as profiler:
        scores = tall @ tall.mT
        F.scaled_dot_product_attention(query, query, query, mask)
    assert max(event.self_cpu_memory_usage for event in profiler.events()) == scores.nbytes


def test_autocast_checkpointing_and_second_derivatives_work_through_it():
    def run():
        torch.manual_seed(0)
        layer, input = torch.nn.Linear(96, 96), torch.randn(96, 96, requires_grad=True)
        with torch.autocast("cpu"):
            out = checkpoint(lambda value: layer(value).tanh(), input, use_reentrant=False)
            (grad,) = torch.autograd.grad(out.sum(), input, create_graph=True)
            grad.square().sum().backward()
        return out, grad.bfloat16(), layer.weight.grad.bfloat16()

    expected = run()
    with widened_products():
        for actual, theirs in zip(run(), expected, strict=True):
            assert actual.dtype == theirs.dtype and (actual - theirs).norm() < 2**-8 * theirs.norm()

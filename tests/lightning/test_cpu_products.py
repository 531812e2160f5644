"""A fit on CPUs runs a model's own products and attention on our kernels."""

from collections import Counter
from unittest.mock import patch

import pytest
import torch
from support.families import VOCABULARY, build
from support.fitting import Task, assert_close, fit, oracle, outcome, speed, stage_3
from support.live_ranks import on_live_ranks
from torch import nn

from speed_strategy.ops.products import kernels

LENGTH = 80


class Wide(nn.Module):
    """Grouped heads and a sliding window. Batches are in turn padded, and packed with two documents."""

    def __init__(self):
        super().__init__()
        self.inner = build("mistral", hidden_size=128, intermediate_size=136, head_dim=32, sliding_window=70)
        self.inner.config.use_cache = False

    def batch(self, generator):
        return torch.randint(VOCABULARY, (2, LENGTH), generator=generator), torch.randint(2, (), generator=generator)

    def forward(self, tokens, is_padded):
        places = torch.arange(LENGTH).expand(2, -1)
        if is_padded:
            return self.inner(tokens, (places < torch.tensor([[LENGTH], [30]])).long(), labels=tokens).loss
        return self.inner(tokens, position_ids=places % 50, labels=tokens).loss


def counted_fit(strategy, **options):
    calls, load = Counter(), kernels._load
    with patch.object(kernels, "_load", lambda library, name: calls.update([name]) or load(library, name)):
        task = fit(
            Task(Wide, lambda model: torch.optim.SGD(model.parameters(), 0.01)), strategy, max_steps=4, **options
        )
    return outcome(task), calls


def expected_kernels(dtype):
    attention = {"attention_forward", "attention_backward"} if dtype in kernels.attention_dtypes() else set()
    return attention | ({"matmul"} if dtype in kernels.matmul_dtypes() else set())


@pytest.mark.parametrize("strategy", [speed, pytest.param(stage_3, marks=pytest.mark.slow)])
def test_fp32_matches_ddp(strategy):
    def run():
        (expected, _), (actual, calls) = counted_fit(oracle()), counted_fit(strategy())
        assert_close(actual, expected)
        assert set(calls) == expected_kernels(torch.float32)
        assert not counted_fit(strategy(fuse=False))[1]

    on_live_ranks(2, run)


def test_bf16_ends_as_near_to_fp32_as_ddp_does():
    def run():
        exact = counted_fit(oracle())[0]["weights"]
        runs = [counted_fit(each, precision="bf16-mixed") for each in (speed(), oracle())]
        ours, ddps = (torch.cat([(r["weights"][n] - exact[n]).flatten() for n in exact]).norm() for r, _ in runs)
        assert ours <= 1.25 * ddps
        assert set(runs[0][1]) == expected_kernels(torch.bfloat16)

    on_live_ranks(2, run)

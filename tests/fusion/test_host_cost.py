"""A small model's step is bound by the host, whose work grows with its Python calls and its ops."""

import os
import sys
from collections import Counter

import pytest
import torch
from support.families import build
from support.fitting import Task, fit, speed
from torch import nn

import speed_strategy

PACKAGE = os.path.dirname(speed_strategy.__file__)


class Trunk(nn.Module):
    def __init__(self, family, layers):
        super().__init__()
        self.inner = build(family, num_hidden_layers=layers, intermediate_size=64, use_cache=False).base_model.eval()

    def batch(self, generator):
        return (torch.ones(2, 8, dtype=torch.long),)

    def forward(self, tokens):
        return self.inner(tokens).last_hidden_state.sum()


class Counted(Task):
    """Counts the package's Python calls in its third step, and torch's ops in its fourth."""

    def on_train_batch_start(self, _, index):
        if index == 2:
            self.calls, self.previous = Counter(), sys.getprofile()
            sys.setprofile(self.count)
        elif index == 3:
            self.profiler = torch.autograd.profiler.profile().__enter__()

    def on_train_batch_end(self, _, __, index):
        if index == 2:
            sys.setprofile(self.previous)
        elif index == 3:
            self.profiler.__exit__(None, None, None)
            self.ops = Counter(event.name for event in self.profiler.function_events)

    def count(self, frame, event, argument):
        if event == "call" and frame.f_code.co_filename.startswith(PACKAGE):
            self.calls[os.path.basename(frame.f_code.co_filename), frame.f_code.co_name] += 1


@pytest.mark.parametrize(("family", "budget"), [("llama", 205), ("gpt2", 180)])
def test_block_keeps_to_its_budget_of_python_calls_and_products(family, budget):
    def counted(layers):
        strategy = speed(bucket_size=10**6)
        return fit(Counted(lambda: Trunk(family, layers)), strategy, precision="bf16-mixed", max_steps=4)

    more, fewer = counted(3), counted(2)
    calls, ops = more.calls - fewer.calls, more.ops - fewer.ops
    assert 0 < calls.total() <= budget, calls.most_common()
    # Four products in forward and eight in backward. No sum needs a kernel of its own.
    assert ops["aten::mm"] + ops["aten::addmm"] == 12
    assert ops["aten::add"] + ops["aten::add_"] == 0

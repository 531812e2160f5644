"""A small model's step is bound by the host, whose work grows with its Python calls and its ops."""

import contextlib
import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
import torch
from support.families import build
from support.fitting import Task, fit, speed
from support.gpus import needs_simulator
from torch import nn

import speed_strategy
from speed_strategy.zero import cpu_runtime

PACKAGE = os.path.dirname(speed_strategy.__file__)


class Trunk(nn.Module):
    def __init__(self, family, layers):
        super().__init__()
        # With dropout, or on torch 2.7 with grouped heads, the CPU's attention is made of many ops.
        sizes = {"num_hidden_layers": layers, "intermediate_size": 64, "num_key_value_heads": 4}
        self.inner = build(family, use_cache=False, **sizes).base_model.eval()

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


@pytest.mark.parametrize(("family", "budget"), [("llama", 235), ("gpt2", 200)])
def test_block_keeps_to_its_budget_of_python_calls_and_products(family, budget, monkeypatch):
    # As on a GPU. Otherwise some CPUs would have each product go through Python.
    monkeypatch.setattr(cpu_runtime, "quicker_products", lambda *_: contextlib.nullcontext())

    def counted(layers):
        strategy = speed(bucket_size=10**6)
        return fit(Counted(lambda: Trunk(family, layers)), strategy, precision="bf16-mixed", max_steps=4)

    more, fewer = counted(3), counted(2)
    calls, ops = more.calls - fewer.calls, more.ops - fewer.ops
    assert 0 < calls.total() <= budget, calls.most_common()
    # Four products in forward and eight in backward. No sum needs a kernel of its own.
    assert ops["aten::mm"] + ops["aten::addmm"] == 12
    assert ops["aten::add"] + ops["aten::add_"] == 0


@pytest.mark.gpu
@needs_simulator
def test_step_launches_fewer_kernels_than_stock_lightnings():
    """The benchmark starts a simulator of its own, whose kernels do nothing."""
    benchmark = Path(__file__).parents[2] / "benchmarks" / "host_cost.py"
    environment = {name: value for name, value in os.environ.items() if name != "LD_PRELOAD"}
    environment["PYTHONPATH"] = str(Path(PACKAGE).parent)
    command = [sys.executable, benchmark, "--turns=1", "--workloads", "llama-135m"]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=280)
    assert result.returncode == 0, result.stderr
    rows = [line.replace(",", "").split(" | ") for line in result.stdout.splitlines()[2:]]
    stock, ours = (int(row[6]) for row in rows)
    assert 0 < ours <= stock / 4

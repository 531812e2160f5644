"""A small model's step is bound by the host, where Python calls are most of the cost."""

import os
import sys
from collections import Counter

import torch
from support.families import build

import speed_strategy

# Of the package's own functions, for two norms, a rotation and a gate, forward and backward.
BUDGET = 190


def count_calls(layers):
    model, tokens = build("llama", num_hidden_layers=layers).model, torch.ones(2, 8, dtype=torch.long)
    speed_strategy.fuse(model)
    package, counts = os.path.dirname(speed_strategy.__file__), Counter()

    def step():
        with torch.autocast("cpu"):
            model(tokens).last_hidden_state.sum().backward()

    def count(frame, event, argument):
        if event == "call" and frame.f_code.co_filename.startswith(package):
            counts[os.path.basename(frame.f_code.co_filename), frame.f_code.co_name] += 1

    step()
    previous = sys.getprofile()
    sys.setprofile(count)
    try:
        step()
    finally:
        sys.setprofile(previous)
    return counts


def test_fused_block_keeps_to_its_budget_of_python_calls():
    block = count_calls(layers=3) - count_calls(layers=2)
    assert block["plans.py", "run"] > 0
    assert block.total() <= BUDGET, block.most_common()

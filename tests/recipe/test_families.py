"""Chats on each family of transformers. With ALL_FAMILIES=1, on every one that can be built tiny."""

import os

import pytest
import torch
from support.alone import UNEVEN, mean_loss, one_step_on, save_base
from support.runs import rows
from support.tiny_models import FAMILIES

PACKED = ["llama", "gpt2", "mixtral", "gemma3"]
BY_LENGTH = ["qwen3_5", "bamba", "mamba2", "lfm2", "bloom", "mpt", "bart", "roberta"]
NOT_CAUSAL = ["cpmant", "xlnet"]


@pytest.mark.parametrize("family", FAMILIES if os.environ.get("ALL_FAMILIES") else PACKED + BY_LENGTH)
def test_losses_are_those_of_each_example_alone(speed_run, family, record_property):
    try:
        base = save_base(family)
        with torch.no_grad():
            expected = mean_loss(base, UNEVEN).item()
    except Exception as error:
        if family in PACKED + BY_LENGTH:
            raise
        pytest.skip(f"transformers can't build and run it tiny: {type(error).__name__}")

    status, output, error = speed_run(*one_step_on(UNEVEN), "optimizer.lr=1e-30")
    if family in NOT_CAUSAL:
        assert status == 2 and "lets a token see those after it" in error
        return
    assert status == 0, error

    by_length = "Batching examples by length" in output
    record_property("by_length", by_length)
    assert family not in (PACKED if by_length else BY_LENGTH)
    metrics = {name: value for row in rows("tiny-001") for name, value in row.items()}
    assert metrics["validation_loss"] == pytest.approx(expected, abs=2e-5)
    assert metrics["loss"] == pytest.approx(expected, abs=2e-5)

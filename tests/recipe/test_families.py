"""Chats on each family of transformers. With ALL_FAMILIES=1, on every one that can be built tiny."""

import os
from contextlib import contextmanager

import pytest
import torch
from support.adapting import assert_exports_are, train, write_base
from support.alone import ANSWERED, UNEVEN, balancing_loss, mean_loss, one_step_on, save_base
from support.exports import assert_like_base, tensors_in
from support.runs import rows
from support.tiny_models import FAMILIES

from speed_strategy import load_safetensors
from speed_strategy.cli.main import main

EVERY = os.environ.get("ALL_FAMILIES")
PACKED = ["llama", "gpt2", "mixtral", "gemma3"]
BY_LENGTH = ["qwen3_5", "bamba", "mamba2", "qwen3_next", "lfm2", "bloom", "mpt", "bart", "roberta"]
NOT_CAUSAL = ["cpmant", "xlnet"]
# peft loads neither its own adapters of Laguna's shared experts, nor rows of an embedding that normalises.
BEYOND_PEFT = ["laguna", "inkling_text", "inkling2_text", "inkling2_loop_text"]


@contextmanager
def skipping_if_not_tiny(family):
    try:
        yield
    except Exception as error:
        if family in PACKED + BY_LENGTH:
            raise
        pytest.skip(f"transformers can't build and run it tiny: {type(error).__name__}")


@pytest.mark.parametrize("family", FAMILIES if EVERY else PACKED + BY_LENGTH)
def test_losses_are_each_example_s_own_and_the_export_is_the_base_s(speed_run, family, record_property):
    with skipping_if_not_tiny(family), torch.no_grad():
        base = save_base(family)
        expected = mean_loss(base, UNEVEN).item()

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
    if "a micro-batch to itself" in output:  # So the step has had one example.
        alone = [
            mean_loss(base, [one]) + balancing_loss(base, [text]) for one, text in zip(UNEVEN, ANSWERED, strict=True)
        ]
        assert any(metrics["loss"] == pytest.approx(loss.item(), abs=2e-5) for loss in alone)
    else:
        assert metrics["loss"] == pytest.approx(expected + balancing_loss(base, ANSWERED).item(), abs=2e-5)

    assert main(["export", "runs/tiny-001", "exported"]) == 0
    assert_like_base("exported", "base")
    torch.testing.assert_close(tensors_in("exported"), tensors_in("base"), atol=1e-20, rtol=0)
    with torch.device("meta"):
        loaded = type(base)(type(base.config).from_pretrained("base"))
    load_safetensors(loaded, "base")
    torch.testing.assert_close(dict(loaded.named_parameters()), dict(base.named_parameters()), atol=0, rtol=0)


@pytest.mark.parametrize("family", FAMILIES if EVERY else ["bamba", "gpt2", "deepseek_v32", "gemma3n_text"])
def test_adapters_are_exported_as_they_were_trained(recipe_file, family):
    if family in NOT_CAUSAL:
        pytest.skip("It is refused.")
    with skipping_if_not_tiny(family):
        write_base(family)(input_ids=torch.tensor([[3, 4, 5]]), use_cache=False)
    assert_exports_are(train("trainer.strategy=ddp"), adapter=family not in BEYOND_PEFT)

"""The `lora` recipe on GPUs: uneven answers, adapters on experts, and a token's rows."""

import os

import pytest
import torch
from support.adapting import LORA, write_base
from support.fitting import assert_close
from support.gpus import needs_gpu, on_gpus
from support.runs import tensors

from speed_strategy.cli.main import main

pytestmark = [pytest.mark.gpu, needs_gpu]


def test_adapters_follow_ddp_on_the_cpu(tmp_path, monkeypatch):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs 2 GPUs")
    monkeypatch.chdir(tmp_path)
    write_base("qwen3_moe")
    command = [*LORA, "model.lora.lora_dropout=0", "data.packing=false"]

    def train(*overrides):
        os.chdir(tmp_path)
        assert main([*command, *overrides]) == 0

    on_gpus("nccl", lambda: train("data.batch_size=2", "trainer.accelerator=cuda", "trainer.devices=2"))
    # In this process, DDP would keep its port from later tests.
    on_gpus("one", lambda: train("data.batch_size=4", "trainer.strategy=ddp"))
    actual, expected = tensors("lora-001"), tensors("lora-002")
    assert any("experts" in name for name in actual) and any("trainable_tokens" in name for name in actual)
    assert_close({name: value.cpu() for name, value in actual.items()}, {name: expected[name] for name in actual}, 1e-4)

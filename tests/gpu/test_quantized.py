"""The `qlora` recipe on GPUs."""

import os
from functools import partial

import pytest
from support.adapting import LORA
from support.cases import slow
from support.gpus import needs_gpu, on_gpus, recipe_on_gpus
from support.quantizing import (
    NF4,
    ROUNDED,
    assert_same_adapters,
    unbalanced,
    use_plain_torch_in_simulation,
    write_bases,
)

from speed_strategy.cli.main import main

pytestmark = [pytest.mark.gpu, needs_gpu]


@pytest.mark.parametrize(
    ("family", "quantization", "options"),
    [
        ("mixtral", "nf4", ["speed.stage=3", "speed.min_sharded_size=1"]),
        slow(
            "llama",
            "nf4",
            [
                "speed.stage=3",
                "speed.min_sharded_size=1",
                "speed.offload_optimizer=true",
                "speed.offload_parameters=true",
            ],
        ),
        slow("gpt2", "int8", []),
    ],
)
def test_a_quantised_run_follows_ddp_on_the_cpu(family, quantization, options, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_bases(family, quantization)
    quantised = [*NF4, f"model.quantization={quantization}", *options]

    def train(*overrides):
        os.chdir(tmp_path)
        use_plain_torch_in_simulation()
        assert main([*LORA, "data.packing=false", *unbalanced(family), *overrides]) == 0

    def generate():
        train(*ROUNDED, "data.batch_size=4", "trainer.strategy=ddp")
        assert main(["generate", "runs/lora-001", "--prompt=one", "--max-new-tokens=2", "--device=cuda"]) == 0

    recipe_on_gpus(partial(train, *quantised), samples=4)
    on_gpus("one", generate)
    assert_same_adapters("lora-001", "lora-002", 1e-4)

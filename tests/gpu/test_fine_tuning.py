"""The fine-tuning recipes on GPUs: uneven answers, adapters on experts, a token's rows, and a second model."""

import os

import pytest
from support.adapting import LORA, write_base
from support.alone import UNEVEN, save_base
from support.fitting import assert_close
from support.gpus import needs_gpu, on_gpus, recipe_on_gpus
from support.objectives import PREFERENCES, assert_run_descends, distillation_loss, dpo_loss, two_epochs
from support.recipes import TINY_RECIPE
from support.runs import tensors

from speed_strategy.cli.main import main

pytestmark = [pytest.mark.gpu, needs_gpu]


def test_adapters_follow_ddp_on_the_cpu(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_base("qwen3_moe")
    command = [*LORA, "model.lora.lora_dropout=0", "data.packing=false"]

    def train(*overrides):
        os.chdir(tmp_path)
        assert main([*command, *overrides]) == 0

    recipe_on_gpus(train, samples=4)
    # In this process, DDP would keep its port from later tests.
    on_gpus("one", lambda: train("data.batch_size=4", "trainer.strategy=ddp"))
    actual, expected = tensors("lora-001"), tensors("lora-002")
    assert any("experts" in name for name in actual) and any("trainable_tokens" in name for name in actual)
    assert_close({name: value.cpu() for name, value in actual.items()}, {name: expected[name] for name in actual}, 1e-4)


@pytest.mark.parametrize("name", ["dpo", pytest.param("distill", marks=pytest.mark.slow)])
def test_an_objective_with_a_sharded_second_model_follows_plain_torch(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "tiny.yaml").write_text(TINY_RECIPE)
    base, teacher = save_base("llama"), save_base("qwen2", folder="teacher")
    if name == "dpo":
        options, loss = two_epochs(PREFERENCES, "{name: dpo}"), lambda model: dpo_loss(model, base)
    else:
        options = two_epochs(UNEVEN, "{name: distill, teacher: teacher, temperature: 2}")
        loss = lambda model: distillation_loss(model, teacher)  # noqa: E731

    def train(*overrides):
        os.chdir(tmp_path)
        assert main(["run", "tiny.yaml", *options, *overrides, "speed={stage: 3, min_sharded_size: 1}"]) == 0

    recipe_on_gpus(train, samples=6)
    assert_run_descends("tiny-001", base, loss)

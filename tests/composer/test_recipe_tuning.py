"""Fine-tuning recipes give Lightning's result on Composer."""

import os
import re

import pytest
import torch
from support.adapting import LORA, assert_exports_are, train, write_base
from support.cases import slow
from support.fitting import assert_close
from support.ranks import on_ranks
from support.recipes import PAIRS, with_lines
from support.runs import tensors

from speed_strategy.cli.main import main

WARMUP = "sequence_length_warmup.schedule={values: [2, 32], until: [1]}"


@pytest.mark.filterwarnings("ignore:SequenceLengthWarmup cut off")
@pytest.mark.parametrize(
    "overrides",
    [["model.lora.r=2"], ["data.packing=false", "speed.stage=3", "optimizer.name=lamb"], [WARMUP]],
    ids=["packed lora", "unpacked at stage 3", "warm-up"],
)
def test_masked_prompts_train_alike_on_both_backends(speed_run, chat_folder, overrides):
    options = [f"model={{pretrained: '{chat_folder}'}}", with_lines(*PAIRS), "data.sequence_length=32", *overrides]
    perplexities = []
    for backend in ("lightning", "composer"):
        status, output, error = speed_run(*options, "trainer.accumulate_grad_batches=2", f"backend={backend}")
        assert status == 0, error
        perplexities.append(float(re.search(r"Validation perplexity: (\S+)", output)[1]))
    assert perplexities[1] == pytest.approx(perplexities[0], abs=0.011)
    assert_close(*(torch.load(f"runs/tiny-00{n}/last.ckpt", weights_only=True)["state_dict"] for n in (1, 2)))


@pytest.mark.parametrize("family", ["qwen3_moe", slow("gemma3")])
def test_the_lora_recipe_runs_as_shipped_and_resumes(recipe_file, family):
    write_base(family)
    options = ["scheduler={name: constant, warmup_fraction: 0}", "trainer.validate_every_n_steps=1"]
    options += ["model.lora.lora_dropout=0"]
    train(*options)
    train(*options, "backend=composer", "trainer.max_steps=1")
    assert_exports_are(train(*options, "backend=composer", "resume=runs/lora-002"), "lora-003")
    assert all("lora_" in name or "trainable_tokens" in name for name in tensors("lora-003"))
    assert_close(tensors("lora-003"), tensors("lora-001"))
    assert_exports_are(train("backend=composer"), "lora-004")


def test_adapters_are_not_resumed_on_a_base_that_has_changed(recipe_file, capsys):
    base = write_base("llama")
    train("backend=composer")
    base.model.norm.weight.data += 1
    base.save_pretrained("base")
    assert main([*LORA, "backend=composer", "resume=runs/lora-001", "trainer.max_steps=3"]) != 0
    assert "model.norm.weight" in capsys.readouterr().err


def test_ddp_trains_a_base_with_layers_that_get_no_gradient(recipe_file, tmp_path):
    write_base("deepseek_v32")

    def run():
        os.chdir(tmp_path)
        for backend in ("composer", "lightning"):
            options = ["trainer.devices=2", "trainer.strategy=ddp", "model.lora.lora_dropout=0"]
            assert main([*LORA, *options, f"backend={backend}"]) == 0

    on_ranks(2, run)
    assert_close(tensors("lora-001"), tensors("lora-002"))

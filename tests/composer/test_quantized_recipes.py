"""A quantised base under Composer."""

import os

import pytest
from support.adapting import LORA, load, train
from support.cases import slow
from support.quantizing import NF4, ROUNDED, assert_same_adapters, assert_same_logits, unbalanced, write_bases
from support.ranks import on_ranks

from speed_strategy.cli.main import main


@pytest.mark.parametrize(("family", "saves_frozen"), [("qwen3_moe", False), slow("gpt2", True)])
def test_stage_3_trains_resumes_and_exports(family, saves_frozen, recipe_file, tmp_path):
    write_bases(family)
    options = [*NF4, "backend=composer", "speed.stage=3", "speed.min_sharded_size=1", "data.packing=false"]
    options += [f"speed.save_frozen={saves_frozen}", *unbalanced(family)]

    def run():
        os.chdir(tmp_path)
        assert main([*LORA, *options, "trainer.devices=2"]) == 0

    on_ranks(2, run)
    alone = ["data.batch_size=4", "trainer.max_steps=3", "data.packing=false"]
    trained = train(*options, *alone, "resume=runs/lora-001")
    train(*ROUNDED, *alone, *unbalanced(family), "trainer.strategy=ddp")
    assert_same_adapters("lora-002", "lora-003")
    assert main(["export", "runs/lora-002", "merged", "--dtype=fp32"]) == 0
    assert_same_logits(load("merged"), trained)

"""At stage 3 a recipe's model is whole in no rank's memory, and trains as it does under DDP."""

import os
from pathlib import Path

import pytest
import torch
from support.ranks import on_ranks
from support.recipes import PAIRS, with_lines
from support.runs import tensors

from speed_strategy.cli.main import main
from speed_strategy.recipe.config.load import load_recipe
from speed_strategy.recipe.data.tokenizer import load_tokenizer
from speed_strategy.recipe.model.build import build_training_model
from speed_strategy.recipe.model.configuration import build_config, read_pretrained_config
from speed_strategy.zero.offload.mmap_weights import is_mapped


@pytest.mark.parametrize("pretrained", [False, True])
def test_first_rank_has_the_usual_weights_in_files_and_others_read_none(recipe_file, chat_folder, pretrained):
    recipe = load_recipe(recipe_file, [f"model={{pretrained: '{chat_folder}'}}"] * pretrained)
    config = build_config(recipe, read_pretrained_config(recipe.model), load_tokenizer(recipe))

    def build(speed, is_first):
        torch.manual_seed(0)
        return build_training_model(recipe, config, speed, is_first)

    first = build({"stage": 3, "min_sharded_size": 256}, True)
    assert all(is_mapped(param) == (param.numel() >= 256) for param in first.parameters())
    torch.testing.assert_close(first.state_dict(), build(None, True).state_dict(), rtol=0, atol=0)
    recipe.model.pretrained = "absent"
    other = build({"stage": 3}, False)
    assert [param.shape for param in other.parameters()] == [param.shape for param in first.parameters()]
    assert torch.equal(torch.get_rng_state(), torch.manual_seed(0).get_state()), "nothing is initialised"


@pytest.mark.parametrize(("stage", "lora"), [(3, False), (3, True), ("auto", True)])
def test_model_built_by_one_of_two_ranks_matches_ddp(recipe_file, chat_folder, stage, lora):
    overrides = [with_lines(*PAIRS), "data.sequence_length=32", "trainer.devices=2", "data.cache_dir=cache"]
    overrides += (
        [f"model={{pretrained: '{chat_folder}', lora: {{r: 4}}}}"] if lora else ["model.config.num_hidden_layers=2"]
    )
    speed = f"speed={{stage: {stage}, min_sharded_size: 64, activation_checkpointing: true}}"
    folder = Path.cwd()

    def train():
        os.chdir(folder)
        return [main(["run", "tiny.yaml", *overrides, last]) for last in (speed, "trainer.strategy=ddp")]

    assert on_ranks(2, train) == [[0, 0]] * 2
    ours, theirs = (tensors(f"tiny-00{n}") for n in (1, 2))
    torch.testing.assert_close(ours, theirs, atol=1e-5, rtol=0)
    assert len(list(Path("cache").glob("*/ids.bin"))) == 1


@pytest.mark.parametrize(
    ("speed", "message"),
    [
        ("{activation_checkpointing: true}", "activation_checkpointing found no repeated blocks"),
        ("{activation_checkpointing: [LlamaBlock]}", "Unknown module or class 'LlamaBlock'"),
        ("{stage: 3, units: [LlamaBlock]}", "Unknown module or class 'LlamaBlock'"),
    ],
)
def test_blocks_that_the_model_lacks_are_refused_before_anything_starts(speed_run, speed, message):
    status, _, error = speed_run(f"speed={speed}")
    assert status == 2 and message in error
    assert not Path("runs/tiny-001").exists()

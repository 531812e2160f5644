import json
from dataclasses import asdict
from pathlib import Path

import pytest
import torch
import yaml
from support.deepspeed_configs import ALL_AUTO, FRACTIONS, LEGACY_CURRICULUM, RAMP, STATED, curriculum, random_ltd

from speed_strategy.recipe.config.load import load_recipe
from speed_strategy.recipe.errors import RecipeError
from speed_strategy.recipe.run.optimizer import build_optimizer

RECIPE = """\
model: {config: {model_type: llama}}
data: {path: text.txt}
trainer: {max_steps: 6, accelerator: cpu, devices: 2}
speed: {config: my configs/ds 1.json}
"""


@pytest.fixture
def load(tmp_path):
    def load(config, *overrides):
        (tmp_path / "my configs").mkdir(exist_ok=True)
        (tmp_path / "my configs/ds 1.json").write_text(json.dumps(config))
        (tmp_path / "recipe.yaml").write_text(RECIPE)
        return load_recipe(tmp_path / "recipe.yaml", overrides)

    return load


def test_a_config_becomes_keys_that_stand_alone(load, tmp_path):
    recipe = load(STATED | {"train_batch_size": 12, "fp16": {"enabled": True, "hysteresis": 3}})
    trainer = recipe.trainer
    assert (recipe.data.batch_size, trainer.accumulate_grad_batches, trainer.gradient_clip_val) == (3, 2, 0.05)
    assert (trainer.precision, recipe.speed["bucket_size"], recipe.speed["hysteresis"]) == ("16-mixed", 500, 3)
    for step, fraction in enumerate(FRACTIONS):
        for group in build_optimizer(torch.nn.Linear(2, 2), recipe, step).param_groups:
            assert (group["lr"], group["weight_decay"], group["betas"]) == (0.01 * fraction, 0.1, (0.8, 0.9))

    (tmp_path / "my configs/ds 1.json").unlink()
    (tmp_path / "resolved.yaml").write_text(yaml.safe_dump(asdict(recipe)))
    again = load_recipe(tmp_path / "resolved.yaml")
    assert asdict(again) | {"output_dir": ""} == asdict(recipe) | {"output_dir": ""}


def test_auto_takes_the_recipes_values(load):
    recipe = load(ALL_AUTO, "optimizer.lr=0.5", "scheduler.name=linear", "data.batch_size=3")
    assert (recipe.optimizer.lr, recipe.scheduler.deepspeed, recipe.data.batch_size) == (0.5, {}, 3)
    assert recipe.speed == {"stage": 3, "offload_optimizer": True, "offload_parameters": True}


def test_a_total_batch_fills_what_the_recipe_leaves_open(load):
    assert load({"train_batch_size": 24}).data.batch_size == 12
    assert load({"train_batch_size": 24}, "data.batch_size=4").trainer.accumulate_grad_batches == 3


def test_a_module_of_the_users_own_keeps_its_loader(load):
    config = {"train_batch_size": 24, "train_micro_batch_size_per_gpu": 4}
    assert load(config, "module.class_path=a.B", "model=null", "data=null").trainer.accumulate_grad_batches == 3


def test_techniques_and_folders(load, tmp_path):
    index = "a/vocab_rarity/vocab_rarity_index_to_sample_percentile_merged"
    metric = RAMP | {"max_difficulty": 100, "difficulty_type": "percentile", "index_to_sample_path": index}
    recipe = load(curriculum(voc=metric) | LEGACY_CURRICULUM)
    assert recipe.curriculum["by_percentile"]["vocab_rarity"]["end"] == 100
    assert recipe.sequence_length_warmup["schedule"]["end"] == 16
    assert load(random_ltd(4, 8, 2, 4)).token_dropping == {"schedule": {"values": [4, 8], "until": [2]}}
    on_disk = {"zero_optimization": {"stage": 2, "offload_optimizer": {"device": "nvme", "nvme_path": "fast"}}}
    assert Path(load(on_disk).speed["nvme_path"]) == tmp_path / "my configs/fast"


@pytest.mark.parametrize(
    ("config", "override", "message"),
    [
        (STATED, "optimizer.lr=0.5", "optimizer.params.lr in .*ds 1.json is 0.01.*optimizer.lr=0.5"),
        (STATED, "speed.stage=3", "zero_optimization.stage.* 2.*speed.stage=3"),
        (STATED, "trainer.gradient_clip_val=null", "gradient_clipping.*trainer.gradient_clip_val"),
        (STATED, "trainer.accumulate_grad_batches=3", "accumulation_steps.*trainer.accumulate_grad_batches=3"),
        (STATED, "scheduler.name=linear", "WarmupDecayLR.*the recipe has a scheduler"),
        (STATED, "optimizer=3", "optimizer must be a section"),
        (STATED, "speed.config=no #1.json", "Cannot read the DeepSpeed config at no #1.json"),
        ({"bf16": {"enabled": True}}, "trainer.precision=32-true", "bf16.enabled.*trainer.precision=32-true"),
        ({"train_batch_size": 9}, "seed=0", "train_batch_size.* 9.*2 ranks"),
        ({"optimizer": {"type": "SGD", "params": {"nesterov": True}}}, "seed=0", "nesterov.*recipes lack"),
    ],
)
def test_a_conflict_names_both_sides(load, config, override, message):
    with pytest.raises(RecipeError, match=message):
        load(config, override)


def test_a_run_with_a_config_trains(speed_run):
    config = {key: STATED[key] for key in ("zero_optimization", "scheduler")} | LEGACY_CURRICULUM
    Path("ds.json").write_text(json.dumps(config))
    status, _, errors = speed_run("speed.config=ds.json")
    assert status == 0, errors

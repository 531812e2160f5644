import json
import os
import re
from collections import Counter
from pathlib import Path

import pytest
from support import own_modules
from support.alone import UNEVEN, assert_step_follows, mean_loss, one_step_on, save_base
from support.ranks import on_ranks
from support.recipes import PAIRS, sequences_of, with_lines
from support.runs import curve, interrupted_at, rows, weights

from speed_strategy.cli.main import main
from speed_strategy.recipe.config.builtin import find_recipe
from speed_strategy.recipe.config.load import load_recipe
from speed_strategy.recipe.data.loader import TrainingData
from speed_strategy.recipe.errors import RecipeError


@pytest.fixture
def epochs(recipe_file):
    """Nine examples for training, in three steps an epoch."""
    return [with_lines(*PAIRS[:10]), "data.packing=false", "trainer.max_epochs=2", "sample.max_new_tokens=0"]


@pytest.mark.parametrize(("ranks", "accumulation", "batch_size"), [(1, 1, 4), (2, 2, 1), (3, 2, 2), (1, 3, 3)])
def test_each_epoch_has_each_example_once(recipe_file, epochs, ranks, accumulation, batch_size):
    sizes = [f"trainer.accumulate_grad_batches={accumulation}", f"data.batch_size={batch_size}"]
    recipe, seen = load_recipe(recipe_file, [*epochs, *sizes]), {}
    sequences = sequences_of(recipe)
    for rank in range(ranks):
        data, step = TrainingData(recipe, sequences, None), 0
        data.start(ranks, 0, 0)
        while step < recipe.trainer.last_step:
            batches = list(data.interval(step, rank, ranks))
            step += len(batches) // accumulation
            for batch in batches:
                examples = zip(batch["input_ids"], batch["attention_mask"], strict=True)
                seen.setdefault(data.epochs, Counter()).update(
                    tuple(ids[real].tolist()) for ids, real in examples if any(real)
                )
    once = Counter(tuple(example["input_ids"].tolist()) for example in sequences.train)
    assert seen == {1: once, 2: once}


def test_a_step_with_room_to_spare_is_the_mean_over_its_examples(recipe_file, tmp_path):
    base = save_base("llama")
    command = ["run", "tiny.yaml", *one_step_on(UNEVEN), "trainer.max_epochs=1", "trainer.devices=2"]
    command += ["trainer.accumulate_grad_batches=4", "data.batch_size=1"]

    def train():
        os.chdir(tmp_path)
        assert main(command) == 0
        assert main([*command, "trainer.strategy=ddp", "data.packing=false"]) == 0

    on_ranks(2, train)
    for run in ("tiny-001", "tiny-002"):
        assert_step_follows(run, base, mean_loss(base, UNEVEN))
        assert rows(run)[1]["tokens"] == sum(len(pair["prompt"] + pair["response"]) + 1 for pair in UNEVEN)


def test_each_epoch_ends_in_a_validation_and_the_schedule_spans_them_all(speed_run, epochs):
    status, output, error = speed_run(*epochs, "scheduler={name: linear, warmup_fraction: 0, final_lr_fraction: 0}")
    assert status == 0, error
    assert "6 steps for 2 epochs" in output and re.search(r"step 4/6  loss .* epoch 1.44", output)
    logged = rows("tiny-001")
    assert [row["step"] for row in logged if "validation_loss" in row] == [0, 3, 6]
    assert [9 * row["epoch"] for row in logged[1:]] == pytest.approx([4, 8, 9, 13, 17, 18])
    assert [600 * row["lr"] for row in logged[1:]] == pytest.approx([6, 5, 4, 3, 2, 1])


@pytest.mark.parametrize("batching", ["seed=1", "token_budget.max_tokens=50"])
def test_an_interrupted_run_continues_exactly_and_then_has_finished(speed_run, epochs, batching):
    options = [*epochs, batching, "trainer.checkpoint_every_n_steps=2", "resume=true"]
    speed_run(*options, "name=whole")
    with interrupted_at(5):
        speed_run(*options)
    assert "Continuing from step 4" in speed_run(*options)[1]
    assert (curve("tiny-001"), weights("tiny-001")) == (curve("whole-001"), weights("whole-001"))
    assert (
        rows("tiny-001")[-1]["tokens"]
        == 2 * sequences_of(load_recipe(find_recipe("tiny.yaml"), epochs)).train.count_tokens()
    )
    assert "has finished" in speed_run(*options)[1]


def test_epochs_go_on_with_another_batch_size_and_start_anew_on_other_data(speed_run, epochs):
    speed_run(*epochs, "trainer.max_steps=1")
    speed_run(*epochs, "resume=runs/tiny-001", "data.batch_size=3")
    assert [9 * row["epoch"] for row in rows("tiny-002")[1:]] == pytest.approx([7, 9, 12, 15, 18])
    assert "Raise trainer.max_epochs" in speed_run(*epochs, "resume=runs/tiny-002")[2]
    Path("held.jsonl").write_text(json.dumps(PAIRS[30]))
    assert "already at epoch 2" in speed_run(*epochs, "resume=runs/tiny-002", "data.validation_path=held.jsonl")[2]
    assert speed_run(*epochs, with_lines(*PAIRS[20:25]), "resume=runs/tiny-002")[0] == 0
    assert [(row["step"], row["epoch"]) for row in rows("tiny-003")[1:]] == [(7, 1), (8, 2)]


def test_a_length_replaces_the_one_before_it(recipe_file):
    def length(recipe, *overrides):
        options = load_recipe(find_recipe(recipe), ["data.path=x", *overrides]).trainer
        return options.max_steps, options.max_epochs

    assert length("finetune") == length("lora") == (None, 3)
    assert length("lora", "trainer.max_steps=5") == (5, None)
    assert length("quickstart", "trainer.max_epochs=2") == (None, 2)
    recipe_file.write_text("extends: finetune\ntrainer: {max_steps: 7}")
    assert length("tiny.yaml") == (7, None)
    recipe_file.write_text("extends: finetune\ntrainer: {max_steps: 7, max_epochs: 1}")
    with pytest.raises(RecipeError, match="Keep one"):
        length("tiny.yaml")


def test_a_module_of_the_user_s_own_runs_for_epochs_too(speed_run, recipe_file):
    recipe_file.write_text(own_modules.RECIPE)
    options = ["trainer.max_epochs=2", "trainer.accumulate_grad_batches=2", "resume=true"]
    speed_run(*options, "name=whole")
    with interrupted_at(5):
        speed_run(*options)
    assert speed_run(*options)[0] == 0
    assert (curve("tiny-001"), weights("tiny-001")) == (curve("whole-001"), weights("whole-001"))
    assert [row["epoch"] for row in rows("tiny-001")] == [0.4, 0.8, 1, 1.4, 1.8, 2]
    assert [row["step"] for row in rows("tiny-001") if "val/loss" in row] == [3, 6]
    assert "has finished" in speed_run(*options)[1]
    assert "Raise trainer.max_epochs" in speed_run(*options, "resume=runs/tiny-001")[2]
    assert speed_run(*options, "resume=runs/tiny-001", "trainer.max_epochs=3")[0] == 0
    assert [row["step"] for row in rows("tiny-002")] == [7, 8, 9]
    assert "with a length" in speed_run(*options, "datamodule.init_args.stream=true")[2]


@pytest.mark.parametrize("batch_size", [2, 7, 20])
def test_its_epochs_are_finished_with_a_loader_of_another_length(speed_run, recipe_file, batch_size):
    recipe_file.write_text(own_modules.RECIPE)
    speed_run("trainer.max_steps=2")
    status, _, error = speed_run(
        "resume=runs/tiny-001", "trainer.max_epochs=2", f"datamodule.init_args.batch_size={batch_size}"
    )
    assert status == 0, error
    assert rows("tiny-002")[-1]["epoch"] == 2 and "val/loss" in rows("tiny-002")[-1]


def test_a_micro_batch_of_padding_leaves_a_router_s_loss_finite(speed_run):
    save_base("mixtral", output_router_logits=True)
    for parts in (1, 2):
        speed_run(
            *one_step_on(UNEVEN),
            "trainer.max_epochs=1",
            "data.batch_size=6",
            f"trainer.accumulate_grad_batches={parts}",
        )
    assert 0 < rows("tiny-002")[1]["grad_norm"] < 100

"""Epochs, validation, the best checkpoint, DPO and distillation on Composer."""

import os

import pytest
from support import own_modules
from support.alone import UNEVEN, assert_step_follows, mean_loss, one_step_on, save_base
from support.objectives import PREFERENCES, assert_run_descends, distillation_loss, dpo_loss, two_epochs
from support.ranks import on_ranks
from support.runs import curve, interrupted_at, overfitting, rows, steps_saved, weights

from speed_strategy.cli.main import main

COMPOSER = "backend=composer"


def test_dpo_and_distillation_follow_their_losses_on_ranks(recipe_file, tmp_path):
    base, teacher = save_base("llama"), save_base("qwen2", folder="teacher")
    command = ["run", "tiny.yaml", COMPOSER, "trainer.devices=2"]

    def dpo():
        os.chdir(tmp_path)
        assert main([*command, *options, "speed={stage: 3, min_sharded_size: 1}", "trainer.max_epochs=1"]) == 0
        assert main([*command, *options, "resume=runs/tiny-001"]) == 0
        assert main([*command, *options, "trainer.strategy=ddp", "data.packing=false", "data.batch_size=3"]) == 0

    def distill():
        os.chdir(tmp_path)
        assert main([*command, *options]) == 0

    options = [*two_epochs(PREFERENCES, "{name: dpo}"), "trainer.accumulate_grad_batches=3"]
    on_ranks(2, dpo)
    assert_run_descends("tiny-003", base, lambda model: dpo_loss(model, base))
    assert curve("tiny-002")[-1] == pytest.approx(curve("tiny-003")[-1], abs=2e-5)
    options = two_epochs(UNEVEN, "{name: distill, teacher: teacher, temperature: 2}")
    on_ranks(2, distill)
    assert_run_descends("tiny-004", base, lambda model: distillation_loss(model, teacher))


def test_an_algorithm_gets_an_epoch_s_short_step_at_its_full_shape(speed_run):
    base = save_base("llama")
    # The rows have 64 and 32 tokens, so the warm-up cuts only padding.
    warmup = "algorithms=[{SeqLengthWarmup: {duration: 1.0, min_seq_length: 64, max_seq_length: 72}}]"
    options = [COMPOSER, warmup, "trainer.max_epochs=1", "trainer.accumulate_grad_batches=2", "data.batch_size=3"]
    status, _, error = speed_run(*one_step_on(UNEVEN), *options, "data.sequence_length=72")
    assert status == 0, error
    assert_step_follows("tiny-001", base, mean_loss(base, UNEVEN))


def test_it_reports_keeps_the_best_and_stops_as_lightning_does(speed_run):
    options = [*overfitting(), "trainer.patience=2", "trainer.gradient_clip_val=0.5", "resume=true"]
    speed_run(*options, "name=lightning")
    best, last = steps_saved("lightning-001")
    with interrupted_at(last):
        speed_run(*options, COMPOSER)
    assert speed_run(*options, COMPOSER)[0] == 0
    assert steps_saved("tiny-001") == (best, last)
    assert curve("tiny-001") == [pytest.approx(row, rel=1e-3) for row in curve("lightning-001")]
    assert "has finished" in speed_run(*options, COMPOSER)[1]


def test_a_model_of_the_user_s_own_runs_for_epochs(speed_run, recipe_file):
    recipe_file.write_text(own_modules.RECIPE.replace("Scheduled", "composer_model"))
    options = [COMPOSER, "trainer.max_epochs=2", "resume=true"]
    speed_run(*options, "name=whole")
    with interrupted_at(8):
        speed_run(*options)
    assert speed_run(*options)[0] == 0
    assert (curve("tiny-001"), weights("tiny-001")) == (curve("whole-001"), weights("whole-001"))
    assert [5 * row["epoch"] for row in rows("tiny-001")] == pytest.approx(range(1, 11))

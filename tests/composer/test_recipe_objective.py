"""On Composer too, a step's loss is the mean over all its learnt tokens."""

import os

import pytest
from support.alone import UNEVEN, assert_step_follows, mean_loss, one_step_on, save_base
from support.ranks import on_ranks
from support.runs import rows

from speed_strategy.cli.main import main

COMPOSER = ["backend=composer", "data.batch_size=1"]
TWO_PARTS = "trainer.accumulate_grad_batches=2"
WARMUP = "algorithms=[{SeqLengthWarmup: {duration: 1.0, min_seq_length: 8, max_seq_length: 16, %s}}]"


@pytest.mark.parametrize("family", ["llama", "bloom"])
def test_micro_batches_give_one_update(speed_run, family):
    base = save_base(family)
    status, _, error = speed_run(*one_step_on(UNEVEN), *COMPOSER, TWO_PARTS)
    assert status == 0, error
    assert_step_follows("tiny-001", base, mean_loss(base, UNEVEN))


def test_ranks_give_one_update(recipe_file, tmp_path):
    base, command = save_base("llama"), ["run", "tiny.yaml", *one_step_on(UNEVEN), *COMPOSER, "trainer.devices=2"]

    def train():
        os.chdir(tmp_path)
        assert main([*command, "trainer.strategy=ddp"]) == 0
        assert main([*command, "data.packing=false", "trainer.accumulate_grad_batches=3"]) == 0

    on_ranks(2, train)
    for run in ("tiny-001", "tiny-002"):
        assert_step_follows(run, base, mean_loss(base, UNEVEN))


def test_only_the_tokens_that_its_own_warm_up_leaves_are_counted(speed_run):
    base, examples = save_base("llama"), [UNEVEN[0], UNEVEN[2]]
    overrides = [*COMPOSER, TWO_PARTS, "data.sequence_length=24", WARMUP % "truncate: true"]
    status, output, error = speed_run(*one_step_on(examples), *overrides)
    assert status == 0, error
    assert "Tokens trained on: 16\n" in output
    assert_step_follows("tiny-001", base, mean_loss(base, examples, length=8))


@pytest.mark.parametrize(
    ("family", "option", "message"),
    [("llama", "truncate: false", "would part answers"), ("bloom", "truncate: true", "needs packed sequences")],
)
def test_its_own_warm_up_is_refused_where_it_would_mix_examples(speed_run, family, option, message):
    save_base(family)
    status, _, error = speed_run(*one_step_on(UNEVEN), *COMPOSER, WARMUP % option)
    assert status == 2 and message in error


def test_sam_reports_the_loss_at_the_weights_and_steps_alike_in_any_split(speed_run):
    base, overrides = save_base("llama"), [*one_step_on(UNEVEN), *COMPOSER, "algorithms=[SAM]"]
    for split in (TWO_PARTS, "data.batch_size=2"):
        assert speed_run(*overrides, split)[0] == 0
    split, whole = rows("tiny-001"), rows("tiny-002")
    assert split[1]["loss"] == pytest.approx(mean_loss(base, UNEVEN).item(), abs=2e-5)
    assert split[-1]["validation_loss"] == pytest.approx(whole[-1]["validation_loss"], abs=2e-5)

"""The data-efficiency sections under Composer, against the same runs under Lightning."""

import subprocess

import pytest
import torch
from support.fitting import assert_close
from support.recipes import SECTIONS, with_sections

COMPOSER = "backend=composer"


def trained(number):
    checkpoint = torch.load(f"runs/tiny-{number:03}/last.ckpt", weights_only=True)
    return checkpoint["state_dict"], checkpoint["tokens_seen"]


@pytest.mark.parametrize(
    ("names", "packing"),
    [
        (tuple(SECTIONS), False),
        (("curriculum", "token_dropping"), True),
        (("sequence_length_warmup",), True),
    ],
)
def test_both_backends_train_alike_and_resume_each_other(speed_run, names, packing):
    overrides = [*with_sections(*names), f"data.packing={packing}"]
    for more in (
        [],
        [COMPOSER, "trainer.max_steps=2"],
        ["trainer.max_steps=4", "resume=runs/tiny-002/last.ckpt"],
        [COMPOSER, "resume=runs/tiny-003/last.ckpt"],
    ):
        status, _, error = speed_run(*overrides, *more)
        assert status == 0, error
    assert_close(trained(4), trained(1))


@pytest.mark.parametrize("backend", ["lightning", "composer"])
def test_two_ranks_train_as_one_that_accumulates_twice_as_much(speed_run, recipe_file, python, backend):
    # Ranks drop other tokens than micro-batches do.
    overrides = with_sections("curriculum", "sequence_length_warmup", "token_budget")
    command = [python, "-m", "speed_strategy", "run", recipe_file, *overrides]
    more = ["trainer.devices=2", "speed.stage=3", f"backend={backend}"]
    result = subprocess.run([*command, *more], capture_output=True, encoding="utf-8", errors="replace", timeout=240)
    assert result.returncode == 0, result.stderr
    assert "Warning" not in result.stderr
    assert result.stdout.count("Analysis: vocab_rarity computed") == 1
    assert speed_run(*overrides, "trainer.accumulate_grad_batches=4")[0] == 0
    assert_close(trained(1), trained(2))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["algorithms=[TokenBudget]"], "in the token_budget section"),
        (["algorithms=[SeqLengthWarmup]", "data.packing=false"], "use the sequence_length_warmup section"),
    ],
)
def test_algorithms_that_a_section_replaces_are_refused(speed_run, overrides, message):
    status, _, error = speed_run(COMPOSER, *overrides)
    assert status == 2 and message in error

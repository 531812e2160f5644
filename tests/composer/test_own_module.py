import os
import sys
from pathlib import Path

import pytest
import torch
from support import composing, own_modules  # noqa: F401
from support.ranks import on_ranks
from support.runs import curve, interrupted_at, rows, starts, terminated_in, weights

from speed_strategy.cli.main import main
from speed_strategy.recipe.backends import composer_custom

COMPOSER = [
    "backend=composer",
    "module.class_path=support.own_modules.composer_model",
    "optimizer={lr: 0.05, eps: 1e-4}",
]


@pytest.fixture
def run(speed_run, recipe_file, monkeypatch):
    recipe_file.write_text(own_modules.RECIPE)
    monkeypatch.setattr(sys, "path", list(sys.path))
    return speed_run


@pytest.mark.parametrize("more", [["algorithms=[LabelSmoothing]"], ["datamodule.init_args.stream=true"]])
def test_it_continues_at_the_same_sample_from_anywhere_in_an_epoch(run, more):
    options = [*COMPOSER, *more, "trainer.accumulate_grad_batches=2", "resume=true"]
    status, _, error = run(*options, "name=whole")
    assert status == 0, error
    for step in (3, 6, 8):
        with interrupted_at(step):
            run(*options)
    assert "Continuing from step 7" in run(*options)[1]
    assert (curve("tiny-001"), weights("tiny-001")) == (curve("whole-001"), weights("whole-001"))
    assert [row["step"] for row in rows("tiny-001") if "validation_CrossEntropy" in row] == [7, 13]


def test_sigterm_saves_inside_an_epoch_and_at_its_end(run):
    options = [*COMPOSER, "trainer.checkpoint_every_n_steps=null", "resume=true"]
    run(*options, "name=whole")
    for step in (3, 2):
        with terminated_in(composer_custom, "set_hyperparameters", step):
            run(*options)
    assert run(*options)[0] == 0
    assert starts("tiny-001") == [0, 3, 5]
    assert (curve("tiny-001"), weights("tiny-001")) == (curve("whole-001"), weights("whole-001"))


def test_two_ranks_match_ddp(tmp_path):
    (tmp_path / "tiny.yaml").write_text(own_modules.RECIPE)

    def train():
        os.chdir(tmp_path)
        for strategy in ("ddp", "speed"):
            assert main(["run", "tiny.yaml", *COMPOSER, "trainer.devices=2", f"trainer.strategy={strategy}"]) == 0
        return curve("tiny-001"), curve("tiny-002"), torch.load("runs/tiny-002/last.ckpt")["state"]["counts"]

    expected, actual, counts = on_ranks(2, train)[0]
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=0)
    assert (counts["epoch"], counts["sample"]) == (4, 88), "each rank has half of the samples"


def test_the_shipped_recipe_learns_with_the_overrides_that_it_gives(run, recipe_file):
    recipe_file.write_text("extends: own-module\ntrainer: {devices: 1, accelerator: cpu}")
    status, _, error = run("backend=composer", "module.class_path=own_example.composer_classifier")
    assert status == 0, error
    assert rows("tiny-001")[-1]["validation_MulticlassAccuracy"] > 0.8


def test_a_module_for_the_other_trainer_is_told_its_backend(run):
    assert "Add backend=lightning" in run("backend=composer")[2]
    assert "Add backend=composer" in run(COMPOSER[1])[2]
    assert not Path("runs").exists()

"""SIGTERM saves the step under way."""

import os
import signal
import subprocess
import sys
import time

import psutil
import pytest
import torch
from support import own_modules
from support.ranks import on_ranks, rank
from support.runs import (
    RARE_SAVES,
    assert_ranks_continue_after_sigterm,
    curve,
    doing_at,
    starts,
    terminated_in,
    weights,
)

from speed_strategy.checkpoint.replacing import INDEX
from speed_strategy.checkpoint.sharded.writing import Save
from speed_strategy.cli.main import main
from speed_strategy.recipe.backends.lightning import CausalLanguageModel
from speed_strategy.recipe.data.objectives import Objective
from speed_strategy.recipe.run.preemption import Termination


def test_it_is_saved_between_progress_lines_and_continues_to_the_same_weights(speed_run, capsys):
    options = [*RARE_SAVES, "trainer.log_every_n_steps=100", "resume=true"]
    speed_run(*options, "name=whole")
    # In the steps 1, 3 and 5.
    for call in (2, 3, 4):
        with terminated_in(Objective, "loss", call):
            speed_run(*options)
        assert "With resume=true" in capsys.readouterr().out
    assert speed_run(*options)[0] == 0
    assert starts("tiny-001") == [0, 1, 3, 5]
    assert (curve("tiny-001")[-1], weights("tiny-001")) == (curve("whole-001")[-1], weights("whole-001"))


def test_in_the_last_step_it_lets_the_run_finish(speed_run):
    with doing_at(4, lambda: signal.raise_signal(signal.SIGTERM)):
        assert speed_run()[0] == 0
    assert "has finished" in speed_run("resume=true")[1]


@pytest.mark.parametrize(
    "more", ["trainer.strategy=ddp", "speed={stage: 3, checkpoint: sharded, background_save: true}"]
)
def test_on_one_rank_it_saves_and_ends_all(recipe_file, tmp_path, more):
    assert_ranks_continue_after_sigterm(tmp_path, more)


def test_no_rank_leaves_before_a_save_in_the_background_is_complete(speed_run, monkeypatch):
    write, leave, was_saved = Save.write, Termination.leave, []

    def write_slowly(*args):
        time.sleep(0.5)
        write(*args)

    def look_and_leave(termination):
        was_saved.append(os.path.exists(f"runs/tiny-001/last.ckpt/{INDEX}"))
        leave(termination)

    monkeypatch.setattr(Save, "write", write_slowly)
    monkeypatch.setattr(Termination, "leave", look_and_leave)
    with terminated_in(Objective, "loss", 1):
        speed_run("speed={checkpoint: sharded, background_save: true}")
    assert was_saved == [True]


def test_before_the_first_step_it_leaves_no_rank_waiting(recipe_file, tmp_path):
    def train():
        os.chdir(tmp_path)
        with terminated_in(CausalLanguageModel, "val_dataloader", 1, here=rank() == 1):
            main(["run", "tiny.yaml", "trainer.devices=2", "trainer.strategy=ddp"])

    on_ranks(2, train)
    assert torch.load("runs/tiny-001/last.ckpt")["global_step"] == 1


def test_a_module_of_one_s_own_continues_from_inside_an_epoch_and_from_its_end(speed_run, recipe_file, monkeypatch):
    recipe_file.write_text(own_modules.RECIPE)
    monkeypatch.setattr(sys, "path", list(sys.path))
    options = ["trainer.checkpoint_every_n_steps=null", "resume=true"]
    speed_run(*options, "name=whole")
    for call in (3, 2):
        with terminated_in(own_modules.Scheduled, "training_step", call):
            speed_run(*options)
    assert speed_run(*options)[0] == 0
    assert starts("tiny-001") == [0, 3, 5]
    assert (curve("tiny-001"), weights("tiny-001")) == (curve("whole-001"), weights("whole-001"))


@pytest.mark.skipif(sys.platform == "win32", reason="no process can send another a SIGTERM that it could handle")
@pytest.mark.parametrize("to_all", [False, True])
def test_the_command_ends_with_the_ranks_that_it_has_started(recipe_file, to_all, python):
    # Only a real interpreter has its ranks as children.
    command = [sys.executable if to_all else python, "-m", "speed_strategy", "run", recipe_file, "trainer.devices=2"]
    command += ["trainer.max_steps=1000000", "trainer.validate_every_n_steps=1000000"]
    with psutil.Popen(command, stdout=subprocess.PIPE, text=True) as first:
        try:
            next(line for line in first.stdout if line.startswith("step "))
            for process in (*(first.children() if to_all else ()), first):
                process.terminate()
            # The pipe is open for as long as any rank lives.
            output = first.stdout.read()
            status = first.wait()
        finally:
            if first.is_running():
                for process in (*first.children(recursive=True), first):
                    process.kill()
    assert (status, "With resume=true" in output) == (143, True)
    assert torch.load("runs/tiny-001/last.ckpt")["global_step"] == curve("tiny-001")[-1]["step"]

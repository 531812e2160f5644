"""Ranks started as users start them. The quickstart's test shows a whole run under Lightning's own launcher."""

import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import torch
from support.fitting import Task, assert_close, fit, speed
from support.ranks import on_ranks

SCRIPT = Path(__file__).with_name("launched.py")
TORCHRUN = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]


def launch(launcher, *arguments):
    """The exit status, once every process that holds the output pipe has gone."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "OMP_NUM_THREADS": "1"}
    command = [*launcher, SCRIPT, *arguments]
    with psutil.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as process:
        try:
            print(process.communicate(timeout=200)[0].decode(errors="replace"))
        except subprocess.TimeoutExpired:
            for member in (*process.children(recursive=True), process):
                member.kill()
            raise
        return process.returncode


@pytest.fixture(scope="module")
def expected():
    return on_ranks(2, lambda: fit(Task(), speed(), precision="bf16-mixed", max_steps=5).state_dict())[0]


@pytest.mark.parametrize(("place", "writers"), [("popen", 2), ("notebook", 1)], ids=["torchrun", "notebook"])
def test_script_ends_with_full_weights(place, writers, expected, python, tmp_path):
    # A notebook has to be one before the imports.
    launcher = [sys.executable] if place == "notebook" else [python, *TORCHRUN]
    assert launch(launcher, tmp_path, place) == 0
    assert_close([torch.load(path) for path in tmp_path.glob("*.pt")], [expected] * writers, 0)


def test_killed_rank_ends_the_run_with_an_error(python, tmp_path):
    assert launch([python], tmp_path, "popen", "die") != 0
    assert not list(tmp_path.glob("*.pt"))

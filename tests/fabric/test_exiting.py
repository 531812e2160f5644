"""Fabric has no call that ends a run."""

import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import torch

SCRIPT = Path(__file__).with_name("launched.py")

pytestmark = pytest.mark.thorough


def launch(*arguments):
    """The exit status and the output, once every process that holds the pipe has gone."""
    environment = os.environ | {"PYTHONPATH": str(SCRIPT.parents[1]), "OMP_NUM_THREADS": "1"}
    command = [sys.executable, SCRIPT, *arguments]
    with psutil.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
        try:
            output = process.communicate(timeout=150)[0]
        except subprocess.TimeoutExpired:
            for member in (*process.children(recursive=True), process):
                member.kill()
            raise
        return process.returncode, output


@pytest.mark.parametrize(("start_method", "ending"), [("popen", "late"), ("fork", "late"), ("fork", "destroy")])
def test_ranks_exit_cleanly_and_wait_for_one_that_still_reads_weights(start_method, ending, tmp_path):
    status, output = launch(tmp_path / "weights", start_method, ending)
    assert status == 0 and "Traceback" not in output and "terminate" not in output, output
    if ending == "late":
        assert all(value.isfinite().all() for value in torch.load(tmp_path / "weights").values())


@pytest.mark.parametrize(("start_method", "ending"), [("fork", "raise"), ("fork", "exit")])
def test_a_rank_that_fails_leaves_none_waiting(start_method, ending, tmp_path):
    status, output = launch(tmp_path / "weights", start_method, ending)
    assert status != 0 and any(cause in output for cause in ("has failed", "by peer", "out of step", "exit code 3"))

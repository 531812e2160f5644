"""Fabric has no call that ends a run."""

import os
import runpy
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import torch
from support.ranks import on_ranks, outcomes_on_ranks

SCRIPT = Path(__file__).with_name("launched.py")


def launch(*arguments):
    """The exit status and the output, once every process that holds the pipe has gone."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "OMP_NUM_THREADS": "1"}
    command = [sys.executable, SCRIPT, *arguments]
    with psutil.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
        try:
            output = process.communicate(timeout=150)[0]
        except subprocess.TimeoutExpired:
            for member in (*process.children(recursive=True), process):
                member.kill()
            raise
        return process.returncode, output


def forked(*arguments):
    sys.argv[1:] = map(str, arguments)
    runpy.run_path(str(SCRIPT), run_name="__main__")


def assert_finite(path):
    assert all(value.isfinite().all() for value in torch.load(path).values())


def test_script_exits_cleanly_after_one_rank_has_read_the_weights(tmp_path):
    status, output = launch(tmp_path / "weights", "popen", "late")
    assert status == 0 and "Traceback" not in output and "terminate" not in output, output
    assert_finite(tmp_path / "weights")


def test_forked_ranks_wait_for_each_other_even_without_process_groups(tmp_path):
    on_ranks(1, lambda: [forked(tmp_path / "weights", "fork", ending) for ending in ("late", "destroy")])
    assert_finite(tmp_path / "weights")


@pytest.mark.parametrize("ending", ["raise", "exit"])
def test_a_rank_that_fails_leaves_none_waiting(ending, tmp_path):
    ((ok, report),) = outcomes_on_ranks(1, lambda: forked(tmp_path / "weights", "fork", ending), timeout=60)
    assert not ok and any(cause in report for cause in ("has failed", "by peer", "out of step", "exit code 3")), report

"""`speed run quickstart` on GPUs, with a smaller model and fewer steps."""

import math
import os
import subprocess

import pytest
import torch
from support.cases import slow
from support.fitting import assert_close
from support.gpus import needs_gpu, on_gpus
from support.runs import rows

from speed_strategy.cli.main import main

pytestmark = [pytest.mark.gpu, needs_gpu]

COMMAND = [
    "run", "quickstart", "trainer.accelerator=cuda", "trainer.max_steps=12", "trainer.validate_every_n_steps=6",
    "trainer.log_every_n_steps=1", "model.config.hidden_size=32", "model.config.intermediate_size=64",
    "data.sequence_length=32", "data.validation_fraction=0.001", "sample.max_new_tokens=4",
]  # fmt: skip


def losses(run):
    return [row[name] for row in rows(run) for name in ("loss", "validation_loss") if name in row]


@pytest.mark.parametrize(("layout", "devices"), [slow("one", 1), ("nccl", 2)])
def test_losses_follow_ddp(layout, devices, python, tmp_path, monkeypatch):
    if torch.cuda.device_count() < devices:
        pytest.skip(f"needs {devices} GPUs")
    command = [*COMMAND, f"trainer.devices={devices}"]

    def run_ddp():
        os.chdir(tmp_path)
        assert main([*command, "trainer.strategy=ddp", "name=ddp"]) == 0

    on_gpus(layout, run_ddp)
    monkeypatch.chdir(tmp_path)
    # As a user runs it: the command starts its other ranks itself.
    subprocess.run([python, "-m", "speed_strategy", *command], check=True, timeout=240)
    actual = losses("quickstart-001")
    assert len(actual) == 15 and all(map(math.isfinite, actual)) and actual[-1] < actual[0] - 0.5
    assert_close(actual, losses("ddp-001"), 2e-3)

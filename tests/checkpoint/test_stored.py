"""Checkpoints that earlier versions wrote, and what other programs make of ours."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from support.fitting import Task, assert_close, fit, stage_3
from support.live_ranks import on_live_ranks
from support.models import ConvNet, Llama
from support.saving import SHARDED, assert_identical, assert_same_checkpoint, contents, strategy, trained, write
from support.stored import TinyTask

from speed_strategy.cli.main import main

STORED = Path(__file__).parent / "fixtures" / "format_1"
NAMES = ["single", "sharded", "single-without-frozen", "sharded-without-frozen"]


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("size", [1, 2])
def test_format_1_resumes(name, size):
    def run():
        task = TinyTask()
        task.stands_for = (0, 1)
        return trained(fit(task, stage_3(min_sharded_size=10), STORED / f"{name}.ckpt", max_steps=6))

    assert_close(on_live_ranks(size, run)[0], torch.load(STORED / "three-steps-later.pt"))


def test_format_1_exports(tmp_path):
    assert main(["export", str(STORED / "sharded.ckpt"), str(tmp_path / "out.ckpt")]) == 0
    assert_same_checkpoint(torch.load(tmp_path / "out.ckpt"), torch.load(STORED / "single.ckpt"))


WITHOUT_THE_PACKAGE = """
import sys
sys.modules["speed_strategy"] = None
import lightning.pytorch as pl, torch

class Task(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = torch.nn.Linear(30, 30)

for path in sys.argv[1:]:
    saved = torch.load(path, weights_only=True)
    assert saved["optimizer_states"][0]["state"][0]["exp_avg"].shape == (30, 30)
    print(Task.load_from_checkpoint(path).model.weight.sum().item())
"""


def test_single_files_open_where_the_package_is_not_installed(tmp_path):
    class Linear(torch.nn.Linear):
        def __init__(self):
            super().__init__(30, 30)

        def batch(self, generator):
            return (torch.randn(2, 30, generator=generator),)

        def forward(self, inputs):
            return super().forward(inputs).float().square().mean()

    setups = ["speed_stage_1", "speed", "stage 2, state in a file", "stage 3", "stage 3, all in a file"]

    def run():
        for setup in setups:
            write(tmp_path / setup, Task(Linear), strategy(setup), step=1, precision="bf16-mixed")

    on_live_ranks(2, run)
    paths = [str(tmp_path / setup) for setup in setups]
    result = subprocess.run([sys.executable, "-c", WITHOUT_THE_PACKAGE, *paths], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert result.stdout.split() == [str(contents(path)["state_dict"]["model.weight"].sum().item()) for path in paths]


@pytest.mark.parametrize("model", [ConvNet, Llama])
def test_torchs_own_reader_opens_a_sharded_folder(tmp_path, model):
    def run():
        write(tmp_path / "single", Task(model), stage_3(), precision="bf16-mixed")
        write(tmp_path / "sharded", Task(model), stage_3(**SHARDED), precision="bf16-mixed")
        return next(name for name, param in Task(model).named_parameters() if param.ndim > 1)

    name = on_live_ranks(3, run)[0]
    single = torch.load(tmp_path / "single")
    expected = {
        "state_dict": dict(single["state_dict"]),
        "optimizer_states": [{"state": {name: single["optimizer_states"][0]["state"][0]}}],
    }
    loaded = torch.utils._pytree.tree_map(lambda tensor: torch.zeros(tensor.shape, dtype=tensor.dtype), expected)
    dcp.load(loaded, checkpoint_id=tmp_path / "sharded", no_dist=True)
    assert_identical(loaded, expected)

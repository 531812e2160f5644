"""Reads a run's folder, and interrupts a run."""

import csv
import functools
import itertools
import json
import os
import signal
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
import yaml

from speed_strategy.checkpoint.location import Location
from speed_strategy.checkpoint.storage import inspect
from speed_strategy.cli.main import main
from speed_strategy.recipe.data.objectives import Objective
from speed_strategy.recipe.run.progress import RunProgress
from support.ranks import on_ranks, rank

# Checkpoints at steps 3, 5, 6 and 7, and dropout.
INTERVALS = [
    "trainer.max_steps=7", "trainer.validate_every_n_steps=5", "trainer.checkpoint_every_n_steps=3",
    "model.config.attention_dropout=0.2", "scheduler.name=cosine",
]  # fmt: skip
# Checkpoints only at steps 5 and 7, and two micro-batches.
RARE_SAVES = [
    *INTERVALS, "trainer.checkpoint_every_n_steps=null", "trainer.accumulate_grad_batches=2", "sample.max_new_tokens=0"
]  # fmt: skip
_MEASURED = ("_ms", "_per_second", "mfu", "_gib")


def overfitting():
    """Overrides under which the validation loss falls and then rises, on files that this writes."""
    for name, answer in (("train", "aaab"), ("held", "aaac")):
        Path(f"{name}.jsonl").write_text(json.dumps({"prompt": "Say:", "response": answer}))
    return [
        "data.path=train.jsonl", "data.validation_path=held.jsonl", "trainer.max_steps=40", "optimizer.lr=0.1",
        "trainer.validate_every_n_steps=2", "scheduler={name: constant, warmup_fraction: 0}", "sample.max_new_tokens=0",
    ]  # fmt: skip


def steps_saved(run):
    """Those of the best checkpoint and of the last."""
    return tuple(inspect(Location.of(f"runs/{run}/{name}.ckpt"))["global_step"] for name in ("best", "last"))


def rows(run):
    with open(f"runs/{run}/metrics.csv", encoding="utf-8", newline="") as file:
        return [{name: float(cell) for name, cell in row.items() if cell} for row in csv.DictReader(file)]


def curve(run):
    """All that doesn't depend on the machine's speed."""
    return [{name: value for name, value in row.items() if not name.endswith(_MEASURED)} for row in rows(run)]


def plotted(picture, name):
    """The places of a series' points in a parsed plot.svg."""
    return [(float(use.get("x")), float(use.get("y"))) for use in picture.findall(f".//*[@id='{name}']//{{*}}use")]


def checkpoint(run):
    return torch.load(f"runs/{run}/last.ckpt", weights_only=True)


def tensors(run):
    return checkpoint(run)["state_dict"]


def weights(run):
    """As lists, which `==` compares exactly."""
    return {name: tensor.tolist() for name, tensor in tensors(run).items()}


class _Interruption(Exception):
    pass


@contextmanager
def doing_at(step, action):
    """It is done once the run has written this step's row, before it can save."""
    report = RunProgress.report_steps

    def report_and_act(self, reading, *args):
        report(self, reading, *args)
        if reading.step == step:
            action()

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(RunProgress, "report_steps", report_and_act)
        yield


@contextmanager
def interrupted_at(step):
    def fail():
        raise _Interruption

    with doing_at(step, fail), pytest.raises(_Interruption):
        yield


@contextmanager
def terminated_in(owner, method, call, here=True):
    """If `here`, this process gets SIGTERM as that call of the method starts. Either way the run must end as by it."""
    original, calls = getattr(owner, method), itertools.count(1)

    @functools.wraps(original)
    def signalling(*args, **kwargs):
        if next(calls) == call and here:
            signal.raise_signal(signal.SIGTERM)
        return original(*args, **kwargs)

    earlier = signal.getsignal(signal.SIGTERM)
    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit) as stop:
        patch.setattr(owner, method, signalling)
        yield
    assert (stop.value.code, signal.getsignal(signal.SIGTERM)) == (143, earlier)


def starts(run):
    return [start["from_step"] for start in yaml.safe_load(Path(f"runs/{run}/versions.yaml").read_text())]


def assert_ranks_continue_after_sigterm(folder, *overrides):
    """The second rank alone gets it, in the first micro-batch of step 2, and then while it validates step 5."""
    command = ["run", "tiny.yaml", *RARE_SAVES, "trainer.devices=2", "resume=true", *overrides]

    def train():
        os.chdir(folder)
        assert main([*command, "name=whole"]) == 0
        for place in ((Objective, "loss", 3), (RunProgress, "report_validation", 1)):
            with terminated_in(*place, here=rank() == 1):
                main(command)
        assert main(command) == 0

    on_ranks(2, train)
    assert starts("tiny-001") == [0, 2, 5]
    assert curve("tiny-001") == curve("whole-001")

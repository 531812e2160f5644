"""Reads a run's folder, and interrupts a run."""

import csv
from contextlib import contextmanager

import pytest
import torch

from speed_strategy.recipe.progress import Progress

# Checkpoints at steps 3, 5, 6 and 7, and dropout.
INTERVALS = [
    "trainer.max_steps=7", "trainer.validate_every_n_steps=5", "trainer.checkpoint_every_n_steps=3",
    "model.config.attention_dropout=0.2", "scheduler.name=cosine",
]  # fmt: skip
_MEASURED = ("_ms", "_per_second", "mfu", "_gib")


def rows(run):
    with open(f"runs/{run}/metrics.csv", encoding="utf-8", newline="") as file:
        return [{name: float(cell) for name, cell in row.items() if cell} for row in csv.DictReader(file)]


def curve(run):
    """All that doesn't depend on the machine's speed."""
    return [{name: value for name, value in row.items() if not name.endswith(_MEASURED)} for row in rows(run)]


def weights(run):
    state_dict = torch.load(f"runs/{run}/last.ckpt", weights_only=True)["state_dict"]
    return {name: tensor.tolist() for name, tensor in state_dict.items()}


class _Interruption(Exception):
    pass


@contextmanager
def doing_at(step, action):
    """It is done once the run has written this step's row, before it can save."""
    report = Progress.report_steps

    def report_and_act(self, reading, *args):
        report(self, reading, *args)
        if reading.step == step:
            action()

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Progress, "report_steps", report_and_act)
        yield


@contextmanager
def interrupted_at(step):
    def fail():
        raise _Interruption

    with doing_at(step, fail), pytest.raises(_Interruption):
        yield

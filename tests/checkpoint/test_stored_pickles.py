"""Checkpoints may hold pickles of the public classes and functions, as hyperparameters or inside a saved model.

Commit 6cd7ad6 wrote the fixture, with torch 2.7, by running this file as a script. Don't write it again.
"""

import importlib
import lzma
import pickle
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import speed_strategy
from speed_strategy import data, lightning, monitor, ops

FIXTURE = Path(__file__).parent / "fixtures" / "pickles.xz"
PACKAGES = [f"speed_strategy{part}" for part in ("", ".ops", ".data", ".monitor", ".lightning", ".fabric", ".composer")]
OPTIMIZERS = ["FusedAdagrad", "FusedAdamW", "FusedAdamW8bit", "FusedLAMB", "FusedLion", "FusedSGD"]


def step(optimizer):
    (weight,) = optimizer.param_groups[0]["params"]
    weight.grad = weight.detach() / 2
    optimizer.step()
    return optimizer


def stepped(name):
    return step(getattr(ops, name)([nn.Parameter(torch.arange(4.0, dtype=torch.bfloat16))], lr=0.1, max_grad_norm=1))


def schedule():
    return data.Schedule(start=8, end=16, steps=4)


INSTANCES = {
    **{name: partial(stepped, name) for name in OPTIMIZERS},
    "CrossEntropyLoss": lambda: ops.CrossEntropyLoss(z_loss=0.1),
    "LinearCrossEntropyLoss": lambda: ops.LinearCrossEntropyLoss(chunk_size=2),
    "LayerNorm": lambda: ops.LayerNorm(4),
    "RMSNorm": lambda: ops.RMSNorm(4),
    "FusionReport": lambda: speed_strategy.fuse(nn.LayerNorm(4)),
    "CheckpointError": lambda: speed_strategy.CheckpointError("damaged"),
    "Schedule": schedule,
    "ModelLoss": lambda: data.ModelLoss(nn.Identity()),
    "SequenceLength": lambda: data.SequenceLength(pad_id=0),
    "TokenCounts": lambda: data.TokenCounts(pad_id=0),
    "VocabularyRarity": lambda: data.VocabularyRarity([1, 2]),
    "DataAnalyzer": lambda: data.DataAnalyzer([[1]], metric_names=["seqlen"], metric_functions=[len]),
    "Reading": lambda: monitor.Reading(
        step=1, steps=1, tokens=1, seconds={}, peak_memory=1, flops_per_token=None, peak_flops=None
    ),
    "Curriculum": lambda: lightning.Curriculum({"seqlen": [8, 16]}, by_value={"seqlen": schedule()}),
    "Monitor": lightning.Monitor,
    "SequenceLengthWarmup": lambda: lightning.SequenceLengthWarmup(schedule()),
    "ShardedEMA": lightning.ShardedEMA,
    "TokenBudget": lambda: lightning.TokenBudget({"seqlen": [8, 16]}, max_tokens=32),
    "TokenDropping": lambda: lightning.TokenDropping(schedule()),
}


@pytest.fixture(scope="module")
def stored():
    return pickle.loads(lzma.decompress(FIXTURE.read_bytes()))


def missing(old, new):
    """The attributes of `new` that `old` lacks, and likewise for the package's objects among them."""
    if not type(new).__module__.startswith("speed_strategy"):
        return []
    assert type(old) is type(new)
    nested = [missing(getattr(old, name), each) if hasattr(old, name) else [name] for name, each in vars(new).items()]
    return [name for names in nested for name in names]


@pytest.mark.parametrize("package", PACKAGES)
def test_public_classes_and_functions_load_as_themselves(stored, package):
    if package.endswith("composer"):
        pytest.importorskip("composer.core")
    loaded = pickle.loads(stored[package])
    assert loaded
    assert loaded == {name: getattr(importlib.import_module(package), name) for name in loaded}


@pytest.mark.parametrize("name", [name for name in INSTANCES if name not in OPTIMIZERS])
def test_instance_has_the_attributes_of_a_new_one(stored, name):
    assert missing(pickle.loads(stored[name]), INSTANCES[name]()) == []


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_optimizer_goes_on_from_its_state(stored, name):
    old, new = step(pickle.loads(stored[name])), step(stepped(name))
    assert_close(old.param_groups[0]["params"], new.param_groups[0]["params"])
    assert old.state_dict()["param_groups"] == new.state_dict()["param_groups"]
    assert (old.max_grad_norm, old.skipped_steps) == (1, 0)


def test_pickle_loads_before_the_package_is_imported(stored):
    code = "import pickle, sys; print(pickle.load(sys.stdin.buffer)['cross_entropy'].__module__)"
    result = subprocess.run([sys.executable, "-c", code], input=stored["speed_strategy.ops"], capture_output=True)
    assert result.stdout.decode().strip() == ops.cross_entropy.__module__, result.stderr.decode()


if __name__ == "__main__":
    modules = {package: importlib.import_module(package) for package in PACKAGES}
    names = {package: {name: getattr(module, name) for name in module.__all__} for package, module in modules.items()}
    values = names | {name: make() for name, make in INSTANCES.items()}
    FIXTURE.write_bytes(lzma.compress(pickle.dumps({name: pickle.dumps(value) for name, value in values.items()})))

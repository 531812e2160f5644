"""Stops a fit at a checkpoint, and resumes from one."""

import os
import struct
import zipfile

import lightning.pytorch as pl
import torch

from speed_strategy.checkpoint import storage
from speed_strategy.checkpoint.location import Location
from speed_strategy.checkpoint.trees import map_tensors
from speed_strategy.zero.state_dict.lazy_tensor import copy_of
from support.fitting import BEYOND_STAGE_2, STAGES, Task, fit, oracle, speed

SETUPS = STAGES | BEYOND_STAGE_2
SHARDED = {"checkpoint": "sharded"}
BACKGROUND = SHARDED | {"background_save": True}
KINDS = {"single": {}, "sharded": SHARDED, "background": BACKGROUND}


def strategy(setup, **options):
    return oracle() if setup == "ddp" else speed(**SETUPS[setup] | options)


class SaveAt(pl.Callback):
    """After each of these steps. `{step}` in the path is filled in."""

    def __init__(self, path, *steps, **options):
        self.path, self.steps, self.options = str(path), steps, options

    def on_train_batch_end(self, trainer, *_):
        if trainer.global_step in self.steps:
            trainer.save_checkpoint(self.path.replace("{step}", str(trainer.global_step)), **self.options)


class SameBatches(Task):
    """Every rank takes the first one's batches, so that the world size changes nothing."""

    stands_for = (0,)


def write(path, task, strategy, step=3, **options):
    """The fit goes on for a step, to show that the checkpoint doesn't follow it."""
    return fit(task, strategy, max_steps=step + 1, callbacks=[SaveAt(path, step)], **options)


def contents(path):
    """Either kind, with ordinary tensors."""
    return map_tensors(storage.load(Location.of(path), True), lambda _, tensor: copy_of(tensor))


def trained(task):
    return {"weights": task.state_dict(), "state": [each.state_dict()["state"] for each in task.trainer.optimizers]}


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def assert_same_checkpoint(actual, expected):
    """Apart from the notes of a sharded one."""
    tensors = [{}, {}]
    rest = [
        map_tensors({key: each[key] for key in each if key != "speed_strategy"}, found.__setitem__)
        for each, found in zip((actual, expected), tensors, strict=True)
    ]
    assert rest[0] == rest[1]
    torch.testing.assert_close(*tensors, rtol=0, atol=0, check_stride=True)


def damage(path, index):
    """Overwrites up to 4 KB of one tensor in a file of torch's, and nothing else."""
    with zipfile.ZipFile(path) as archive, open(path, "r+b") as file:
        record = [each for each in archive.infolist() if "/data/" in each.filename][index]
        file.seek(record.header_offset + 26)
        file.seek(sum(struct.unpack("<HH", file.read(4))), os.SEEK_CUR)
        file.write(b"\x01" * min(record.file_size, 4096))

"""Lightning's ModelCheckpoint keeps the same checkpoints as under DDP, of either kind, locally or in a store."""

import os
import threading
import time
from pathlib import Path

import cloudpickle
import fsspec
import lightning.pytorch as pl
import pytest
import torch
from fsspec.implementations.dirfs import DirFileSystem
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins import AsyncCheckpointIO
from support.cases import each_once, slow
from support.fitting import Task, assert_close, fit, speed, stage_3
from support.ranks import on_ranks, rank
from support.saving import (
    BACKGROUND,
    KINDS,
    SaveAt,
    assert_identical,
    assert_same_checkpoint,
    contents,
    strategy,
    trained,
    write,
)

from speed_strategy.checkpoint.sharded.writing import Save

KEEPERS = {
    "latest": {"save_last": True},
    "best two": {"monitor": "score", "save_top_k": 2, "save_last": True},
    "best two of one name": {"monitor": "score", "save_top_k": 2, "filename": "best"},
    "linked": {"monitor": "score", "save_last": "link"},
    "weights only": {"save_top_k": -1, "save_weights_only": True},
}


class Scored(Task):
    def training_step(self, batch, index):
        self.log("score", [5.0, 3.0, 4.0, 1.0, 6.0, 2.0][self.global_step])
        return super().training_step(batch, index)


def slow_writes():
    original = Save.write
    Save.write = lambda *args: time.sleep(0.05) or original(*args)


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        (name, kind) if "background" in kind or name == "best two" else slow(name, kind)
        for name in KEEPERS
        for kind in KINDS
    ],
)
def test_the_same_checkpoints_are_kept(name, kind):
    def kept(folder, chosen):
        keeper = ModelCheckpoint(folder, every_n_train_steps=1, **KEEPERS[name])
        fit(Scored(), chosen, max_steps=6, enable_checkpointing=True, callbacks=[keeper]).trainer.strategy.barrier()
        assert os.path.exists(keeper.best_model_path)
        assert all(len(os.listdir(path)) == 2 for path in Path(folder).iterdir() if path.is_dir()), "no older saves"
        return {path.name: contents(path) for path in Path(folder).iterdir()}

    def run():
        slow_writes()
        ours, theirs = kept(kind, stage_3(**KINDS[kind])), kept("ddp", strategy("ddp"))
        assert {key: each.keys() - {"speed_strategy"} for key, each in ours.items()} == {
            key: each.keys() for key, each in theirs.items()
        }
        assert_close(*({key: each["state_dict"] for key, each in files.items()} for files in (ours, theirs)))

    on_ranks(2, run)


@pytest.mark.parametrize("setup", ["speed", "stage 3"])
def test_the_trainer_can_be_pickled_during_a_fit(setup):
    """As it is for the workers of a DataLoader whose `collate_fn` is a DataModule's method."""

    def run():
        def pickled(trainer, _):
            copies.append(cloudpickle.loads(cloudpickle.dumps(trainer)))

        copies, keeper = [], ModelCheckpoint("run", every_n_train_steps=1, save_last="link")
        callbacks = [keeper, pl.callbacks.LambdaCallback(on_train_end=pickled)]
        chosen = strategy(setup, **BACKGROUND)
        task = fit(
            Scored(), chosen, max_steps=2, enable_checkpointing=True, callbacks=callbacks, precision="bf16-mixed"
        )
        assert copies[0].checkpoint_callback.best_model_path == keeper.best_model_path
        assert not copies[0].checkpoint_callback.file_exists("absent", task.trainer)
        assert_identical(copies[0].lightning_module.state_dict(), task.state_dict())

    on_ranks(2, run)


def test_training_goes_on_while_a_save_is_written():
    def run():
        released, original = threading.Event(), Save.write

        class Releases(pl.Callback):
            def on_train_end(self, *_):
                assert not os.path.exists("background")
                torch.distributed.barrier()
                released.set()

        write("single", Task(), stage_3(), precision="bf16-mixed")
        Save.write = lambda *args: released.wait(60) and original(*args)
        callbacks = [SaveAt("background", 3), Releases()]
        fit(Task(), stage_3(**BACKGROUND), max_steps=9, callbacks=callbacks, precision="bf16-mixed")
        assert_same_checkpoint(contents("background"), torch.load("single"))

    on_ranks(2, run)


def test_a_save_before_slurm_requeues_is_not_left_in_the_background():
    class Requeued(SaveAt):
        def on_train_batch_end(self, trainer, *_):
            super().on_train_batch_end(trainer)
            assert contents(self.path)["global_step"] == 1

    def run():
        slow_writes()
        fit(Task(), speed(**BACKGROUND), max_steps=1, callbacks=[Requeued("hpc_ckpt_1.ckpt", 1)])

    on_ranks(1, run)


def test_a_save_that_was_under_way_outlives_an_error_in_training():
    class Fails(Task):
        def on_train_batch_start(self, *_):
            if self.global_step == 3:
                raise KeyError("bad batch")

    def run():
        slow_writes()
        with pytest.raises(KeyError, match="bad batch"):
            write("saved", Fails(), stage_3(**BACKGROUND))
        return contents("saved")["global_step"]

    assert on_ranks(2, run) == [3, 3]


def register_store():
    """A file system that isn't local, and that all ranks see."""

    class Store(DirFileSystem):
        protocol = "store"

        def __init__(self, **_):
            super().__init__(os.path.abspath("bucket"), fsspec.filesystem("file", auto_mkdir=True))

        def rm_file(self, path, **_):
            self.fs.rm_file(self._join(path))

    fsspec.register_implementation("store", Store, clobber=True)


@each_once(kind=KINDS, url=["memory://runs", "store://runs"])
def test_urls(url, kind):
    size = 1 if url.startswith("memory") else 2

    def run():
        register_store()
        expected = trained(fit(Scored(), stage_3(), max_steps=6))
        write(f"{url}/last.ckpt", Scored(), stage_3(**KINDS["sharded" if kind == "single" else "single"]), step=1)
        keeper = ModelCheckpoint(url, "{step}", every_n_train_steps=1, save_last=True, enable_version_counter=False)
        task = fit(Scored(), stage_3(**KINDS[kind]), max_steps=4, enable_checkpointing=True, callbacks=[keeper])
        task.trainer.strategy.barrier()
        files, folder = fsspec.core.url_to_fs(url)
        assert sorted(path.rpartition("/")[2] for path in files.ls(folder, detail=False)) == [
            "last.ckpt",
            "step=4.ckpt",
        ]
        assert len(files.find(f"{folder}/last.ckpt")) == (1 if kind == "single" else 2 + size)
        assert_identical(trained(fit(Scored(), stage_3(), f"{url}/last.ckpt", max_steps=6)), expected)

    on_ranks(size, run)


def test_only_the_first_ranks_path_counts():
    def run():
        write(f"rank {rank()}", Task(), stage_3(checkpoint="sharded"))
        return [path.name for path in Path().glob("rank*")], contents("rank 0")["global_step"]

    assert on_ranks(2, run) == [(["rank 0"], 3)] * 2


def test_a_plugin_still_writes_and_reads_single_files():
    class Recording(AsyncCheckpointIO):
        calls = ()

        def save_checkpoint(self, *args, **kwargs):
            self.calls += ("save",)
            super().save_checkpoint(*args, **kwargs)

        def load_checkpoint(self, *args, **kwargs):
            self.calls += ("load",)
            return super().load_checkpoint(*args, **kwargs)

    def run():
        plugin = Recording()
        write("saved", Task(), speed(), plugins=[plugin])
        assert len(fit(Task(), speed(), "saved", max_steps=5, plugins=[plugin]).losses) == 2
        return plugin.calls

    assert on_ranks(1, run) == [("save", "load")]

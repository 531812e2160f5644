"""A short pass through all that depends on the operating system, for those on which the whole suite doesn't run."""

import gc
import os
import subprocess
import sys
import threading
from pathlib import Path

import lightning.pytorch as pl
import psutil
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from support.analyses import ROWS, write_pair
from support.fitting import BEYOND_STAGE_2, Task, assert_close, assert_matches_ddp, fit, make_trainer, speed, stage_3
from support.live_ranks import on_live_ranks
from support.models import Irregular, Llama
from support.saving import KINDS, assert_identical, assert_same_checkpoint, contents, strategy, trained, write

from speed_strategy import fuse
from speed_strategy.checkpoint import storage
from speed_strategy.checkpoint.location import Location
from speed_strategy.config import SpeedConfig
from speed_strategy.data import DataAnalyzer, IndexedDataset, open_metric
from speed_strategy.monitor.meter import peak_memory
from speed_strategy.ops.backend import describe_kernels
from speed_strategy.zero.offload.mmap_weights import MmapWeights, map_file, page_out, remove


@pytest.fixture(autouse=True)
def _in_an_awkward_folder(tmp_path, monkeypatch):
    (folder := tmp_path / "Zoë's 模型 (1)").mkdir()
    monkeypatch.chdir(folder)
    monkeypatch.setenv("SPEED_REQUIRE_NATIVE", "1")


class Inferring(Task):
    def validation_step(self, _, index):
        self.seen.append(self.loss(index))

    predict_step = validation_step

    def val_dataloader(self):
        return torch.utils.data.DataLoader(range(2))

    predict_dataloader = val_dataloader


def test_one_process_matches_plain_lightning():
    assert describe_kernels(torch.device("cpu")).startswith("native CPU")
    assert_matches_ddp(Task, "speed", gradient_clip_val=0.5)
    assert_matches_ddp(Task, "speed", precision="bf16-mixed", max_steps=3)


def test_fused_llama_trains_and_infers():
    def losses(name, prepare):
        task, trainer = Inferring(Llama), make_trainer(name, max_steps=3)
        prepare(task.model)
        trainer.fit(task)
        trainer.validate(task, verbose=False)
        trainer.predict(task, return_predictions=False)
        return task.losses, task.seen

    assert_close(losses("speed", fuse), losses("auto", lambda _: None))


@pytest.mark.parametrize("kind", KINDS)
def test_resumed_run_saves_over_its_checkpoint_and_the_link_to_it(kind):
    class Keeping(Task):
        def on_load_checkpoint(self, checkpoint):
            self.kept = checkpoint["state_dict"]

    def run(steps, resumed=None):
        keeper = ModelCheckpoint("run", "only", every_n_train_steps=2, save_last="link", enable_version_counter=False)
        options = {"max_steps": steps, "enable_checkpointing": True, "callbacks": [keeper]}
        return fit(Keeping(), speed(**KINDS[kind]), resumed, **options)

    run(2)
    assert_identical(trained(run(4, "run/only.ckpt")), trained(fit(Task(), speed(), max_steps=4)))
    assert sorted(os.listdir("run")) == ["last.ckpt", "only.ckpt"]
    assert contents("run/last.ckpt")["global_step"] == 4
    assert_same_checkpoint(contents("run/last.ckpt"), contents("run/only.ckpt"))


def test_save_outwaits_a_brief_reader():
    target = Location.of("a.ckpt")
    storage.save_file({"step": 1}, target)
    closing = threading.Timer(0.3, target.open().close)
    closing.start()
    storage.save_file({"step": 2}, target)
    closing.join()
    assert torch.load("a.ckpt") == {"step": 2}


def test_peak_memory_is_in_bytes():
    resident = psutil.Process().memory_info().rss
    assert 0.9 * resident <= peak_memory(torch.device("cpu")) < psutil.virtual_memory().total


def test_parent_of_a_file_at_the_top_is_the_root():
    root = Path.cwd().anchor
    assert Path(Location.of(f"{root}a.ckpt").parent.path) == Path(root)


def test_mapped_weights_keep_their_values_and_leave_no_file():
    scratch, values = (
        MmapWeights(SpeedConfig(stage=3, offload_optimizer=True, nvme_path="nvme")),
        torch.randn(300, 70).t(),
    )
    spilled = [scratch.spill(values).mul_(2), scratch.spill(values[:0].contiguous())]
    page_out(spilled[0])
    path = scratch.write(values)
    private = [map_file(path, values, shared=False) for _ in range(2)]
    remove(path)
    private[0].zero_()
    assert_identical([*spilled, *private], [2 * values, values[:0], 0 * values, values])
    del spilled, private
    gc.collect()
    assert not os.listdir("nvme")


def test_offload_to_files_matches_plain_lightning():
    assert_matches_ddp(lambda: Task(Irregular), speed(**BEYOND_STAGE_2["stage 3, all in a file"]), max_steps=3)
    gc.collect()
    assert not os.listdir()


def test_analysis_that_is_being_read_is_replaced_whole_or_not_at_all():
    def analyse(rows, name):
        DataAnalyzer(IndexedDataset(write_pair(name, rows, "u2", 8)), metric_names=["seqlen"]).run_map_reduce()

    analyse(ROWS, "first")
    reading = open_metric(".", "seqlen")
    if sys.platform == "win32":
        with pytest.raises(PermissionError, match="is in use"):
            analyse(ROWS[:50], "second")
        assert len(open_metric(".", "seqlen").values) == len(ROWS)
        del reading
    analyse(ROWS[:50], "third")
    assert open_metric(".", "seqlen").values.tolist() == [len(row) for row in ROWS[:50]]


@pytest.mark.parametrize("setup", ["speed", "stage 3", "stage 3, all in a file"])
def test_two_ranks_match_ddp(setup):
    on_live_ranks(2, lambda: assert_matches_ddp(Task, strategy(setup), max_steps=3), timeout=280)


@pytest.mark.parametrize("kind", KINDS)
def test_two_ranks_resume(kind):
    def run():
        unbroken = write("saved", Task(), stage_3(**KINDS[kind]), step=2, precision="bf16-mixed")
        resumed = fit(Task(), stage_3(), "saved", max_steps=3, precision="bf16-mixed")
        assert_identical(resumed.state_dict(), unbroken.state_dict())

    on_live_ranks(2, run, timeout=280)


@pytest.mark.skipif(sys.platform == "linux", reason="tests/recipe does more of this")
def test_quickstart_starts_its_own_ranks():
    command = [sys.executable, "-m", "speed_strategy", "run", "quickstart", "trainer.max_steps=2", "trainer.devices=2"]
    subprocess.run(command, check=True)
    (saved,) = Path().rglob("last.ckpt")
    assert contents(saved)["pytorch-lightning_version"] == pl.__version__

"""Kills, full disks and damaged files."""

import itertools
import os
import pickle
import shutil
import signal
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from support.cases import slow, slow_except
from support.fitting import Task, fit, make_trainer, speed, stage_3
from support.live_ranks import on_live_ranks
from support.models import MLP
from support.ranks import on_ranks, outcomes_on_ranks, rank
from support.saving import BACKGROUND, KINDS, SHARDED, SaveAt, assert_same_checkpoint, contents, write
from torch import nn

from speed_strategy import CheckpointError
from speed_strategy.checkpoint import storage
from speed_strategy.checkpoint.location import Location, Sink

posix = pytest.mark.skipif(os.name != "posix", reason="uses fork, SIGKILL or resource limits")
CHANGES = {"open", "os.rename", "os.remove", "os.rmdir", "os.mkdir", "os.symlink"}


def killed_at(moment, action):
    """Runs `action` in a process that dies just before its nth change to the file system. False if it got through."""
    if (child := os.fork()) == 0:
        changes = itertools.count()

        def hook(event, args):
            if event in CHANGES and ".py" not in str(args[0]) and next(changes) == moment:
                os.kill(os.getpid(), signal.SIGKILL)

        try:
            sys.addaudithook(hook)
            action()
            os._exit(0)
        finally:
            os._exit(1)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status in (0, -signal.SIGKILL)
    return status != 0


def visible(folder):
    return sorted(path for path in Path(folder).iterdir() if not path.name.startswith("."))


@posix
@pytest.mark.parametrize("new", ["single", "sharded"])
@pytest.mark.parametrize("old", ["nothing", "single", "sharded"])
def test_a_kill_at_any_step_of_a_save_leaves_a_whole_checkpoint(old, new):
    def run():
        os.mkdir("before")
        if old != "nothing":
            write("before/last.ckpt", Task(), speed(**KINDS[old]), step=1)
        trainer = fit(Task(), speed(**KINDS[new]), max_steps=2).trainer
        trainer.save_checkpoint("reference")
        expected = {each["global_step"]: each for each in map(contents, ["reference", *visible("before")])}
        steps = []
        for moment in itertools.count():
            shutil.rmtree("run", ignore_errors=True)
            shutil.copytree("before", "run")
            killed = killed_at(moment, lambda: trainer.save_checkpoint("run/last.ckpt"))
            found = [contents(path) for path in visible("run")]
            for checkpoint in found:
                assert_same_checkpoint(checkpoint, expected[checkpoint["global_step"]])
            assert all(path.match("last*.ckpt") for path in visible("run"))
            assert Path("run/last.ckpt").exists() or old != new
            steps.append(max((checkpoint["global_step"] for checkpoint in found), default=0))
            if not killed:
                break
            trainer.save_checkpoint("run/last.ckpt")
            assert not list(Path("run").rglob(".partial*")), "the next save clears up"
            assert len(list(Path("run/last.ckpt").glob("shards-*"))) == (new == "sharded")
        assert steps == sorted(steps) and set(steps) == {int(old != "nothing"), 2}

    on_ranks(1, run)


@posix
@pytest.mark.parametrize("kind", slow_except(KINDS, "background"))
def test_a_kill_never_leaves_the_last_link_dangling(kind):
    def run():
        def train():
            keeper = ModelCheckpoint("run", every_n_train_steps=1, save_last="link")
            fit(Task(), speed(**KINDS[kind]), max_steps=2, enable_checkpointing=True, callbacks=[keeper])

        train()  # So that the forks have nothing left to import.
        steps = []
        for moment in itertools.count():
            shutil.rmtree("run", ignore_errors=True)
            killed = killed_at(moment, train)
            steps.append(contents("run/last.ckpt")["global_step"] if os.path.lexists("run/last.ckpt") else 0)
            if not killed:
                break
        assert steps == sorted(steps) and set(steps) == {0, 1, 2}
        assert [path.name for path in visible("run")] == ["epoch=0-step=2.ckpt", "last.ckpt"]

    on_ranks(1, run, timeout=280)


@posix
@pytest.mark.parametrize(("kind", "victim"), [("single", 0), ("sharded", 0), slow("sharded", 1), ("background", 1)])
def test_training_resumes_from_last_after_a_rank_is_killed_while_writing(tmp_path, kind, victim):
    class Dies(pl.Callback):
        def on_train_batch_start(self, trainer, *_):
            if trainer.global_step == 3 and rank() == victim:
                trainer.strategy.checkpoints.finish()
                original, writes = Sink.write, itertools.count()
                Sink.write = lambda *args: original(*args) if next(writes) < 20 else signal.raise_signal(signal.SIGKILL)

    def train(*callbacks, **options):
        keeper = ModelCheckpoint(tmp_path, every_n_train_steps=2, save_last=True)
        options |= {"max_steps": 6, "enable_checkpointing": True, "callbacks": [keeper, *callbacks]}
        return len(fit(Task(), stage_3(**KINDS[kind]), **options).losses)

    outcomes = outcomes_on_ranks(2, lambda: train(Dies()))
    assert outcomes[victim] == (False, "died with status -9")
    assert outcomes[1 - victim] not in [(True, 6), (False, "hung")]
    assert [path.name for path in visible(tmp_path)] == ["epoch=0-step=2.ckpt", "last.ckpt"]
    assert on_ranks(2, lambda: train(ckpt_path="last")) == [4, 4]


@contextmanager
def files_limited_to(size):
    import resource

    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@posix
@pytest.mark.parametrize(
    ("kind", "size", "steps"), [("single", 1, 6), ("sharded", 2, 6), ("background", 2, 6), ("background", 2, 3)]
)
def test_a_full_disk_is_an_error_and_the_last_checkpoint_stays(kind, size, steps):
    def run():
        def train(**options):
            keeper = ModelCheckpoint("run", "{step}", every_n_train_steps=1, save_last=True)
            fit(Task(), stage_3(**KINDS[kind]), enable_checkpointing=True, callbacks=[keeper], **options)

        train(max_steps=2)
        before = contents("run/last.ckpt")
        with (
            files_limited_to(5000 if rank() == size - 1 else -1),
            pytest.raises(CheckpointError, match=r"Cannot write .*step=3.ckpt: .*File too large"),
        ):
            train(max_steps=steps, ckpt_path="run/last.ckpt")
        if rank() == 0:
            assert sorted(os.listdir("run")) == ["last.ckpt", "step=2.ckpt"]
            assert_same_checkpoint(contents("run/last.ckpt"), before)
            assert contents("run/step=2.ckpt")["global_step"] == 2

    on_ranks(size, run)


def test_ranks_that_share_no_folder_are_told_so():
    def run():
        os.mkdir(f"host {rank()}")
        os.chdir(f"host {rank()}")
        with pytest.raises(CheckpointError, match=r"can't see all of shards-\w+/rank-1.distcp"):
            write("saved", Task(), stage_3(**SHARDED))
        assert rank() == 1 or os.listdir() == []

    on_ranks(2, run)


@pytest.mark.parametrize("kind", ["single", "sharded"])
@pytest.mark.parametrize("name", ["notes.txt", ".env", "shards-000.tar"])
def test_a_folder_of_other_things_is_never_replaced(tmp_path, kind, name):
    (tmp_path / name).write_text("mine")
    trainer = fit(Task(), speed(**KINDS[kind]), max_steps=1).trainer
    with pytest.raises(CheckpointError, match=f"holds {name}"):
        trainer.save_checkpoint(tmp_path)
    assert os.listdir(tmp_path) == [name]


@posix
def test_a_link_to_another_disk_is_followed_and_one_to_another_checkpoint_is_replaced():
    def run():
        write("run/best.ckpt", Task(), speed(**SHARDED), step=1)
        os.mkdir("disk")
        os.symlink("../disk", "run/far.ckpt")
        os.symlink("best.ckpt", "run/last.ckpt")
        trainer = fit(Task(), speed(**SHARDED), max_steps=2).trainer
        for name in "far", "last":
            trainer.save_checkpoint(f"run/{name}.ckpt")
        return [contents(path)["global_step"] for path in ("disk", "run/last.ckpt", "run/best.ckpt")]

    assert on_ranks(1, run) == [[2, 2, 1]]


def test_what_a_save_to_another_name_abandoned_goes_after_an_hour(tmp_path):
    old, recent = (tmp_path / f".partial-{letter * 12}-{'0' * 12}" for letter in "ab")
    for folder in old, recent:
        folder.mkdir()
        (folder / "shard").touch()
    for path in old / "shard", old, recent:
        os.utime(path, (0, time.time() - 3700))
    storage.save_file({}, Location.of(tmp_path / "new.ckpt"))
    assert sorted(os.listdir(tmp_path)) == [recent.name, "new.ckpt"]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    on_ranks(2, lambda: [write(folder / kind, Task(), stage_3(**KINDS[kind])) for kind in ("single", "sharded")] and 0)
    return folder


class RunsCode:
    def __reduce__(self):
        return os.mkdir, ("code was run",)


def edit(path, change):
    path.write_bytes(change(path.read_bytes()))


def flip(data, at):
    return data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]


def flip_in(name):
    """One bit in the values of a tensor."""

    def damage(folder):
        tensors = contents(folder)
        values = (tensors["state_dict"] | tensors["optimizer_states"][0]["state"][2])[name].flatten()[-4:]
        (path,) = [path for path in folder.rglob("*.distcp") if values.numpy().tobytes() in path.read_bytes()]
        edit(path, lambda data: flip(data, data.index(values.numpy().tobytes())))

    return damage


def within(folder, name):
    return next(folder.rglob(name))


def rewrite(path, **items):
    torch.save(torch.load(path) | items, path)


DAMAGE = [
    ("single", lambda path: edit(path, lambda data: data[:-100]), "copy is damaged, cut short"),
    ("single", lambda path: edit(path, lambda data: b""), "copy is damaged, cut short"),
    ("single", lambda path: path.write_text("version https://git-lfs"), "copy is damaged, cut short"),
    ("single", lambda path: rewrite(path, speed_strategy={"format": 2}), "copy has format 2"),
    ("single", lambda path: rewrite(path, extra=RunsCode()), "copy holds objects that could run code"),
    ("sharded", lambda path: within(path, "rank-1.distcp").unlink(), "rank-1.distcp is missing"),
    ("sharded", lambda path: edit(within(path, "rank-1.distcp"), lambda data: data[:-1]), "rank-1.distcp is damaged"),
    ("sharded", lambda path: within(path, "skeleton.pt").unlink(), "skeleton.pt"),
    ("sharded", lambda path: edit(within(path, "skeleton.pt"), lambda data: flip(data, 900)), "skeleton.pt is damaged"),
    ("sharded", lambda path: rewrite(within(path, "skeleton.pt"), format=2), "copy has format 2"),
    ("sharded", lambda path: rewrite(within(path, "skeleton.pt"), extra=RunsCode(), pad="x" * 999), "could run code"),
    ("sharded", lambda path: (path / ".metadata").unlink(), "copy is no sharded checkpoint: it has no .metadata"),
    ("sharded", lambda path: edit(path / ".metadata", lambda data: data[:-9]), ".metadata is damaged"),
    ("sharded", lambda path: (path / ".metadata").write_bytes(pickle.dumps(RunsCode())), ".metadata is damaged"),
    ("sharded", flip_in("model.blocks.1.weight"), "distcp, where it holds state_dict.model.blocks.1.weight"),
    ("sharded", flip_in("exp_avg"), "where it holds optimizer_states.0.state.model.blocks.1.weight.exp_avg"),
]


@pytest.mark.parametrize(("kind", "damage", "message"), DAMAGE, ids=[f"{i} {case[0]}" for i, case in enumerate(DAMAGE)])
def test_a_damaged_checkpoint_is_refused_on_all_ranks(saved, tmp_path, kind, damage, message):
    (shutil.copy if kind == "single" else shutil.copytree)(saved / kind, tmp_path / "copy")
    damage(tmp_path / "copy")

    def run():
        with pytest.raises(RuntimeError, match=message):
            fit(Task(), stage_3(), ckpt_path=tmp_path / "copy")
        assert not os.path.exists("code was run")

    on_live_ranks(2, run)


def test_a_file_that_one_rank_lacks_is_refused_on_all(saved):
    def run():
        with pytest.raises((CheckpointError, FileNotFoundError), match=r"not found: .*elsewhere"):
            fit(Task(), speed(), ckpt_path=saved / ("single", "elsewhere")[rank()])

    on_live_ranks(2, run)


def changed(**modules):
    model = MLP()
    for name, module in modules.items():
        setattr(model, name, module)
    return model


class Late(Task):
    def configure_model(self):
        self.model = changed(first=nn.Linear(8, 33))


OTHER_MODELS = {
    "shape": (lambda: Task(lambda: changed(first=nn.Linear(8, 33))), "size mismatch for model.first.weight"),
    "built late": (Late, "size mismatch for model.first.weight"),
    "more": (lambda: Task(lambda: changed(more=nn.Linear(8, 8))), "Missing key.*model.more.weight"),
    "fewer": (lambda: Task(lambda: changed(head=nn.Identity())), "Unexpected key.*model.head.weight"),
    "groups": (
        lambda: Task(MLP, lambda model: torch.optim.AdamW(model.parameters())),
        "different number of parameter groups",
    ),
}


@pytest.mark.parametrize("kind", ["single", "sharded"])
@pytest.mark.parametrize(("task", "message"), OTHER_MODELS.values(), ids=OTHER_MODELS)
def test_another_model_is_refused_on_all_ranks(saved, kind, task, message):
    def run():
        with pytest.raises((RuntimeError, ValueError), match=message):
            fit(task(), stage_3(), ckpt_path=saved / kind)

    on_live_ranks(2, run)


def test_a_folder_that_a_desktop_has_touched_is_read_and_replaced(saved, tmp_path):
    folder = shutil.copytree(saved / "sharded", tmp_path / "é [copy] 1*.ckpt")
    for name in ".DS_Store", "._.metadata", "Thumbs.db", "shards-of-mine":
        (folder / name).write_text("x")
    on_live_ranks(
        2, lambda: fit(Task(), speed(**BACKGROUND), folder, max_steps=5, callbacks=[SaveAt(folder, 5)]) and None
    )
    assert contents(folder)["global_step"] == 5
    assert (folder / "shards-of-mine").exists() and len(list(folder.glob("shards-*"))) == 2


def test_options_that_cannot_work_are_refused():
    from lightning.pytorch.plugins import AsyncCheckpointIO

    with pytest.raises(ValueError, match='background_save needs checkpoint="sharded"'):
        speed(background_save=True)
    with pytest.raises(ValueError, match="can't use AsyncCheckpointIO"):
        make_trainer(speed(**SHARDED), plugins=[AsyncCheckpointIO()])

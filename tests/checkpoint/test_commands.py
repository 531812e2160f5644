"""`speed export` and `speed import-deepspeed`."""

import os
import shutil
import sys
from pathlib import Path

import pytest
import safetensors.torch
import torch
from lightning.pytorch.plugins import MixedPrecision
from support.fitting import Task, assert_close, fit, stage_3
from support.live_ranks import on_live_ranks
from support.models import ConvNet, Llama
from support.ranks import on_ranks
from support.saving import KINDS, assert_identical, assert_same_checkpoint, contents, strategy, write
from support.stored import Tiny, TinyTask, two_groups

from speed_strategy.checkpoint.location import Location
from speed_strategy.cli.main import main

DEEPSPEED = Path(__file__).parent / "fixtures" / "deepspeed"
RANKS = {"stage-1": 2, "stage-2": 3, "stage-2-fp16": 2, "stage-3": 2, "stage-3-bf16": 3, "cpu-adam": 2}


@pytest.fixture
def speed(tmp_path, monkeypatch, capsys):
    """Runs the command in an empty folder. Gives what it printed, after checking its status."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments, status=0):
        assert main([*map(str, arguments)]) == status, capsys.readouterr().err
        return "".join(capsys.readouterr())

    return run


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")

    def run():
        for model in ConvNet, Llama:
            for kind in "single", "sharded":
                write(folder / f"{model.__name__} {kind}", Task(model), stage_3(**KINDS[kind]))

    on_ranks(2, run)
    return folder


@pytest.mark.parametrize("kind", ["single", "sharded"])
@pytest.mark.parametrize("model", ["ConvNet", "Llama"])
def test_exports_hold_what_the_single_file_does(speed, saved, model, kind):
    source, expected = saved / f"{model} {kind}", torch.load(saved / f"{model} single")
    speed("export", source, "new folder/out.ckpt")
    assert_same_checkpoint(torch.load("new folder/out.ckpt", weights_only=True), expected)
    speed("export", source, "out.safetensors")
    assert_identical(safetensors.torch.load_file("out.safetensors"), dict(expected["state_dict"]))
    speed("export", source, "half.safetensors", "--dtype", "bf16", "--strip-prefix", "model.")
    inner = {"ConvNet": ConvNet, "Llama": Llama}[model]().bfloat16()
    inner.load_state_dict({name.removeprefix("model."): value for name, value in expected["state_dict"].items()})
    assert_identical(safetensors.torch.load_file("half.safetensors"), dict(inner.state_dict()))


def test_an_export_resumes_under_ddp(speed, saved, tmp_path):
    speed("export", saved / "Llama sharded", "out.ckpt")

    def run():
        paths = tmp_path / "out.ckpt", saved / "Llama single"
        assert_identical(*(fit(Task(Llama), strategy("ddp"), path, max_steps=5).state_dict() for path in paths))

    on_live_ranks(2, run)


@pytest.mark.parametrize("out", ["out.ckpt", "out.safetensors"])
@pytest.mark.parametrize("kind", ["single", "sharded"])
def test_an_export_reads_a_block_at_a_time(speed, monkeypatch, tmp_path, kind, out):
    from speed_strategy.checkpoint.sharded import writing
    from speed_strategy.zero.state_dict import lazy_tensor

    def run():
        writing.BLOCK = 1000
        write(tmp_path / "saved", Task(lambda: Llama(128, 1)), stage_3(**KINDS[kind]), step=1)

    on_ranks(1, run)
    sizes, read = [], Location.read
    monkeypatch.setattr(lazy_tensor, "BLOCK", 1000)
    monkeypatch.setattr(Location, "read", lambda self, start, size: sizes.append(size) or read(self, start, size))
    speed("export", "saved", out)
    assert 4000 <= max(sizes) < 5000


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("sound.ckpt", "taken.ckpt"), "taken.ckpt exists already"),
        (("sound.ckpt", "folder"), "was not written by `speed run`"),
        (("sound.ckpt", "a.safetensors", "--strip-prefix", "net."), "No weight's name starts with 'net.'"),
        (("sound.ckpt", "a.ckpt", "--strip-prefix", "model."), "--strip-prefix is for safetensors"),
        (("sound.ckpt", "taken.ckpt/a.ckpt"), "Cannot write"),
        (("absent", "a.ckpt"), "not found"),
        (("nowhere://a", "a.ckpt"), "Cannot open nowhere://a"),
        (("taken.ckpt", "a.ckpt"), "taken.ckpt is damaged"),
        (("bare.pt", "a.ckpt"), "bare.pt has no state_dict"),
        (("cut", "a.ckpt"), "rank-1.distcp, where it holds"),
        ((DEEPSPEED / "stage-1", "a.ckpt"), "use `speed import-deepspeed`"),
    ],
)
def test_export_refuses_with_the_cause_and_writes_nothing(speed, saved, arguments, message):
    shutil.copy(saved / "Llama single", "sound.ckpt")
    Path("taken.ckpt").write_text("mine")
    torch.save({"weight": torch.ones(1)}, "bare.pt")
    shard = next(Path(shutil.copytree(saved / "Llama sharded", "cut")).rglob("rank-1.distcp"))
    shard.write_bytes(bytes(shard.stat().st_size))
    before = sorted(os.listdir())
    assert message in speed("export", *arguments, status=2)
    assert sorted(os.listdir()) == before and Path("taken.ckpt").read_text() == "mine"


@pytest.mark.parametrize("name", RANKS)
def test_an_import_has_the_values_that_deepspeed_reports(speed, monkeypatch, name):
    monkeypatch.setitem(sys.modules, "deepspeed", None)
    assert "at step 3" in speed("import-deepspeed", DEEPSPEED / name, "out.ckpt")
    imported, reported = torch.load("out.ckpt", weights_only=True), torch.load(DEEPSPEED / f"{name}.pt")
    Tiny().load_state_dict(weights := imported["state_dict"])
    assert_identical({key: weights[key] for key in reported["weights"]}, reported["weights"])
    assert weights["head.weight"] is weights["embedding.weight"]
    torch.manual_seed(0)
    assert_identical(weights["frozen.weight"], Tiny().frozen.weight.to(weights["frozen.weight"].dtype))
    (names,), state = imported["speed_strategy"]["parameters"], imported["optimizer_states"][0]["state"]
    for kind in "exp_avg", "exp_avg_sq":
        assert_identical({names[number]: each[kind] for number, each in state.items()}, reported[kind])
    assert {each["step"].item() for each in state.values()} == {3}


@pytest.mark.parametrize(
    ("name", "setup"), [("stage-1", "stage 3"), ("stage-2", "speed"), ("stage-3", "speed"), ("stage-3", "ddp")]
)
def test_a_run_goes_on_as_it_did_under_deepspeed(speed, tmp_path, name, setup):
    speed("import-deepspeed", DEEPSPEED / name, "out.ckpt", "--prefix", "model.")

    def trainable(model):
        """DDP matches state by position, and DeepSpeed saves none for frozen weights."""
        optimizer = two_groups(model)
        for group in optimizer.param_groups:
            group["params"] = [param for param in group["params"] if param.requires_grad]
        return optimizer

    def run():
        task = Task(Tiny, trainable if setup == "ddp" else two_groups)
        task.stands_for = range(RANKS[name])
        # This is DeepSpeed's default.
        fit(task, strategy(setup), tmp_path / "out.ckpt", max_steps=6, gradient_clip_val=1.0)
        assert len(task.losses) == 3
        return {key: param for key, param in task.model.named_parameters() if param.requires_grad}

    assert_close(on_live_ranks(2, run)[0], torch.load(DEEPSPEED / f"{name}.pt")["three steps later"])


def test_groups_that_deepspeed_drops_for_being_empty_are_no_obstacle(speed, tmp_path):
    speed("import-deepspeed", DEEPSPEED / "stage-1", "out.ckpt", "--prefix", "model.")

    class WithEmptyGroup(TinyTask):
        def configure_optimizers(self):
            first, second = two_groups(self.model).param_groups
            return torch.optim.AdamW([first, {"params": [], "lr": 1.0}, second])

    def run():
        task = fit(WithEmptyGroup(), strategy("speed"), tmp_path / "out.ckpt", max_steps=4)
        (optimizer,) = task.trainer.optimizers
        assert [group["lr"] for group in optimizer.param_groups] == pytest.approx([2.927e-3, 1, 4.878e-3], rel=1e-3)
        assert optimizer.state[task.model.head.bias]["step"] == 4

    on_ranks(1, run)


def test_deepspeeds_adam_keeps_its_decoupled_decay(speed, tmp_path):
    """DeepSpeed's own Adam has its options under other names, and the rule only in the configuration."""
    speed("import-deepspeed", DEEPSPEED / "cpu-adam", "out.ckpt", "--prefix", "model.")

    def run():
        task = Task(Tiny, lambda model: torch.optim.Adam(model.parameters()))
        task.configure_optimizers, task.stands_for = lambda: task.make_optimizer(task.model), (0, 1)
        fit(task, strategy("speed"), tmp_path / "out.ckpt", max_steps=6, gradient_clip_val=1.0)
        return {key: param for key, param in task.model.named_parameters() if param.requires_grad}

    assert_close(on_ranks(1, run)[0], torch.load(DEEPSPEED / "cpu-adam.pt")["three steps later"])


def test_the_loss_scale_is_imported(speed, tmp_path):
    speed("import-deepspeed", DEEPSPEED / "stage-2-fp16", "out.ckpt", "--prefix", "model.")

    def run():
        plugin = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu"))
        fit(TinyTask(), strategy("speed"), tmp_path / "out.ckpt", max_steps=4, plugins=[plugin])
        return plugin.scaler.state_dict()

    (scaler,) = on_ranks(1, run)
    assert (scaler["scale"], scaler["_growth_tracker"], scaler["growth_interval"]) == (128, 4, 1000)


def test_what_lightning_gave_deepspeed_comes_along(speed, saved):
    """Lightning's strategy passes its checkpoint, less weights and optimizer, as DeepSpeed's client state."""
    ours = contents(saved / "Llama single")
    client = {key: value for key, value in ours.items() if key not in ("state_dict", "optimizer_states")}
    file = Path(shutil.copytree(DEEPSPEED / "stage-1", "copy"), "global_step3", "mp_rank_00_model_states.pt")
    torch.save(torch.load(file, weights_only=True) | client, file)
    Path("copy/latest").write_bytes(b"\xef\xbb\xbfglobal_step3\r\n")
    speed("import-deepspeed", "copy", "out.ckpt")
    imported = torch.load("out.ckpt", weights_only=True)
    assert {key: imported[key] for key in client} == client
    assert imported.keys() == ours.keys() | {"speed_strategy"}


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        ("zero_pp_rank_1_mp_rank_00_optim_states.pt", Path.unlink, "zero_pp_rank_1_mp_rank_00_optim_states.pt"),
        ("zero_pp_rank_1_mp_rank_00_model_states.pt", Path.unlink, "zero_pp_rank_1_mp_rank_00_model_states.pt"),
        ("zero_pp_rank_0_mp_rank_00_optim_states.pt", lambda path: os.truncate(path, 900), "states.pt is damaged"),
        ("zero_pp_rank_0_mp_rank_01_model_states.pt", Path.touch, "tensor or pipeline parallelism"),
        ("layer_0_expert_1_mp_rank_00_model_states.pt", Path.touch, "expert parallelism"),
        ("../latest", lambda path: path.write_text("global_step9"), "global_step9 is missing"),
        ("../latest", Path.unlink, "holds no checkpoint of ZeRO"),
    ],
)
def test_import_refuses_with_the_cause(speed, file, change, message):
    change(Path(shutil.copytree(DEEPSPEED / "stage-3", "copy"), "global_step3", file))
    assert message in speed("import-deepspeed", "copy", "out.ckpt", status=2)
    assert os.listdir() == ["copy"]

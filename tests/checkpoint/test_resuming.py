"""Any strategy on any number of ranks resumes what any other wrote."""

import functools

import pytest
import torch
from support.cases import each_once, pairwise, slow_except
from support.fitting import Task, assert_close, fit, make_trainer, stage_3
from support.live_ranks import on_live_ranks, once
from support.models import MLP, ConvNet, Irregular, Llama
from support.optimizers import unknown
from support.ranks import on_ranks, rank
from support.saving import (
    BACKGROUND,
    KINDS,
    SHARDED,
    SameBatches,
    SaveAt,
    assert_identical,
    assert_same_checkpoint,
    contents,
    strategy,
    trained,
    write,
)

from speed_strategy.ops import FusedAdamW
from speed_strategy.zero.state_dict.lazy_tensor import LazyTensor

MATRIX = ["speed_stage_1", "speed", "stage 3", "stage 3, all in a file"]
SIZES = [1, 2, 3]


@pytest.fixture(scope="module")
def assert_resumes(tmp_path_factory):
    """Two steps by the writer and two by the reader must equal four on one device. Each checkpoint is written once."""
    folder = tmp_path_factory.mktemp("written")
    (expected,) = on_ranks(1, lambda: trained(fit(SameBatches(), "auto", max_steps=4)))

    @functools.cache
    def written(setup, size, kind):
        path = folder / f"{size} {setup} {kind}"
        on_live_ranks(size, lambda: write(path, SameBatches(), strategy(setup, **KINDS[kind]), step=2) and None)
        return path

    def check(writer, writers, reader, readers, kind="single"):
        path = written(writer, writers, kind)

        def resume():
            task = fit(SameBatches(), strategy(reader), ckpt_path=path, max_steps=4)
            assert len(task.losses) == 2
            assert_close(trained(task), expected)

        on_live_ranks(readers, resume)

    return check


@pairwise(writer=MATRIX, writers=SIZES, reader=MATRIX, readers=SIZES, kind=["single", "sharded"])
def test_every_reader_resumes_every_writer(assert_resumes, writer, writers, reader, readers, kind):
    assert_resumes(writer, writers, reader, readers, kind)


@each_once(writer=[*MATRIX, "ddp"], writers=SIZES, readers=SIZES[::-1])
def test_ddp_resumes_every_writer(assert_resumes, writer, writers, readers):
    assert_resumes(writer, writers, "ddp", readers)


@each_once(reader=MATRIX, writers=SIZES, readers=SIZES[::-1])
def test_every_reader_resumes_ddp(assert_resumes, reader, writers, readers):
    assert_resumes("ddp", writers, reader, readers)


@pairwise(
    setup=["speed_stage_1", "speed", "stage 2, state in a file", "stage 3", MATRIX[-1]],
    precision=["32-true", "bf16-mixed", "bf16-true"],
    kind=KINDS,
)
def test_stopping_changes_no_bit(setup, precision, kind):
    def run():
        expected = trained(fit(Task(), strategy(setup), max_steps=4, precision=precision))
        write("saved", Task(), strategy(setup, **KINDS[kind]), step=2, precision=precision)
        resumed = fit(Task(), strategy(setup), ckpt_path="saved", max_steps=4, precision=precision)
        assert_identical(trained(resumed), expected)

    on_live_ranks(2, run)


@each_once(model=[MLP, Irregular, ConvNet, Llama], setup=["speed", "stage 3"])
def test_both_kinds_hold_the_same(model, setup):
    def run():
        for kind, options in KINDS.items():
            write(kind, Task(model), strategy(setup, **options), step=2)
        assert_same_checkpoint(contents("sharded"), torch.load("single"))
        assert_same_checkpoint(contents("background"), torch.load("single"))
        resumed = (fit(Task(model), strategy(setup), ckpt_path=kind, max_steps=4) for kind in ("sharded", "single"))
        assert_identical(*map(trained, resumed))

    on_live_ranks(3, run)


OPTIMIZERS = {
    "momentum": lambda model: torch.optim.SGD(model.parameters(), 0.01, momentum=0.9),
    "no state": lambda model: torch.optim.SGD(model.parameters(), 0.01),
    "several scalars": lambda model: torch.optim.NAdam(model.parameters(), eps=1e-4),
    "ours": lambda model: FusedAdamW(model.parameters(), eps=1e-4),
    "replicated": unknown,
}


@pytest.mark.parametrize("kind", slow_except(KINDS, "single", "sharded"))
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_other_optimizers_resume(name, kind):
    def run():
        setup, task = "speed" if name == "replicated" else "stage 3", functools.partial(Task, MLP, OPTIMIZERS[name])
        expected = once(lambda: trained(fit(task(), strategy(setup), max_steps=4)), name)
        write("saved", task(), strategy(setup, **KINDS[kind]), step=2)
        assert_identical(trained(fit(task(), strategy(setup), ckpt_path="saved", max_steps=4)), expected)

    on_live_ranks(2, run)


def test_replicas_write_each_piece_once(tmp_path):
    def run():
        write(tmp_path / "single", Task(), stage_3(shard_size=2))
        write(tmp_path / "sharded", Task(), stage_3(shard_size=2, **SHARDED))

    on_ranks(4, run)
    assert sorted(path.name for path in tmp_path.rglob("*.distcp")) == ["rank-0.distcp", "rank-1.distcp"]
    assert_same_checkpoint(contents(tmp_path / "sharded"), torch.load(tmp_path / "single"))


def test_the_ranks_write_about_the_same_amount(tmp_path):
    on_live_ranks(2, lambda: write(tmp_path, Task(lambda: Llama(128)), strategy("speed", **SHARDED)) and None)
    first, second = (path.stat().st_size for path in tmp_path.rglob("*.distcp"))
    assert first == pytest.approx(second, rel=0.05)


def test_state_follows_names_when_parameters_come_in_another_order():
    def forwards(model):
        return torch.optim.Adam(list(model.parameters()), eps=1e-4)

    def backwards(model):
        return torch.optim.Adam(list(model.parameters())[::-1], eps=1e-4)

    def run():
        expected = fit(Task(MLP, forwards), stage_3(), max_steps=6).state_dict()
        write("saved", Task(MLP, forwards), stage_3(**SHARDED))
        assert_close(fit(Task(MLP, backwards), stage_3(), ckpt_path="saved", max_steps=6).state_dict(), expected)

    on_live_ranks(2, run)


@pytest.mark.parametrize("kind", ["single", "sharded"])
def test_the_loss_scale_goes_to_and_from_ddp(kind):
    from lightning.pytorch.plugins import MixedPrecision

    def scaled(strategy, ckpt_path=None, **options):
        scaler = torch.amp.GradScaler("cpu", init_scale=64.0, growth_interval=2)
        fit(Task(), strategy, ckpt_path, plugins=[MixedPrecision("16-mixed", "cpu", scaler)], **options)
        return scaler.state_dict()

    def run():
        expected = scaled(strategy("ddp"), max_steps=7, callbacks=[SaveAt("ddp", 3)])
        assert expected["scale"] == 512
        assert scaled(stage_3(**KINDS[kind]), "ddp", max_steps=7, callbacks=[SaveAt("speed", 5)]) == expected
        assert scaled(strategy("ddp" if kind == "single" else "speed"), "speed", max_steps=7) == expected

    on_live_ranks(2, run)


class Edits(Task):
    """Uses the checkpoint as code written for DDP does."""

    def on_save_checkpoint(self, checkpoint):
        weights = checkpoint["state_dict"]
        checkpoint["kept"] = {"first": weights["model.first.weight"], "clone": weights["model.head.weight"].clone()}
        del weights["model.blocks.0.weight"]
        if rank() == 0:
            weights["model.blocks.1.weight"] = weights["model.blocks.1.weight"].half()
            weights["model.blocks.2.weight"].mul_(2)
            checkpoint["norm"] = checkpoint["optimizer_states"][0]["state"][1]["exp_avg"].norm().item()
            checkpoint["sparse"] = torch.eye(2).to_sparse()

    def on_load_checkpoint(self, checkpoint):
        self.kept = checkpoint["kept"]
        checkpoint["state_dict"]["model.blocks.0.weight"] = checkpoint["state_dict"]["model.blocks.2.weight"] / 2


@pytest.mark.parametrize("precision", slow_except(["32-true", "bf16-mixed"], "bf16-mixed"))
def test_hooks_read_and_change_a_sharded_checkpoint(precision):
    def run():
        resumed = {}
        for kind, options in KINDS.items():
            write(kind, Edits(), stage_3(**options), precision=precision)
            task = fit(Edits(), stage_3(), ckpt_path=kind, max_steps=5, precision=precision)
            assert {type(tensor) for tensor in task.kept.values()} == {torch.Tensor}
            resumed[kind] = trained(task), task.kept
        for kind in "sharded", "background":
            assert_identical(resumed[kind], resumed["single"])
            found, expected = contents(kind), torch.load("single")
            assert_identical(found.pop("sparse"), expected.pop("sparse"))
            assert_same_checkpoint(found, expected)

    on_live_ranks(2, run)


def test_state_that_user_code_has_changed_is_saved():
    class Resets(SaveAt):
        def on_train_batch_end(self, trainer, task, *_):
            trainer.optimizers[0].state[task.model.first.weight]["exp_avg"].fill_(7)
            super().on_train_batch_end(trainer)

    def run():
        fit(Task(), stage_3(**SHARDED), max_steps=2, callbacks=[Resets("saved", 2)])
        return contents("saved")["optimizer_states"][0]["state"][0]["exp_avg"]

    assert_identical(on_live_ranks(2, run)[0], torch.full((33, 7), 7.0))


@pytest.mark.parametrize("large", [False, True])
def test_saving_and_evaluating_after_the_fit(large):
    class Evaluated(Task):
        def test_step(self, *_):
            self.seen.append(self.loss(99).item())

    def run():
        from speed_strategy.zero.params import init

        # A large model's optimizer state stays sharded.
        init._SMALL_MODEL = 0 if large else init._SMALL_MODEL
        for kind, options in ("single", {}), ("sharded", BACKGROUND):
            fit(Evaluated(), stage_3(**options), max_steps=3).trainer.save_checkpoint(kind)
        assert_same_checkpoint(contents("sharded"), torch.load("single"))
        tasks = {kind: Evaluated() for kind in ("single", "sharded")}
        for kind, task in tasks.items():
            make_trainer(stage_3()).test(task, torch.utils.data.DataLoader(range(2)), ckpt_path=kind, verbose=False)
        assert tasks["sharded"].seen == tasks["single"].seen != []

    on_ranks(2, run)


@each_once(device=["cpu", "meta"], kind=["single", "sharded"])
def test_a_model_built_in_configure_model_resumes(device, kind):
    class Late(Task):
        def __init__(self):
            super().__init__(lambda: None)

        def configure_model(self):
            with torch.device(device):
                self.model = ConvNet()

    def run():
        expected = trained(fit(Late(), stage_3(), max_steps=4))
        write("saved", Late(), stage_3(**KINDS[kind]), step=2)
        resumed = trained(fit(Late(), stage_3(), ckpt_path="saved", max_steps=4))
        if rank() == 0:  # A checkpoint has its buffers.
            assert_identical(resumed, expected)

    on_live_ranks(2, run)


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
@pytest.mark.parametrize("setup", ["speed", "stage 3"])
def test_what_the_first_rank_alone_has_changed_is_saved(setup, precision):
    class ChangesFirst(SaveAt):
        def on_train_batch_end(self, trainer, task, *_):
            if rank() == 0:
                for param in task.parameters():
                    param.data.fill_(3)
                    trainer.optimizers[0].state[param]["exp_avg"].fill_(5)
            super().on_train_batch_end(trainer)

    def run():
        fit(Task(), strategy(setup, **SHARDED), max_steps=1, callbacks=[ChangesFirst("saved", 1)], precision=precision)
        saved = contents("saved")
        assert all((weight == 3).all() for weight in saved["state_dict"].values())
        assert all((state["exp_avg"] == 5).all() for state in saved["optimizer_states"][0]["state"].values())

    on_live_ranks(2, run)


@pytest.mark.parametrize("setup", ["speed", "stage 3"])
def test_a_state_dict_method_sees_parameters_as_they_are(setup):
    class TrainableOnly(Task):
        def state_dict(self):
            assert all(isinstance(param, torch.nn.Parameter) for param in self.parameters())
            trained = {name for name, param in self.named_parameters() if param.requires_grad}
            return {name: value for name, value in super().state_dict().items() if name in trained}

    def run():
        for kind in "single", "sharded":
            write(kind, TrainableOnly(Irregular), strategy(setup, **KINDS[kind]), precision="bf16-mixed")
        assert len(contents("sharded")["state_dict"]) == 12
        assert_same_checkpoint(contents("sharded"), torch.load("single"))

    on_live_ranks(2, run)


def test_weights_that_a_hook_keeps_outlive_their_folder_and_no_others_are_kept():
    class Keeps(Task):
        def on_load_checkpoint(self, checkpoint):
            self.kept = checkpoint["state_dict"]["model.first.weight"]

    def run():
        write("saved", Task(), stage_3(**SHARDED))
        expected = contents("saved")["state_dict"]["model.first.weight"]
        resolved, resolve = [], LazyTensor.resolve
        LazyTensor.resolve = lambda self: resolved.append(self.fetched is None and self.shape) or resolve(self)
        task = fit(Keeps(), stage_3(**SHARDED), "saved", max_steps=4, callbacks=[SaveAt("saved", 4)])
        assert [shape for shape in resolved if shape] == [expected.shape]
        assert torch.equal(task.kept, expected)

    on_ranks(2, run)

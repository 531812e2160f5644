import warnings
from functools import partial

import pytest
import torch
from composer import Trainer
from composer.algorithms import EMA
from composer.callbacks import LoadCheckpoint
from composer.optim import DecoupledAdamW
from support.cases import slow
from support.composing import MixedPrecisionCPU, Task, Watch, fit, make_trainer, outcome, speed
from support.fitting import assert_close
from support.live_ranks import on_live_ranks
from support.models import ConvNet, Llama
from support.ranks import on_ranks, rank
from support.saving import damage
from torch.utils.data import DataLoader

from speed_strategy import CheckpointError

# An epoch has 6 batches, so this is in the middle of the second.
MIDDLE = "ep1-ba8-rank0.pt"


def saving(folder):
    return {"save_folder": str(folder), "save_interval": "4ba"}


def algorithms(config):
    return [] if config == "ddp" else [speed(config)]


def trained(trainer):
    return {key: value for key, value in outcome(trainer).items() if key != "logged"}


def contents(path):
    state = torch.load(path, weights_only=False)["state"]
    return state["model"], state["optimizers"]["DecoupledAdamW"]


@pytest.mark.parametrize("model", [ConvNet, slow(Llama)])
def test_files_are_plain_composer_s_and_resume_mid_epoch_under_either(tmp_path, model):
    def run():
        expected = trained(fit(Task(model), [], **saving(tmp_path / "ddp")))
        for config in "stage 2", "stage 3, all in a file":
            fit(Task(model), [speed(config)], **saving(tmp_path / config))
            (weights, optimizer), (theirs, their_optimizer) = (contents(tmp_path / c / MIDDLE) for c in (config, "ddp"))
            assert_close((weights, optimizer["state"]), (theirs, their_optimizer["state"]))
            assert optimizer["param_groups"] == their_optimizer["param_groups"]
            assert b"speed_strategy" not in (tmp_path / config / MIDDLE).read_bytes()
        for saved, resumed in (
            ("ddp", "stage 3"),
            ("stage 3, all in a file", "ddp"),
            ("stage 2", "stage 2, state in a file"),
        ):
            actual = trained(fit(Task(model), algorithms(resumed), load_path=str(tmp_path / saved / MIDDLE)))
            assert_close(actual, expected)

    on_live_ranks(2, run)


@pytest.mark.parametrize("ranks", [slow(1), 3])
def test_another_world_size_resumes(ranks, tmp_path):
    def resume():
        return trained(fit(Task(), [speed("stage 3")], load_path=str(tmp_path / MIDDLE), max_duration="12ba"))

    def oracle():
        return trained(fit(Task(), [], load_path=str(tmp_path / MIDDLE), max_duration="12ba"))

    on_live_ranks(2, lambda: fit(Task(), [speed("stage 3")], **saving(tmp_path)) and None)
    on_live_ranks(ranks, lambda: assert_close(resume(), oracle()))


def test_autoresume_with_ema_and_a_loss_scale_is_exact(tmp_path):
    def train(folder, duration):
        options = {"device": MixedPrecisionCPU(2.0**19), "precision": "amp_fp16", "autoresume": True, **saving(folder)}
        trainer = fit(Task(), [EMA("2ba"), speed("stage 3")], max_duration=duration, **options)
        return trained(trainer), trainer.state.scaler.get_scale(), len(outcome(trainer)["logged"]["loss/train/total"])

    def run():
        *unbroken, _ = train(tmp_path / "unbroken", "12ba")
        train(tmp_path / "broken", "8ba")
        *resumed, steps = train(tmp_path / "broken", "12ba")
        assert steps == 4
        assert_close(resumed, unbroken, 0)

    on_ranks(2, run)


def test_weights_only_saves_and_loads(tmp_path):
    path = str(tmp_path / MIDDLE)

    def run():
        fit(Task(), [speed("stage 3")], save_weights_only=True, **saving(tmp_path))
        assert "optimizers" not in torch.load(path, weights_only=False)["state"]
        expected = trained(fit(Task(), [], load_path=path, load_weights_only=True))
        assert_close(trained(fit(Task(), [speed("stage 3")], load_path=path, load_weights_only=True)), expected)
        load = LoadCheckpoint(path, load_weights_only=True, event="fit_start")
        assert_close(trained(fit(Task(), [speed("stage 3")], callbacks=[load])), expected)

    on_live_ranks(2, run)


def test_a_checkpoint_loads_into_a_running_fit(tmp_path):
    class Rewind(LoadCheckpoint):
        def run_event(self, event, state, logger):
            if state.timestamp.batch == 3:
                super().run_event(event, state, logger)

    def train(config):
        rewind = Rewind(str(tmp_path / MIDDLE), ignore_keys=["state/timestamp"], event="batch_end")
        return trained(fit(Task(), algorithms(config), callbacks=[rewind], max_duration="5ba"))

    def run():
        fit(Task(), [], **saving(tmp_path))
        expected = train("ddp")
        assert_close([train("stage 2"), train("stage 3")], [expected, expected])

    on_live_ranks(2, run)


def test_saving_before_and_after_a_fit_changes_nothing(tmp_path):
    def run():
        expected = trained(fit(Task(), []))
        trainer = make_trainer(Task(), [speed("stage 3")])
        trainer.save_checkpoint(str(tmp_path / "before.pt"))
        trainer.fit()
        trainer.save_checkpoint(str(tmp_path / "after.pt"))
        assert_close(trained(trainer), expected)
        assert_close(trained(fit(Task(), [speed()], load_path=str(tmp_path / "before.pt"))), expected)
        assert_close(trained(make_trainer(Task(), [], load_path=str(tmp_path / "after.pt"))), expected)

    on_live_ranks(2, run)


def test_state_follows_names_and_a_wrong_optimizer_is_explained(tmp_path):
    path = str(tmp_path / MIDDLE)

    def adamw(task, order=list, part=lambda task: task):
        return DecoupledAdamW(order(list(part(task).parameters())), eps=1e-4)

    def run():
        expected = fit(Task(), [], optimizer=adamw, **saving(tmp_path)).state.model.state_dict()
        resumed = fit(Task(), [speed()], optimizer=partial(adamw, order=reversed), load_path=path)
        assert_close(resumed.state.model.state_dict(), expected)

        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            task = Task()
            Trainer(model=task, algorithms=[speed()], optimizers=adamw(task), load_path=path, progress_bar=False)
        assert not [warning for warning in caught if "Speed" in str(warning.message)]

        fit(Task(), [], optimizer=partial(adamw, part=lambda task: task.net.head), **saving(tmp_path / "head"))
        with pytest.raises(ValueError, match=r"didn't train net\.gain.*load_weights_only=True"):
            make_trainer(Task(), [speed()], optimizer=adamw, load_path=str(tmp_path / "head" / MIDDLE))

    on_live_ranks(1, run)


def test_a_damaged_file_is_refused_on_all_ranks(tmp_path):
    def run():
        fit(Task(), [speed()], max_duration="8ba", **saving(tmp_path))
        if rank() == 0:
            damage(tmp_path / MIDDLE, 0)
        torch.distributed.barrier()
        path = str(tmp_path / MIDDLE)
        for options in (
            {"load_path": path},
            saving(tmp_path) | {"autoresume": True},
            {"callbacks": LoadCheckpoint(path)},
        ):
            with pytest.raises(CheckpointError, match=r"rank0\.pt is damaged"):
                make_trainer(Task(), [speed()], **options)

    on_ranks(2, run)


def test_a_lone_process_has_its_full_state_whatever_its_rank_variable(monkeypatch):
    def moments(algorithms):
        watch = Watch("fit_end", lambda state: state.state_dict()["optimizers"]["DecoupledAdamW"]["state"])
        task = Task()
        fit(task, algorithms, callbacks=[watch], train_dataloader=DataLoader(task.dataset(), 16), max_duration="2ba")
        return watch.seen

    monkeypatch.setenv("RANK", "1")
    assert_close(moments([speed()]), moments([]))

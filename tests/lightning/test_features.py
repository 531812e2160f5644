"""Lightning's own callbacks and tools, at every stage."""

import shutil
import sys

import pytest
import torch
import yaml
from lightning.pytorch import callbacks
from lightning.pytorch.tuner import Tuner
from support import saving
from support.cases import each_once, slow, slow_except
from support.fitting import (
    EVERY_STAGE,
    Task,
    assert_close,
    fit,
    make_trainer,
    oracle,
    speed,
    stage_3,
    world_size,
)
from support.live_ranks import on_live_ranks, once
from support.models import MLP, ConvNet
from torch.utils.data import DataLoader

from speed_strategy import SpeedStrategy

EPOCHS = {"max_steps": -1, "max_epochs": 4, "limit_train_batches": 4, "limit_val_batches": 2}


class Validated(Task):
    def training_step(self, _, index):
        return self.loss(10 * self.current_epoch + index)

    def val_dataloader(self):
        return DataLoader(range(8))

    def validation_step(self, _, index):
        self.seen.append(self.loss(index))
        self.log("loss", self.seen[-1], sync_dist=True)


def weights_and_state(task):
    return task.state_dict(), task.trainer.optimizers[0].state_dict()["state"], task.global_step


CALLBACKS = {
    "accumulation": lambda: callbacks.GradientAccumulationScheduler({0: 3, 1: 1, 2: 2}),
    "EMA": lambda: callbacks.EMAWeightAveraging(decay=0.8),
    "SWA": lambda: callbacks.StochasticWeightAveraging(1e-3, swa_epoch_start=2, annealing_epochs=1, device=None),
    "early stopping": lambda: callbacks.EarlyStopping("loss", min_delta=10, patience=1),
    "pruning": lambda: callbacks.ModelPruning("l1_unstructured", parameter_names=["weight"], amount=0.1),
}


# The callbacks that touch weights have the most to do with stage 3.
QUICK = {
    "accumulation": ["speed_stage_1", "speed_stage_2"],
    "EMA": ["stage 3"],
    "SWA": ["stage 3"],
    "early stopping": ["speed"],
    "pruning": ["speed", "stage 3"],
}


@pytest.mark.parametrize(
    ("name", "setup"),
    [(name, setup) if setup in QUICK[name] else slow(name, setup) for name in CALLBACKS for setup in EVERY_STAGE],
)
def test_callback_gives_ddps_result(name, setup):
    def model():
        torch.manual_seed(0)  # Pruning goes back to the weights that each rank was built with.
        return ConvNet() if name == "SWA" else MLP()  # SWA ends with an epoch that only renews batch statistics.

    def result(setup):
        task = fit(Validated(model), saving.strategy(setup), callbacks=CALLBACKS[name](), **EPOCHS)
        return *weights_and_state(task), task.seen

    on_live_ranks(2, lambda: assert_close(result(setup), once(lambda: result("ddp"), name)))


class Thaws(callbacks.BaseFinetuning):
    def freeze_before_training(self, task):
        self.freeze([task.model.first, task.model.blocks])

    def finetune_function(self, task, epoch, optimizer):
        if epoch in (1, 2):
            self.unfreeze_and_add_param_group([task.model.blocks, task.model.first][epoch - 1], optimizer)


class Finetuned(Validated):
    def configure_optimizers(self):
        self.stands_for = range(2) if world_size() == 1 else ()
        return torch.optim.AdamW([param for param in self.parameters() if param.requires_grad], 1e-2, eps=1e-4)


@pytest.mark.parametrize("setup", slow_except(EVERY_STAGE, "speed", "stage 3"))
def test_finetuning_gives_the_result_of_one_device_and_resumes(setup, tmp_path):
    """DDP doesn't average the gradients of what is unfrozen later."""

    def run(strategy, ckpt_path=None):
        keeper = callbacks.ModelCheckpoint(
            tmp_path / str(world_size()), "{epoch}", save_top_k=-1, enable_version_counter=False
        )
        options = EPOCHS | {"callbacks": [Thaws(), keeper], "enable_checkpointing": True}
        return weights_and_state(fit(Finetuned(), strategy, ckpt_path, **options))

    def resumed(strategy):
        return run(strategy, tmp_path / "first.ckpt")

    unbroken = on_live_ranks(1, lambda: run("auto"))
    shutil.copy(tmp_path / "1" / "epoch=1.ckpt", tmp_path / "first.ckpt")
    expected = unbroken + on_live_ranks(1, lambda: resumed("auto"))
    for results in on_live_ranks(2, lambda: [run(saving.strategy(setup)), resumed(saving.strategy(setup))]):
        assert_close(results, expected)


def test_learning_rate_monitor_and_finder_at_stage_3(tmp_path):
    class Tuned(Task):
        lr = 1e-3

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), self.lr, eps=1e-4)

    def run(strategy):
        from lightning.pytorch.loggers import CSVLogger

        monitor = callbacks.LearningRateMonitor("step", log_momentum=True, log_weight_decay=True)
        options = {"callbacks": monitor, "logger": CSVLogger(tmp_path), "log_every_n_steps": 1}
        task, trainer = Tuned(), make_trainer(strategy, max_steps=4, default_root_dir=tmp_path, **options)
        found = Tuner(trainer).lr_find(task, min_lr=1e-5, max_lr=0.03, num_training=14)
        trainer.fit(task)
        return found.results, task.lr, monitor.lrs, task.state_dict()

    on_live_ranks(2, lambda: assert_close(run(stage_3()), run(oracle())))


@each_once(where=["forward", "backward"], precision=["32-true", "bf16-mixed"])
def test_scale_batch_size_on_one_device(where, precision, tmp_path):
    class Scaled(Task):
        batch_size = 2

        def train_dataloader(self):
            return DataLoader(range(3000), self.batch_size)

        def run_out(self, *_):
            if self.batch_size > 8:
                raise RuntimeError("CUDA out of memory.")

        def training_step(self, *args):
            if where == "forward":
                self.run_out()
            return self.loss(self.global_step)

    def run(strategy):
        task, trainer = Scaled(), make_trainer(strategy, max_steps=4, default_root_dir=tmp_path, precision=precision)
        task.model.first.register_forward_hook(lambda _, __, output: output.register_hook(task.run_out) and None)
        size = Tuner(trainer).scale_batch_size(task, max_trials=5)
        trainer.fit(task)
        return size, weights_and_state(task)

    assert_close(*on_live_ranks(1, lambda: (run(speed()), run("auto")))[0], 1e-5 if precision == "32-true" else 1e-3)


class Configured(Task):
    def __init__(self):
        super().__init__()


@pytest.mark.parametrize(
    "arguments",
    [
        ["--trainer.strategy=speed_stage_3"],
        ["--trainer.strategy=speed_strategy.SpeedStrategy", "--trainer.strategy.stage=3"],
        ["--trainer.strategy=SpeedStrategy", "--trainer.strategy.stage=3", "--trainer.strategy.units=[Linear]"],
        ["--config=config.yaml"],
    ],
    ids=["name", "class", "short class", "file"],
)
def test_lightning_cli_sets_options_and_saves_them(arguments, tmp_path, monkeypatch):
    from lightning.pytorch.cli import LightningCLI

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["train.py"])
    options = {"stage": 3, "activation_checkpointing": ["Linear"], "nvme_path": None, "timeout": "0:01:00"}
    strategy = {"class_path": "speed_strategy.SpeedStrategy", "init_args": options}
    (tmp_path / "config.yaml").write_text(yaml.safe_dump({"trainer": {"strategy": strategy}}))
    common = ["--trainer.max_steps=2", "--trainer.accelerator=cpu", "--trainer.enable_progress_bar=false"]
    first = LightningCLI(Configured, args=["fit", *common, *arguments]).trainer
    again = LightningCLI(Configured, args=["fit", f"--config={first.log_dir}/config.yaml"]).trainer
    assert isinstance(first.strategy, SpeedStrategy)
    assert (first.strategy.config.stage, first.global_step) == (3, 2)
    assert again.strategy.config == first.strategy.config

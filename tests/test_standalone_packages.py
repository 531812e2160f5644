"""`pytorch_lightning` and `lightning_fabric` take none of the classes of `lightning`."""

import importlib
import os
import pickle
import pkgutil
import subprocess
import sys

import pytest
import torch
from support.fitting import adamw, assert_close, oracle, world_size
from support.models import MLP
from support.ranks import on_ranks, rank
from support.weaving import set_up, state_of, train
from torch.utils.data import DataLoader

import speed_strategy


def test_trainer_matches_ddp_and_resumes(tmp_path):
    def check():
        import pytorch_lightning as pl

        from speed_strategy.pytorch_lightning import SpeedStrategy
        from speed_strategy.zero.params.split_parameter import SplitParameter

        class Task(pl.LightningModule):
            def __init__(self):
                super().__init__()
                torch.manual_seed(rank())
                self.model = MLP()

            def configure_optimizers(self):
                return adamw(self)

            def training_step(self, *_):
                self.split = isinstance(self.model.first.weight, SplitParameter)
                return self.model(*self.model.batch(torch.Generator().manual_seed(9 * self.global_step + rank())))

        def fit(strategy, steps, ckpt_path=None, **options):
            trainer = pl.Trainer(
                strategy=strategy, accelerator="cpu", devices=world_size(), max_steps=steps, gradient_clip_val=0.3,
                barebones=True, **options,
            )  # fmt: skip
            trainer.fit(task := Task(), DataLoader(range(50)), ckpt_path=ckpt_path)
            return task

        fit(SpeedStrategy(stage=3, min_sharded_size=40), 2).trainer.save_checkpoint(tmp_path / "saved.ckpt")
        assert_close(fit("speed", 4, tmp_path / "saved.ckpt").state_dict(), fit(oracle(), 4).state_dict())
        task = fit("speed_stage_1", 1, precision="bf16-mixed")
        assert task.split and type(task.trainer.precision_plugin).__module__.startswith("speed_strategy.pytorch_")

        import lightning_fabric

        def script(strategy):
            fabric = lightning_fabric.Fabric(strategy=strategy, accelerator="cpu", devices=2)
            fabric.launch()
            torch.manual_seed(rank())
            model, optimizer = set_up(fabric)
            return train(fabric, model, optimizer), state_of(model)

        assert_close(script("speed"), script(oracle()))

    on_ranks(2, check)


def test_trainer_evens_out_ranks_and_scales_the_batch_size():
    def make(strategy, lengths):
        import pytorch_lightning as pl

        class Task(pl.LightningModule):
            batch_size = 2

            def __init__(self):
                super().__init__()
                self.weight = torch.nn.Parameter(torch.zeros(()))

            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), 1.0)

            def train_dataloader(self):
                return DataLoader(range(lengths[rank()] * 2), self.batch_size)

            def training_step(self, _, index):
                return None if (rank(), index) == (1, 1) else -self.weight

        options = {"accelerator": "cpu", "max_epochs": 1, "use_distributed_sampler": False, "barebones": True}
        return pl.Trainer(strategy=strategy, devices=world_size(), **options), Task()

    def uneven():
        trainer, task = make("speed", [2, 5])
        trainer.fit(task)
        return trainer.global_step, task.weight.item()

    def scaled():
        from pytorch_lightning.tuner import Tuner

        pairs = (make(strategy, [32]) for strategy in ("speed", "auto"))
        return [Tuner(trainer).scale_batch_size(task, steps_per_trial=1, max_trials=2) for trainer, task in pairs]

    assert on_ranks(2, uneven) == [(5, 3.0)] * 2
    ((ours, theirs),) = on_ranks(1, scaled)
    assert ours == theirs > 2


@pytest.mark.parametrize(("adapter", "package"), [("lightning", "pytorch_lightning"), ("fabric", "lightning_fabric")])
def test_every_module_is_loaded_again_and_uses_nothing_of_the_other_package(adapter, package):
    original = getattr(speed_strategy, adapter)
    for name in ("", *(f".{module.name}" for module in pkgutil.iter_modules(original.__path__))):
        for value in vars(importlib.import_module(f"speed_strategy.{package}{name}")).values():
            origin = value.__name__ if isinstance(value, type(sys)) else getattr(value, "__module__", None) or ""
            assert not f"{origin}.".startswith(("lightning.", "speed_strategy.lightning.", "speed_strategy.fabric."))
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module(f"speed_strategy.{package}.missing")


def test_a_new_process_imports_on_demand_and_unpickles():
    from speed_strategy.pytorch_lightning import SpeedStrategy, TokenDropping

    script = """
import pickle, sys, speed_strategy
assert "pytorch_lightning" not in sys.modules and "lightning_fabric" not in sys.modules
strategy, callback = pickle.load(sys.stdin.buffer)
import pytorch_lightning as pl
assert type(pl.__loader__).__name__ == "SourceFileLoader" and issubclass(callback, pl.Callback)
assert type(pl.Trainer(strategy="speed", accelerator="cpu", barebones=True).strategy) is type(strategy)
assert strategy.config.stage == 3
"""
    payload = pickle.dumps((SpeedStrategy(stage=3), TokenDropping))
    subprocess.run([sys.executable, "-c", script], input=payload, check=True, env=os.environ, timeout=200)

import copy
import json
import logging
import pickle
from unittest.mock import patch

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.callbacks import GradientAccumulationScheduler
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.demos import BoringModel
from lightning.pytorch.plugins import MixedPrecision
from omegaconf import OmegaConf
from support.deepspeed_configs import ADAM, ALL_AUTO, FRACTIONS, LEGACY_CURRICULUM, STATED
from support.fitting import Task, assert_close, fit, make_trainer, oracle, outcome
from support.ranks import on_ranks
from torch.utils.data import DataLoader

from speed_strategy import SpeedStrategy
from speed_strategy.lightning import SequenceLengthWarmup

RISING = {"callbacks": GradientAccumulationScheduler({1: 3})}


class Bare(Task):
    configure_optimizers = pl.LightningModule.configure_optimizers


class Unscheduled(Task):
    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), **ADAM)


class ByHand(Unscheduled):
    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, FRACTIONS.__getitem__)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


def a_config_trains_as_ddp_does_with_the_same_settings():
    expected = outcome(fit(ByHand(), oracle(), max_steps=6, accumulate_grad_batches=2, gradient_clip_val=0.05))
    for kind, config in ((Bare, STATED), (Unscheduled, OmegaConf.create(STATED))):
        assert_close(outcome(fit(kind(), SpeedStrategy(config=config), max_steps=6)), expected)


def test_a_config_trains_as_ddp_does_with_the_same_settings():
    on_ranks(2, a_config_trains_as_ddp_does_with_the_same_settings)


def test_auto_takes_everything_from_the_trainer_and_the_module(caplog):
    options = {"max_steps": 4, "accumulate_grad_batches": 2, "gradient_clip_val": 0.1}
    expected, before = outcome(fit(Task(), oracle(), **options)), copy.deepcopy(ALL_AUTO)
    trainer = make_trainer(pickle.loads(pickle.dumps(SpeedStrategy(config=ALL_AUTO, hysteresis=2))), **options)
    with caplog.at_level(logging.INFO, logger="lightning.pytorch"):
        trainer.fit(task := Task())
    assert_close(outcome(task), expected)
    assert (trainer.strategy.config.stage, trainer.strategy.config.offload_parameters) == (3, True)
    assert "ignored, since they only tune DeepSpeed: steps_per_print, zero_optimization.overlap_comm" in caplog.text
    assert before == ALL_AUTO


def test_a_resumed_fit_goes_on_with_the_schedule(tmp_path):
    scheduler = {"type": "OneCycle", "params": {"cycle_min_lr": 1e-3, "cycle_max_lr": 1e-2, "cycle_first_step_size": 4}}
    config = STATED | {"scheduler": scheduler}
    whole = fit(Bare(), SpeedStrategy(config=config), max_steps=6)
    fit(Bare(), SpeedStrategy(config=config), max_steps=3).trainer.save_checkpoint(tmp_path / "3.ckpt")
    checkpoint = torch.load(tmp_path / "3.ckpt")
    assert checkpoint["lr_schedulers"] == [{"last_batch_iteration": 2}]
    del checkpoint["optimizer_states"][0]["param_groups"][0]["initial_lr"]
    torch.save(checkpoint | {"lr_schedulers": []}, tmp_path / "imported.ckpt")
    for name in ("3.ckpt", "imported.ckpt"):
        resumed = fit(Bare(), SpeedStrategy(config=config), tmp_path / name, max_steps=6)
        assert_close(resumed.state_dict(), whole.state_dict())
        assert "configure_optimizers" not in vars(resumed)


def test_lightnings_command_line_takes_a_config(tmp_path):
    (tmp_path / "ds.json").write_text(json.dumps(ALL_AUTO))
    trainer = {
        "strategy": {"class_path": "speed_strategy.SpeedStrategy", "init_args": {"config": str(tmp_path / "ds.json")}}
    }
    trainer["strategy"]["dict_kwargs"] = {"reduce_bucket_size": 7}
    with patch("sys.argv", ["train"]):
        cli = LightningCLI(
            BoringModel, args={"trainer": trainer | {"accelerator": "cpu"}}, run=False, seed_everything_default=False
        )
    assert (cli.trainer.strategy.config.stage, cli.trainer.strategy.config.bucket_size) == (3, 7)


def test_the_config_sets_the_precision_and_the_loss_scale():
    assert make_trainer(SpeedStrategy(config={"bf16": {"enabled": True}})).precision == "bf16-mixed"
    assert make_trainer(SpeedStrategy(config=ALL_AUTO), precision="bf16-true").precision == "bf16-true"
    strategy = SpeedStrategy(config={"fp16": {"enabled": True, "loss_scale_window": 2}}, initial_scale_power=4)
    trainer = fit(Task(), strategy, max_steps=5).trainer
    assert (trainer.precision, trainer.precision_plugin.scaler.get_scale()) == ("16-mixed", 64)


def test_a_config_under_a_registered_name_is_checked_against_the_trainers_precision():
    with patch.dict(pl.strategies.StrategyRegistry):
        pl.strategies.StrategyRegistry.register("mine", SpeedStrategy, config={"bf16": {"enabled": True}})
        with pytest.raises(ValueError, match=r"bf16.enabled.*precision='32-true'"):
            make_trainer("mine", precision="32-true")
        assert make_trainer("mine").precision == "bf16-mixed"


@pytest.mark.parametrize(
    ("config", "arguments", "message"),
    [
        ({"bf16": {"enabled": True}}, {"precision": "32-true"}, "bf16.enabled.*True.*precision='32-true'"),
        ({"bf16": {"enabled": True}}, {"precision": "bf16-true"}, "bf16.enabled.*precision='bf16-true'"),
        ({"bf16": {"enabled": False}}, {"precision": "bf16-mixed"}, "bf16.enabled.*False.*precision='bf16-mixed'"),
        ({"bf16": {"enabled": False}}, {"precision": "bf16-true"}, "bf16.enabled.*False.*precision='bf16-true'"),
        ({"fp16": {"enabled": False}}, {"precision": "16-true"}, "fp16.enabled.*False.*precision='16-true'"),
        ({"gradient_accumulation_steps": 1}, RISING, "steps.* 1.*GradientAccumulationScheduler"),
        ({"train_batch_size": 1}, RISING, "train_batch_size.* 1.*GradientAccumulationScheduler"),
        (
            ALL_AUTO,
            {"plugins": MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", 8))},
            "fp16.*has a scaler",
        ),
        ({"gradient_clipping": 1}, {"gradient_clip_val": 0.5}, "gradient_clipping.*1.0.*gradient_clip_val=0.5"),
        ({"gradient_clipping": 0}, {"gradient_clip_val": 0.5}, "gradient_clipping.*0.0.*gradient_clip_val=0.5"),
        ({"gradient_clipping": 1}, {"gradient_clip_algorithm": "value"}, "gradient_clipping.*gradient_clip_algorithm"),
        ({"gradient_accumulation_steps": 2}, {"accumulate_grad_batches": 3}, "steps.* 2.*accumulate_grad_batches=3"),
        ({"train_micro_batch_size_per_gpu": 4}, {}, "per_gpu.* 4.*batch_size=1"),
        ({"train_batch_size": 4}, {"accumulate_grad_batches": 2}, "train_batch_size.* 4.*batch_size=1.*makes 2"),
        ({"optimizer": {"type": "SGD"}}, {}, "optimizer.type.*SGD.*configure_optimizers is AdamW"),
        ({"optimizer": {"type": "AdamW"}}, {}, "optimizer.params.lr.*0.001.*lr=0.003"),
        ({"scheduler": STATED["scheduler"]}, {}, "WarmupDecayLR.*configure_optimizers has a scheduler"),
        (LEGACY_CURRICULUM, {"callbacks": SequenceLengthWarmup(abs)}, "curriculum_learning.*callbacks"),
    ],
)
def test_a_conflict_names_both_sides(config, arguments, message):
    with pytest.raises(ValueError, match=message):
        fit(Task(), SpeedStrategy(config=config), max_steps=1, **arguments)


class OwnClipping(Task):
    def configure_gradient_clipping(self, optimizer, gradient_clip_val=None, gradient_clip_algorithm=None):
        pass


class Unbatched(Task):
    def train_dataloader(self):
        return DataLoader(range(9), batch_size=None)


@pytest.mark.parametrize(
    ("task", "config", "arguments", "words", "told"),
    [
        (Task, {}, {}, "would clip at 1.0", True),
        (Task, {}, {"gradient_clip_val": 0.5}, "would clip", False),
        (Task, {"gradient_clipping": 0}, {}, "would clip", False),
        (Task, {"gradient_clipping": "auto"}, RISING, "would clip", False),
        (Task, None, {"precision": "bf16-true"}, "DeepSpeed", False),
        (Task, {}, {"precision": "bf16-true"}, "no fp32 masters", True),
        (Task, {"gradient_accumulation_steps": 2}, {"accumulate_grad_batches": 1}, "grad_batches=2, from", True),
        (OwnClipping, {"gradient_clipping": 1}, {}, "configure_gradient_clipping, which has to apply it", True),
        (Unbatched, {"train_batch_size": 8}, {}, "goes unchecked", True),
    ],
)
def test_a_run_says_where_it_may_differ_from_deepspeed(caplog, task, config, arguments, words, told):
    trainer = make_trainer(SpeedStrategy(config=config), max_steps=1, **arguments)
    caplog.set_level(logging.WARNING, logger="speed_strategy")
    caplog.set_level(logging.INFO, logger="lightning.pytorch")
    trainer.fit(task())
    assert (words in caplog.text) == told


def test_manual_optimization_has_to_step_the_scheduler():
    class Forgetful(Unscheduled):
        automatic_optimization = False

        def training_step(self, batch, index):
            self.optimizers().zero_grad()
            self.manual_backward(self.loss(index))
            self.optimizers().step()

    class Stepping(Forgetful):
        def on_train_batch_end(self, *_):
            self.seen.append(self.optimizers().param_groups[0]["lr"])
            self.lr_schedulers().step()

    config = {"scheduler": STATED["scheduler"]}
    assert fit(Stepping(), SpeedStrategy(config=config), max_steps=6).seen == [0.01 * each for each in FRACTIONS[:6]]
    with pytest.raises(RuntimeError, match=r"self\.lr_schedulers\(\)\.step"):
        fit(Forgetful(), SpeedStrategy(config=config), max_steps=6)


def test_an_auto_that_nothing_gives_a_value_is_an_error():
    with pytest.raises(ValueError, match=r'optimizer\.params\.lr.*"auto".*makes no optimizer'):
        fit(Bare(), SpeedStrategy(config=ALL_AUTO))


def test_a_curriculum_cuts_the_batches_and_a_second_fit_goes_on_with_it():
    class Lengths(Unscheduled):
        def train_dataloader(self):
            return DataLoader(torch.zeros(9, 20, dtype=torch.long))

        def training_step(self, batch, index):
            self.seen.append(batch.shape[1])
            return super().training_step(batch, index)

    task = fit(Lengths(), SpeedStrategy(config=LEGACY_CURRICULUM), max_steps=2)
    task.trainer.fit_loop.epoch_loop.max_steps = 4
    task.trainer.fit(task)
    assert task.seen == [8, 12, 16, 16]

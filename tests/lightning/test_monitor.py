import csv

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from support.clocks import StoppedClock, phases
from support.fitting import fit, speed
from support.ranks import on_ranks, rank
from torch import nn
from torch.utils.data import DataLoader

from speed_strategy.lightning import Monitor
from speed_strategy.monitor.meter import Meter
from speed_strategy.monitor.timeline import Phase
from speed_strategy.zero import profiling


class Costly(pl.LightningModule):
    """A micro-batch has 2 rows of 6 positions, of which 4 + rank are tokens."""

    def __init__(self, clock):
        super().__init__()
        self.clock = clock
        self.net = nn.Sequential(nn.Embedding(8, 4), nn.Linear(4, 8))

    def train_dataloader(self):
        def collate(_):
            mask = (torch.arange(6) < 4 + rank()).expand(2, 6)
            return self.clock.spend(1, {"input_ids": torch.ones(2, 6, dtype=torch.long), "attention_mask": mask})

        return DataLoader(range(24), 2, collate_fn=collate)

    val_dataloader = train_dataloader

    def training_step(self, batch):
        return self.clock.costly(self.net(batch["input_ids"]).sum(), forward=10, backward=100)

    def validation_step(self, batch):
        with profiling.waiting():
            self.clock.spend(1e6)

    def configure_optimizers(self):
        return self.clock.optimizer(self, 1000)


@pytest.mark.parametrize("strategy", ["auto", "speed"])
def test_each_phase_gets_its_own_time_and_validation_none(strategy, monkeypatch, tmp_path):
    monitor, logger = Monitor(every_n_steps=4, peak_flops=1000), CSVLogger(tmp_path)
    options = {"max_steps": 10, "accumulate_grad_batches": 2, "val_check_interval": 4, "limit_val_batches": 1}
    fit(Costly(StoppedClock(monkeypatch)), strategy, callbacks=[monitor], logger=logger, **options)
    assert phases(monitor.latest) == {"data": 2, "forward": 20, "backward": 200, "communication": 0, "optimizer": 1000}
    with open(logger.experiment.metrics_file_path) as file:
        rows = list(csv.DictReader(file))
    assert [row["step"] for row in rows] == ["3", "7", "9"]
    for row in rows:
        assert float(row["speed/tokens_per_second"]) == pytest.approx(16 / 1.222)
        assert float(row["speed/mfu"]) == pytest.approx(16 / 1.222 * 6 * 32 / 1000)
        assert 0.05 < float(row["speed/peak_memory_gib"]) < 64
    assert not profiling._observers


def test_saving_is_no_part_of_a_step(monkeypatch, tmp_path):
    task, monitor = Costly(StoppedClock(monkeypatch)), Monitor(peak_flops=1)
    task.on_save_checkpoint = lambda _: task.clock.spend(1e6)
    task.register_state_dict_post_hook(lambda *_: task.clock.spend(1e6))
    callbacks = [monitor, ModelCheckpoint(tmp_path, every_n_train_steps=2)]
    fit(task, "speed", callbacks=callbacks, max_steps=4, limit_val_batches=0, enable_checkpointing=True)
    assert monitor.latest.metrics()["step_ms"] == pytest.approx(1111, abs=1)


@pytest.mark.parametrize("strategy", ["auto", "speed"])
def test_manual_optimization_with_two_passes(strategy, monkeypatch):
    class Manual(Costly):
        automatic_optimization = False

        def training_step(self, batch):
            for _ in range(2):
                self.manual_backward(super().training_step(batch))
                self.optimizers().step()

    monitor = Monitor(peak_flops=1)
    task = fit(Manual(StoppedClock(monkeypatch)), strategy, callbacks=[monitor], max_steps=6, limit_val_batches=0)
    assert phases(monitor.latest) == {"data": 1, "forward": 20, "backward": 200, "communication": 0, "optimizer": 2000}
    assert not task.trainer.optimizers[0]._optimizer_step_post_hooks


def test_two_ranks_add_their_tokens_and_show_their_waits():
    def run():
        clock, under_ddp, under_speed = StoppedClock(), Monitor(peak_flops=7), Monitor(peak_flops=7)
        options = {"max_steps": 3, "limit_val_batches": 0}
        fit(Costly(clock), "ddp", callbacks=[under_ddp, slow(clock, under_ddp)], **options)
        fit(Costly(clock), speed(), callbacks=[under_speed], **options)
        return under_ddp.latest, under_speed.latest

    def slow(clock, monitor):
        def register(trainer, _):
            trainer.strategy.model.register_comm_hook(None, clock.slow_reduction(monitor, 5000))

        return pl.callbacks.LambdaCallback(on_train_start=register)

    for under_ddp, under_speed in on_ranks(2, run):
        expected = {"data": 1, "forward": 10, "backward": 100, "communication": 5000, "optimizer": 1000}
        assert phases(under_ddp) == expected
        assert phases(under_speed) == expected | {"communication": 0}
        for reading in (under_ddp, under_speed):
            assert (reading.steps, reading.tokens, reading.peak_flops) == (3, 3 * (8 + 10), 14)


def test_the_engine_s_waits_are_communication():
    def run():
        task, monitor = Costly(StoppedClock()), Monitor(peak_flops=1)
        enter, left = Meter.enter, []

        def watching(meter, phase):
            came_from = meter._phase
            enter(meter, phase)
            if phase is Phase.COMMUNICATION:
                left.append(came_from)
                task.clock.spend(7)

        Meter.enter = watching
        fit(task, speed(), callbacks=[monitor], max_steps=1, limit_val_batches=0)
        return phases(monitor.latest), set(left)

    for spent, interrupted in on_ranks(2, run):
        assert spent["communication"] >= 7
        assert (spent["forward"], spent["backward"], spent["optimizer"]) == (10, 100, 1000)
        assert Phase.BACKWARD in interrupted


def test_a_failed_fit_leaves_nothing_watching(monkeypatch):
    task, monitor = Costly(StoppedClock(monkeypatch)), Monitor()
    task.on_train_batch_end = lambda *_: 1 / 0
    with pytest.raises(ZeroDivisionError):
        fit(task, "speed", callbacks=[monitor], limit_val_batches=0)
    assert not profiling._observers

"""Modules and data for recipes to name by import path."""

import pickle
import random

import lightning.pytorch as pl
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset

from speed_strategy.lightning import Monitor


class Noisy(Dataset):
    def __len__(self):
        return 20

    def __getitem__(self, index):
        return torch.tensor([index / 20, random.random()]) + torch.randn(2) / 10, index % 3


class Stream(IterableDataset):
    def __iter__(self):
        return (Noisy()[index] for index in random.sample(range(20), 20))


class Data(pl.LightningDataModule):
    """Five batches an epoch on one rank."""

    def __init__(self, stream=False, workers=0, batch_size=4):
        super().__init__()
        self.stream, self.workers, self.batch_size = stream, workers, batch_size

    def setup(self, stage):
        self.dataset = Stream() if self.stream else Noisy()

    def train_dataloader(self):
        return DataLoader(self.dataset, self.batch_size, shuffle=not self.stream, num_workers=self.workers)

    def val_dataloader(self):
        return DataLoader([(torch.full([2], index / 4), index % 3) for index in range(4)], 2)


def network():
    return nn.Sequential(nn.Linear(2, 16), nn.Dropout(0.3), nn.Linear(16, 3))


class Scheduled(pl.LightningModule):
    """Its learning rate goes by epochs, and it counts their ends."""

    def __init__(self, net=None):
        super().__init__()
        self.save_hyperparameters(logger=False)
        self.net = net or network()
        self.register_buffer("epochs_ended", torch.zeros(()))

    def loss(self, batch):
        return nn.functional.cross_entropy(self.net(batch[0]), batch[1])

    def training_step(self, batch):
        self.log("=epoch", self.current_epoch, batch_size=1)
        return self.loss(batch)

    def on_train_epoch_end(self):
        self.epochs_ended += 1

    def validation_step(self, batch):
        self.log("val/loss", self.loss(batch), batch_size=2, sync_dist=True)

    def configure_optimizers(self):
        assert self.trainer.estimated_stepping_batches
        optimizer = torch.optim.Adam(self.parameters(), 0.05, eps=1e-4)
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)]


class Manual(Scheduled):
    automatic_optimization = False

    def training_step(self, batch):
        for optimizer in self.optimizers():
            self.zero_grad()
            self.manual_backward(self.loss(batch))
            optimizer.step()

    def configure_optimizers(self):
        return [torch.optim.SGD(self.net[index].parameters(), 0.1, momentum=0.9) for index in (0, 2)]


class Pickling(Scheduled):
    """It does to the trainer what a spawned worker's start would."""

    def on_train_batch_end(self, *_):
        assert pickle.loads(pickle.dumps(self.trainer)).global_step == self.global_step


class PicklingWithoutOptimizer(Pickling):
    configure_optimizers = pl.LightningModule.configure_optimizers


class Stopping(Scheduled):
    def on_train_batch_end(self, *_):
        self.trainer.should_stop = self.global_step == 3


class Summing(Scheduled):
    """It logs for whole epochs, in each of the ways that Lightning has."""

    def training_step(self, batch, index):
        place = float(10 * self.current_epoch + index + self.global_rank)
        self.log("place", place, on_step=True, on_epoch=True, batch_size=1, sync_dist=True)
        self.log("loss", 1.0, on_step=False, on_epoch=True, reduce_fx="sum", sync_dist=True)
        return self.loss(batch)

    def on_train_epoch_end(self):
        self.log("ended", self.current_epoch + 1.0, sync_dist=True)


class Usual(Scheduled):
    """It has what modules that were written for a script often have."""

    def configure_callbacks(self):
        self.monitor = Monitor(every_n_steps=2)
        return [pl.callbacks.LearningRateMonitor(), pl.callbacks.ModelCheckpoint(monitor="val/loss"), self.monitor]

    def on_train_end(self):
        self.logger.experiment.add_scalar("steps", self.monitor.latest.step)

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), 0.1)
        never_better = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=0.99)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": never_better, "monitor": "val/loss"}}


class OnlyTraining(Data):
    val_dataloader = pl.LightningDataModule.val_dataloader


class Empty(Data):
    def train_dataloader(self):
        return DataLoader(self.dataset, 21, drop_last=True)


def composer_model():
    from composer.models import ComposerClassifier

    return ComposerClassifier(network(), num_classes=3)


RECIPE = """\
module: {class_path: support.own_modules.Scheduled}
datamodule: {class_path: support.own_modules.Data}
trainer: {max_steps: 13, validate_every_n_steps: 7, checkpoint_every_n_steps: 1, accelerator: cpu, devices: 1,
  precision: 32-true}
"""

"""The module and data of own-module.yaml: tell which of three rings a point in the plane lies on."""

import math
from typing import Any

import lightning.pytorch as pl
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

RINGS = 3


def network(width: int) -> nn.Module:
    return nn.Sequential(nn.Linear(2, width), nn.GELU(), nn.Dropout(0.1), nn.Linear(width, RINGS))


class Classifier(pl.LightningModule):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.network = network(width)

    def training_step(self, batch: list[Tensor]) -> Tensor:
        points, rings = batch
        return F.cross_entropy(self.network(points), rings)

    def validation_step(self, batch: list[Tensor]) -> None:
        points, rings = batch
        logits = self.network(points)
        accuracy = (logits.argmax(-1) == rings).float().mean()
        self.log_dict({"val_loss": F.cross_entropy(logits, rings), "val_accuracy": accuracy}, sync_dist=True)


def composer_classifier(width: int) -> Any:
    from composer.models import ComposerClassifier

    return ComposerClassifier(network(width), num_classes=RINGS)


class Rings(pl.LightningDataModule):
    def __init__(self, batch_size: int, samples: int = 2048) -> None:
        super().__init__()
        self.batch_size, self.samples = batch_size, samples

    def train_dataloader(self) -> DataLoader:
        return DataLoader(self._points(seed=0, count=self.samples), self.batch_size, shuffle=True)

    def val_dataloader(self) -> DataLoader:
        return DataLoader(self._points(seed=1, count=256), self.batch_size)

    def _points(self, seed: int, count: int) -> TensorDataset:
        generator = torch.Generator().manual_seed(seed)
        rings = torch.randint(RINGS, (count,), generator=generator)
        angles = 2 * math.pi * torch.rand(count, generator=generator)
        radii = rings + 1 + 0.15 * torch.randn(count, generator=generator)
        return TensorDataset(radii[:, None] * torch.stack([angles.cos(), angles.sin()], dim=1), rings)

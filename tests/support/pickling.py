"""Pickles what a DataLoader's spawned worker is sent. That imports these classes, so they aren't in a test's file."""

import io
import pickle

import lightning.pytorch as pl
import torch
from torch.utils.data import DataLoader

from support import curricula
from support.fitting import Task


class _Sharing(pickle.Pickler):
    """Moves each storage into shared memory, as multiprocessing's pickler does, but opens nothing for a receiver."""

    def reducer_override(self, value):
        if isinstance(value, torch.TypedStorage | torch.UntypedStorage) and value.nbytes():
            value.share_memory_()
        return NotImplemented


def copy_of(value):
    _Sharing(file := io.BytesIO()).dump(value)
    return pickle.loads(file.getvalue())


class Copying(pl.Callback):
    """Copies the trainer at each of several points of a fit, and keeps the weights of the copies."""

    def __init__(self):
        self.seen = []

    def __getstate__(self):
        return {}

    def look(self, trainer, *_, **__):
        self.seen.append(copy_of(trainer).lightning_module.state_dict())

    on_train_start = on_before_backward = on_before_optimizer_step = on_train_batch_end = on_validation_start = look


class Spawning(pl.LightningDataModule):
    """Its `collate_fn` takes the trainer along, and gives the weights that the worker has."""

    def __init__(self, **workers):
        super().__init__()
        self.workers = workers

    def collate(self, _):
        return torch.cat([param.detach().flatten() for param in self.trainer.lightning_module.parameters()])

    def train_dataloader(self):
        return DataLoader(range(64))

    def val_dataloader(self):
        return DataLoader(range(1), collate_fn=self.collate, **self.workers)


class Validated(Task):
    def validation_step(self, batch, _):
        self.seen.append(batch.clone())


class Guessing(Task):
    def __init__(self):
        super().__init__(curricula.Guesser)

    def training_step(self, batch, _):
        return self.model(batch)

    def train_dataloader(self):
        return DataLoader(curricula.DOCUMENTS, 4, collate_fn=curricula.as_dict)


class Frozen(Task):
    def __init__(self):
        super().__init__()
        self.model.first.requires_grad_(False)

    def configure_optimizers(self):
        """Workers start here, if it asks for `estimated_stepping_batches`."""
        self.seen = copy_of(self.trainer).lightning_module.state_dict()
        return super().configure_optimizers()

"""Trains a tiny causal model with `sequence_parallel`, and in plain torch on one device."""

import os
from contextlib import contextmanager
from functools import partial
from unittest.mock import patch

import lightning.pytorch as pl
import torch
from torch.utils.data import DataLoader

from speed_strategy.cli.main import main
from speed_strategy.zero.comm.sequence_group import SequenceGroup
from support.families import VOCABULARY, build
from support.fitting import assert_close, fit, speed, world_size
from support.ranks import on_ranks
from support.runs import curve, tensors

# No group's size divides it.
LENGTH, ROWS, STEPS = 37, 2, 4
STAGES = {1: {"stage": 1}, 2: {}, 3: {"stage": 3, "min_sharded_size": 40}}


def tiny(family="llama", **options):
    torch.manual_seed(0)
    return build(family, **options).train()


def examples(count):
    """Each is padded, but all have as many labels, so that a mean over ranks is that over their rows."""
    tokens = torch.randint(3, VOCABULARY, (count, LENGTH), generator=torch.Generator().manual_seed(1))
    masks = (torch.arange(LENGTH) < LENGTH - torch.arange(count)[:, None] % 4).long()
    labels = tokens.masked_fill(torch.arange(LENGTH) >= LENGTH - 3, -100)
    return [{"input_ids": i, "attention_mask": m, "labels": t} for i, m, t in zip(tokens, masks, labels, strict=True)]


def own_loss(model, batch):
    return model(**batch).loss


def optimizer_of(model):
    return torch.optim.AdamW([param for param in model.parameters() if param.requires_grad], lr=3e-3, eps=1e-4)


def on_one_device(make_model=tiny, loss=own_loss, groups=1, steps=STEPS, device="cpu"):
    """The weights."""
    optimizer = optimizer_of(model := make_model().to(device))
    for batch in DataLoader(examples(steps * ROWS * groups), ROWS * groups):
        optimizer.zero_grad()
        loss(model, {name: value.to(device) for name, value in batch.items()}).backward()
        optimizer.step()
    return model.cpu().state_dict()


class Causal(pl.LightningModule):
    def __init__(self, make_model=tiny, loss=own_loss):
        super().__init__()
        self.model, self.loss = make_model(), loss

    def configure_optimizers(self):
        return optimizer_of(self.model)

    def train_dataloader(self):
        return DataLoader(examples(64), ROWS)

    def training_step(self, batch):
        return self.loss(self.model, batch)


def fit_in_order(task, strategy, **options):
    """Lightning's sampler would shuffle."""
    shuffling = torch.utils.data.DistributedSampler.__iter__

    def in_order(sampler):
        sampler.shuffle = False
        return shuffling(sampler)

    with patch.object(torch.utils.data.DistributedSampler, "__iter__", in_order):
        return fit(task, strategy, **{"max_steps": STEPS} | options)


@contextmanager
def counting_exchanges():
    """Yields a list that gets an entry for each."""
    sizes, stock = [], SequenceGroup.all_to_all
    with patch.object(SequenceGroup, "all_to_all", lambda *args: sizes.append(args[1].numel()) or stock(*args)):
        yield sizes


def assert_matches_one_device(size, make_model=tiny, loss=own_loss, task=Causal, trainer=(), **options):
    with counting_exchanges() as exchanges:
        trained = fit_in_order(task(make_model, loss), speed(sequence_parallel=size, **options), **dict(trainer))
    assert len(exchanges) >= STEPS * 10
    device, steps = "cuda" if "accelerator" in trainer else "cpu", dict(trainer).get("max_steps", STEPS)
    assert_close(trained.model.state_dict(), on_one_device(make_model, loss, world_size() // size, steps, device))
    return trained


def family(name, **options):
    return partial(tiny, name, **options)


def assert_recipe_matches_one_device(folder, ranks, overrides):
    """Pairs of ranks split each sequence. The oracle has as many ranks as there are pairs."""
    command = ["run", "tiny.yaml", "sample.max_new_tokens=0", *overrides]

    def train(*more):
        os.chdir(folder)
        with counting_exchanges() as exchanges:
            assert main([*command, f"trainer.devices={world_size()}", *more]) == 0
        return len(exchanges)

    on_ranks(ranks // 2, lambda: train("name=whole"))
    assert all(on_ranks(ranks, lambda: train("name=split", "speed.sequence_parallel=2")))
    assert_close(curve("split-001"), curve("whole-001"))
    assert_close(tensors("split-001"), tensors("whole-001"))

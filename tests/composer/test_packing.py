"""`Packing` under Composer, which cuts the rows into micro-batches itself."""

import copy

import composer
import pytest
import torch
from composer.core import DataSpec
from composer.utils import dist
from support.composing import Watch, fit, speed
from support.fitting import assert_close
from support.live_ranks import on_live_ranks
from support.packing import LENGTHS, ROW, SAMPLES, OwnModel, bare, llama, logits, trained_padded
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader

from speed_strategy.composer import Packing


def summed(scores, ids):
    return torch.nn.functional.cross_entropy(scores[:, :-1].mT, ids[:, 1:], ignore_index=0, reduction="sum") / 100


class Task(composer.ComposerModel):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, batch):
        return logits(self.model, batch)

    def loss(self, outputs, batch):
        # Composer weights a micro-batch by its share of the four rows.
        return summed(outputs, batch) * 4 / self.rows_in_micro_batch


def assert_matches_padded(model, algorithms, rows):
    plain, task, packing = copy.deepcopy(model), Task(model), Packing(LENGTHS, row_length=ROW)
    task.rows_in_micro_batch, watch = rows, Watch("batch_start", lambda _: packing.feed.ids.tolist())
    loader = DataLoader(SAMPLES, 4, sampler=dist.get_sampler(SAMPLES), collate_fn=bare)
    trainer = fit(
        task,
        [packing, *algorithms],
        optimizer=lambda task: torch.optim.SGD(task.parameters(), lr=0.5),
        train_dataloader=DataSpec(loader, get_num_tokens_in_batch=lambda ids: int((ids > 0).sum())),
        device_train_microbatch_size=rows,
        schedulers=[],
        max_duration="2ba",
        callbacks=watch,
    )
    ids = dist.all_gather_object(watch.seen)
    trained_padded(plain, lambda model, batch: summed(logits(model, batch), batch), bare, ids)
    assert_close(model.state_dict(), plain.state_dict())
    samples, now = [SAMPLES[number] for own in ids for step in own for number in step], trainer.state.timestamp
    assert (now.sample, now.token, packing.tokens) == (len(samples), *[sum(map(len, samples))] * 2)
    assert torch.nn.functional.cross_entropy is cross_entropy


@pytest.mark.parametrize(("make", "rows"), [(llama, 4), (OwnModel, 2)])
def test_micro_batches_match_padded_batches_and_count_real_tokens(make, rows):
    assert_matches_padded(make(), [], rows)


@pytest.mark.parametrize("config", ["stage 3", pytest.param(None, marks=pytest.mark.slow)])
def test_two_ranks_match_padded_batches(config):
    on_live_ranks(2, lambda: assert_matches_padded(llama(), [speed(config)] if config else [], 2))

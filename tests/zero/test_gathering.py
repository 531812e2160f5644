"""When stage 3 gathers weights, and how many it holds."""

import weakref

import pytest
import torch
from support.fitting import Task, fit, speed
from support.live_ranks import on_live_ranks
from torch import nn

LAYERS = 6


class Stack(nn.Sequential):
    def __init__(self):
        super().__init__(*(nn.Linear(16, 16) for _ in range(LAYERS)))

    def batch(self, generator):
        return (torch.randn(2, 16, generator=generator).requires_grad_(),)

    def forward(self, hidden):
        return super().forward(hidden).square().mean()


class Transposing(Stack):
    def forward(self, hidden):
        for layer in self:
            hidden = hidden @ layer.weight.T
        return hidden.square().mean()


class Logged(Task):
    """`seen` has each fetch's unit, and ("use", unit) where one is first needed."""

    def on_train_start(self):
        partition = self.trainer.strategy.runtime.engine.partition
        fetcher, unit_of = partition.gatherer.fetcher, {w.key: w.unit for w in partition.sharded_weights}
        start, finish, units = fetcher.start, fetcher.finish, {}
        self.buffers, self.most = [], 0

        def logged_start(key):
            self.seen.append(unit_of[key])
            units[id(fetch := start(key))] = unit_of[key]
            return fetch

        def logged_finish(fetch):
            self.seen.append(("use", units[id(fetch)]))
            self.buffers.append(weakref.ref((buffer := finish(fetch)).tensor.untyped_storage()))
            self.most = max(self.most, sum(reference() is not None for reference in self.buffers))
            return buffer

        fetcher.start, fetcher.finish = logged_start, logged_finish

    def on_train_batch_start(self, batch, index):
        self.seen.clear()


def logged(model=Stack, precision="32-true", optimizer=torch.optim.AdamW, **options):
    def run():
        task = Logged(model, lambda model: optimizer(model.parameters()))
        fit(task, speed(stage=3, min_sharded_size=20, bucket_size=256, **options), max_steps=3, precision=precision)
        return task.seen, task.most

    return on_live_ranks(2, run)[0]


@pytest.mark.parametrize(
    "case",
    [
        {},
        {"precision": "bf16-mixed"},
        {"precision": "bf16-mixed", "optimizer": torch.optim.RMSprop},
        {"model": Transposing},
    ],
    ids=["fp32", "split", "cast at use", "views"],
)
def test_next_unit_is_prefetched_in_both_passes_and_two_are_held(case):
    events, most = logged(**case)
    assert [event for event in events if type(event) is int] == [0, 1, 2, 3, 4, 5, 3, 2, 1, 0]
    assert events[:5] == [0, 1, ("use", 0), 2, ("use", 1)]
    assert events[-5:] == [1, ("use", 2), 0, ("use", 1), ("use", 0)]
    assert most <= 2


def test_kept_weights_are_gathered_once():
    events, most = logged(keep_gathered=True)
    assert ([event for event in events if type(event) is int], most) == ([0, 1, 2, 3, 4, 5], LAYERS)


def test_named_unit_is_gathered_as_one():
    events, _ = logged(units=[Stack])
    assert events == [0, ("use", 0)]

"""When gradients are sent, and in what form."""

import pytest
import torch
from support.fitting import Task, fit, speed
from support.live_ranks import on_live_ranks
from support.models import MLP, Irregular

from speed_strategy.zero.comm.groups import all_to_all_pays


class Logged(Task):
    """`seen` has, for each step, the dtype of each bucket sent and "first" where the first layer's gradient came."""

    def on_train_start(self):
        ranks = self.trainer.strategy.runtime.engine.ranks
        send = ranks.reduce_scatter

        def logged(buffer, finish):
            self.seen[-1].append(buffer.dtype)
            return send(buffer, finish)

        ranks.reduce_scatter = logged
        self.model.first.bias.register_hook(lambda _: self.seen[-1].append("first"))

    def on_train_batch_start(self, batch, index):
        if len(self.seen) == self.global_step:
            self.seen.append([])


class WithUnused(Irregular):
    hidden = MLP.hidden

    def __init__(self):
        super().__init__()
        self.first.requires_grad_(True)


@pytest.mark.parametrize("model", [MLP, WithUnused])
def test_reduction_starts_before_backward_ends(model):
    for steps in on_live_ranks(2, lambda: fit(Logged(model), speed(), max_steps=3).seen):
        assert steps[-1].index("first") >= 2


@pytest.mark.parametrize(
    ("name", "micro_batches", "rounds", "dtypes"),
    [
        ("speed", 1, 1, {torch.bfloat16, torch.float32}),
        ("speed", 4, 1, {torch.float32}),
        ("speed_stage_1", 4, 1, {torch.float32}),
        ("speed_stage_2", 4, 4, {torch.bfloat16, torch.float32}),
    ],
)
def test_micro_batches_are_sent_as_the_name_says(name, micro_batches, rounds, dtypes):
    def run():
        task = fit(Logged(), speed(name), max_steps=2, accumulate_grad_batches=micro_batches, precision="bf16-mixed")
        return [entry for entry in task.seen[-1] if entry != "first"]

    for sent in on_live_ranks(2, run):
        assert set(sent) == dtypes
        assert len(sent) == 5 * rounds


@pytest.mark.parametrize(
    ("hosts", "gpus", "pays"), [(1, 8, True), (16, 1, True), (2, 2, True), (2, 4, False), (2, 8, False), (8, 8, False)]
)
def test_an_all_to_all_is_used_only_where_a_host_sends_no_more_than_in_a_ring(hosts, gpus, pays):
    assert all_to_all_pays(host for host in range(hosts) for _ in range(gpus)) == pays

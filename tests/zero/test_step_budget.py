"""What an ordinary step on two ranks costs the engine, in Python calls and messages. The host's time follows these."""

import sys
from collections import Counter
from functools import partial
from unittest.mock import patch

import pytest
import torch
from support.fitting import Task, fit, speed, stage_3
from support.live_ranks import on_live_ranks
from torch import nn

from speed_strategy.zero.comm import groups, schedule

WIDTH = 8
ENGINE = ("speed_strategy.zero", "speed_strategy.runtime", "speed_strategy.lightning")


class Blocks(nn.Module):
    """Each block is a bucket of split weights. An fp32 parameter and a buffer come with them."""

    def __init__(self, blocks, layers):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(WIDTH))
        self.register_buffer("shift", torch.ones(WIDTH))
        self.blocks = nn.Sequential(
            *(nn.Sequential(*(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(layers))) for _ in range(blocks))
        )

    def batch(self, generator):
        return (torch.randn(4, WIDTH, generator=generator),)

    def forward(self, hidden):
        return self.blocks(hidden * self.gain + self.shift).float().square().mean()


class Counted(Task):
    """Counts from the start of one batch to that of the next, once stage 3 has learnt its passes."""

    def on_train_batch_start(self, _, index):
        if index == 4:
            self.calls, self.previous = Counter(), sys.getprofile()
            sys.setprofile(self.count)
        elif index == 5:
            sys.setprofile(self.previous)

    def count(self, frame, event, _):
        module, name = frame.f_globals.get("__name__", ""), frame.f_code.co_name
        # Python inlines comprehensions from version 3.12 on.
        if event == "call" and module.startswith(ENGINE) and not name.endswith("comp>"):
            self.calls[f"{module.rpartition('.')[2]}.{name}"] += 1


def calls_in_a_step(stage, like, blocks, layers):
    """Ranks that are `like` GPUs vote, and use collectives."""
    strategy = (speed if stage == 2 else stage_3)(bucket_size=layers * WIDTH**2)
    with (
        patch.object(groups, "_POINT_TO_POINT", {"cpu"} if like == "CPUs" else ()),
        # On a busy machine a rank could otherwise count as absent.
        patch.object(schedule, "_PATIENCE", 60),
    ):
        task = Counted(partial(Blocks, blocks, layers))
        return fit(task, strategy, precision="bf16-mixed", gradient_clip_val=1, max_steps=6).calls


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere ranks use gloo")
@pytest.mark.parametrize(
    ("stage", "like", "votes", "for_a_weight", "for_a_bucket", "in_all"),
    [
        (2, "CPUs", 0, 14, 105, 950),
        (2, "GPUs", 2, 14, 72, 830),
        (3, "CPUs", 0, 26, 107, 1040),
        (3, "GPUs", 9, 26, 125, 1190),
    ],
)
def test_a_step_keeps_to_its_budget_of_calls_and_messages(stage, like, votes, for_a_weight, for_a_bucket, in_all):
    def run():
        return [calls_in_a_step(stage, like, *shape) for shape in ((4, 2), (4, 4), (8, 2))]

    for small, more_weights, more_buckets in on_live_ranks(2, run):
        # The start and end of the batch and of backward, and the step. None grows with the model, or goes over gloo.
        for calls in small, more_weights, more_buckets:
            assert (calls["groups.small_max"], calls["groups.host_max"]) == (5, 0)
            assert (calls["groups.sum"], calls["groups.broadcast"]) == (1, 1)
            assert calls["schedule.cast"] <= votes
        assert 0 < (more_weights.total() - small.total()) / 8 <= for_a_weight, more_weights - small
        assert 0 < (more_buckets.total() - more_weights.total()) / 4 <= for_a_bucket, more_buckets - more_weights
        assert small.total() <= in_all, small

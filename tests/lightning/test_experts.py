"""Mixtures of experts under the strategy, with DDP as the oracle."""

from functools import partial
from unittest.mock import patch

import peft
import pytest
import torch
from support.experts import Mixture
from support.fitting import Task, assert_close, assert_matches_ddp, fit, oracle, outcome
from support.frozen import MIXED
from support.live_ranks import on_live_ranks, once
from support.saving import strategy

from speed_strategy.zero.params.sharded import ShardedWeights
from speed_strategy.zero.params.split_parameter import SplitParameter


@pytest.mark.parametrize(
    ("family", "setup"), [("qwen3_moe", "stage 3"), ("gpt_oss", "stage 3"), ("qwen3_moe", "speed")]
)
def test_ranks_that_use_different_experts_match_ddp(family, setup):
    make_task = partial(Task, partial(Mixture, family, apart=True))
    on_live_ranks(2, lambda: assert_matches_ddp(make_task, strategy(setup), max_steps=4))


class Watched(Task):
    def __init__(self, family):
        # The default version of transformers' experts ignores autocast, and multiplies in fp32.
        super().__init__(partial(Mixture, family), lambda model: torch.optim.SGD(model.parameters(), 0.3))
        self.model.model.set_experts_implementation("eager")

    def on_train_batch_end(self, *_):
        stacks = [param for param in self.parameters() if param.ndim == 3]
        self.in_16_bits = [isinstance(p, SplitParameter) and p._split.half.itemsize == 2 for p in stacks]


@pytest.mark.parametrize(
    ("family", "setup", "options"),
    [
        ("qwen3_moe", "speed", {}),
        ("gpt_oss", "stage 3", {}),
        ("qwen3_moe", "stage 3", {"activation_checkpointing": True}),
    ],
)
def test_under_autocast_experts_are_held_in_16_bits_and_are_as_accurate_as_ddps(family, setup, options):
    def weights(task):
        return torch.cat([each.flatten() for name, each in outcome(task)["weights"].items() if "experts" in name])

    def run():
        exact = once(lambda: weights(fit(Watched(family), oracle(), max_steps=3)), family)
        theirs = once(lambda: weights(fit(Watched(family), oracle(), max_steps=3, **MIXED)), family)
        with patch.object(ShardedWeights, "unshard", None):
            task = fit(Watched(family), strategy(setup, **options), max_steps=3, **MIXED)
        assert task.in_16_bits == [True] * 4
        assert (weights(task) - exact).norm() < 2 * (theirs - exact).norm()

    on_live_ranks(2, run)


@pytest.mark.parametrize("reason", ["another gate", "compiled", "adapted"])
def test_stage_3_keeps_experts_sharded_that_are_needed_in_fp32(reason):
    def mixture():
        model = Mixture(hidden_act="relu" if reason == "another gate" else "silu")
        for layer in model.model.model.layers if reason == "compiled" else ():
            layer.compile(backend="aot_eager")
        if reason == "adapted":
            config = peft.LoraConfig(r=2, target_modules=[], target_parameters=["gate_up_proj", "down_proj"])
            peft.inject_adapter_in_model(config, model.model)
        return model

    class Noting(Task):
        def on_before_backward(self, loss):
            self.whole = [name for name, p in self.named_parameters() if p.ndim == 3 and type(p) is torch.nn.Parameter]

    def run():
        ours, ddps = (fit(Noting(mixture), each, max_steps=2, **MIXED) for each in (strategy("stage 3"), oracle()))
        assert (ours.whole, len(ddps.whole)) == ([], 4)
        assert_close(ours.losses, ddps.losses, 1e-3)

    on_live_ranks(2, run)


def test_unfused_experts_stay_in_fp32():
    def run():
        task = fit(Watched("qwen3_moe"), strategy("speed", fuse=False), max_steps=2, **MIXED)
        assert task.in_16_bits == [False] * 4
        assert_close(task.losses[0], fit(Watched("qwen3_moe"), oracle(), max_steps=1, **MIXED).losses[0], 1e-3)

    on_live_ranks(2, run)

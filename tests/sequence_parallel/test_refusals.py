"""A model that can't be split is refused before the first step, with the reason."""

import pytest
import torch
from support.cases import slow
from support.fitting import Task, fit, speed
from support.live_ranks import on_live_ranks
from support.splitting import Causal, assert_matches_one_device, family, tiny
from support.tiny_models import tiny_model
from torch import nn

from speed_strategy import SpeedStrategy
from speed_strategy.lightning import TokenDropping


class Smoothed(nn.Module):
    """It starts at zero, so no comparison of results would show what it does."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(()))

    def forward(self, hidden):
        return hidden + self.weight * hidden.roll(1, 1)


def smoothed():
    (model := tiny()).model.layers[1].mlp = Smoothed()
    return model


MODELS = {
    "heads": (family("llama", num_attention_heads=1, num_key_value_heads=1), "has 1 heads, which 2 ranks can't share"),
    "changed": (smoothed, r"layers.1.mlp \(Smoothed\) mixes tokens outside"),
    "lfm2": (lambda: tiny_model("lfm2"), r"layers.0.conv \(Lfm2ShortConv\) mixes tokens outside"),
    "bloom": (lambda: tiny_model("bloom"), "no attention that goes through transformers' attention interface"),
    "llama4": (lambda: tiny_model("llama4_text"), "counts positions from the length"),
    "layerdrop": (lambda: tiny_model("opt", layerdrop=0.1), "layerdrop would leave out"),
    "jamba": (lambda: tiny_model("jamba"), r"layers.0.mamba \(JambaMambaMixer\) mixes tokens outside"),
}


def assert_refused(make_task, message, **options):
    def train():
        with pytest.raises(ValueError, match=message):
            fit(make_task(), speed(sequence_parallel=2), **options)

    on_live_ranks(2, train)


@pytest.mark.parametrize("name", ["heads", "changed", "bloom", "llama4", "layerdrop", slow("lfm2"), slow("jamba")])
def test_decoder_is_refused(name):
    make_model, reason = MODELS[name]
    assert_refused(lambda: Causal(make_model), f"sequence_parallel=2 can't split model.*{reason}")


def test_model_without_a_decoder_is_refused():
    assert_refused(Task, "holds no decoder of the transformers library")


def test_token_dropping_is_refused():
    dropping = TokenDropping(schedule={"start": 4, "end": 8, "steps": 4})
    assert_refused(Causal, "Token dropping chooses among all", callbacks=[dropping])


def test_cuda_graphs_are_refused():
    with pytest.raises(ValueError, match="cuda_graphs"):
        SpeedStrategy(sequence_parallel=2, cuda_graphs=True)


def test_frozen_model_that_cannot_be_split_runs_whole():
    class Taught(Causal):
        def __init__(self, *args):
            super().__init__(*args)
            self.teacher = smoothed().requires_grad_(False)

        def training_step(self, batch):
            assert self.teacher(batch["input_ids"]).logits.equal(smoothed()(batch["input_ids"]).logits)
            return super().training_step(batch)

    on_live_ranks(2, lambda: assert_matches_one_device(2, task=Taught, fuse=False) and None)

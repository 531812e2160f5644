"""A step's loss is the mean over all its learnt tokens. tests/composer/test_recipe_objective.py has Composer's."""

import os
from types import SimpleNamespace

import pytest
import torch
from lightning.pytorch.plugins import HalfPrecision
from support.alone import UNEVEN, assert_step_follows, mean_loss, one_step_on, save_base
from support.ranks import on_ranks

from speed_strategy import ops
from speed_strategy.cli.main import main
from speed_strategy.data import dropping_layer
from speed_strategy.recipe.data.batches import Traits
from speed_strategy.recipe.data.objectives import NextToken

TEXTS = [{"text": example["response"]} for example in UNEVEN]
UNPACKED = "data.packing=false"
TWO_PARTS = "trainer.accumulate_grad_batches=2"
EVERY_ONE = "curriculum.by_percentile.vocab_rarity={start: 100, end: 100, steps: 1}"


@pytest.mark.parametrize(
    ("family", "examples", "overrides"),
    [
        ("llama", UNEVEN, [UNPACKED, "data.batch_size=6"]),
        ("llama", UNEVEN, [UNPACKED, "data.batch_size=3", TWO_PARTS]),
        ("llama", UNEVEN, ["data.batch_size=1", TWO_PARTS, "trainer.strategy=ddp"]),
        ("llama", TEXTS, [UNPACKED, "data.batch_size=3", TWO_PARTS, EVERY_ONE]),
        ("llama", UNEVEN, [UNPACKED, "token_budget.max_tokens=64", TWO_PARTS]),
        ("bloom", UNEVEN, ["data.batch_size=1", TWO_PARTS]),
        ("llama", TEXTS, [UNPACKED, "data.padding_free=true", "data.batch_size=6", "data.sequence_length=32"]),
        ("bloom", UNEVEN, [UNPACKED, "data.padding_free=true", "data.batch_size=6"]),
    ],
    ids=[
        "one batch",
        "two",
        "packed",
        "text in a curriculum",
        "budget",
        "by length",
        "sharing rows",
        "unable to share",
    ],
)
def test_any_split_into_micro_batches_gives_one_update(run_step, family, examples, overrides):
    base = save_base(family)
    run_step(examples, *overrides)
    assert_step_follows("tiny-001", base, mean_loss(base, examples))


def test_any_split_among_ranks_gives_one_update(recipe_file, tmp_path):
    base, overrides = save_base("llama"), [*one_step_on(UNEVEN), "trainer.devices=2", "data.batch_size=1"]

    def train():
        os.chdir(tmp_path)
        assert main(["run", "tiny.yaml", *overrides, "trainer.strategy=ddp"]) == 0
        assert main(["run", "tiny.yaml", *overrides, UNPACKED, "trainer.accumulate_grad_batches=3"]) == 0
        # The second rank has no weights to try, and must batch by length all the same.
        leaky = ["model.pretrained=leaky", "speed={stage: 3, min_sharded_size: 1}"]
        assert main(["run", "tiny.yaml", *overrides, *leaky]) == 0

    leaky = save_base("lfm2", folder="leaky")
    on_ranks(2, train)
    for number, model in enumerate([base, base, leaky], 1):
        assert_step_follows(f"tiny-00{number}", model, mean_loss(model, UNEVEN))


@pytest.mark.filterwarnings("ignore:SequenceLengthWarmup cut off")
@pytest.mark.parametrize("mode", ["truncate", "reshape"])
def test_a_length_warm_up_learns_the_answers_that_still_follow_their_prompts(run_step, mode):
    base, warmup = save_base("llama"), f"{{schedule: {{values: [8, 64], until: [1]}}, mode: {mode}}}"
    output = run_step(
        UNEVEN, UNPACKED, "data.batch_size=1", "trainer.accumulate_grad_batches=6", f"sequence_length_warmup={warmup}"
    )
    assert ("truncates chats" in output) == (mode == "reshape")
    assert_step_follows("tiny-001", base, mean_loss(base, UNEVEN, length=8))


def test_shares_of_a_step_are_not_rounded_to_the_model_s_dtype():
    batches = [{"labels": torch.zeros(1, length, dtype=torch.long)} for length in (258, 11)]
    objective, outputs = NextToken(Traits(adds_loss=True)), SimpleNamespace(loss=torch.ones(()))
    with HalfPrecision("bf16-true").forward_context():
        objective.begin_step(batches, torch.device("cpu"), ranks=1)
        assert objective.loss(lambda **_: outputs, batches[0], parts=1).item() == pytest.approx(257 / 267)


def test_token_dropping_keeps_no_padding_in_place_of_packed_tokens(run_step, monkeypatch):
    kept = []

    class Watched(dropping_layer.KeptTokens):
        def __init__(self, positions, *sizes):
            kept.append(positions)
            super().__init__(positions, *sizes)

    monkeypatch.setattr(dropping_layer, "KeptTokens", Watched)
    save_base("llama")
    run_step(UNEVEN[:2], "token_dropping={schedule: {values: [41, 64], until: [1]}, layers: [1]}")
    assert kept[-1].tolist() == [list(range(41))] * 2


def test_the_head_and_the_loss_stay_fused(run_step, monkeypatch):
    calls, fused = [], ops.linear_cross_entropy
    monkeypatch.setattr(
        ops, "linear_cross_entropy", lambda *args, **kw: calls.append(torch.is_grad_enabled()) or fused(*args, **kw)
    )
    save_base("llama")
    run_step(UNEVEN, "data.batch_size=1", TWO_PARTS)
    assert sum(calls) == 2

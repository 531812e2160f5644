"""The `loss_pruning` section. tests/composer/test_loss_pruning.py sets Composer's runs beside these."""

import subprocess
from unittest.mock import Mock

import pytest
import torch
from support.fitting import assert_close
from support.recipes import sequences_of, with_sections
from support.runs import checkpoint, tensors

from speed_strategy import ops
from speed_strategy.recipe.config.load import load_recipe
from speed_strategy.recipe.data.loader import TrainingData
from speed_strategy.recipe.data.objectives.pruned import PrunedNextToken

# About five steps are a whole pass.
PRUNING = ["loss_pruning={keep: 0.6, anneal: 0}", "trainer.max_steps=13", "model.config.num_hidden_layers=1"]


def trained(number):
    return tensors(f"tiny-{number:03}"), checkpoint(f"tiny-{number:03}")["sequence_losses"]


def test_each_sequence_is_weighted_and_scored_as_transformers_would_alone(run, monkeypatch):
    total, weights, losses = PrunedNextToken.total, set(), {}

    def checked(self, model, batch):
        actual, expected = total(self, model, batch), 0
        for tokens, mask, place in zip(batch["input_ids"], batch["attention_mask"], batch["places"][:, 0], strict=True):
            with torch.no_grad():
                loss = model(input_ids=tokens[mask][None], labels=tokens[mask][None]).loss
            losses[self._tally.ids[place]], weight = loss, self._tally._weights[place]
            expected += weight * loss * (mask.sum() - 1)
            weights.add(float(weight))
        assert_close(actual, expected)
        return actual

    monkeypatch.setattr(PrunedNextToken, "total", checked)
    run(*with_sections(), *PRUNING)
    assert_close(trained(1)[1]["losses"], torch.stack([losses[index] for index in sorted(losses)]))
    assert min(weights) < 1 < max(weights)


def test_keeping_all_trains_as_the_unweighted_objective_does_and_makes_no_logits(run, monkeypatch):
    overrides = [*with_sections("token_budget"), "model.config.num_hidden_layers=1", "trainer.max_steps=3"]
    run(*overrides)
    monkeypatch.setattr(ops, "linear_cross_entropy", fused := Mock(wraps=ops.linear_cross_entropy))
    run(*overrides, "loss_pruning.keep=1")
    assert sum(call.kwargs["reduction"] == "none" for call in fused.call_args_list) == 3 * 2
    assert_close(tensors("tiny-002"), tensors("tiny-001"))


@pytest.mark.parametrize(
    ("packing", "more"),
    [
        (False, ["speed.stage=3"]),
        pytest.param(True, ["trainer.strategy=ddp"], marks=pytest.mark.slow),
        pytest.param(False, ["speed.sequence_parallel=2", "trainer.accumulate_grad_batches=2"], marks=pytest.mark.slow),
    ],
)
def test_two_ranks_go_on_from_one_and_back(run, recipe_file, python, packing, more):
    overrides = [*with_sections(), *PRUNING, f"data.packing={packing}"]
    run(*overrides)
    run(*overrides, "trainer.max_steps=3")
    two = ["trainer.max_steps=9", "trainer.devices=2", "trainer.accumulate_grad_batches=1", "resume=runs/tiny-002"]
    command = [python, "-m", "speed_strategy", "run", recipe_file, *overrides, *two, *more]
    result = subprocess.run(command, capture_output=True, encoding="utf-8", errors="replace", timeout=240)
    assert result.returncode == 0, result.stderr
    run(*overrides, "resume=runs/tiny-003")
    assert_close(trained(4), trained(1))


def test_an_epoch_has_as_many_steps_however_ranks_share_them(recipe_file):
    def steps(ranks, epochs):
        options = ["loss_pruning.keep=0.65", "data.batch_size=2", f"trainer.accumulate_grad_batches={4 // ranks}"]
        recipe = load_recipe(recipe_file, [*with_sections(), *options, f"trainer.max_epochs={epochs}"])
        TrainingData(recipe, sequences_of(recipe), None).start(ranks, 0, 0)
        return recipe.trainer.last_step

    # A whole pass has 8 steps, which a run of one epoch needs.
    assert [steps(ranks, epochs) for epochs in (1, 2) for ranks in (1, 2, 4)] == [8, 8, 8, 10, 10, 10]


def test_an_analysis_prunes_the_first_pass(run, pretrained_folder):
    model = [f"model.pretrained={pretrained_folder}", "model.config=null", "trainer.max_steps=1"]
    assert "Analysis: loss computed" in run(*model, "loss_pruning.start=analysis")
    saved = checkpoint("tiny-001")
    assert len(saved["data_position"]["chosen"]["ids"]) == round(0.7 * len(saved["sequence_losses"]["losses"]))


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("loss_pruning.keep=2", "In the loss_pruning section: keep must be a share"),
        ("loss_pruning.start=analysis", "model.pretrained"),
        ("objective={name: distill, teacher: .}", "can't be used with objective.name=distill"),
        ("sequence_length_warmup={schedule: {values: [4, 8], until: [2]}, mode: reshape}", "mode=truncate"),
    ],
)
def test_what_cant_be_pruned_is_refused(speed_run, override, message):
    status, _, error = speed_run("loss_pruning.keep=0.5", override)
    assert status == 2 and message in error

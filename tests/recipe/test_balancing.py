"""A mixture of experts is trained with its balancing loss, as transformers computes it with a padding mask."""

import pytest
from support.alone import ANSWERED, UNEVEN, assert_step_follows, balancing_loss, mean_loss, save_base
from support.objectives import PREFERENCES, distillation_loss, dpo_loss
from support.runs import rows
from support.tiny_models import tiny_model
from transformers import AutoConfig

from speed_strategy.cli.main import main
from speed_strategy.recipe.model.probe import probe

STRONG = {"router_aux_loss_coef": 0.5}


@pytest.mark.parametrize(
    ("family", "options", "overrides"),
    [
        ("qwen3_moe", {}, []),
        ("gpt_oss", {}, ["data.packing=false", "data.batch_size=6", "speed.activation_checkpointing=true"]),
        ("mixtral", {"output_router_logits": True}, ["trainer.strategy=ddp"]),
    ],
)
def test_it_is_on_counts_no_padding_and_leaves_examples_packed(run_step, family, options, overrides):
    base = save_base(family, **STRONG, **options)
    assert "padding mask" not in run_step(UNEVEN, *overrides)
    assert rows("tiny-001")[0]["validation_loss"] == pytest.approx(mean_loss(base, UNEVEN).item(), abs=2e-5)
    balancing = balancing_loss(base, ANSWERED)
    assert balancing > 0.5
    assert_step_follows("tiny-001", base, mean_loss(base, UNEVEN) + balancing)
    assert main(["export", "runs/tiny-001", "exported"]) == 0
    assert AutoConfig.from_pretrained("exported").output_router_logits == base.config.output_router_logits


@pytest.mark.parametrize("setting", ["output_router_logits: false", "router_aux_loss_coef: 0.0"])
def test_the_configuration_turns_it_off(run_step, setting):
    base = save_base("qwen3_moe", **STRONG)
    run_step(UNEVEN, f"model.config={{{setting}}}")
    assert_step_follows("tiny-001", base, mean_loss(base, UNEVEN))


@pytest.mark.parametrize(
    ("family", "options"), [("granitemoehybrid", {"num_local_experts": 0}), ("jamba", {"num_experts": 1})]
)
def test_a_dense_model_of_a_mixtures_family_has_none(family, options):
    assert probe(tiny_model(family, **options), 64).balancing is None


def test_dpo_adds_it(run_step):
    base = save_base("qwen3_moe", **STRONG)
    run_step(PREFERENCES, "objective={name: dpo}", "data.batch_size=6")
    texts = [pair["prompt"] + pair[side] for pair in PREFERENCES for side in ("chosen", "rejected")]
    assert_step_follows("tiny-001", base, dpo_loss(base, base) + balancing_loss(base, texts))


def test_distillation_adds_the_students(run_step):
    base, teacher = save_base("qwen3_moe", **STRONG), save_base("mixtral", folder="teacher")
    run_step(UNEVEN, "objective={name: distill, teacher: teacher, temperature: 2}")
    assert_step_follows("tiny-001", base, distillation_loss(base, teacher) + balancing_loss(base, ANSWERED))


def test_with_token_dropping_padding_that_is_kept_counts_for_nothing(run_step):
    """Every example has at most 21 tokens, so all that the blocks drop of the row of 64 is padding."""
    base = save_base("qwen3_moe", **STRONG, num_hidden_layers=3)
    run_step(UNEVEN[:1], "token_dropping.schedule={values: [30], until: []}", "trainer.strategy=speed_stage_3")
    assert_step_follows("tiny-001", base, mean_loss(base, UNEVEN[:1]) + balancing_loss(base, ANSWERED[:1]))

import copy
import os

import peft
import pytest
from support.alone import UNEVEN, one_step_on, save_base
from support.objectives import PREFERENCES, assert_run_descends, dpo_loss, margins, two_epochs
from support.ranks import on_ranks
from support.runs import curve, interrupted_at, rows, tensors, weights
from transformers import AutoModelForCausalLM

from speed_strategy.cli.main import main
from speed_strategy.fusion.logits.lazy import Product

DPO = "{name: dpo}"


@pytest.fixture
def run(speed_run):
    def run(*overrides, objective=DPO):
        status, output, error = speed_run(*two_epochs(PREFERENCES, objective), "data.batch_size=6", *overrides)
        assert status == 0, error
        return output

    return run


@pytest.mark.parametrize(
    ("family", "overrides"),
    [
        ("llama", ["data.batch_size=4", "trainer.accumulate_grad_batches=3"]),
        ("llama", ["data.packing=false", "trainer.strategy=ddp"]),
        ("bloom", []),
    ],
    ids=["packed, with a short and an empty micro-batch", "padded", "a model that can't pack"],
)
def test_it_follows_the_loss_of_each_pair_alone(run, family, overrides):
    base = save_base(family)
    run(*overrides, objective="{name: dpo, beta: 0.3, label_smoothing: 0.1}")
    trained = assert_run_descends("tiny-001", base, lambda model: dpo_loss(model, base, 0.3, 0.1))
    expected, (_, first, last) = margins(trained, base, 0.3), rows("tiny-001")
    assert last["validation_reward_margin"] == pytest.approx(expected.mean().item(), abs=2e-5)
    assert last["validation_reward_accuracy"] == pytest.approx((expected > 0).float().mean().item())
    assert last["reward_margin"] == pytest.approx(first["validation_reward_margin"], abs=2e-5)


def test_ranks_shard_the_reference_and_save_none_of_it(recipe_file, tmp_path):
    base, command = save_base("llama"), ["run", "tiny.yaml", *two_epochs(PREFERENCES, DPO), "trainer.devices=2"]

    def train():
        os.chdir(tmp_path)
        sharded = [*command, "data.batch_size=5", "speed={stage: 3, min_sharded_size: 1}"]
        assert main(sharded) == 0
        assert main([*sharded, "trainer.max_epochs=1", "speed.checkpoint=sharded"]) == 0
        assert main([*sharded, "resume=runs/tiny-002"]) == 0

    on_ranks(2, train)
    assert_run_descends("tiny-001", base, lambda model: dpo_loss(model, base))
    assert weights("tiny-003") == weights("tiny-001")


@pytest.mark.parametrize("lora", ["trainable_token_indices: [32, 256]", "modules_to_save: [lm_head]", "bias: all"])
def test_under_lora_the_reference_is_the_base(run, lora):
    base = save_base("llama", attention_bias=True)
    run(f"model.lora={{r: 2, lora_alpha: 8, {lora}}}", "optimizer.lr=0.5", "speed.save_frozen=false")
    assert main(["export", "runs/tiny-001", "merged"]) == 0
    trained = AutoModelForCausalLM.from_pretrained("merged")
    assert rows("tiny-001")[-1]["validation_loss"] == pytest.approx(dpo_loss(trained, base).item(), abs=2e-5)
    assert rows("tiny-001")[-1]["validation_loss"] < 0.68
    assert rows("tiny-001")[0]["validation_reward_accuracy"] == rows("tiny-001")[1]["reward_accuracy"] == 0


def test_adapters_follow_peft_and_no_second_model_is_held(run, monkeypatch):
    base = save_base("llama")
    monkeypatch.setattr("speed_strategy.recipe.model.build.FrozenModel", None)
    options = ["model.lora={r: 2, lora_alpha: 2, init_lora_weights: false}", "speed.activation_checkpointing=true"]
    run(*options, "optimizer.lr=1e-30", "trainer.max_epochs=1")
    run(*options)
    model = peft.inject_adapter_in_model(
        peft.LoraConfig(r=2, lora_alpha=2, target_modules="all-linear"), copy.deepcopy(base)
    )
    model.load_state_dict({name.removeprefix("model."): value for name, value in tensors("tiny-001").items()})
    assert_run_descends("tiny-002", model, lambda each: dpo_loss(each, base))


def test_the_model_s_dropout_is_no_reward(run):
    base = save_base("gpt2", attn_pdrop=0.5, resid_pdrop=0.5, embd_pdrop=0.5).eval()
    run()
    assert_run_descends("tiny-001", base, lambda model: dpo_loss(model, base))


def test_it_resumes_with_the_reference_that_it_began_with(run):
    save_base("llama")
    options = ["data.batch_size=2", "trainer.checkpoint_every_n_steps=2", "resume=true"]
    run(*options, "name=whole")
    with interrupted_at(5):
        run(*options)
    assert "Continuing from step 4" in run(*options)
    assert (curve("tiny-001"), weights("tiny-001")) == (curve("whole-001"), weights("whole-001"))


def test_no_logits_are_made(run, monkeypatch):
    save_base("llama")
    monkeypatch.setattr(Product, "read", None)
    assert "validation loss 0.6931" in run()


def test_eval_scores_each_side(run, capsys):
    save_base("llama")
    run()
    assert main(["eval", "runs/tiny-001"]) == 0
    assert main(["eval", "runs/tiny-001", "data.path=train.jsonl"]) == 0
    output = capsys.readouterr().out
    for side in ("chosen", "rejected"):
        count = sum(len(pair[side]) + 1 for pair in PREFERENCES)
        assert output.count(f"{side.capitalize()} answers' tokens scored: {count}\n") == 2


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["token_dropping.schedule={start: 2, end: 8, steps: 2}"], "can't be used with objective.name=dpo"),
        (["objective.temperature=2"], "objective.temperature is for objective.name=distill"),
        (["model={config: {model_type: llama}}"], "Set model.pretrained"),
        (["model.pretrained=with_z_loss"], "has no place for the term that this bamba adds"),
        (["resume=runs/tiny-001"], "is not of a DPO run"),
    ],
)
def test_what_would_train_on_another_loss_is_refused(speed_run, overrides, message):
    save_base("llama")
    save_base("bamba", folder="with_z_loss", z_loss_coefficient=0.1)
    if "resume" in overrides[0]:
        speed_run(*one_step_on(UNEVEN))
    status, _, error = speed_run(*two_epochs(PREFERENCES, DPO), *overrides)
    assert (status, error.count("\n"), message in error) == (2, 1, True), error

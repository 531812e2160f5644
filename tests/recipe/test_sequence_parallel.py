"""With `speed.sequence_parallel`, a recipe gives the curve and the weights of as many ranks as it has groups."""

import os

import pytest
from support.alone import save_base
from support.cases import slow
from support.ranks import on_ranks
from support.recipes import PAIRS, with_lines, with_sections
from support.runs import RARE_SAVES, curve, interrupted_at, weights
from support.splitting import assert_recipe_matches_one_device

from speed_strategy.cli.main import main

PREFERENCES = [{"prompt": pair["prompt"], "chosen": pair["response"], "rejected": " 0"} for pair in PAIRS]
OF_LANGUAGE_MODELS = ("model", "data", "optimizer", "sample")
EXPERTS = {"num_local_experts": 4, "router_aux_loss_coef": 0.5}


def tuning(lines, *overrides, family="llama", **config):
    save_base(family, **config)
    return [
        "model.config=null",
        "model.pretrained=base",
        "data.tokenizer=builtin:bytes",
        "data.sequence_length=48",
        with_lines(*lines),
        *overrides,
    ]


CASES = {
    "dpo": lambda: tuning(PREFERENCES, "objective.name=dpo", "model.lora.r=2"),
    "padding_free": lambda: tuning(
        PAIRS, "data.packing=false", "data.padding_free=true", "speed={stage: 3, min_sharded_size: 40}"
    ),
    "epochs": lambda: tuning(PAIRS, "data.packing=false", "trainer.max_steps=null", "trainer.max_epochs=1"),
    "lora": lambda: tuning(PAIRS, "model.lora.r=2", "speed.activation_checkpointing=true"),
    "qlora": lambda: tuning(PAIRS, "model.lora.r=2", "model.quantization=nf4", "speed.stage=3", hidden_size=64),
    "distill": lambda: tuning(PAIRS, "objective={name: distill, teacher: base, alpha: 0.5}"),
    "own module": lambda: [
        *(f"{key}=null" for key in OF_LANGUAGE_MODELS),
        "module.class_path=support.splitting.Causal",
    ],
    "experts": lambda: tuning(PAIRS, family="mixtral", **EXPERTS),
    "techniques": lambda: with_sections("curriculum", "sequence_length_warmup", "token_budget"),
}


@pytest.mark.parametrize(
    ("case", "ranks"),
    [("dpo", 2), ("epochs", 4), *(slow(case, 4) for case in CASES if case != "epochs")],
)
def test_recipe_matches(recipe_file, case, ranks):
    assert_recipe_matches_one_device(os.getcwd(), ranks, CASES[case]())


def test_resumed_run_has_the_same_dropout_and_data(recipe_file, tmp_path):
    command = ["run", "tiny.yaml", *RARE_SAVES, "trainer.checkpoint_every_n_steps=3", "resume=true"]
    command += ["trainer.devices=2", "speed.sequence_parallel=2"]

    def train():
        os.chdir(tmp_path)
        assert main([*command, "name=whole"]) == 0
        with interrupted_at(4):
            main(command)
        assert main(command) == 0

    on_ranks(2, train)
    assert curve("tiny-001") == curve("whole-001") and weights("tiny-001") == weights("whole-001")


def test_model_that_cannot_be_split_is_refused(recipe_file, tmp_path):
    def train():
        os.chdir(tmp_path)
        return main(
            ["run", "tiny.yaml", "trainer.devices=2", "speed.sequence_parallel=2", "model.config.num_attention_heads=1"]
        )

    assert on_ranks(2, train) == [2, 2]

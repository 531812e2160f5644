import json
import os
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from support.cases import slow
from support.ranks import on_ranks
from support.runs import tensors

from speed_strategy.cli.main import main
from speed_strategy.recipe.config.load import load_recipe
from speed_strategy.recipe.config.optimizer import OPTIMIZERS
from speed_strategy.recipe.model.build import build_meta_model
from speed_strategy.recipe.run.estimate import Target, estimate
from speed_strategy.recipe.run.optimizer import build_optimizer


@pytest.mark.parametrize("name", [name for name in OPTIMIZERS if name != "adamw"])
def test_named_optimizer_gets_its_settings_and_resumes(speed_run, recipe_file, name):
    options = [f"optimizer={{name: {name}, betas: [0.8, 0.9], momentum: 0.5, eps: 1e-4}}"]
    options += ["scheduler={name: constant, warmup_fraction: 0}", "trainer.validate_every_n_steps=2"]
    optimizer = build_optimizer(torch.nn.Linear(2, 2), load_recipe(recipe_file, options), 0)
    assert type(optimizer).__name__.lower().removeprefix("fused") == (
        "muonadamw" if "muon" in name else name.replace("_", "")
    )
    key, value = {"sgd": ("momentum", 0.5), "adagrad": ("eps", 1e-4)}.get(name, ("betas", (0.8, 0.9)))
    assert [group[key] for group in optimizer.param_groups] == [value] * 2
    for more in ([], ["trainer.max_steps=2"], ["resume=runs/tiny-002/last.ckpt"]):
        status, _, error = speed_run(*options, *more, "sample.max_new_tokens=0")
        assert status == 0, error
    whole, resumed = (tensors(f"tiny-00{n}") for n in (1, 3))
    torch.testing.assert_close(resumed, whole, atol=0, rtol=0)


def with_muon(recipe):
    model = build_meta_model(recipe)
    groups = build_optimizer(model, recipe, 0).param_groups
    chosen = {param for group in groups if group["use_muon"] for param in group["params"]}
    return {name.removesuffix(".weight") for name, param in model.named_parameters() if param in chosen}, groups


def test_muon_takes_stacked_experts_but_not_their_biases_nor_the_head(recipe_file):
    experts = "model.config={model_type: gpt_oss, num_hidden_layers: 1}"
    options = ["optimizer={name: muon, lr: 0.01, muon_lr: 0.5}", "scheduler.warmup_fraction=0", experts]
    names, groups = with_muon(load_recipe(recipe_file, options))
    expected = {"q_proj", "k_proj", "v_proj", "o_proj", "router", "gate_up_proj", "down_proj"}
    assert {name.rpartition(".")[2] for name in names} == expected
    assert [(group["lr"], group["weight_decay"]) for group in groups] == [(0.5, 0.1), (0.01, 0.1), (0.01, 0)]


def test_muon_takes_conv1d_and_adapters_and_a_deepspeed_config_goes_by_names(recipe_file, pretrained_folder):
    gpt2 = [f"model={{pretrained: '{pretrained_folder}'}}", "model.config=null"]
    blocks = {f"transformer.h.0.{name}" for name in ("attn.c_attn", "attn.c_proj", "mlp.c_fc", "mlp.c_proj")}
    assert with_muon(load_recipe(recipe_file, [*gpt2, "optimizer.name=muon"]))[0] == blocks
    lora = "model.lora={r: 2, target_modules: [c_fc, wpe], trainable_token_indices: [1, 2]}"
    names, _ = with_muon(load_recipe(recipe_file, [*gpt2, lora, "optimizer.name=muon"]))
    assert names == {f"transformer.h.0.mlp.c_fc.lora_{factor}.default" for factor in "AB"}

    Path("ds.json").write_text(json.dumps({"optimizer": {"type": "Muon"}}))
    options = [*gpt2, "optimizer=null", "scheduler.warmup_fraction=0", "speed.config=ds.json"]
    names, groups = with_muon(load_recipe(recipe_file, options))
    assert names == blocks | {"transformer.wte", "transformer.wpe"}
    assert [(g["lr"], g["momentum"], g["match_adamw"]) for g in groups] == [(0.02, 0.95, False), (3e-4, 0.95, False)]


def test_the_estimate_counts_one_moment_for_muon(recipe_file):
    def state(name):
        found = estimate(load_recipe(recipe_file, [f"optimizer.name={name}"]), Target(gpu_memory=2**34))
        return found.own[0].footprint.state

    assert state("adamw") - state("muon") == 4 * (4 * 16 * 16 + 3 * 16 * 32)


@pytest.mark.parametrize("backend", ["lightning", slow("composer")])
def test_muon_matches_ddp_on_two_ranks(recipe_file, backend):
    if not find_spec(backend):
        pytest.skip(f"needs {backend}")
    command, folder = ["run", "tiny.yaml", "optimizer.name=muon", "trainer.devices=2", f"backend={backend}"], Path.cwd()

    def train():
        os.chdir(folder)
        return [main([*command, last]) for last in ("speed={stage: 3, min_sharded_size: 64}", "trainer.strategy=ddp")]

    assert on_ranks(2, train) == [[0, 0]] * 2
    torch.testing.assert_close(tensors("tiny-001"), tensors("tiny-002"), atol=1e-5, rtol=0)

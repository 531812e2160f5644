"""LoRA runs, with peft's own model as the oracle."""

import math
import re
import shutil
import sys
from importlib import metadata
from pathlib import Path

import peft
import pytest
import torch
from support.recipes import sequences_of
from support.runs import tensors
from transformers import AutoModelForCausalLM, LlamaConfig

from speed_strategy.cli.main import main
from speed_strategy.recipe.config.load import load_recipe
from speed_strategy.recipe.data.batches import collate
from speed_strategy.recipe.errors import OLDEST
from speed_strategy.recipe.model.build import build_meta_model

LORA = ["model={pretrained: base, lora: {r: 2, lora_alpha: 8}}", "sample.max_new_tokens=0"]


@pytest.fixture(params=["gpt2"])
def base(request, recipe_file, pretrained_folder):
    shutil.copytree(pretrained_folder, "base")
    if request.param == "llama":
        sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
        AutoModelForCausalLM.from_config(LlamaConfig(vocab_size=48, **sizes)).save_pretrained("base")
    return AutoModelForCausalLM.from_pretrained("base", dtype=torch.float32)


@pytest.mark.parametrize(
    ("base", "overrides"),
    [("gpt2", ["speed.save_frozen=false"]), ("llama", ["model.lora.use_rslora=true", "speed.checkpoint=sharded"])],
    indirect=["base"],
)
def test_merged_export_and_adapter_are_the_trained_model(speed_run, recipe_file, base, overrides):
    status, output, error = speed_run(*LORA, *overrides)
    assert status == 0, error
    assert main(["export", "runs/tiny-001/last.ckpt", "merged", "--dtype=fp32"]) == 0
    assert main(["export", "runs/tiny-001/last.ckpt", "adapter", "--adapter"]) == 0
    merged, report = AutoModelForCausalLM.from_pretrained("merged", output_loading_info=True)
    assert not any(report.values())
    changed = {name for name, value in merged.state_dict().items() if not torch.equal(value, base.state_dict()[name])}
    assert changed == {name for name, value in base.named_parameters() if value.ndim == 2 and ".0." in name}
    expected = peft.PeftModel.from_pretrained(base, "adapter").merge_and_unload()
    torch.testing.assert_close(merged.state_dict(), expected.state_dict())
    loss = merged(**collate(list(sequences_of(load_recipe(recipe_file, LORA)).validation))).loss.item()
    assert float(re.search(r"Validation perplexity: (\S+)", output)[1]) == pytest.approx(math.exp(loss), abs=0.01)


def test_checkpoint_of_adapters_alone_resumes_and_needs_its_base(speed_run, base, capsys):
    options = [*LORA, "speed.save_frozen=false", "scheduler={name: constant, warmup_fraction: 0}"]
    options += ["trainer.validate_every_n_steps=2", "speed.fuse=false"]
    speed_run(*options)
    speed_run(*options, "trainer.max_steps=2")
    status, _, error = speed_run(*options, "resume=runs/tiny-002/last.ckpt")
    assert status == 0, error
    assert all("lora_" in name for name in tensors("tiny-003"))
    torch.testing.assert_close(tensors("tiny-003"), tensors("tiny-001"), atol=0, rtol=0)
    status, _, error = speed_run(*options, "resume=runs/tiny-002/last.ckpt", "trainer.strategy=ddp")
    assert status == 2 and "leaves out frozen weights" in error
    base.transformer.ln_f.bias.data += 1
    base.save_pretrained("base")
    assert main(["export", "runs/tiny-001/last.ckpt", "merged"]) == 2
    assert "has changed since the run: transformer.ln_f.bias" in capsys.readouterr().err


def test_meta_model_has_adapters_and_needs_no_data(recipe_file, base):
    model = build_meta_model(load_recipe(recipe_file, [*LORA, "data.path=absent"]))
    assert all(param.is_meta and param.requires_grad == ("lora_" in name) for name, param in model.named_parameters())
    assert model.num_parameters(only_trainable=True) == 2 * (16 + 48 + 16 + 16 + 2 * (16 + 64))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("targets", "message"),
    [
        ("[q_proj]", "Cannot add the adapters"),
        ("[c_attn, c_atn]", "has 'c_atn', but the model has no layer"),
        ("[wte]", "takes in transformer.wte"),
        ("[lm_head]", "takes in lm_head"),
    ],
)
def test_unusable_targets_are_refused(speed_run, base, targets, message):
    status, _, error = speed_run(*LORA, f"model.lora.target_modules={targets}")
    assert status == 2 and message in error


def test_missing_peft_is_explained(speed_run, base, monkeypatch):
    monkeypatch.setitem(sys.modules, "peft", None)
    status, _, error = speed_run(*LORA)
    assert status == 2 and "pip install 'peft>=" in error


@pytest.mark.parametrize("name", OLDEST)
def test_packages_older_than_the_extra_allows_are_refused(speed_run, base, monkeypatch, name):
    assert f'"{name}>={OLDEST[name]},<' in (Path(__file__).parents[2] / "pyproject.toml").read_text(encoding="utf-8")
    version = metadata.version
    monkeypatch.setattr(metadata, "version", lambda asked: "0.9" if asked == name else version(asked))
    status, _, error = speed_run(*LORA, *["model.quantization=nf4"] * (name == "bitsandbytes"))
    assert status == 2 and f"needs {name} {OLDEST[name]} or later" in error

"""model.attn_implementation. A package in plain torch stands for flash-attn, whose kernels need a real GPU."""

import json
import os
import shutil
import sys
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from unittest.mock import patch

import pytest
import torch
from support.cases import slow
from support.gpus import needs_gpu, on_gpus
from support.recipes import PAIRS, with_lines
from support.runs import tensors
from transformers import LlamaForCausalLM, modeling_flash_attention_utils, modeling_utils

from speed_strategy._transformers_compat import attention_implementation
from speed_strategy.cli.main import main
from speed_strategy.recipe.config.load import load_recipe
from speed_strategy.recipe.model import attention
from speed_strategy.recipe.model.build import build_meta_model

FLASH = ["model.attn_implementation=flash_attention_2", "trainer.accelerator=auto", "trainer.precision=bf16-mixed"]


@pytest.fixture(autouse=True)
def no_kernel_from_the_hub():
    with patch("transformers.integrations.hub_kernels.load_and_register_attn_kernel") as fetch:
        yield
    fetch.assert_not_called()


def test_eager_is_used_and_trains_packed_examples_as_sdpa_does(speed_run, recipe_file):
    for name in "eager", "sdpa":
        options = [with_lines(*PAIRS), "data.sequence_length=128", f"model.attn_implementation={name}"]
        assert attention_implementation(build_meta_model(load_recipe(recipe_file, options))) == name
        status, out, error = speed_run(*options, "sample.max_new_tokens=0")
        assert status == 0 and "by length" not in out, error
    torch.testing.assert_close(tensors("tiny-001"), tensors("tiny-002"), atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["attn_implementation=eager"], "'model.attn_implementation'"),
        (["model.attn_implementation=flex_attention"], "isn't supported"),
        (["model.attn_implementation=kernels-community/flash-attn2"], "Valid: eager"),
        (["model.attn_implementation=sdpa", "model.config=null", "model.config.model_type=bloom"], "has no sdpa"),
        (FLASH[:1], "trainer.accelerator is cpu"),
        ([*FLASH, "trainer.precision=32-true"], "computes in 16 bits"),
        ([*FLASH, "model.config={model_type: gpt_oss, num_hidden_layers: 1}"], "attention of a gpt_oss"),
        ([*FLASH, "model.attn_implementation=flash_attention_3", "model.config.attention_dropout=0.1"], "no dropout"),
    ],
)
def test_what_cannot_run_is_refused_in_one_line(speed_run, options, message):
    status, _, error = speed_run(*options)
    assert status == 2 and message in error and len(error.splitlines()) == 1


def test_a_kernel_that_a_base_names_is_not_used_and_a_missing_one_loads_no_weights(speed_run, pretrained_folder):
    path = shutil.copytree(pretrained_folder, Path("base")) / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"attn_implementation": "flash_attention_2"}))
    base = ["model.config=null", "model.pretrained=base", "sample.max_new_tokens=0"]
    assert speed_run(*base)[0] == 0
    Path("base/model.safetensors").unlink()
    with patch.dict(attention._PACKAGES, flash_attention_2=(bool, "", "flash-attn")):
        status, _, error = speed_run(*base, *FLASH)
    assert status == 2 and "flash_attention_2 needs" in error


def test_a_family_that_looks_for_kernels_on_import_fetches_none(recipe_file):
    pytest.importorskip("kernels")
    neo = ["model.config={model_type: gpt_neo, hidden_size: 16, num_heads: 2}"]
    with patch("kernels.get_kernel") as fetch:
        build_meta_model(load_recipe(recipe_file, neo))
    fetch.assert_not_called()


def test_flash_is_estimated_for_another_machine(recipe_file):
    assert main(["estimate", "tiny.yaml", *FLASH, "--gpu-memory", "24GiB"]) == 0


def install_flash_attn(rows):
    def flash_attn_func(q, k, v, dropout_p=0.0, softmax_scale=None, causal=False):
        assert q.is_cuda and q.dtype == k.dtype == v.dtype == torch.bfloat16
        rows.append(len(q))
        heads = (each.transpose(1, 2) for each in (q, k, v))
        out = torch.nn.functional.scaled_dot_product_attention(*heads, is_causal=causal, scale=softmax_scale)
        return out.transpose(1, 2)

    for name in "flash_attn", "flash_attn.bert_padding":
        sys.modules[name] = module = ModuleType(name)
        module.__spec__ = ModuleSpec(name, None)
        vars(module).update(dict.fromkeys(("flash_attn_func", "flash_attn_varlen_func"), flash_attn_func))
        vars(module).update(dict.fromkeys(("flash_attn_with_kvcache", "pad_input", "unpad_input")))
    attention._PACKAGES["flash_attention_2"] = (installed := lambda: True, "flash_attn", "flash-attn")
    modeling_flash_attention_utils.is_flash_attn_2_available = installed
    modeling_utils.FLASH_ATTENTION_COMPATIBILITY_MATRIX[2]["general_availability_check"] = installed


@pytest.mark.gpu
@needs_gpu
@pytest.mark.parametrize("speed", [slow("{}"), "{stage: auto, activation_checkpointing: true}"])
def test_flash_trains_each_example_alone_and_the_run_is_used_without_it(recipe_file, speed):
    options = [*FLASH, with_lines(*PAIRS), "data.sequence_length=128", "model.config.num_hidden_layers=2"]
    command, folder = ["run", "tiny.yaml", *options, f"speed={speed}"], Path.cwd()

    def train():
        os.chdir(folder)
        install_flash_attn(rows := [])
        with patch.object(attention, "_switch", wraps=attention._switch) as switch:
            assert main(command) == 0
        assert max(rows) > 1
        positions = [call.args[4].get("position_ids") for call in switch.call_args_list]
        assert all((each.diff() > 0).all() for each in positions if each is not None and each.is_cuda)

    on_gpus("one", train)
    assert main(["generate", "runs/tiny-001", "--max-new-tokens", "2"]) == main(["export", "runs/tiny-001", "out"]) == 0
    assert attention_implementation(LlamaForCausalLM.from_pretrained("out")) == "sdpa"

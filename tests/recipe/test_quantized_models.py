"""Exports of quantised runs, and `speed generate` and `speed eval` on quantised weights."""

import re

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from support.adapting import LORA, load, train, write_base
from support.cases import slow
from support.quantizing import IDS, NF4, STEADY, assert_same_logits, rounded, write_bases, write_rounded
from support.runs import rows
from transformers import AutoModelForCausalLM, BitsAndBytesConfig
from transformers.integrations import mxfp4

from speed_strategy.cli.main import main
from speed_strategy.recipe.model.quantization.layers import count_weights
from speed_strategy.recipe.model.quantization.packing import pack, require_bitsandbytes, unpack

pytestmark = pytest.mark.usefixtures("recipe_file")


@pytest.fixture
def generating(monkeypatch):
    """Runs `speed generate`, and gives the model that it ran."""
    from speed_strategy.recipe.model import generate as sampling

    models, sample = [], sampling.generate
    monkeypatch.setattr(sampling, "generate", lambda model, *args: models.append(model) or sample(model, *args))

    def run(*arguments):
        assert main(["generate", *arguments, "--prompt=one", "--max-new-tokens=2", "--device=cpu"]) == 0
        return models.pop()

    return run


@pytest.mark.parametrize("quantization", ["nf4", "int8"])
@pytest.mark.parametrize("shape", [(6, 10), (3, 70, 130), (730, 730)])
def test_packing_rounds_as_the_format_says(quantization, shape):
    require_bitsandbytes("This test")
    weight = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    weight[1] = 0
    values = unpack(pack(weight, quantization), weight.shape, quantization, torch.float32)
    # The mean of the scales is more exact than bitsandbytes', which may tip one of them.
    assert torch.isclose(values, rounded(weight, quantization), atol=1e-5).float().mean() > 0.999
    assert not values[1].any()


def test_packed_bytes_are_those_that_stored_runs_expect():
    """A checkpoint without frozen weights has their checksums."""
    require_bitsandbytes("This test")
    weight = (torch.arange(2**18) ** 2 % 1009 - 500) * (torch.arange(2**18) // 64 % 251 + 1) / 2**16
    assert [int(pack(weight, name).sum()) for name in ("nf4", "int8")] == [17004568, 33909872]


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("qwen3_moe", []),
        ("gpt2", ["speed.save_frozen=true", "speed.checkpoint=sharded"]),
        slow("gpt_oss", []),
        slow("llama", ["model.lora.use_dora=true", "model.lora.modules_to_save=[o_proj]"]),
    ],
)
def test_every_way_to_load_a_run_gives_the_trained_model(family, options, generating, capsys):
    base = write_bases(family)
    trained = train(*NF4, *options)
    assert main(["export", "runs/lora-001", "merged", "--dtype=fp32"]) == 0
    assert_same_logits(load("merged"), trained)
    assert main(["export", "runs/lora-001", "adapter", "--adapter"]) == 0
    assert "trained on a base in nf4" in capsys.readouterr().out
    if "model.lora.use_dora=true" not in options:
        assert_same_logits(peft.PeftModel.from_pretrained(base, "adapter"), trained)
    for source in ("runs/lora-001", "adapter"):
        model = generating(source)
        assert count_weights(model) == count_weights(trained)
        assert_same_logits(model, trained)
        assert_same_logits(generating(source, "--dtype=bf16"), trained, 0.02)
    plain = generating("runs/lora-001", "--quantization=none")
    assert not count_weights(plain)[1]
    assert_same_logits(plain, trained)
    capsys.readouterr()
    assert main(["eval", "runs/lora-001"]) == 0
    loss = float(re.search(r"Loss: (\S+)", capsys.readouterr().out)[1])
    assert loss == pytest.approx(rows("lora-001")[-1]["validation_loss"], abs=1e-4)


@pytest.mark.parametrize("family", ["llama", slow("gpt2")])
def test_an_adapter_runs_on_the_base_that_transformers_quantises(family):
    pytest.importorskip("accelerate")
    write_base(family, unlearnt=())
    trained = train(*NF4, "model.lora.trainable_token_indices=[]")
    assert main(["export", "runs/lora-001", "adapter", "--adapter"]) == 0
    config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)
    base = AutoModelForCausalLM.from_pretrained("base", quantization_config=config, device_map="cpu")
    # In evaluation mode, bitsandbytes computes in bf16 on CPUs that have it.
    theirs = peft.PeftModel.from_pretrained(base, "adapter").train()
    torch.testing.assert_close(theirs(input_ids=IDS).logits, trained(input_ids=IDS).logits, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize(("family", "quantization"), [("mixtral", "int8"), slow("gpt2", "nf4")])
def test_any_model_generates_from_quantised_weights(family, quantization, generating):
    base, option = write_bases(family, quantization), f"--quantization={quantization}"
    model = generating("base", option)
    assert count_weights(model)[1]
    assert_same_logits(model, base)
    train(*STEADY)
    assert main(["export", "runs/lora-001", "adapter", "--adapter"]) == 0
    adapted = peft.PeftModel.from_pretrained(base, "adapter")
    for source in ("runs/lora-001", "adapter"):
        assert_same_logits(generating(source, option), adapted)
    train(*STEADY, "model.lora=null")
    assert main(["export", "runs/lora-002", "whole"]) == 0
    assert_same_logits(generating("runs/lora-002", option), write_rounded("whole", "rounded-whole", quantization))


@pytest.mark.parametrize("quantised", [True, False], ids=["quantised anew", "plain"])
def test_a_base_in_mxfp4_trains_in_fp32(quantised, monkeypatch):
    """As gpt-oss is published. transformers 5.17 dequantizes it to bf16, whatever dtype is asked for."""
    convert = mxfp4.convert_moe_packed_tensors
    monkeypatch.setattr(mxfp4, "convert_moe_packed_tensors", lambda blocks, scales, **_: convert(blocks, scales))
    config = write_base("gpt_oss").config
    weights = load_file("base/model.safetensors")
    for name in [name for name in weights if name.endswith("_proj") and "experts" in name]:
        experts, inputs, outputs = weights.pop(name).shape
        weights[f"{name}_blocks"] = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        weights[f"{name}_scales"] = torch.full((experts, outputs, inputs // 32), 120, dtype=torch.uint8)
    save_file(weights, "base/model.safetensors")
    config.quantization_config = {"quant_method": "mxfp4"}
    config.save_pretrained("base")
    trained = train(*NF4 if quantised else STEADY)
    assert sum(name.endswith("proj_nf4") for name in trained.state_dict()) == 4 * quantised
    assert {param.dtype for param in trained.parameters() if param.is_floating_point()} == {torch.float32}
    assert main(["export", "runs/lora-001", "merged", "--dtype=fp32"]) == 0
    assert_same_logits(load("merged"), trained)


def test_a_base_that_bitsandbytes_has_quantised_is_refused(capsys):
    pytest.importorskip("accelerate")
    write_base("llama")
    config = BitsAndBytesConfig(load_in_4bit=True)
    AutoModelForCausalLM.from_pretrained("base", quantization_config=config, device_map="cpu").save_pretrained("base")
    assert main([*LORA, *NF4, "model.lora.trainable_token_indices=[]"]) == 2
    assert "Name the model that they were made from" in capsys.readouterr().err


def test_a_base_that_lacks_a_weight_is_refused(capsys):
    write_base("llama")
    weights = load_file("base/model.safetensors")
    save_file({key: value for key, value in weights.items() if "1.mlp.up" not in key}, "base/model.safetensors")
    assert main([*LORA, *NF4]) == 2
    assert "lacks 1 of the model's weights" in capsys.readouterr().err


def test_a_run_needs_the_base_and_the_format_that_it_had(capsys):
    base = write_base("llama")
    train(*NF4)
    for other in ("int8", "null"):
        assert main([*LORA, *NF4, "resume=runs/lora-001", "trainer.max_steps=3", f"model.quantization={other}"]) == 2
        assert "is of another model" in capsys.readouterr().err
    base.model.layers[1].mlp.up_proj.weight.data *= 2
    base.save_pretrained("base")
    assert main(["export", "runs/lora-001", "merged"]) == 2
    assert "has changed since the run: model.layers.1.mlp.up_proj.weight_nf4" in capsys.readouterr().err

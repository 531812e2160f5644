"""A recipe's run, exported for `from_pretrained`."""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file
from support import runs
from support.alone import save_base
from support.cases import slow
from support.exports import assert_has_weights, assert_like_base, class_of, config_in, tensors_in
from support.recipes import PAIRS, with_lines
from support.tiny_models import tiny_config, tiny_model
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer, GenerationConfig

from speed_strategy.cli.main import main
from speed_strategy.recipe.data.tokenizer import ByteTokenizer

QUICK = ("data.tokenizer=builtin:bytes", "trainer.max_steps=2", "sample.max_new_tokens=0")


def exported(run, *options, out="exported"):
    assert main(["export", f"runs/{run}/last.ckpt", out, *options]) == 0
    model, report = AutoModelForCausalLM.from_pretrained(out, output_loading_info=True)
    assert not any(report.values())
    return model


def model_weights(run):
    return {name.removeprefix("model."): value for name, value in runs.tensors(run).items()}


@pytest.mark.parametrize("tied", [False, True])
def test_a_sharded_run_resumes_and_opens_with_its_byte_tokenizer(speed_run, tied):
    options = [f"model.config.tie_word_embeddings={tied}", "scheduler={name: constant, warmup_fraction: 0}"]
    sharded = "speed={checkpoint: sharded, background_save: true}"
    speed_run(*options)
    speed_run(*options, sharded, "trainer.max_steps=2")
    status, _, error = speed_run(*options, "trainer.strategy=ddp", "resume=runs/tiny-002/last.ckpt")
    assert status != 0 and "Make one file of it with `speed export`" in error
    status, _, error = speed_run(*options, sharded, "resume=runs/tiny-002/last.ckpt")
    assert status == 0, error
    model = exported("tiny-003")
    torch.testing.assert_close(model.state_dict(), model_weights("tiny-001"), rtol=0, atol=0)
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == tied
    tokenizer, text = AutoTokenizer.from_pretrained("exported"), " Ünï 字 ,\n\t<0x41> <|end|>"
    assert tokenizer.encode(text) == ByteTokenizer().encode(text)
    assert tokenizer.decode(tokenizer.encode(text)) == text
    assert tokenizer.eos_token_id == ByteTokenizer.end_id == model.generation_config.eos_token_id


def test_a_fine_tuned_model_keeps_its_tokenizer(speed_run, pretrained_folder):
    base = shutil.copytree(pretrained_folder, "base")
    GenerationConfig(eos_token_id=[3, 4]).save_pretrained(base)
    speed_run(f"model.pretrained={base}", "model.config={resid_pdrop: 0.25}")
    model = exported("tiny-001", "--dtype", "bf16")
    expected = {name: value.bfloat16() for name, value in model_weights("tiny-001").items()}
    torch.testing.assert_close(model.state_dict(), expected, rtol=0, atol=0)
    assert (model.config.resid_pdrop, model.generation_config.eos_token_id) == (0.25, [0, 3, 4])
    ours, theirs = (AutoTokenizer.from_pretrained(folder) for folder in ("exported", pretrained_folder))
    assert ours.get_vocab() == theirs.get_vocab()


def test_an_export_to_the_working_folder_for_a_family_with_a_tokenizer_class_of_its_own(speed_run, monkeypatch):
    speed_run("model.config.model_type=qwen2", "model.config.num_key_value_heads=2")
    os.mkdir("here")
    monkeypatch.chdir("here")
    assert main(["export", "../runs/tiny-001/last.ckpt", "."]) == 0
    assert AutoTokenizer.from_pretrained(os.getcwd()).encode("hé w") == ByteTokenizer().encode("hé w")


def save_cast_base(family, dtype=torch.bfloat16):
    save_base(family, "fp32")
    class_of("fp32").from_pretrained("fp32", dtype=dtype).save_pretrained("base")


def export_of_base(speed_run, *overrides):
    status, _, error = speed_run("model.pretrained=base", "model.config=null", *QUICK, *overrides)
    assert status == 0, error
    assert main(["export", "runs/tiny-001", "exported"]) == 0


@pytest.mark.parametrize(
    "family",
    [
        "mixtral",
        "qwen3_moe",
        "gpt_neox",
        "gemma3",
        "qwen3_5",
        "gpt2",
        *map(slow, ["deepseek_v3", "llama4", "mamba2", "olmoe"]),
    ],
)
def test_an_export_has_the_class_names_parts_and_dtypes_of_its_base(speed_run, family):
    save_cast_base(family)
    export_of_base(speed_run)
    assert_like_base("exported", "base")
    assert_has_weights("exported", model_weights("tiny-001"))
    assert config_in("exported") == config_in("base")


@pytest.mark.parametrize("family", ["mixtral", "gpt_neox"])
def test_a_run_from_random_weights_is_exported_as_save_pretrained_would(speed_run, family):
    speed_run(f"model.config.model_type={family}", *["model.config.num_key_value_heads=2"] * (family == "mixtral"))
    assert exported("tiny-001").dtype == torch.float32
    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained("exported"))
    model.load_state_dict(model_weights("tiny-001"))
    model.save_pretrained("expected")
    assert_like_base("exported", "expected")
    torch.testing.assert_close(tensors_in("exported"), tensors_in("expected"), rtol=0, atol=0)


@pytest.mark.parametrize("family", ["gemma3", "qwen3_5"])
def test_ddp_trains_a_multimodal_base_and_leaves_its_tower_alone(speed_run, family):
    save_cast_base(family, torch.float32)
    export_of_base(speed_run, "trainer.strategy=ddp", "optimizer.weight_decay=0.5")
    assert_like_base("exported", "base")
    ours = tensors_in("exported")
    for key, before in tensors_in("base").items():
        assert torch.equal(ours[key], before) != ("language_model" in key or "lm_head" in key), key
    assert main(["generate", "runs/tiny-001", "--max-new-tokens=2"]) == 0


def llava_like(model_type, text_type):
    text, vision = tiny_config(text_type), {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    vision |= {"intermediate_size": 16, "image_size": 28, "patch_size": 14}
    config = AutoConfig.for_model(model_type, text_config=text.to_dict(), vision_config=vision)
    return AutoModelForImageTextToText.from_config(config)


def test_a_base_that_only_has_a_multimodal_class_trains_on_text(speed_run):
    llava_like("llava", "llama").save_pretrained("base")
    export_of_base(speed_run)
    assert_like_base("exported", "base")
    assert_has_weights("exported", model_weights("tiny-001"))


def test_a_multimodal_base_whose_tokens_see_ahead_is_refused(speed_run):
    llava_like("paligemma", "gemma").save_pretrained("base")
    status, _, error = speed_run("model.pretrained=base", "model.config=null", *QUICK)
    assert status == 2 and "the paligemma lets a token see those after it" in error


def test_an_export_keeps_what_only_the_bases_files_have(speed_run):
    save_cast_base("qwen3_5")
    tensors = tensors_in("base") | {"mtp.fc.weight": torch.randn(3, 2).bfloat16(), "mtp.gate": torch.randn(2)}
    tensors |= {key: tensor.float() for key, tensor in tensors.items() if key.endswith("A_log")}
    old_buffer = {"model.language_model.layers.1.self_attn.rotary_emb.inv_freq": torch.ones(2)}
    save_file(tensors | old_buffer, "base/model.safetensors")
    Path("base/preprocessor_config.json").write_text('{"patch_size": 8}')
    export_of_base(speed_run)
    ours = tensors_in("exported")
    assert {key: t.dtype for key, t in ours.items()} == {key: t.dtype for key, t in tensors.items()}
    assert all(torch.equal(ours[key], tensors[key]) for key in ("mtp.fc.weight", "mtp.gate"))
    assert config_in("exported", "preprocessor_config.json") == {"patch_size": 8}
    assert main(["export", "runs/tiny-001", "wide", "--dtype=fp32"]) == 0
    assert {tensor.dtype for tensor in tensors_in("wide").values()} == {torch.float32}
    assert config_in("wide")["text_config"]["dtype"] == config_in("wide")["dtype"] == "float32"


@pytest.mark.parametrize("shard", ["private.safetensors", "../private.safetensors", "{}/private.safetensors"])
def test_a_base_s_index_brings_no_other_file_into_an_export(speed_run, shard):
    save_cast_base("llama")
    export_of_base(speed_run)
    save_file({"secret.weight": torch.ones(2)}, "private.safetensors")
    Path("base/model.safetensors").rename("base/first.safetensors")
    shards = {"lm_head.weight": "first.safetensors", "secret.weight": shard.format(os.getcwd())}
    Path("base/model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    assert main(["export", "runs/tiny-001", "later"]) == 0
    assert tensors_in("later").keys() == tensors_in("exported").keys()


def test_an_export_has_the_layout_of_its_base_where_transformers_reads_two(speed_run):
    tiny_model("qwen3_moe").save_pretrained("base", save_original_format=False)
    export_of_base(speed_run)
    assert_like_base("exported", "base")


def test_dtype_spares_the_weights_that_the_class_keeps_in_fp32(speed_run):
    save_cast_base("deepseek_v3", torch.float32)
    export_of_base(speed_run)
    assert main(["export", "runs/tiny-001", "narrow", "--dtype=bf16"]) == 0
    AutoModelForCausalLM.from_pretrained("base", dtype=torch.bfloat16).save_pretrained("expected")
    assert len({tensor.dtype for tensor in tensors_in("expected").values()}) == 2
    assert_like_base("narrow", "expected")


def test_a_head_that_differs_from_the_embedding_survives_a_configuration_that_ties_them(speed_run):
    model = tiny_model("llama", tie_word_embeddings=False)
    model.config.tie_word_embeddings = True
    model.save_pretrained("base")
    export_of_base(speed_run)
    assert_like_base("exported", "base")
    assert_has_weights("exported", model_weights("tiny-001"))


def test_a_run_whose_base_is_gone_is_exported_as_stored(speed_run, capsys):
    save_cast_base("mixtral")
    export_of_base(speed_run)
    shutil.rmtree("base")
    assert exported("tiny-001", out="later").dtype == torch.float32
    assert "can't be read from here" in capsys.readouterr().out
    assert_like_base("later", "fp32")


def test_generation_from_an_export_stops_at_the_end_of_a_turn(speed_run, pretrained_folder):
    tokenizer = AutoTokenizer.from_pretrained(shutil.copytree(pretrained_folder, "base"))
    tokenizer.add_tokens(["<turn>"], special_tokens=True)
    tokenizer.chat_template = "The base's own"
    tokenizer.save_pretrained("base")
    Path("base/chat_template.json").write_text('{"chat_template": "Its processor\'s"}')
    template = "{% for m in messages %}{{ m.content }}<turn>{% endfor %}"
    Path("turns.jinja").write_text(template)
    export_of_base(speed_run, with_lines(*PAIRS), "data.tokenizer=null", "data.chat_template=turns.jinja")
    assert GenerationConfig.from_pretrained("exported").eos_token_id == tokenizer.encode("<end><turn>")
    assert AutoTokenizer.from_pretrained("exported").chat_template == template
    assert not Path("exported/chat_template.json").exists()

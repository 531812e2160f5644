"""`load_safetensors`, against `from_pretrained`."""

import inspect
import json
import runpy
import sys
import weakref

import pytest
import torch
from safetensors.torch import save_file
from support.exports import config_in, tensors_in
from support.tiny_models import tiny_model
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from speed_strategy import load_safetensors
from speed_strategy.checkpoint.weight_conversion import to_file_names
from speed_strategy.zero.state_dict.lazy_tensor import LazyTensor, blocks


def loaded(folder, auto=AutoModelForCausalLM):
    with torch.device("meta"):
        model = auto.from_config(AutoConfig.from_pretrained(folder))
    load_safetensors(model, folder)
    return model


def assert_loads_as_from_pretrained(folder, auto=AutoModelForCausalLM):
    expected, report = auto.from_pretrained(folder, output_loading_info=True)
    assert not report["missing_keys"]
    torch.testing.assert_close(loaded(folder, auto).state_dict(), expected.state_dict(), rtol=0, atol=0)


def rewrite(folder, change):
    save_file(change(tensors_in(folder)), folder / "model.safetensors")


@pytest.mark.parametrize(
    "family", ["mixtral", "qwen3_moe", "gpt_neox", "gemma3", "qwen3_5", "gpt2", "llama4", "exaone"]
)
def test_renamed_fused_and_tied_weights_load_from_shards(family, tmp_path):
    """Of a Qwen3.5 or a Llama 4, this class has only the text part."""
    tiny_model(family).save_pretrained(tmp_path, max_shard_size="20KB")
    assert_loads_as_from_pretrained(tmp_path)


def test_a_multimodal_class_gets_its_tower(tmp_path):
    tiny_model("qwen3_5").save_pretrained(tmp_path)
    assert_loads_as_from_pretrained(tmp_path, AutoModelForImageTextToText)


def test_more_than_ten_experts_keep_their_order(tmp_path):
    tiny_model("mixtral", num_local_experts=12).save_pretrained(tmp_path)
    assert_loads_as_from_pretrained(tmp_path)


def test_the_configuration_may_name_the_file(tmp_path):
    tiny_model("llama").save_pretrained(tmp_path)
    (tmp_path / "model.safetensors").rename(tmp_path / "other.safetensors")
    config = config_in(tmp_path) | {"transformers_weights": "other.safetensors"}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert_loads_as_from_pretrained(tmp_path)


def test_legacy_names_load_from_a_torch_file(tmp_path):
    model = tiny_model("bert")
    model.config.save_pretrained(tmp_path)
    legacy = {key.replace("LayerNorm.weight", "LayerNorm.gamma"): t for key, t in model.state_dict().items()}
    torch.save(legacy, tmp_path / "pytorch_model.bin")
    assert_loads_as_from_pretrained(tmp_path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda files: {k: t for k, t in files.items() if "experts.3." not in k}, r"has shape \(4, .*but \(3, "),
        (
            lambda files: {k: t for k, t in files.items() if "experts.3.w1" not in k},
            "gate_up_proj don't fit each other",
        ),
        (
            lambda files: {k.replace("experts", "x"): t for k, t in files.items()},
            "lacks .*experts.* and has .*Build the",
        ),
        (lambda files: files | {"lm_head.weight": torch.ones(384, 32)}, "are tied in the module, but differ"),
        (lambda files: files | {"model.layers.0.self_attn.q_proj.weight_scale_inv": torch.ones(1)}, "is quantized"),
    ],
)
def test_files_that_would_leave_wrong_weights_are_refused(change, message, tmp_path):
    tiny_model("mixtral", tie_word_embeddings=True).save_pretrained(tmp_path)
    rewrite(tmp_path, change)
    with pytest.raises(ValueError, match=message) as raised:
        loaded(tmp_path)
    assert "strict" not in str(raised.value)


def test_a_conversion_reads_each_weight_once_and_lets_go_of_it():
    model, read, most_alive = tiny_model("mixtral", num_hidden_layers=6), [], 0

    def deferred(weight):
        def span(start, stop):
            values = weight.flatten()[start:stop].clone()
            read.append(weakref.ref(values.untyped_storage()))
            return values

        return LazyTensor(weight, span)

    tensors = to_file_names(model, {name: deferred(weight) for name, weight in model.state_dict().items()})
    assert not read
    for tensor in tensors.values():
        for _ in blocks(tensor):
            most_alive = max(most_alive, sum(storage() is not None for storage in read))
    assert (len(read), most_alive) == (len(model.state_dict()), 1)


def test_it_needs_no_transformers(monkeypatch, tmp_path):
    saved, loaded = torch.nn.Linear(2, 3), torch.nn.Linear(2, 3)
    save_file(saved.state_dict(), tmp_path / "model.safetensors")
    monkeypatch.setitem(sys.modules, "transformers", None)
    runpy.run_path(inspect.getfile(inspect.unwrap(load_safetensors)))["load_safetensors"](loaded, tmp_path)
    assert torch.equal(loaded.weight, saved.weight)

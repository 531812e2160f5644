"""Recipes on quantised bases."""

import json
import os
import re
import sys
import weakref
from pathlib import Path

import pytest
import torch
from support.adapting import LORA, train, write_base
from support.cases import slow
from support.quantizing import NF4, ROUNDED, STEADY, assert_same_adapters, unbalanced, write_bases, write_rounded
from support.ranks import on_ranks
from support.runs import rows, tensors
from support.tiny_models import tiny_config
from transformers import LlamaConfig

from speed_strategy.cli.main import main
from speed_strategy.fusion.experts import matching
from speed_strategy.monitor.flops import ModelFlops
from speed_strategy.recipe.config.builtin import find_recipe
from speed_strategy.recipe.config.load import load_recipe
from speed_strategy.recipe.model.build import build_meta_model
from speed_strategy.recipe.model.quantization import layers
from speed_strategy.recipe.model.quantization.loading import plan_quantization
from speed_strategy.recipe.model.quantization.packing import import_bitsandbytes
from speed_strategy.zero import LazyTensor

pytestmark = pytest.mark.usefixtures("recipe_file")
STAGE_3 = ["speed.stage=3", "speed.min_sharded_size=1", "speed.bucket_size=500"]
OFFLOADED = ["speed.offload_parameters=true", "speed.offload_optimizer=true", "speed.nvme_path=."]
UNCHECKED = "speed.activation_checkpointing=false"


@pytest.mark.parametrize(
    ("family", "quantization", "options"),
    [
        ("llama", "nf4", ["model.lora.modules_to_save=[norm]"]),
        ("gpt2", "nf4", ["model.lora.bias=all", UNCHECKED]),
        ("gpt_oss", "nf4", [UNCHECKED]),
        ("mixtral", "int8", []),
        ("llama", "nf4", ["model.lora.use_dora=true"]),
        slow("qwen3_moe", "nf4", ["model.lora.target_modules=[q_proj]"]),
        slow("deepseek_v3", "nf4", []),
        slow("falcon", "nf4", ["trainer.strategy=ddp"]),
        slow("gpt2", "int8", ["model.lora.use_dora=true"]),
    ],
)
def test_a_run_trains_as_on_the_rounded_base(family, quantization, options, capsys):
    write_bases(family, quantization)
    train(*STEADY, *options, f"model.quantization={quantization}")
    train(*ROUNDED, *options, "trainer.strategy=ddp")
    assert_same_adapters("lora-001", "lora-002")
    assert len(set(re.findall(r"Model: .*", capsys.readouterr().out))) == 1


@pytest.mark.parametrize(("precision", "family"), [("bf16-mixed", "qwen3_moe"), ("bf16-true", "gpt_oss")])
def test_16_bits_leave_the_packed_weights_as_they_are(precision, family):
    write_bases(family)
    train(*NF4, "speed.save_frozen=true")
    train(*NF4, "speed.save_frozen=true", f"trainer.precision={precision}")
    exact, narrow = ({key: value for key, value in tensors(f"lora-00{n}").items() if "_nf4" in key} for n in (1, 2))
    assert len(exact) == 12 and all(map(torch.equal, exact.values(), narrow.values()))
    losses = [rows(run)[-1]["validation_loss"] for run in ("lora-001", "lora-002")]
    assert losses[1] == pytest.approx(losses[0], rel=5e-3) and losses[1] < rows("lora-002")[0]["validation_loss"] - 0.02


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("qwen3_moe", []),
        slow("qwen3_moe", [UNCHECKED, "speed.save_frozen=true", "speed.checkpoint=sharded"]),
        slow("gpt2", [UNCHECKED, "speed.save_frozen=true"]),
    ],
)
def test_stage_3_shards_the_base_and_resumes_on_other_ranks(family, options, tmp_path):
    write_bases(family)
    sharded = [*LORA, *NF4, *STAGE_3, *options, *unbalanced(family), "data.packing=false"]

    def run():
        os.chdir(tmp_path)
        bytes_of, seen = layers.QuantizedLayer.bytes_of, []

        def noting(layer, name):
            seen.append(type(layer.get_parameter(f"{name}_nf4")).__name__)
            return bytes_of(layer, name)

        layers.QuantizedLayer.bytes_of = noting
        assert main([*sharded, "trainer.devices=2"]) == 0
        return set(seen[seen.index("ShardedParameter") :])

    assert on_ranks(2, run) == [{"ShardedParameter"}] * 2
    alone = ["data.batch_size=4", "trainer.max_steps=3", "speed.checkpoint=single"]
    assert main([*sharded, *OFFLOADED, *alone, "resume=runs/lora-001"]) == 0
    train(*ROUNDED, *alone, *unbalanced(family), "data.packing=false", "trainer.strategy=ddp")
    assert_same_adapters("lora-002", "lora-003")
    assert any("_nf4" in name for name in tensors("lora-002")) == ("speed.save_frozen=true" in options)


@pytest.mark.parametrize(
    ("family", "option"), [("llama", "use_dora=true"), ("qwen3_moe", "r=2"), ("falcon", "r=2"), slow("gpt_oss", "r=2")]
)
def test_backward_keeps_no_unpacked_weight(family, option, monkeypatch):
    write_base(family)
    model = train("model.quantization=nf4", f"model.lora.{option}", "trainer.max_steps=1").train()
    unpack, made = layers.unpack, []

    def noting(*args):
        made.append(weakref.ref((weight := unpack(*args)).untyped_storage()))
        return weight

    monkeypatch.setattr(layers, "unpack", noting)
    ids = torch.arange(3, 12)[None]
    loss = model(input_ids=ids, labels=ids, use_cache=False).loss
    assert made and not any(storage() for storage in made)
    loss.backward()
    assert not any(storage() for storage in made)


@pytest.mark.parametrize("stage", [2, 3])
def test_full_weights_are_let_go_as_the_base_loads(stage, monkeypatch):
    write_base("llama")
    full, read, alive = LazyTensor.full, [], []

    def noting(tensor):
        values = full(tensor)
        if values.shape in ((32, 32), (32, 64)):  # The embedding and the head stay, and have another shape.
            alive.append(sum(storage() is not None for storage in read))
            read.append(weakref.ref(values.untyped_storage()))
        return values

    monkeypatch.setattr(LazyTensor, "full", noting)
    train(*NF4, f"speed.stage={stage}")
    assert len(alive) == 10 and max(alive) <= 1


@pytest.mark.parametrize("family", ["gpt_oss", slow("qwen3_moe")])
def test_quantised_experts_are_fused(family, monkeypatch):
    run, dtypes = matching.run_experts, []
    monkeypatch.setattr(matching, "run_experts", lambda *args: dtypes.append(args[3][0].dtype) or run(*args))
    write_base(family)
    train(*NF4, "trainer.precision=bf16-mixed", "trainer.max_steps=1")
    assert set(dtypes) == {torch.bfloat16}


@pytest.mark.parametrize(("family", "layer"), [("mamba", "dt_proj"), ("rwkv", "attention.output")])
def test_a_weight_that_other_modules_use_stays_as_it_is(family, layer):
    names = plan_quantization("nf4", tiny_config(family, 64), {}).names
    assert names and not any(layer in name for name in names)


def test_arithmetic_is_counted_as_without_quantisation():
    write_base("gpt2")
    plain, packed = (build_meta_model(load_recipe(find_recipe("lora"), [*LORA[2:], *each])) for each in ([], NF4))
    assert ModelFlops(packed).per_token(8) == ModelFlops(plain).per_token(8) > 0


def test_dpo_compares_with_the_quantised_base():
    write_bases("mixtral")
    pairs = ({"prompt": f"one {word}", "chosen": "two", "rejected": word} for word in ("one", "user", "one two") * 4)
    Path("pairs.jsonl").write_text("\n".join(map(json.dumps, pairs)))
    options = ["objective.name=dpo", "data.path=pairs.jsonl", "data.validation_fraction=0.2"]
    train(*NF4, *options)
    train(*ROUNDED, *options, "trainer.strategy=ddp")
    assert_same_adapters("lora-001", "lora-002")


@pytest.mark.parametrize("adapts", [True, False])
def test_a_teacher_is_quantised_too(adapts):
    write_base("mixtral")
    write_rounded(Path("base").rename("teacher"), "rounded-teacher")
    write_bases("llama")
    options = ["objective.name=distill", *([] if adapts else ["model.lora=null"])]
    train(*NF4, *options, "objective.teacher=teacher", *STAGE_3, *OFFLOADED)
    train(*(ROUNDED if adapts else STEADY), *options, "objective.teacher=rounded-teacher")
    torch.testing.assert_close(tensors("lora-001"), tensors("lora-002"), atol=1e-5, rtol=1e-5)


def test_the_estimate_and_stage_auto_count_packed_weights(capsys):
    LlamaConfig(num_hidden_layers=8, vocab_size=384).save_pretrained("large")
    options = ["model.pretrained=large", "data.tokenizer=builtin:bytes", "speed.stage=auto", "--gpu-memory=3GiB"]
    found = {}
    for name in ("lora", "qlora"):
        assert main(["estimate", name, *options, "data.sequence_length=256"]) == 0
        found[name] = capsys.readouterr().out
    assert len({re.search("Model: .*", text)[0] for text in found.values()}) == 1
    assert "1,619,001,344 frozen weights in 796" in found["qlora"] and "0.516 bytes each" in found["qlora"]
    assert "chooses stage 2." in found["qlora"] and "chooses stage 2." not in found["lora"]
    write_bases("qwen3_moe")
    train(*NF4, "speed.stage=auto")
    train(*ROUNDED)
    assert_same_adapters("lora-001", "lora-002")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["model.quantization=nf8"], "Valid: int8, nf4"),
        (["model.lora=null"], "without model.lora all are trained"),
        (["model.lora=null", "objective.name=dpo"], "without model.lora all are trained"),
    ],
)
def test_what_cannot_be_quantised_is_refused(options, message, capsys):
    write_base("llama")
    assert main(["estimate", *LORA[1:], *NF4, *options]) == 2
    assert message in capsys.readouterr().err


def test_importing_bitsandbytes_fetches_no_kernel(monkeypatch, tmp_path):
    fetched = []
    monkeypatch.setattr(pytest.importorskip("kernels"), "get_kernel", fetched.append)
    (tmp_path / "bitsandbytes.py").write_text("from kernels import get_kernel\nget_kernel('gemm')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "bitsandbytes")
    with pytest.raises(ImportError, match="runs no code from the Hub"):
        import_bitsandbytes()
    assert not fetched


def test_missing_bitsandbytes_is_explained(monkeypatch, capsys):
    write_base("llama")
    monkeypatch.setitem(sys.modules, "bitsandbytes", None)
    assert main([*LORA, *NF4]) == 2
    assert "pip install 'bitsandbytes>=" in capsys.readouterr().err

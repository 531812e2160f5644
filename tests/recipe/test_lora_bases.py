"""The `lora` recipe on bases of each kind and with peft's options. Its exports must be the model that it trained."""

import os

import pytest
import torch
from support.adapting import END, LORA, assert_exports_are, load, train, write_base
from support.cases import slow
from support.ranks import on_ranks
from support.runs import tensors
from transformers import AutoTokenizer

from speed_strategy import ops
from speed_strategy.cli.main import main
from speed_strategy.recipe.model.lora.plan import looks_unlearnt

pytestmark = pytest.mark.usefixtures("recipe_file")


def changed(run="lora-001"):
    """The base's weights that differ in the merged export."""
    base, merged = load("base").state_dict(), load(f"{run}-merged").state_dict()
    return {name for name in base if not torch.equal(base[name], merged[name])}


@pytest.mark.parametrize("family", ["qwen3_moe", "mixtral", slow("gpt_oss")])
def test_experts_get_adapters(family):
    base = write_base(family)
    assert_exports_are(train())
    experts = {name for name, param in base.named_parameters() if ".experts." in name and param.ndim == 3}
    assert experts and experts <= changed()


@pytest.mark.parametrize("family", ["gemma3", "qwen3_5"])
def test_ddp_adapts_only_what_text_reaches_in_a_multimodal_base(family):
    write_base(family)
    assert_exports_are(train("trainer.strategy=ddp"))
    assert all("language_model" in name or "lm_head" in name for name in changed())


@pytest.mark.parametrize(
    ("family", "option", "name"),
    [
        ("llama", "use_dora=true", "lora_magnitude_vector"),
        ("llama", "modules_to_save=[norm, lm_head]", "lm_head.modules_to_save"),
        ("gemma2", "modules_to_save=[embed_tokens]", "embed_tokens.modules_to_save"),
        ("llama", "target_modules=[embed_tokens, q_proj]", "lora_embedding_A"),
        ("llama", "init_lora_weights=nora", "lora_B"),
        ("llama", "init_lora_weights=orthogonal", "lora_B"),
        ("gpt2", "bias=all", "ln_f.bias"),
        ("mixtral", "target_parameters=[experts.down_proj]", "experts.lora_A"),
        ("qwen3_moe", "target_modules=[q_proj, gate_proj, up_proj]", "experts.lora_A"),
    ],
)
def test_peft_s_options_are_passed_on(family, option, name):
    write_base(family)
    assert_exports_are(train(f"model.lora.{option}"))
    assert any(name in key for key in tensors("lora-001"))


@pytest.mark.parametrize(("family", "option"), [("mixtral", "use_dora=true"), ("dbrx", "r=2")])
def test_a_run_says_when_peft_cannot_adapt_the_experts(family, option, capsys):
    write_base(family)
    train(f"model.lora.{option}")
    assert "The experts get no adapters" in capsys.readouterr().out
    assert not any("experts" in name for name in tensors("lora-001"))


def test_no_kernel_is_fetched_from_the_hub():
    write_base("llama")
    assert not train().use_kernels


def test_ranks_and_blocks_can_be_chosen():
    write_base("llama", unlearnt=())
    assert_exports_are(train("model.lora={r: 2, rank_pattern: {v_proj: 3}, layers_to_transform: [1]}"))
    ranks = {key: len(value) for key, value in tensors("lora-001").items() if "lora_A" in key}
    assert len(ranks) == 7 and all(".1." in key and rank == 2 + ("v_proj" in key) for key, rank in ranks.items())


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("megatron_core=os", "has peft import other code"),
        ("init_lora_weights=pissa", "change the base's weights"),
        ("use_dorra=true", "Did you mean 'use_dora'"),
        ("modules_to_save=[nrom]", "has 'nrom', but the model has no layer"),
        ("trainable_token_indices=[64]", "the model has 64 tokens"),
    ],
)
def test_options_that_cannot_work_are_refused(option, message, capsys):
    write_base("llama")
    assert main([*LORA, f"model.lora.{option}"]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("tied", [True, False])
def test_a_turn_s_end_that_the_base_never_learnt_is_learnt(tied, capsys):
    write_base("llama", tie_word_embeddings=tied)
    longer = ["trainer.max_steps=150", "optimizer.lr=0.01", "model.lora.r=8", "speed.activation_checkpointing=false"]
    model, frozen = train(*longer), train(*longer, "model.lora.trainable_token_indices=[]")
    assert capsys.readouterr().out.count("The base seems not to have learnt '<end>'") == 1
    ids = AutoTokenizer.from_pretrained("base").encode("<turn>user two<end><turn>assistant one", return_tensors="pt")
    chance, before = (each.eval()(input_ids=ids).logits[0, -1].softmax(0)[END] for each in (model, frozen))
    assert chance > 0.9 and before < 0.1
    assert_exports_are(model)
    base, merged = load("base"), load("lora-001-merged")
    for name in ("model.embed_tokens.weight", "lm_head.weight"):
        assert (base.get_parameter(name) != merged.get_parameter(name)).any(1).nonzero().tolist() == [[END]]


def test_each_way_in_which_a_row_goes_unlearnt_is_found():
    torch.manual_seed(0)
    # Learnt rows have near neighbours, but no twins.
    matrix = torch.randn(100, 256).repeat(5, 1) + 0.7 * torch.randn(500, 256) + 0.2
    matrix[0], matrix[1], matrix[2], matrix[3] = 0, matrix.mean(0), matrix[499], 1.2 * torch.randn(256)
    assert looks_unlearnt(matrix, list(range(8)), list(range(10, 90))).tolist() == [True] * 4 + [False] * 4


def test_the_head_and_the_loss_stay_fused_with_trained_rows(monkeypatch):
    calls, fused = [], ops.linear_cross_entropy
    monkeypatch.setattr(ops, "linear_cross_entropy", lambda *args, **kw: calls.append(1) or fused(*args, **kw))
    write_base("llama")
    train()
    assert len(calls) == 2


@pytest.mark.parametrize("family", ["qwen3_moe", slow("gemma3")])
def test_ranks_train_as_under_ddp_at_any_stage(family, tmp_path):
    write_base(family)

    def run():
        os.chdir(tmp_path)
        for option in ("trainer.strategy=ddp", "speed.stage=2", "speed={stage: 3, min_sharded_size: 1}"):
            assert main([*LORA, "trainer.devices=2", "model.lora.lora_dropout=0", option]) == 0

    on_ranks(2, run)
    expected = tensors("lora-001")
    for run_name in ("lora-002", "lora-003"):
        trained = tensors(run_name)
        assert any("trainable_tokens" in key for key in trained)
        torch.testing.assert_close(trained, {key: expected[key] for key in trained}, atol=1e-5, rtol=1e-4)

"""A recipe's run, exported for `from_pretrained`."""

import os
import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

from speed_strategy.recipe.cli import main
from speed_strategy.recipe.tokenizer import ByteTokenizer


def exported(run, *options):
    assert main(["export", f"runs/{run}/last.ckpt", "exported", *options]) == 0
    model, report = AutoModelForCausalLM.from_pretrained("exported", output_loading_info=True)
    assert not any(report.values())
    return model


def weights(run):
    saved = torch.load(f"runs/{run}/last.ckpt", weights_only=True)["state_dict"]
    return {name.removeprefix("model."): value for name, value in saved.items()}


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
    torch.testing.assert_close(model.state_dict(), weights("tiny-001"), rtol=0, atol=0)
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
    expected = {name: value.bfloat16() for name, value in weights("tiny-001").items()}
    torch.testing.assert_close(model.state_dict(), expected, rtol=0, atol=0)
    assert (model.config.resid_pdrop, model.generation_config.eos_token_id) == (0.25, [3, 4])
    ours, theirs = (AutoTokenizer.from_pretrained(folder) for folder in ("exported", pretrained_folder))
    assert ours.get_vocab() == theirs.get_vocab()


def test_an_export_to_the_working_folder_for_a_family_with_a_tokenizer_class_of_its_own(speed_run, monkeypatch):
    speed_run("model.config.model_type=qwen2", "model.config.num_key_value_heads=2")
    os.mkdir("here")
    monkeypatch.chdir("here")
    assert main(["export", "../runs/tiny-001/last.ckpt", "."]) == 0
    assert AutoTokenizer.from_pretrained(os.getcwd()).encode("hé w") == ByteTokenizer().encode("hé w")

import math
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support.recipes import sequences_of
from support.runs import checkpoint
from transformers import AutoConfig, AutoModelForCausalLM

from speed_strategy.recipe.backends.lightning import build_strategy
from speed_strategy.recipe.config.builtin import find_recipe
from speed_strategy.recipe.config.load import load_recipe
from speed_strategy.recipe.data.batches import TrainingBatches, collate


def load_model(run):
    """As docs/guides/running-recipes.md does it."""
    saved = checkpoint(run)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**saved["model_config"]))
    model.load_state_dict({key.removeprefix("model."): value for key, value in saved["state_dict"].items()})
    return model.eval()


def test_quickstart_on_two_ranks_reports_once_and_truly(recipe_file, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS")
    # Three validation sequences, one to a batch: the second rank runs out of them.
    sequences = sequences_of(load_recipe(find_recipe("quickstart")))
    fraction = 3 / (len(sequences.train) + len(sequences.validation))
    overrides = ["trainer.max_steps=3", "trainer.accelerator=cpu", "trainer.precision=32-true", "data.batch_size=1"]
    overrides += [f"data.validation_fraction={fraction}", "sample.max_new_tokens=8"]
    command = [sys.executable, "-m", "speed_strategy", "run", "quickstart", *overrides]
    result = subprocess.run(command, capture_output=True, encoding="utf-8", errors="replace", timeout=240)
    assert result.returncode == 0, result.stderr
    assert "Warning" not in result.stderr
    assert "GPU available" not in result.stderr
    assert result.stderr.count("stage 2") == 1, "the strategy's start-up lines are shown"
    for text in ("Ranks: 2 on cpu", "step 3/3  loss", "Validation perplexity:", "Training speed:", "The value of the"):
        assert result.stdout.count(text) == 1, result.stdout
    assert [path.as_posix() for path in Path("runs").glob("*/last.ckpt")] == ["runs/quickstart-001/last.ckpt"]

    held_out = collate(list(sequences.validation)[-3:])["input_ids"]
    expected = math.exp(load_model("quickstart-001")(input_ids=held_out, labels=held_out).loss.item())
    assert float(re.search(r"Validation perplexity: (\S+)", result.stdout)[1]) == pytest.approx(expected, abs=0.01)


def test_training_matches_a_plain_torch_loop(speed_run, recipe_file):
    status, _, error = speed_run(
        "data.batch_size=2",
        "trainer.accumulate_grad_batches=2",
        "trainer.gradient_clip_val=0.1",
        "trainer.validate_every_n_steps=3",
        "scheduler={name: linear, warmup_fraction: 0.5, final_lr_fraction: 0}",
    )
    assert status == 0, error
    trained = load_model("tiny-001")

    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(trained.config)
    groups = [{"params": [p for p in model.parameters() if p.ndim == n], "weight_decay": 0.1 * (n - 1)} for n in (1, 2)]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.95), eps=1e-4)
    rows = sequences_of(load_recipe(recipe_file)).train
    batches = TrainingBatches(rows=rows, seed=0, start=0, count=4, batch_size=4, rank=0, world_size=1)
    for batch, lr in zip(batches, [0.005, 0.01, 0.01, 0.005], strict=True):
        for group in optimizer.param_groups:
            group["lr"] = lr
        model(**batch).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        optimizer.zero_grad()
    torch.testing.assert_close(trained.state_dict(), model.state_dict(), atol=1e-5, rtol=0)


@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true"])
def test_single_step_is_validated_sampled_and_saved(speed_run, precision):
    prompt = "[bold]${x}\x1b[2J"
    status, output, error = speed_run(
        "trainer.max_steps=1", f"trainer.precision={precision}", f"sample.prompt={prompt}"
    )
    assert status == 0, error
    assert 50 < float(re.search(r"step 1/1  validation .* perplexity (\S+)", output)[1]) < 270
    assert "Sample:\n[bold]${x}\\x1b[2J" in output
    assert checkpoint("tiny-001")["global_step"] == 1


def test_resumed_run_matches_an_unbroken_one_and_overwrites_nothing(speed_run):
    options = ["scheduler={name: constant, warmup_fraction: 0}", "model.config.attention_dropout=0.2"]
    options += ["trainer.validate_every_n_steps=2", "trainer.accumulate_grad_batches=2"]
    speed_run(*options, "trainer.max_steps=2")
    speed_run(*options, "trainer.max_steps=7")
    _, output, _ = speed_run(*options, "trainer.max_steps=7", "resume=runs/tiny-001/last.ckpt")
    assert re.findall(r"step (\d)/7  validation", output) == ["2", "4", "6", "7"]
    first, unbroken, resumed = (checkpoint(f"tiny-00{number}") for number in (1, 2, 3))
    assert first["global_step"] == 2
    torch.testing.assert_close(resumed["state_dict"], unbroken["state_dict"], atol=0, rtol=0)


def test_resumed_run_takes_its_options_from_the_recipe(speed_run):
    speed_run("trainer.max_steps=2")
    options = ["optimizer.lr=0.002", "scheduler.name=constant", "trainer.accumulate_grad_batches=3"]
    _, output, _ = speed_run(*options, "trainer.max_steps=8", "resume=runs/tiny-001/last.ckpt")
    assert re.findall(r"step (\d)/8  validation", output) == ["2", "8"]
    saved = checkpoint("tiny-002")
    assert saved["sequences_seen"] == 2 * 4 + 6 * 12
    assert saved["optimizer_states"][0]["param_groups"][0]["lr"] == 0.002


EARLIER = "resume=runs/tiny-001/last.ckpt"


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ([EARLIER], "already at step 4"),
        ([EARLIER, "trainer.max_steps=5", "model.config.hidden_size=32"], "is of another model"),
        ([EARLIER, "trainer.max_steps=5", "optimizer.name=lion"], "has the state of adamw"),
        (["resume=other.ckpt"], "not written by `speed run`"),
        (["resume=object.ckpt"], "could run code"),
        (["resume=text.txt"], "resume=text.txt is not a checkpoint"),
        (["resume=runs"], "is not a file"),
    ],
)
def test_unusable_checkpoint_is_refused(speed_run, overrides, message):
    speed_run("sample.max_new_tokens=0")
    torch.save({"state_dict": {}}, "other.ckpt")
    torch.save({"state_dict": Path()}, "object.ckpt")
    status, _, error = speed_run(*overrides)
    assert status == 2
    assert message in error


def test_pretrained_folder_is_fine_tuned_in_fp32_with_its_tokenizer(speed_run, pretrained_folder):
    overrides = [f"model.pretrained={pretrained_folder}", "model.config={resid_pdrop: 0.25}", "optimizer.lr=1e-5"]
    status, output, error = speed_run(*overrides, "sample={prompt: The number, max_new_tokens: 99}")
    assert status == 0, error
    assert "Sample:\nThe number" in output
    trained, original = load_model("tiny-001"), AutoModelForCausalLM.from_pretrained(pretrained_folder).float()
    assert trained.config.resid_pdrop == 0.25
    torch.testing.assert_close(trained.state_dict(), original.state_dict(), atol=1e-4, rtol=0)
    assert not torch.equal(trained.lm_head.weight, original.lm_head.weight)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("model.config.hiden_size=8", "Did you mean 'hidden_size'"),
        ("model.config.rope_parameters.rope_thta=8.0", "Did you mean 'rope_theta'"),
        ("model.config.attn_implementation=eager", "Use model.attn_implementation"),
        ("model.config.model_type=lama", "Did you mean 'llama'"),
        ("model.config.hidden_size=wide", "hidden_size"),
        ("model.config.num_attention_heads=3", "attention heads"),
        ("model.config.num_attention_heads=4 model.config.num_key_value_heads=3", "num_key_value_heads is 3"),
        ("model.config.head_dim=3", "model.config"),
        ("model.config.attention_dropout=2.0", "model.config.attention_dropout must be at least 0 and below 1"),
        ("model.config.hidden_act=siluu", "Did you mean 'silu'"),
        ("speed.param_dtype=bf16", 'needs precision="bf16-mixed"'),
        ("model.config.num_hidden_layers=-1", "model.config.num_hidden_layers must be at least 1"),
        ("model.config.vocab_size=100", "The tokenizer has 257 tokens"),
        ("model.config.max_position_embeddings=8", "data.sequence_length is 16"),
        ("model.config.max_position_embeddings=16 sample.prompt=0123456789abcdef", "sample.prompt has 16 tokens"),
        ("model.pretrained=PRETRAINED", "Add model.config=null"),
        ("model.pretrained=PRETRAINED model.config=null model.config.n_layer=2", "lacks 12 of the model's weights"),
        ("model.pretrained=PRETRAINED model.config=null model.config.n_embd=32", "in another shape"),
        ("model.pretrained=./absent model.config=null", "model.pretrained=./absent"),
        ("data.tokenizer=builtin:byte", "Did you mean 'builtin:bytes'"),
        ("data.sequence_length=1000", "text.txt is too short"),
        ("trainer.strategy=sped", "Did you mean 'speed'"),
        ("trainer.strategy=speed_stage_1 speed.stage=2", "speed_stage_1 means stage=1, but speed.stage is 2"),
        ("trainer.precision=16-mixed", "16-mixed needs a GPU"),
        ("output_dir=text.txt", "Set output_dir to a writable folder"),
    ],
)
def test_bad_input_fails_in_one_line_before_anything_starts(speed_run, pretrained_folder, overrides, message):
    overrides = [override.replace("PRETRAINED", str(pretrained_folder)) for override in overrides.split()]
    status, output, error = speed_run(*overrides)
    assert (status, output, error.count("\n")) == (2, "", 1)
    assert message in error
    assert {path.name for path in Path("runs").glob("*")} <= {"tokens"}


def test_model_folder_without_a_tokenizer_is_refused(speed_run, pretrained_folder):
    AutoModelForCausalLM.from_pretrained(pretrained_folder).save_pretrained("bare")
    status, _, error = speed_run("model.pretrained=bare", "model.config=null")
    assert status == 2
    assert "Set data.tokenizer" in error


def test_code_in_a_model_folder_is_not_run(speed_run, folder_with_code):
    status, _, error = speed_run(f"model.pretrained={folder_with_code}", "model.config=null")
    assert status == 2
    assert "Cannot load model.pretrained" in error
    assert not Path("ran").exists()


def test_missing_transformers_is_explained(speed_run, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    status, _, error = speed_run()
    assert status == 2
    assert "pip install" in error


def test_speed_section_adds_to_the_named_strategy(recipe_file):
    strategy = build_strategy(load_recipe(recipe_file, ["trainer.strategy=speed_stage_1", "speed.bucket_size=64"]))
    assert (strategy.config.stage, strategy.config.bucket_size) == (1, 64)

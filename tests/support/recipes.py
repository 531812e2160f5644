import json
import logging
import os
import shutil
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch.distributed as dist
from lightning.pytorch.utilities.rank_zero import rank_zero_module

from speed_strategy.cli.main import main
from speed_strategy.recipe.config.builtin import find_recipe
from speed_strategy.recipe.config.load import read_values
from speed_strategy.recipe.data.sequences import load_sequences
from speed_strategy.recipe.data.tokenizer import load_tokenizer

# Without `peak_flops`, a third of each run would go to measuring that.
TINY_RECIPE = """\
model:
  config: {model_type: llama, hidden_size: 16, intermediate_size: 32, num_hidden_layers: 1, num_attention_heads: 2}
data: {path: text.txt, sequence_length: 16, batch_size: 4, validation_fraction: 0.1}
optimizer: {lr: 1e-2, eps: 1e-4}
trainer: {max_steps: 4, accelerator: cpu, devices: 1, precision: 32-true, peak_flops: 1e12}
sample: {max_new_tokens: 4}
"""
TEXT = " ".join(f"The number after {number} is {number + 1}." for number in range(40))


def sequences_of(recipe):
    return load_sequences(recipe, load_tokenizer(recipe))


@pytest.fixture
def recipe_file(tmp_path, monkeypatch, request) -> Path:
    """A recipe that trains in this process in a moment, in an otherwise empty working folder."""
    # Drawing the plot for one save takes as long as the rest of the run.
    if find_spec("matplotlib") and not request.node.get_closest_marker("plots"):
        monkeypatch.setattr("speed_strategy.recipe.run.plot.draw", lambda *_: "")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "text.txt").write_text(TEXT, encoding="utf-8")
    (tmp_path / "tiny.yaml").write_text(TINY_RECIPE, encoding="utf-8")
    return Path("tiny.yaml")


@pytest.fixture
def speed_run(recipe_file, capsys, monkeypatch):
    """Runs the tiny recipe with overrides, and gives the exit status, stdout and stderr."""

    def run(*overrides: str) -> tuple[int, str, str]:
        capsys.readouterr()
        status = main(["run", str(recipe_file), *overrides])
        return status, *capsys.readouterr()

    # The command quietens these loggers for the rest of its process, which here is everyone's.
    loggers = [logging.getLogger(name) for name in ("lightning.pytorch", "lightning.fabric", "transformers")]
    loggers.append(rank_zero_module.log)
    monkeypatch.setattr(rank_zero_module.log, "filters", [])
    levels, environment = [logger.level for logger in loggers], dict(os.environ)
    yield run
    if dist.is_initialized():  # DDP makes a group even of one rank.
        dist.destroy_process_group()
    for logger, level in zip(loggers, levels, strict=True):
        logger.setLevel(level)
    for name in os.environ.keys() - environment.keys() - {"PYTEST_CURRENT_TEST"}:
        del os.environ[name]


@pytest.fixture
def run(speed_run):
    """The same for a run that must succeed, and gives its stdout."""

    def run(*overrides):
        status, output, error = speed_run(*overrides)
        assert status == 0, error
        return output

    return run


@pytest.fixture(scope="session")
def pretrained_folder(tmp_path_factory) -> Path:
    """A GPT-2 saved in bf16 with a tokenizer of its own, as a download would be."""
    import torch
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
    from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast

    folder = tmp_path_factory.mktemp("a pretrained model")
    bpe = Tokenizer(models.BPE())
    bpe.pre_tokenizer, bpe.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    bpe.train_from_iterator([TEXT], trainers.BpeTrainer(vocab_size=40, special_tokens=["<end>"], show_progress=False))
    PreTrainedTokenizerFast(tokenizer_object=bpe, eos_token="<end>").save_pretrained(folder)
    config = GPT2Config(vocab_size=48, n_embd=16, n_layer=1, n_head=2, n_positions=32, bos_token_id=0, eos_token_id=0)
    torch.manual_seed(0)
    GPT2LMHeadModel(config).to(torch.bfloat16).save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def chat_folder(pretrained_folder, tmp_path_factory) -> Path:
    """The same tokenizer with a chat template, and a model of two blocks."""
    import torch
    from transformers import AutoConfig, GPT2LMHeadModel

    folder = shutil.copytree(pretrained_folder, tmp_path_factory.mktemp("chat") / "model")
    torch.manual_seed(1)
    GPT2LMHeadModel(AutoConfig.from_pretrained(folder, n_layer=2)).save_pretrained(folder)
    turn = "{{ m.content + (' is' if m.role == 'user' else '.' + eos_token) }}{{ ' ' if m.role == 'user' }}"
    (folder / "chat_template.jinja").write_text("{% for m in messages %}" + turn + "{% endfor %}")
    return folder


@pytest.fixture
def folder_with_code(tmp_path) -> Path:
    """A model folder that asks transformers to import a file in it, which would leave a file called `ran`."""
    folder = tmp_path / "custom"
    folder.mkdir()
    (folder / "custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()")
    (folder / "config.json").write_text(json.dumps({"model_type": "own", "auto_map": {"AutoConfig": "custom.Config"}}))
    return folder


SECTIONS = {
    "curriculum": "{by_percentile: {vocab_rarity: {start: 20, end: 100, steps: 6}}}",
    "sequence_length_warmup": "{schedule: {values: [4, 8, 16], until: [2, 4]}, mode: reshape}",
    "token_budget": "{max_tokens: 40, lr_scaling: sqrt, base_batch_size: 4}",
    "token_dropping": "{schedule: {start: 2, end: 12, steps: 7}}",
}


def with_sections(*names: str) -> list[str]:
    """Overrides for seven steps on documents of many lengths, which this writes to the working folder."""
    lines = (json.dumps({"text": TEXT[7 * number :][: 1 + number % 19]}) for number in range(60))
    Path("documents.jsonl").write_text("\n".join(lines), encoding="utf-8")
    return [
        "data.path=documents.jsonl", "data.packing=false", "model.config.num_hidden_layers=3", "seed=3",
        "trainer.max_steps=7", "trainer.validate_every_n_steps=3", "trainer.accumulate_grad_batches=2",
        "scheduler={name: constant, warmup_fraction: 0}", "sample.max_new_tokens=0",
        *(f"{name}={SECTIONS[name]}" for name in names),
    ]  # fmt: skip


def conversation(*texts: str) -> dict:
    return {"messages": [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]}


def with_lines(*lines: dict) -> str:
    """The override for these JSON lines, which this writes to the working folder."""
    Path("lines.jsonl").write_text("\n".join(map(json.dumps, lines)), encoding="utf-8")
    return "data.path=lines.jsonl"


PAIRS = [{"prompt": f"After {number}{'?' * (number % 5)}", "response": f" is {number + 1}."} for number in range(60)]


def shrunk(name: str, chat_folder: Path) -> list[str]:
    """Overrides that make a built-in recipe small and offline, and keep its other settings."""
    values = read_values(find_recipe(name))
    overrides = ["trainer.max_steps=2", "trainer.devices=1", "trainer.accelerator=cpu", "trainer.peak_flops=1e12"]
    if "model" not in values:
        return overrides
    overrides += ["data.sequence_length=32", "data.batch_size=2"]
    if values.get("sample", {}).get("max_new_tokens") != 0:
        overrides += ["sample.max_new_tokens=2"]
    if "teacher" in values.get("objective", {}):
        overrides += [f"objective.teacher={chat_folder}"]
    if name == "dpo":
        pairs = ({"prompt": pair["prompt"], "chosen": pair["response"], "rejected": " 0"} for pair in PAIRS)
        return [*overrides, f"model.pretrained={chat_folder}", with_lines(*pairs)]
    if "pretrained" in values["model"]:
        return [*overrides, f"model.pretrained={chat_folder}", with_lines(*PAIRS)]
    config = values["model"]["config"]
    sizes = {"hidden_size": 24, "intermediate_size": 32, "num_hidden_layers": 3, "num_attention_heads": 2}
    sizes |= {"num_key_value_heads": 1, "n_embd": 24, "n_layer": 2, "n_head": 2, "vocab_size": 384}
    overrides += [f"model.config.{key}={size}" for key, size in sizes.items() if key in config]
    return [*overrides, "data.path=text.txt", "data.tokenizer=null"]

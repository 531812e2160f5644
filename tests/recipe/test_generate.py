import functools
import shutil
from pathlib import Path

import pytest
import torch
from support.recipes import PAIRS, shrunk, with_lines
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig, GPT2LMHeadModel

from speed_strategy.cli.main import main
from speed_strategy.recipe.text import printable


@pytest.fixture
def speed(capsys):
    def command(*arguments):
        capsys.readouterr()
        return main(list(arguments)), *capsys.readouterr()

    return command


def greedy(folder, prompt, count, chat=False):
    """By transformers alone, without fusion or a cache."""
    model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    if chat:
        messages = [{"role": "user", "content": prompt}]
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    ids = tokenizer.encode(prompt, add_special_tokens=not chat)
    start = len(ids)
    for _ in range(count):
        ids.append(int(model(torch.tensor([ids]), use_cache=False).logits[0, -1].argmax()))
        if ids[-1] == tokenizer.eos_token_id:
            break
    return printable(tokenizer.decode(ids[start:], skip_special_tokens=True), "utf-8") + "\n"


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.ours, self.lengths = set(), []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace not in ("aten", "prim"):
            self.ours.add(func.__name__)
        if func is torch.ops.aten.embedding.default:
            self.lengths.append(args[1].shape[-1])
        return func(*args, **kwargs or {})


@pytest.mark.parametrize("checkpoint", ["single", "sharded"])
def test_fused_ops_and_a_cache_give_the_plain_model_s_greedy_tokens(speed_run, speed, checkpoint):
    sizes = [
        "model.config.hidden_size=64",
        "model.config.intermediate_size=64",
        "model.config.tie_word_embeddings=true",
    ]
    speed_run(*sizes, "trainer.max_steps=12", f"speed.checkpoint={checkpoint}", "sample.max_new_tokens=0")
    speed("export", "runs/tiny-001", "exported")
    prompt = "The number after 7 is 8. " * 11
    with Calls() as calls:
        status, output, error = speed(
            "generate", "runs/tiny-001", "--prompt", prompt, "--temperature=0", "--device=cpu"
        )
    assert status == 0, error
    assert output == greedy("exported", prompt, 100)
    assert calls.lengths == [len(prompt)] + [1] * 99
    assert all(any(part in name for name in calls.ours) for part in ("norm", "activation", "rota")), calls.ours


def test_a_lora_run_on_chats_answers_as_its_merged_export(speed_run, speed, chat_folder):
    speed("run", "lora", *shrunk("lora", chat_folder), "optimizer.lr=0.3", "trainer.precision=32-true")
    assert speed("export", "runs/lora-001/last.ckpt", "exported")[0] == 0
    status, output, error = speed("generate", "runs/lora-001", "--prompt=The number", "--top-k=1", "--max-new-tokens=9")
    assert status == 0, error
    assert output == greedy("exported", "The number", 9, chat=True)
    assert output != greedy(chat_folder, "The number", 9, chat=True)


@pytest.mark.parametrize(
    ("in_config", "in_generation_config", "closing", "expected"),
    [
        (0, [0], "<end>", "1234"),
        (0, [0, 41], "<end>", "12"),
        (41, None, "<end>", "12"),
        (41, [0], "<end>", "1234"),
        (0, [0], "3<turn> <other>", "123"),
        (0, [0], "2", "1234"),
    ],
)
def test_it_stops_at_the_model_s_end_tokens_and_at_the_end_of_a_turn(
    speed_run, speed, pretrained_folder, monkeypatch, in_config, in_generation_config, closing, expected
):
    folder = shutil.copytree(pretrained_folder, Path("model"))
    tokenizer, model = AutoTokenizer.from_pretrained(folder), AutoModelForCausalLM.from_pretrained(folder)
    tokenizer.add_tokens(["<turn>", "<other>"], special_tokens=True)
    assert tokenizer.convert_tokens_to_ids(["<end>", "<turn>", "<other>"]) == [0, 40, 41]
    turn = "{{ m.content + ('" + closing + "' if m.role == 'assistant' else ' is ') }}"
    tokenizer.chat_template = "{% for m in messages %}" + turn + "{% endfor %}"
    tokenizer.save_pretrained(folder)
    model.config.eos_token_id = in_config
    model.config.save_pretrained(folder)
    (folder / "generation_config.json").unlink()
    if in_generation_config:
        GenerationConfig(eos_token_id=in_generation_config).save_pretrained(folder)

    said = tokenizer.convert_tokens_to_ids(["1", "2", "<other>", "3", "<turn>", "4", "<end>", "5"])
    forward = GPT2LMHeadModel.forward

    @functools.wraps(forward)
    def reciting(self, input_ids, **options):
        output = forward(self, input_ids, **options)
        if options.get("use_cache"):
            self.place = 0 if input_ids.shape[1] > 1 else self.place + 1
            output.logits[0, -1, said[self.place]] = 1e4
        return output

    monkeypatch.setattr(GPT2LMHeadModel, "forward", reciting)
    options = [f"model={{pretrained: {folder}}}", with_lines(*PAIRS), "trainer.max_steps=1"]
    status, output, error = speed_run(*options, "sample={prompt: The, max_new_tokens: 8}")
    assert status == 0, error
    assert output.endswith(f"Sample:\nThe\n\n{expected}\n")
    assert speed("generate", "runs/tiny-001", "--prompt=The", "--max-new-tokens=8")[1] == f"{expected}\n"


def test_the_seed_decides_the_sample_and_text_stays_text(speed_run, speed):
    after_training = speed_run('sample={prompt: "\\e[2J", max_new_tokens: 30}')[1]
    command = ["generate", "runs/tiny-001/last.ckpt", "--prompt=\x1b[2J", "--max-new-tokens=30", "--device=cpu"]
    first, other = speed(*command)[1], speed(*command, "--seed=1", "--dtype=bf16")[1]
    assert after_training.endswith(f"Sample:\n\\x1b[2J{first}")
    assert first != other
    assert speed(*command, "--temperature=1e-45") == speed(*command, "--temperature=0")


def test_code_that_a_checkpoint_names_is_not_imported(speed_run, speed, monkeypatch):
    speed_run()
    Path("planted.py").write_text("open('ran', 'w').close()")
    monkeypatch.syspath_prepend(".")
    expected, checkpoint = speed("generate", "runs/tiny-001"), torch.load("runs/tiny-001/last.ckpt")
    # transformers refuses this name, if it gets it. One with a slash would send it to the Hub.
    checkpoint["model_config"] |= {"attn_implementation": "planted", "auto_map": {"AutoConfig": "planted.C"}}
    torch.save(checkpoint, "changed.ckpt")
    assert speed("generate", "changed.ckpt") == expected
    assert speed("export", "changed.ckpt", "exported")[0] == 0
    assert "planted" not in Path("exported/config.json").read_text()
    checkpoint["recipe"]["model"] |= {
        "pretrained": ".",
        "lora": {"megatron_core": "planted", "megatron_config": {1: 1}},
    }
    torch.save(checkpoint, "changed.ckpt")
    for command in (["generate", "changed.ckpt"], ["export", "changed.ckpt", "refused"]):
        status, _, error = speed(*command)
        assert (status, "model.lora" in error) == (2, True), error
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["runs"], "no checkpoint at"),
        (["absent"], "no checkpoint at"),
        (["text.txt"], "text.txt"),
        (["runs/tiny-001", "--prompt", "x" * 16], "--prompt has 16 tokens"),
    ],
)
def test_bad_input_is_one_line(speed_run, speed, arguments, message):
    speed_run("model.config.max_position_embeddings=16", "trainer.max_steps=1")
    status, output, error = speed("generate", *arguments)
    assert (status, output, error.count("\n"), message in error) == (2, "", 1, True), error


def test_a_temperature_must_be_a_number(speed):
    with pytest.raises(SystemExit):
        speed("generate", "runs/tiny-001", "--temperature=nan")

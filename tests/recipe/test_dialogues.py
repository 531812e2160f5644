"""Chats and responses: only the answers are learnt."""

import json
import math
import re
from pathlib import Path

import pytest
import torch
from support.recipes import PAIRS, SECTIONS, conversation, sequences_of, with_lines
from support.runs import tensors
from tokenizers.processors import TemplateProcessing
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from speed_strategy.recipe.config.load import load_recipe
from speed_strategy.recipe.config.techniques import metrics_of
from speed_strategy.recipe.data.batches import collate
from speed_strategy.recipe.data.chat.dialogues import encode_prompt
from speed_strategy.recipe.data.loader import TrainingData
from speed_strategy.recipe.data.tokenizer import load_tokenizer
from speed_strategy.recipe.errors import RecipeError
from speed_strategy.recipe.run.analysis import analyze

LONG = "data.sequence_length=200"
CHATML = "data.chat_template=builtin:chatml"
# As those of reasoning models do, it shows the thinking of the last answer only.
REWRITING = (
    "{% for m in messages %}{{ m.role[0] }}:{{ m.content if loop.last else m.content.split('|')[-1] }};{% endfor %}"
    "{{ 'a:' if add_generation_prompt }}"
)


def test_only_the_assistant_s_turns_are_learnt(marked):
    chat = conversation("世?", "é!", "é!", "b", "unanswered")
    chat["messages"].insert(0, {"role": "system", "content": "s"})
    assert marked([chat], CHATML) == [
        "<|im_start|>system\ns<|im_end|>\n<|im_start|>user\n世?<|im_end|>\n<|im_start|>assistant\n[é!<|im_end|>\n]"
        "<|im_start|>user\né!<|im_end|>\n<|im_start|>assistant\n[b<|im_end|>\n$]"
    ]


def test_pair_is_joined_as_it_is_unless_there_is_a_template(marked):
    pair, fields = {"q": "a", "r": "b", "text": "ignored"}, ["data.prompt_field=q", "data.response_field=r"]
    assert marked([pair], *fields) == ["a[b$]"]
    assert marked([pair], *fields, CHATML) == marked([conversation("a", "b")], CHATML)


def test_line_with_a_text_field_is_text_unless_the_format_says_otherwise(marked):
    line = {"prompt": "a", "response": "b", "text": "c"}
    assert (marked([line]), marked([line], "data.format=chat")) == (["[c$]"], ["a[b$]"])


def test_template_that_rewrites_earlier_turns_gives_an_example_for_each_answer(marked):
    Path("my.jinja").write_text(REWRITING)
    texts = marked([conversation("1", "hm|2", "3", "so|4"), conversation("5", "6")], "data.chat_template=my.jinja")
    assert texts == ["u:1;a:[hm|2;$]", "u:1;a:2;u:3;a:[so|4;$]", "u:5;a:[6;$]"]


def test_tokenizer_s_own_template_is_used_and_no_token_is_part_prompt_and_part_answer(marked, chat_folder):
    lines, tokenizer = [{"prompt": "The number", "response": "after 1"}], f"data.tokenizer={chat_folder}"
    assert marked(lines, tokenizer) == ["The number is [after 1.$]"]
    assert marked(lines, tokenizer, "data.chat_template=builtin:none") == ["The number[after 1$]"]


def test_answer_with_a_weight_of_0_is_not_learnt(marked):
    Path("my.jinja").write_text(REWRITING)
    chat = conversation("1", "2", "3", "4")
    chat["messages"][1]["weight"], chat["messages"][3]["weight"] = 0, 1
    assert marked([chat], "data.chat_template=my.jinja") == ["u:1;a:2;u:3;a:[4;$]"]


def test_content_in_parts_is_their_text(marked):
    Path("my.jinja").write_text("{% for m in messages %}{{ m.content | trim }};{% endfor %}")
    parts = [{"type": "text", "text": text} for text in "ab"]
    assert marked([conversation(parts, parts[1:])], "data.chat_template=my.jinja") == ["ab;[b;$]"]


@pytest.mark.parametrize("own_tokenizer", [False, True])
def test_template_gets_the_line_s_tools(marked, chat_folder, own_tokenizer):
    Path("my.jinja").write_text("{{ tools[0].function.name if tools }}{{ messages | map(attribute='content') | join }}")
    tools = [{"type": "function", "function": {"name": "number"}}]
    lines = [conversation("1", "2") | {"tools": value} for value in (tools, None)]
    overrides = ["data.chat_template=my.jinja", *[f"data.tokenizer={chat_folder}"] * own_tokenizer]
    assert [re.sub(r"[][$]", "", text) for text in marked(lines, *overrides)] == ["number12", "12"]


@pytest.mark.parametrize("template", [CHATML, "data.chat_template=builtin:none", "data.chat_template=null"])
@pytest.mark.parametrize("adds_start", [False, True])
def test_start_token_comes_once_if_the_model_expects_one(recipe_file, chat_folder, template, adds_start):
    saved = AutoTokenizer.from_pretrained(chat_folder, bos_token="<s>")
    start = saved.bos_token_id
    if adds_start:
        saved.backend_tokenizer.post_processor = TemplateProcessing("<s> $A", special_tokens=[("<s>", start)])
        saved.chat_template = "{{ bos_token }}" + saved.chat_template
    saved.save_pretrained("words")
    recipe = load_recipe(recipe_file, [with_lines(*PAIRS[:2]), "data.tokenizer=words", template, LONG])
    sequences = sequences_of(recipe)
    prompt = encode_prompt("The", sequences.template, load_tokenizer(recipe))
    for ids in (sequences.train[0]["input_ids"].tolist(), prompt):
        assert [place for place, token in enumerate(ids) if token == start] == [0] * adds_start


def test_file_that_fills_one_sequence_is_split_by_examples(speed_run):
    status, output, error = speed_run(with_lines(*PAIRS[:5]), LONG)
    assert status == 0, error
    held_out = len(PAIRS[4]["prompt"] + PAIRS[4]["response"]) + 1
    assert f"and {held_out} for validation, 4 sequences of 200 a step, 16.00 passes in all" in output
    assert "has only one example" in speed_run(with_lines(PAIRS[0]), LONG)[2]


def test_packing_keeps_examples_whole_and_a_long_one_loses_its_end(marked):
    texts = [("a", "b"), ("cd", "e"), ("f", "g"), ("12345678", "h"), ("i", "123456789"), ("", "jk")]
    lines = [{"prompt": prompt, "response": response} for prompt, response in texts]
    packed = marked(lines, "data.sequence_length=8", "data.packing=true")
    assert packed == ["i[1234567]", "cd[e$]$[jk$]", "f[g$]a[b$]"]


@pytest.mark.parametrize(
    ("line", "overrides", "message"),
    [
        (conversation("a", "b"), [], "line 2: A conversation needs a chat template"),
        (conversation("a"), [CHATML], "line 2: 'messages' has no answer to learn"),
        ({"messages": [{"speaker": "human", "value": "a"}]}, [CHATML], "line 2: 'messages' must be a list of"),
        ({"messages": "a"}, [CHATML], "line 2: 'messages' must be a list of"),
        (conversation("a", "\ud83d"), [CHATML], "line 2: '\\ud83d' is half of a surrogate pair"),
        ({"prompt": "a", "reply": "b"}, [], "line 2: Unknown data.response_field 'response'"),
        (PAIRS[0], ["data.sequence_length=4"], "the answer starts after data.sequence_length=4"),
        (PAIRS[0], ["data.chat_template=bad.jinja"], "line 1: cannot make text of this line"),
        (PAIRS[0], ["data.path=text.txt", "data.format=chat"], "text.txt is no JSON, CSV, Parquet or Arrow file"),
    ],
)
def test_bad_line_is_named(marked, line, overrides, message):
    Path("bad.jinja").write_text("{% for %}")
    with pytest.raises(RecipeError, match=re.escape(message)):
        marked([PAIRS[0], line], *overrides)


@pytest.mark.parametrize("packing", [True, False])
def test_masks_survive_the_data_techniques(recipe_file, packing):
    lines = [{"prompt": "p" * (1 + n % 5), "response": "r" * (1 + n % 7)} for n in range(60)]
    sections = [f"{name}={text}" for name, text in SECTIONS.items() if not (packing and name == "token_budget")]
    recipe = load_recipe(recipe_file, [with_lines(*lines), f"data.packing={packing}", "trainer.max_steps=7", *sections])
    sequences = sequences_of(recipe)
    analysis = analyze(sequences.train, metrics_of(recipe.techniques()), None, "runs")
    data = TrainingData(recipe, sequences, analysis.folder)
    data.start(ranks=2, step=0, epochs=None)
    batches = list(data.interval(0, rank=1, world_size=2))
    assert len({batch["labels"].shape[1] for batch in batches}) > 2
    for ids, labels in ((batch["input_ids"], batch["labels"]) for batch in batches):
        assert torch.equal(labels, ids.where((ids == ord("r")) | (ids == 256), -100))


def answer_losses(model, pair):
    ids = torch.tensor([*(pair["prompt"] + pair["response"]).encode(), 256])
    losses = torch.nn.functional.cross_entropy(model(ids[None, :-1]).logits[0], ids[1:], reduction="none")
    return losses[len(pair["prompt"]) - 1 :]


def test_packed_run_gives_the_losses_of_each_answer_alone(speed_run, recipe_file):
    overrides = [with_lines(*PAIRS[:6]), "data.sequence_length=64", "data.validation_path=held.jsonl"]
    Path("held.jsonl").write_text(Path("lines.jsonl").read_text())
    status, output, error = speed_run(*overrides, "model.config.initializer_range=0.3")
    assert status == 0, error
    checkpoint = torch.load("runs/tiny-001/last.ckpt", weights_only=True)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**checkpoint["model_config"]))
    model.load_state_dict({key.removeprefix("model."): value for key, value in checkpoint["state_dict"].items()})
    expected = torch.cat([answer_losses(model, pair) for pair in PAIRS[:6]])
    assert f"({len(expected)} in answers)" in output
    perplexity = float(re.search(r"Validation perplexity: (\S+)", output)[1])
    assert math.log(perplexity) == pytest.approx(expected.mean().item(), abs=1e-3)
    batch = collate(list(sequences_of(load_recipe(recipe_file, overrides)).train))
    assert len(batch.pop("attention_mask")) == 2
    torch.testing.assert_close(model(**batch, use_cache=False).loss, expected.mean())


@pytest.mark.filterwarnings("ignore:SequenceLengthWarmup cut off")
def test_step_that_a_warmup_leaves_only_prompts_changes_nothing(speed_run):
    overrides = [with_lines(*PAIRS), "data.sequence_length=40", "model.config.num_hidden_layers=3"]
    overrides += ["sequence_length_warmup.schedule={values: [4, 40], until: [1]}", "optimizer.weight_decay=0"]
    overrides += [f"token_dropping={SECTIONS['token_dropping']}"]
    for strategy in ("speed", "ddp"):
        status, output, error = speed_run(*overrides, f"trainer.strategy={strategy}")
        assert status == 0 and "nan" not in output.partition("Sample:")[0], error
    ours, theirs = (tensors(f"tiny-00{n}") for n in (1, 2))
    torch.testing.assert_close(ours, theirs, atol=1e-5, rtol=0)


def test_one_json_array_gives_the_sequences_of_its_lines(recipe_file):
    records = [*PAIRS, conversation("世?", "é!")]
    Path("array.json").write_text(json.dumps(records, indent=2), encoding="utf-8-sig", newline="\r\n")
    lines, array = (
        sequences_of(load_recipe(recipe_file, [path, LONG, CHATML]))
        for path in (with_lines(*records), "data.path=array.json")
    )
    torch.testing.assert_close([*array.train, *array.validation], [*lines.train, *lines.validation])

"""Nothing in a record is dropped unsaid."""

import gzip
import json
import re
from pathlib import Path

import pytest
from support.chats import CHATML, with_template
from support.recipes import PAIRS, TEXT, conversation, sequences_of, with_lines

from speed_strategy.recipe.config.load import load_recipe
from speed_strategy.recipe.errors import RecipeError

BRIEF = "{% for m in messages %}{{ m.role[0] }}:{{ m.content }};{% endfor %}{{ 'a:' if add_generation_prompt }}"
ALPACA = ["data.prompt_field=instruction", "data.response_field=output"]
IMAGE = {"type": "image_url", "image_url": {"url": "absent.png"}}


def changed(chat, turn, **fields):
    chat["messages"][turn] |= fields
    return chat


@pytest.mark.parametrize(
    ("line", "fields", "expected"),
    [
        ({"instruction": "Add.", "input": "1 2", "output": "3", "system": "S"}, ALPACA, "s:S;u:Add.\n\n1 2;a:[3;$]"),
        ({"instruction": "Add.", "input": "", "output": "3", "system": None}, ALPACA, "u:Add.;a:[3;$]"),
        ({"instruction": "Add 1.", "input": "1", "output": "2"}, ALPACA, "u:Add 1.\n\n1;a:[2;$]"),
        (
            {"instruction": "Add.", "input": "1", "output": "2"},
            [ALPACA[1], "data.prompt_field=input"],
            "u:Add.\n\n1;a:[2;$]",
        ),
        ({"instruction": "Q", "context": "C", "response": "A"}, ALPACA[:1], "u:Q\n\nC;a:[A;$]"),
        ({"instruction": "Q", "input": "C", "prompt": "#Q#C", "response": "A"}, [], "u:#Q#C;a:[A;$]"),
        ({"context": "C", "prompt": "C? Q", "response": "A"}, [], "u:C? Q;a:[A;$]"),
        (changed(conversation("Q", "A"), 1, role="model"), [], "u:Q;a:[A;$]"),
        (changed(conversation("S", "A"), 0, role="system") | {"system": "S\n"}, [], "s:S;a:[A;$]"),
        ({"prompt": "R", "response": "B", "history": [["Q", "A"]]}, [], "u:Q;a:[A;]u:R;a:[B;$]"),
        ({"prompt": "Q", "response": "A", "input": [1]}, ["data.ignore_fields=[input]"], "u:Q;a:[A;$]"),
        (conversation("Q", "A") | {"system_prompt": "S"}, [], "s:S;u:Q;a:[A;$]"),
        (changed(conversation("Q", "A", "R", "B"), 1, role=" Assistant"), [], "u:Q;a:[A;]u:R;a:[B;$]"),
        (changed(conversation("Q", "A"), 1, tool_calls=None, weight=None, images=[]), [], "u:Q;a:[A;$]"),
        *[
            (changed(conversation("Q", "A", "R", "B"), 1, weight=off), [], "u:Q;a:A;u:R;a:[B;$]")
            for off in ("0", 0.0, False)
        ],
    ],
)
def test_fields_have_their_usual_meaning(marked, line, fields, expected):
    assert marked([line], with_template(BRIEF), *fields) == [expected]


def test_pair_without_a_template_has_its_system_text_and_input(marked):
    assert marked([{"instruction": "Add.", "input": "1 2=", "output": "3", "system": "S"}], *ALPACA) == [
        "S\n\nAdd.\n\n1 2=[3$]"
    ]


def test_older_spellings_of_tools_give_the_same_tokens(marked):
    tool, call, result = (
        {"name": "tide"},
        {"name": "tide", "arguments": '{"port": 1}'},
        {"content": "12", "name": "tide"},
    )
    question, answer = conversation("Q", "A")["messages"]
    older = [question, {"role": "assistant", "function_call": call}, {"role": "function", **result}, answer]
    newer = [question, {"role": "assistant", "tool_calls": [{"function": call}]}, {"role": "tool", **result}, answer]
    lines = [
        {"messages": older, "functions": [tool]},
        {"messages": newer, "tools": [{"type": "function", "function": tool}]},
    ]
    first, second = marked(lines, CHATML)
    assert first == second


def with_call(text, result):
    question, answer = conversation("Q", "A")["messages"]
    call = {"role": "assistant", "content": text, "tool_calls": [{"name": "tide"}]}
    return {"messages": [question, call, {"role": "tool", "content": result}, answer]}


@pytest.mark.parametrize("result", [[], {}, None, 0, [{"type": "cafe", "name": "Bar"}]], ids=str)
def test_a_tool_s_result_may_be_any_json_value(marked, result):
    given, as_text = marked([with_call(None, result), with_call(None, json.dumps(result))], CHATML)
    assert given == as_text and f"tool\n{json.dumps(result)}<" in given


def test_a_template_can_tell_an_empty_text_from_none(marked):
    text = "{{ m.content if m.content is string else '-' }}{% for c in m.tool_calls %}{{ c.function.name }}{% endfor %}"
    template = with_template(BRIEF.replace("{{ m.content }}", text))
    assert marked([with_call("", "R"), with_call(None, "R")], template) == [
        f"u:Q;a:[{call};]t:R;a:[A;$]" for call in ("tide", "-tide")
    ]


def test_a_document_whose_text_the_template_misses_is_refused(marked):
    template = with_template("{% for d in documents %}{{ d.title }}{{ d.text }}{% endfor %}" + BRIEF)
    assert marked([PAIRS[0] | {"documents": [{"title": "Tides", "text": "Up"}]}], template)[0].startswith("TidesUp")
    with pytest.raises(RecipeError, match="leaves out document 1"):
        marked([PAIRS[0] | {"documents": [{"title": "Tides", "contents": "Up and down"}]}], template)


def test_reasoning_is_read_under_any_of_its_names(marked):
    parts = [{"type": "thinking", "thinking": "hm"}, {"type": "text", "text": "A"}]
    lines = [
        conversation("Q", parts),
        *(changed(conversation("Q", "A"), 1, **{key: "hm"}) for key in ("thinking", "reasoning")),
        changed(conversation("Q", "A"), 1, reasoning_content="h", thinking="m", reasoning="h"),
    ]
    assert [text.partition("[")[2] for text in marked(lines, CHATML)] == ["<think>\nhm\n</think>\nA<|im_end|>\n$]"] * 4


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (
            conversation([IMAGE, {"type": "text", "text": "Q"}], "A"),
            'A message has a part that is no text, {"type": "image_url"',
        ),
        (conversation("Q", "A") | {"images": ["absent.png"]}, "'images' holds media"),
        (changed(conversation("Q", "A"), 0, audio="absent.wav"), "'audio' holds media"),
        (PAIRS[0] | {"video": "absent.mp4"}, "'video' holds media"),
        (
            changed(conversation("Q", "A", "R", "B"), 1, role="asistant"),
            "Unknown role 'asistant'. Did you mean 'assistant'?",
        ),
        (changed(conversation("Q", "A"), 1, weight=0.5), "A message's weight must be 0 or 1, but is 0.5"),
        (changed(conversation("Q", "A"), 1, content=None), "'messages' must be a list of"),
        (changed(conversation("Q", "A"), 1, content=3), "'messages' must be a list of"),
        (
            changed(conversation("Q", "A"), 1, tool_calls=[{"name": "a", "arguments": "{"}]),
            "A tool call's arguments must be a JSON object",
        ),
        (changed(conversation("Q", "A"), 1, tool_calls=[{"name": "a", "parameters": {"b": 1}}]), "A tool call must be"),
        (conversation("Q", "A") | {"tools": "tide"}, "'tools', unless data.ignore_fields has it, must be a list"),
        (PAIRS[0] | {"input": 3}, "'input' must be a string"),
        (PAIRS[0] | {"history": ["Q"]}, "'history' must be a list of [prompt, response]"),
    ],
)
def test_record_that_cannot_be_learnt_as_it_is_names_its_line(marked, line, message):
    with pytest.raises(RecipeError, match=re.escape(f"lines.jsonl, line 2: {message}")):
        marked([PAIRS[0], line], CHATML)


def test_text_with_media_is_refused_unless_the_field_is_ignored(marked):
    line = {"text": "ab", "image": "absent.png"}
    assert marked([line], "data.ignore_fields=[image]") == ["[ab$]"]
    with pytest.raises(RecipeError, match="line 1: 'image' holds media"):
        marked([line])


@pytest.mark.parametrize(
    ("line", "notes"),
    [
        ({"text": "ab", "url": "u", "empty": ""}, ["fields not used: url"]),
        (PAIRS[0] | {"score": 0, "id": 1}, ["fields not used: score"]),
        (
            changed(conversation("Q", "A"), 0, name="Ada", lang="en") | {"prompt": "Q"},
            ["fields not used: prompt, messages.name"],
        ),
        (PAIRS[0] | {"chat_template_kwargs": {"thinkng": True}}, ["fields not used: chat_template_kwargs.thinkng"]),
        (conversation("Q", "A", "R"), ["3 messages left out, which no answer follows"]),
    ],
)
def test_what_is_not_used_is_named_once_also_from_the_cache(recipe_file, line, notes):
    template = with_template(BRIEF.replace(";", "{{ m.lang }};"))
    overrides = [
        with_lines(*[line] * 3),
        template,
        "data.ignore_fields=[id]",
        "data.packing=false",
        "data.sequence_length=99",
    ]
    for _ in range(2):
        assert sequences_of(load_recipe(recipe_file, overrides)).omitted == [f"In data.path: {note}" for note in notes]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("rows.XLSX", "PK", "is a table"),
        ("rows.txt", "prompt\tresponse\r\nQ\tA\r\nR\tB\r\n", "looks like a table"),
        ("rows", '\ufeffprompt;response\n"Q\nQ;";A\n\nR;B', "looks like a table"),
        ("rows.txt", '\n{"text": "ab"}\n{"text": "cd"}', "holds JSON lines"),
    ],
)
def test_table_is_not_trained_on_as_text(recipe_file, name, content, cause):
    Path("folder").mkdir()
    Path("folder/a.txt").write_text(TEXT)
    Path("folder", name).write_bytes((gzip.compress if name.endswith(".gz") else bytes)(content.encode()))
    with pytest.raises(RecipeError, match=re.escape(f"{name}, which {cause}")):
        sequences_of(load_recipe(recipe_file, ["data.path=folder"]))
    as_text = load_recipe(recipe_file, ["data.path=folder", "data.format=text"])
    if cause == "is a table":
        with pytest.raises(RecipeError, match=cause):
            sequences_of(as_text)
    else:
        assert len(sequences_of(as_text).train.corpus.ends) == 2


def test_prose_with_commas_is_no_table(recipe_file):
    Path("text.txt").write_text("High water, low water\n" * 9)
    assert len(sequences_of(load_recipe(recipe_file, [])).train) > 9

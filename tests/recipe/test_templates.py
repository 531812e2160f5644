"""Each answer is learnt after the prompt that inference gives it, and a template loses nothing unsaid."""

import json
import random
import re

import pytest
from support.chats import CHATML, TEMPLATES, save_tokenizer, with_template
from support.recipes import conversation, sequences_of, with_lines
from transformers import AutoTokenizer

from speed_strategy.recipe.config.load import load_recipe
from speed_strategy.recipe.data.chat.dialogues import encode_prompt
from speed_strategy.recipe.data.chat.template_check import CheckedTemplate
from speed_strategy.recipe.data.tokenizer import choose_tokenizer, load_tokenizer
from speed_strategy.recipe.errors import RecipeError

TOOLS = [{"type": "function", "function": {"name": "tide", "description": "When."}}]
EACH = "{% for m in messages %}{{ m.role[0] }}:"
END = ";{% endfor %}{{ 'a:' if add_generation_prompt }}"


@pytest.fixture
def words(recipe_file):
    return save_tokenizer("words")


def with_system(chat, text="S"):
    return {"messages": [{"role": "system", "content": text}, *chat["messages"]]}


def thinking(chat, **fields):
    chat["messages"][-1]["reasoning_content"] = "hm"
    return chat | fields


def calling(arguments, content=None, **fields):
    call = {"type": "function", "function": {"name": "tide", "arguments": arguments}}
    answer = {"role": "assistant", "content": content, "tool_calls": [call]}
    return {"messages": [{"role": "user", "content": "Q"}, answer], **fields}


@pytest.mark.parametrize(
    ("template", "line", "expected"),
    [
        (
            "system while last",
            with_system(conversation("Q", "A", "R", "B")),
            ["<s>[INST]S\n\nQ[/INST][A$]", "<s>[INST]Q[/INST]A$[INST]S\n\nR[/INST][B$]"],
        ),
        ("opens a block", conversation("Q", "<b>A"), ["<u>Q<a><think>\n[<b>A$]"]),
        ("opens a block", conversation("Q", "<think>hm</think>A"), ["<u>Q<a><think>\n[hm</think>A$]"]),
        ("opens a block", thinking(conversation("Q", "A")), ["<u>Q<a><think>\n[hm\n</think>\n\nA$]"]),
        (
            "no end",
            conversation("Q", "A", "R", "B"),
            ["<u>Q<a><think>[</think>A<u>$]", "<u>Q<a></think>A<u>R<a><think>[</think>B<u>$]"],
        ),
        ("no end", conversation("Q", "<think>hm</think>A"), ["<u>Q<a><think>[hm</think>A<u>$]"]),
        ("no end", calling({}), ['<u>Q<a><think>[</think>{"name": "tide", "arguments": {}}<t>$]']),
        ("switch", conversation("Q", "A"), ["<u>Q<e><a><think>\n\n</think>\n[A<e>$]"]),
        (
            "switch",
            thinking(conversation("Q", "A"), chat_template_kwargs={"enable_thinking": True}),
            ["<u>Q<e><a><think>\n[hm\n</think>\nA<e>$]"],
        ),
        ("always opens", conversation("Q", "A", "R", "B"), ["<u>Q<e><a>[A<e>]<u>R<e><a>[B<e>$]"]),
        ("parts only", conversation("Q", "A"), ["user: Q<e>assistant:[ A<e>$]"]),
    ],
)
def test_answer_follows_the_prompt_that_inference_gives(marked, words, template, line, expected):
    assert marked([line], words, with_template(template)) == expected


def test_system_message_that_is_written_only_before_an_answer_is_counted(recipe_file, words):
    lines = [
        with_system(conversation(f"What lies {way} of here?", "Reefs."), "Speak as a sailor.")
        for way in ("north", "south")
    ]
    overrides = [with_lines(*lines), words, with_template("system while last"), "data.sequence_length=200"]
    corpus = sequences_of(load_recipe(recipe_file, overrides)).train.corpus
    assert (len(corpus.ids), corpus.targets.sum()) == (130, 14)


@pytest.mark.parametrize("kind", ["bytes", "a space in front"])
@pytest.mark.parametrize("template", TEMPLATES)
def test_any_answer_follows_the_tokens_that_transformers_gives_its_prompt(recipe_file, template, kind):
    draw = random.Random(0)

    def text(own):
        return (
            "".join(draw.choices([own, own, " ", "\n", "\n\n", ".", "<a>" * (own == "q")], k=draw.randrange(5))) + own
        )

    chats = [conversation(*(text("qz"[n % 2]) for n in range(2 * draw.randint(1, 3)))) for _ in range(25)]
    chats = [with_system(chat, "q") if draw.random() < 0.3 else chat for chat in chats]
    seen = "".join(f"{each['role']}: {each['content']}" for chat in chats for each in chat["messages"])
    overrides = [save_tokenizer("words", seen, kind), with_template(template), with_lines(*chats)]
    corpus = sequences_of(load_recipe(recipe_file, [*overrides, "data.sequence_length=400"])).train.corpus
    tokenizer, found = AutoTokenizer.from_pretrained("words", chat_template=TEMPLATES[template]), []
    for start, end in zip([0, *corpus.ends], corpus.ends, strict=False):
        ids, learnt = corpus.ids[start:end].tolist(), "".join("01"[int(flag)] for flag in corpus.targets[start:end])
        for run in re.finditer("1+", learnt):
            prompt = ids[: run.start()]
            found.append((prompt, tokenizer.decode(ids[: run.end()]).removeprefix(tokenizer.decode(prompt))))
    expected = []
    for messages in (chat["messages"] for chat in chats):
        wrap = (lambda text: [{"text": text}]) if template == "parts only" else str
        given = [each | {"content": wrap(each["content"])} for each in messages]
        for turn in (turn for turn, each in enumerate(messages) if each["role"] == "assistant"):
            prompt = tokenizer.apply_chat_template(given[:turn], add_generation_prompt=True, return_dict=False)
            expected.append((prompt, messages[turn]["content"].strip()))
    assert [prompt for prompt, _ in found] == [prompt for prompt, _ in expected]
    assert all(answer in learnt and "q" not in learnt for (_, learnt), (_, answer) in zip(found, expected, strict=True))


@pytest.mark.parametrize(
    ("content", "arguments"),
    [("m.content", "c.arguments | tojson"), ("m.content + ''", "'' + c.arguments"), ("m.content", "c.arguments")],
)
def test_arguments_give_the_same_tokens_as_text_and_as_an_object(marked, content, arguments):
    calls = "{% for c in m.tool_calls | map(attribute='function') %}{{ c.name }}{{ " + arguments + " }}{% endfor %}"
    lines = [calling('{"port":"Tromsø"}'), calling({"port": "Tromsø"}, content="")]
    template = with_template(EACH + "{{ " + content + " }}" + calls + END)
    assert marked(lines, template) == ['u:Q;a:[tide{"port": "Tromsø"};$]'] * 2


def test_chatml_writes_tools_calls_and_results(marked):
    line = calling('{"port": "Oslo"}', tools=json.dumps(TOOLS))
    line["messages"] += [
        {"role": "tool", "name": "tide", "content": {"hour": 12}},
        {"role": "assistant", "content": "A"},
    ]
    assert marked([line], CHATML) == [
        f"<|im_start|>system\nThese tools can be called:\n<tools>\n{json.dumps(TOOLS[0])}\n</tools><|im_end|>\n"
        "<|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\n"
        '[<tool_call>\n{"name": "tide", "arguments": {"port": "Oslo"}}\n</tool_call><|im_end|>\n]'
        '<|im_start|>tool\n{"hour": 12}<|im_end|>\n<|im_start|>assistant\n[A<|im_end|>\n$]'
    ]


@pytest.mark.parametrize(
    ("template", "line", "message"),
    [
        ("plain", calling({"port": "Oslo"}), "leaves out a tool call in message 2 (assistant)"),
        ("plain", conversation("Q", "A") | {"tools": TOOLS}, "leaves out the definition of tool 1"),
        ("plain", conversation("Q", "A") | {"documents": [{"text": "D"}]}, "leaves out document 1"),
        ("plain", thinking(conversation("Q", "A")), "leaves out the reasoning of message 2"),
        ("switch", thinking(conversation("Q", "A")), "ends the prompt with '<e><a><think>\\n\\n</think>\\n', which"),
        (
            EACH + "{{ m.content if m.role != 'system' }}" + END,
            with_system(conversation("Q", "A")),
            "leaves out the text of message 1 (system)",
        ),
        (
            EACH + "{{ m.content }}{{ m.tool_calls[0].function.name if m.tool_calls }}" + END,
            calling({"port": 1}),
            "leaves out the argument 'port' in message 2",
        ),
        (
            EACH + "{{ (m.tool_calls or m.content) | tojson }}" + END,
            calling({}, "Wait"),
            "leaves out the text of message 2",
        ),
        (
            EACH + "{{ raise_exception('No') if m.role == 'system' else m.content }}" + END,
            with_system(conversation("Q", "A")),
            "fails on a conversation with a system message (No)",
        ),
        (
            EACH + "{{ m.content }}{{ messages[0].content if loop.index == 4 }}" + END,
            conversation("Q", "A", "R", "B"),
            "writes the text of message 1 (user) as part of an answer",
        ),
    ],
)
def test_what_a_template_loses_is_named_with_its_line(marked, template, line, message):
    with pytest.raises(RecipeError, match=re.escape(f"lines.jsonl, line 2: The chat template {message}")):
        marked([conversation("Q", "A"), line], with_template(template))


def test_template_is_chosen_by_name_as_transformers_does(marked):
    named = {"default": TEMPLATES["plain"], "tool_use": "{{ tools[0].function | tojson }}" + TEMPLATES["plain"]}
    lines = [conversation("Q", "A"), conversation("Q", "A") | {"tools": TOOLS}]
    plain, with_tools = marked(lines, save_tokenizer("words", chat_template=named))
    assert with_tools == json.dumps(TOOLS[0]["function"]) + plain


def test_record_cannot_choose_how_the_template_is_called(marked, words):
    with pytest.raises(RecipeError, match=r"line 1: .*chat_template"):
        marked([conversation("Q", "A") | {"chat_template_kwargs": {"chat_template": "x"}}], words, CHATML)


def test_token_that_inference_would_escape_is_refused(marked):
    tokenizer = save_tokenizer("words", sanitize_control_tokens=True)
    with pytest.raises(RecipeError, match="line 2: A message has <e>"):
        marked([conversation("Q", "A"), conversation("<e>", "A")], tokenizer, with_template("plain"))


@pytest.mark.parametrize(
    ("template", "end"),
    [
        *[(name, "<e>") for name in ("plain", "always opens", "parts only")],
        ("no end", "<u>"),
        (EACH + "{{ m.reasoning_content ~ '<t>' if m.reasoning_content }}{{ m.content }}<t><e>" + END, "<e>"),
        (EACH + "{{ m.content }}" + END, None),
    ],
)
def test_end_of_a_turn_is_the_token_that_ends_only_a_turn(words, template, end):
    tokenizer = choose_tokenizer("words", None)
    assert tokenizer.added.get(CheckedTemplate(TEMPLATES.get(template, template), tokenizer).end_of_turn()) == end


@pytest.mark.parametrize("template", TEMPLATES)
def test_sample_s_prompt_is_the_one_that_was_trained_on(recipe_file, words, template):
    recipe = load_recipe(
        recipe_file,
        [words, with_template(template), with_lines(*[conversation("Q", "A")] * 2), "data.sequence_length=99"],
    )
    sequences = sequences_of(recipe)
    row = sequences.train[0]
    prompt = encode_prompt("Q", sequences.template, load_tokenizer(recipe))
    assert row["input_ids"][row["labels"] == -100].tolist() == prompt

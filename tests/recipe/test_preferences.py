"""Preference data: each row is the chosen example, then the rejected one."""

import json
import re

import pytest
from support.chats import with_template
from support.recipes import PAIRS, conversation, sequences_of, with_lines

from speed_strategy.recipe.config.load import load_recipe
from speed_strategy.recipe.data.examples import show_examples
from speed_strategy.recipe.data.tokenizer import ByteTokenizer
from speed_strategy.recipe.errors import RecipeError

DPO = ["objective.name=dpo", "model.pretrained=unread", "model.config=null", "data.tokenizer=builtin:bytes"]
BRIEF = "{% for m in messages %}{{ m.role[0] }}:{{ m.content }};{% endfor %}{{ 'a:' if add_generation_prompt }}"
GOOD, BAD = (conversation("Q", "A", "R", last)["messages"] for last in ("yes", "no"))
TEXTS = {"chosen": "yes", "rejected": "no"}


def sharegpt(messages):
    return [
        {"from": {"user": "human", "assistant": "gpt"}[each["role"]], "value": each["content"]} for each in messages
    ]


@pytest.mark.parametrize(
    "line",
    [
        {"prompt": GOOD[:3], "chosen": GOOD[3:], "rejected": BAD[3:]},
        {"chosen": GOOD, "rejected": BAD},
        {"chosen": json.dumps(GOOD), "rejected": json.dumps(BAD)},
        {"prompt": "Q", "chosen": GOOD, "rejected": BAD, "messages": GOOD},
        {"prompt": GOOD[:3], "chosen": GOOD, "rejected": BAD},
        {"prompt": GOOD[:3], **TEXTS},
        {"conversations": sharegpt(GOOD[:3]), "chosen": sharegpt(GOOD)[3], "rejected": sharegpt(BAD)[3]},
        {"instruction": "R", "input": "", "history": [["Q", "A"]], **TEXTS},
    ],
)
def test_every_form_learns_only_what_follows_the_prompt(marked, line):
    assert marked([line], with_template(BRIEF), *DPO) == ["u:Q;a:A;u:R;a:[yes;$]u:Q;a:A;u:R;a:[no;$]"]
    assert marked([line], with_template(BRIEF), "data.response_field=chosen") == ["u:Q;a:A;u:R;a:[yes;$]"]


def test_text_goes_through_the_template_only_if_its_prompt_is_given(marked):
    lines = [{"system": "S", "question": "Q", **TEXTS}, {"chosen": "It is blue", "rejected": "It is black"}]
    implicit = "It is bl[ue$]It is bl[ack$]"
    assert marked(lines, with_template(BRIEF), *DPO) == ["s:S;u:Q;a:[yes;$]s:S;u:Q;a:[no;$]", implicit]
    assert marked(lines, *DPO) == ["S\n\nQ[yes$]S\n\nQ[no$]", implicit]


def test_pairs_are_cut_left_out_and_held_out_whole(recipe_file):
    texts = [("a", "b", "c" * 20), ("", "p" * 16 + "x", "p" * 16 + "y"), ("d", "e", "f"), ("g", "h", "i")]
    lines = with_lines(*(dict(zip(("prompt", "chosen", "rejected"), each, strict=True)) for each in texts))
    sequences = sequences_of(load_recipe(recipe_file, [lines, *DPO]))
    train, (held,) = sequences.train, sequences.validation
    assert (train.pairs, train.width, train.firsts.tolist()) == (True, None, [0, 2, 4])
    assert train.lengths.tolist() == [3, 16, 3, 3]
    assert held["input_ids"].tolist() == [*b"gh", 256, *b"gi", 256] and held["position_ids"].tolist() == [0, 1, 2] * 2
    assert [note.partition(",")[0] for note in sequences.omitted[:2]] == [
        f"In data.path: 1 of 4 pairs {what}" for what in ("cut short", "left out")
    ]
    assert [text.partition(":")[0] for text in show_examples(sequences, ByteTokenizer(), 2, 1)] == [
        f"Pair 3 of 3, for validation, {side}" for side in ("chosen", "rejected")
    ]


@pytest.mark.parametrize(
    ("line", "overrides", "message"),
    [
        ({"prompt": "Q", **TEXTS}, [], "with the dpo recipe"),
        ({"chosen": GOOD, "rejected": BAD}, [], "with the dpo recipe"),
        ({"conversations": sharegpt(GOOD[:3]), **TEXTS}, [], "with the dpo recipe"),
        (PAIRS[0], DPO, "use the finetune or lora recipe"),
        ({"query": "Q", **TEXTS}, DPO, "set data.prompt_field. The record has 'query'"),
        ({"chosen": GOOD[3:], "rejected": BAD[3:]}, DPO, "have no prompt"),
        ({"prompt": "Q", "chosen": "yes", "rejected": None}, DPO, "'rejected' must be a string or a list"),
        ({"chosen": repr(GOOD), "rejected": repr(BAD)}, DPO, "'chosen' has messages that aren't valid JSON"),
        ({"prompt": "Q", "completion": "no", "label": False}, [], "marks this completion as a bad one"),
    ],
)
def test_record_that_does_not_suit_the_objective_is_named(marked, line, overrides, message):
    with pytest.raises(RecipeError, match=f"lines.jsonl, line 1: .*{re.escape(message)}") as error:
        marked([line], with_template(BRIEF), *overrides)
    assert "Did you mean" not in str(error.value)


def test_preference_with_ordinary_messages_can_be_fine_tuned_on(marked):
    line = {"chosen": GOOD, "rejected": BAD, "messages": GOOD}
    assert marked([line], with_template(BRIEF)) == ["u:Q;a:[A;]u:R;a:[yes;$]"]

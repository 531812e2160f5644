"""The same examples give the same tokens in every shape and every kind of file."""

import csv
import datetime
import json
import re
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support.chats import CHATML, save_tokenizer, with_template
from support.recipes import conversation, sequences_of

from speed_strategy.recipe.config.load import load_recipe
from speed_strategy.recipe.data.documents import read_records
from speed_strategy.recipe.errors import RecipeError

TEXTS = [("007", "NA"), ('Say "é", twice;\n\nnow', " 1.10"), ("2024-01-02", "None"), ("世\t界", ""), ("1e3", "TRUE")]
SHAPES = {
    "alpaca": lambda q, a: {"instruction": q, "input": "", "output": a, "text": "### " + q},
    "headings": lambda q, a: {"Question": q, "Answer": a},
    "sharegpt": lambda q, a: {"conversations": [{"from": "human", "value": q}, {"from": "gpt", "value": a}]},
    "trl text": lambda q, a: {"prompt": q, "completion": a},
    "trl messages": lambda q, a: {
        "prompt": [{"role": "user", "content": q}],
        "completion": [{"role": "assistant", "content": a}],
    },
}


def write_csv(path, records, start="", encoding="utf-8", **dialect):
    with open(path, "w", encoding=encoding, newline="") as file:
        file.write(start)
        rows = ([cell if isinstance(cell, str) else json.dumps(cell) for cell in each.values()] for each in records)
        csv.writer(file, **dialect).writerows([records[0], *rows, [""] * len(records[0])])


def write_arrow(path, records, new=pa.ipc.new_stream):
    table = pa.Table.from_pylist(records)
    with new(path, table.schema) as writer:
        writer.write_table(table)


WRITERS = {
    "a.jsonl": lambda path, records: Path(path).write_text("\n".join(map(json.dumps, records))),
    "a.csv": write_csv,
    "a.tsv": lambda *args: write_csv(*args, delimiter="\t"),
    "excel.CSV": lambda *args: write_csv(*args, encoding="utf-8-sig", delimiter=";"),
    "sep.csv": lambda *args: write_csv(*args, start="sep=:\r\n", delimiter=":"),
    "a.parquet": lambda path, records: pq.write_table(pa.Table.from_pylist(records), path, row_group_size=2),
    "a.arrow": write_arrow,
    "a.feather": lambda *args: write_arrow(*args, pa.ipc.new_file),
}


@pytest.fixture
def tokens(recipe_file, monkeypatch):
    monkeypatch.setattr("speed_strategy.recipe.data.tables._BATCH", 2)

    def tokens(name, records=None):
        if records:
            WRITERS[name](name, records)
        sequences = sequences_of(load_recipe(recipe_file, [f"data.path={name}", CHATML, "data.sequence_length=999"]))
        rows = (*sequences.train, *sequences.validation)
        return [(row["input_ids"].tolist(), row["labels"].tolist()) for row in rows]

    return tokens


@pytest.mark.parametrize("name", WRITERS)
def test_every_shape_gives_the_tokens_of_its_messages(tokens, name):
    expected = tokens("a.jsonl", [conversation(*pair) for pair in TEXTS])
    for shape, record in SHAPES.items():
        assert tokens(name, [record(*pair) for pair in TEXTS]) == expected, shape


@pytest.mark.parametrize("name", ["a.csv", "a.parquet"])
def test_text_column_gives_documents(tokens, name):
    records = [{"text": text * 99} for pair in TEXTS for text in pair]
    assert tokens(name, records) == tokens("a.jsonl", records)


def test_call_has_only_its_own_arguments_in_parquet_and_in_sharegpt(tokens):
    calls = [{"name": "tide", "arguments": {"port": "Lima"}}, {"name": "time", "arguments": {"zone": 5}}]
    chats = [conversation("Q", "", "12", "A") for _ in calls]
    for chat, call in zip(chats, calls, strict=True):
        chat["messages"][1:3] = {"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": "12"}
    turns = ({"human": "Q", "function_call": json.dumps(call), "observation": "12", "gpt": "A"} for call in calls)
    shared = [{"conversations": [{"from": role, "value": text} for role, text in each.items()]} for each in turns]
    assert tokens("a.parquet", chats) == tokens("a.jsonl", chats) == tokens("a.arrow", shared)


def test_typed_columns_give_what_json_would(tmp_path):
    mixed = pa.ListArray.from_arrays([0, 1], pa.array(['{"a": null}'], pa.json_()))
    mapping = pa.array([[("b", 1)]], pa.map_(pa.string(), pa.int8()))
    table = pa.table({"n": [7], "day": [datetime.date(2024, 1, 2)], "mixed": mixed, "map": mapping})
    pq.write_table(table, tmp_path / "a.parquet")
    (line,) = read_records(tmp_path / "a.parquet", "data.path")
    assert line.fields == {"n": "7", "day": "2024-01-02", "mixed": [{"a": None}], "map": {"b": 1}}


def test_prompt_that_has_been_through_the_template_does_not_go_through_again(marked):
    options = save_tokenizer("words"), with_template("plain")
    lines = [{"prompt": "<s><u>Q<e>\n<a>", "completion": "A<e>\n"}, {"prompt": "Q", "completion": "A"}]
    assert marked(lines, *options) == ["<s><u>Q<e>\n<a>[A<e>\n$]"] * 2


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", b'prompt,response\n"a\nb",c\nd,e,f\n', "row 3 (line 4): it has 3 cells"),
        ("a.csv", b'prompt,response\na,"open\nb,c\n', "row 2: a quote is out of place or never closed"),
        ("a.tsv", b'prompt\tresponse\n"Hi" he said\tb\n', "row 2: a quote is out of place"),
        ("a.csv", b"prompt,response,prompt\na,b,c\n", "row 1: two columns have the heading 'prompt'"),
        ("a.csv", b"prompt,response\na,b\ncaf\xe9,c\n", "line 3: data.path is not UTF-8"),
        ("a.csv", b"source,target\na,b\n", "row 2: Unknown data.text_field 'text'. Valid: source, target. For prompts"),
        ("a.csv", b"My data,\nprompt,response\na,b\n", "row 2: only its first cell has a heading"),
        ("a.csv", b"task,input,output\na,,b\n", "row 2: It has no 'instruction'"),
        ("a.parquet", b"PAR1", "from row 1: cannot read data.path"),
        ("a.arrow", b"", "from row 1: cannot read data.path"),
        ("a.parquet", [{"prompt": "a", "response": text} for text in ("b", "c", None)], "row 3: 'response' must be"),
        ("a.arrow", [{"prompt": b"a", "response": "b"}], "row 1: 'prompt' must be a string"),
        ("a.arrow", [{"prompt": "a", "response": 1.1}], "row 1: 'response' must be a string"),
        ("a.parquet", [{"text": "a", "scan": {"bytes": b"PNG", "path": None}}], "row 1: 'scan' holds media"),
    ],
)
def test_bad_table_gets_one_line_with_its_row(tokens, name, content, message):
    if isinstance(content, bytes):
        Path(name).write_bytes(content)
    with pytest.raises(RecipeError, match=rf"^{re.escape(f'{name}, {message}')}.*\Z"):
        tokens(name, None if isinstance(content, bytes) else content)

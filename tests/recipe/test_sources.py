"""Dataset folders, the Hub's names, and mixing by weight. Each example's prompt says where it is from."""

import json
import re
from collections import Counter
from pathlib import Path

import pytest
from support.recipes import sequences_of

from speed_strategy.recipe.config.load import load_recipe
from speed_strategy.recipe.config.resolved import resolved_values
from speed_strategy.recipe.data.fingerprint import difference
from speed_strategy.recipe.data.sequences import load_evaluation
from speed_strategy.recipe.data.tokenizer import ByteTokenizer
from speed_strategy.recipe.errors import RecipeError

CARD = """---
configs:
- config_name: main
  default: true
  data_files: [{split: train, path: one/*}, {split: test, path: two/*}]
- config_name: other
  data_files: [{split: train, path: three/*}]
---
About the data.
"""


def records(name, count=4):
    return [{"prompt": f"{name}{number}", "response": "!"} for number in range(count)]


def write(path, name, count=4):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text("\n".join(map(json.dumps, records(name, count))))


def prompts(rows):
    return [bytes(rows.corpus.ids[stretch][:-2].tolist()).decode() for stretch in rows.stretches()]


def origins(sequences):
    return tuple("".join({text[0]: 0 for text in prompts(rows)}) for rows in (sequences.train, sequences.validation))


@pytest.fixture
def load(recipe_file):
    return lambda path, *overrides: sequences_of(load_recipe(recipe_file, [f"data.path={path}", *overrides]))


@pytest.fixture
def downloaded(load):
    for folder, name in (("one", "a"), ("two", "b"), ("three", "c")):
        write(f"owner/name/{folder}/0.jsonl", name)
    Path("owner/name/README.md").write_text(CARD)


def test_card_says_which_files_a_split_has(load, downloaded):
    sequences = load("owner/name")
    assert origins(sequences) == ("a", "a")
    assert "In data.path: files not used: README.md, three/0.jsonl, two/0.jsonl" in sequences.omitted
    assert origins(load("owner/name", "data.validation_path=owner/name")) == ("a", "b")
    assert origins(load("{path: owner/name, subset: other}")) == ("c", "c")
    with pytest.raises(RecipeError, match=r"Unknown split 'trian'\. Did you mean 'train'"):
        load("{path: owner/name, split: trian}")


def test_hub_name_gives_its_split(load, downloaded):
    """`datasets` takes a folder of that name in place of the Hub, so this downloads nothing."""
    assert origins(load("hub:owner/name", "data.validation_path=hub:owner/name:test")) == ("a", "b")
    assert origins(load("[hub:owner/name:test, {path: hub:owner/name, subset: other}]")) == ("bc", "c")


def test_dataset_s_script_is_not_run(load, downloaded):
    Path("owner/name/name.py").write_text("open('ran', 'w')")
    with pytest.raises(RecipeError, match="scripts are no longer supported"):
        load("owner/name")
    assert not Path("ran").exists()


def test_saved_dataset_gives_its_own_rows_once(load):
    import datasets

    splits = {split: datasets.Dataset.from_list(records(name)) for split, name in (("test", "b"), ("train", "a"))}
    datasets.DatasetDict(splits).save_to_disk("saved", num_shards={"train": 2, "test": 1})
    datasets.load_from_disk("saved").map(lambda row: {"prompt": "changed"})
    assert list(Path("saved/train").glob("cache-*.arrow"))
    sequences = load("saved", "data.validation_path=saved")
    assert (prompts(sequences.train), origins(sequences)[1]) == (["a0", "a1", "a2", "a3"], "b")
    assert origins(load("saved/test")) == origins(load("{path: saved, split: test}")) == ("b", "b")


@pytest.mark.parametrize("first", ["train.jsonl", "README.md"])
def test_folder_without_a_card_leaves_out_what_is_named_for_testing(load, first):
    for path, name in ((first, "a"), ("latest.jsonl", "a"), ("test-1.jsonl", "b"), ("val/0.jsonl", "c")):
        write(f"folder/{path}", name)
    assert origins(load("folder")) == ("a", "a")
    assert origins(load("folder", "data.validation_path=folder")) == ("a", "c")
    assert origins(load("folder/*.jsonl"))[0] == "ab"


@pytest.mark.parametrize(
    "names",
    [
        ("training_data/train", "training_data/test"),
        ("train_test_split/train_val", "train_test_split/test"),
        ("trainset", "testset"),
        ("myTrain", "myTest"),
        ("train", "held-out"),
        ("data", "test"),
        ("dev_notes", "eval/0"),
    ],
)
def test_held_out_files_are_known_as_people_name_them(load, names):
    for path, name in zip(names, "ab", strict=True):
        write(f"folder/{path}.jsonl", name)
    assert origins(load("folder")) == ("a", "a")
    assert origins(load("folder", "data.validation_path=folder")) == ("a", "b")


def test_a_training_split_is_scored_only_by_name(load, downloaded):
    with pytest.raises(RecipeError, match="has no validation split, only train"):
        load("owner/name", "data.validation_path={path: owner/name, subset: other}")


def test_a_recipe_for_chats_takes_records_of_text_and_weighted_text(load):
    write("a.jsonl", "a", 3)
    Path("texts.csv").write_text("text\n" + "x" * 40)
    assert load("texts.csv", "data.format=chat").train.corpus.targets is None
    mixed = [load("[a.jsonl, {path: text.txt, weight: 1}]", f"data.format={name}") for name in ("chat", "auto")]
    assert mixed[0].train.corpus.targets.tolist() == mixed[1].train.corpus.targets.tolist()


def test_a_blank_answer_is_not_learnt(load):
    Path("a.csv").write_text("prompt,response\na0,!\nb1,\nb2, \na3,!")
    sequences = load("a.csv")
    assert origins(sequences) == ("a", "a")
    assert "In data.path: 2 records left out, whose answers are blank" in sequences.omitted


def test_weights_are_shares_of_an_epoch_and_nothing_held_out_is_repeated(load, recipe_file):
    write("a.jsonl", "a", 100)
    write("b.jsonl", "b", 10)
    path = "[{path: a.jsonl, weight: 0.8}, {path: b.jsonl, weight: 0.2}]"
    sequences = load(path)
    counts = Counter(prompts(sequences.train))
    assert [counts[f"a{number}"] for number in range(100)] == [1] * 90 + [0] * 10
    assert sorted(counts[f"b{number}"] for number in range(9)) == [2] * 5 + [3] * 4
    assert sorted(prompts(sequences.validation)) == [*(f"a{number}" for number in range(90, 100)), "b9"]
    assert "In b.jsonl: 19.6% of an epoch, in 2.44 passes over its 9 examples for training" in sequences.omitted
    whole = load_evaluation(load_recipe(recipe_file, [f"data.path={path}"]), ByteTokenizer())
    assert whole.train is whole.validation and len(set(prompts(whole.train))) == len(whole.train.starts) == 110
    write("b.jsonl", "c", 10)
    assert difference(sequences.record(), load(path).record()).endswith("b.jsonl has other contents")


def test_text_mixed_with_chats_is_all_learnt(load):
    write("a.jsonl", "a", 3)
    Path("text.txt").write_text("x" * 40)
    rows = load("[a.jsonl, {path: text.txt, weight: 1}]").train
    labels = [[label for label in row["labels"].tolist() if label >= 0] for row in rows]
    assert labels == [[ord("x")] * 15] * 2 + [[ord("!"), 256] * 2]


def test_weights_keep_pairs_together(load):
    for name, count in (("a", 5), ("b", 2)):
        lines = ({"prompt": f"{name}{n}", "chosen": "+!", "rejected": "-!"} for n in range(count))
        Path(f"{name}.jsonl").write_text("\n".join(map(json.dumps, lines)))
    dpo = ["objective.name=dpo", "model.pretrained=unread", "model.config=null", "data.tokenizer=builtin:bytes"]
    rows = load("[{path: a.jsonl, weight: 2}, b.jsonl]", *dpo).train
    expected = [prompt + side for prompt in ("a0", "b0", "a1", "a2", "b0", "a3") for side in "+-"]
    assert len(rows) == 6 and prompts(rows) == expected


def test_sources_in_a_recipe_file_are_relative_to_it(recipe_file):
    Path("sub").mkdir()
    Path("sub/mine.yaml").write_text("extends: ../tiny.yaml\ndata: {path: [{path: a.csv, weight: 2}, 'hub:a/b:test']}")
    paths = resolved_values(load_recipe(Path("sub/mine.yaml")))["data"]["path"]
    assert paths == [{"path": str(Path("sub/a.csv").resolve()), "weight": 2}, "hub:a/b:test"]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["owner/name"], "Give the path of a readable file, or hub:OWNER/NAME"),
        (["hub:name"], "Write hub:OWNER/NAME"),
        (["{path: a.jsonl, wieght: 1}"], "Did you mean 'weight'?"),
        (["{path: a.jsonl, weight: 0}"], "The weight of a.jsonl must be above 0"),
        (["{weight: 1}"], "data.path is empty"),
        (["{path: a.jsonl, split: test}"], "a.jsonl is no dataset's folder"),
        (["[a.jsonl, ./a.jsonl]"], "more than once"),
        (["[a.jsonl, {path: b.jsonl, weight: 1e-9}]"], "Raise the smallest weight"),
        (["a.jsonl", "data.validation_path={path: b.jsonl, weight: 1}"], "takes no weight"),
    ],
)
def test_bad_source_is_explained(load, overrides, message):
    write("a.jsonl", "a")
    write("b.jsonl", "b")
    with pytest.raises(RecipeError, match=re.escape(message)):
        load(*overrides)

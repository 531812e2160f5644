"""From text files to sequences, through the token cache."""

import json
import random
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from support.recipes import TEXT, sequences_of
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

from speed_strategy.data.fingerprint import hash_arrays
from speed_strategy.recipe.config.load import load_recipe
from speed_strategy.recipe.data import cache as token_cache
from speed_strategy.recipe.data import tokenizer as encoding
from speed_strategy.recipe.data.tokenizer import PretrainedTokenizer
from speed_strategy.recipe.errors import RecipeError
from speed_strategy.recipe.run.analysis import analyze


@pytest.fixture
def load(recipe_file):
    return lambda *overrides: sequences_of(load_recipe(recipe_file, overrides))


def ids(rows):
    return [row["input_ids"].tolist() for row in rows]


def documents(*texts, name="a.jsonl"):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text("\n".join(json.dumps({"text": text}) for text in texts))
    return f"data.path={name}"


def cached():
    return {path: path.stat().st_mtime_ns for path in Path("runs/tokens").glob("*/ids.bin")}


def test_documents_are_joined_cut_and_split(load):
    sequences = load(documents("abcd", "efghi"), "data.sequence_length=3")
    assert ids(sequences.train) == [[*b"abc"], [ord("d"), 256, ord("e")]]
    assert ids(sequences.validation) == [[*b"fgh"]]


def test_unpacked_documents_stay_apart_and_long_ones_are_cut(load):
    sequences = load(documents("a", "bcd", "efgh"), "data.sequence_length=3", "data.packing=false")
    assert ids(sequences.train) == [[ord("a"), 256], [*b"bcd"], [*b"efg"]]
    assert ids(sequences.validation) == [[ord("h"), 256]]


def test_validation_file_is_left_out_of_its_folder_and_nothing_else_is_held_out(load):
    for name, text in (("a", "ab"), ("b", "cd"), ("c", "ef")):
        documents(text, name=f"my data/{name}.jsonl")
    sequences = load("data.path=my data", "data.validation_path=./my data/b.jsonl", "data.sequence_length=3")
    assert (ids(sequences.train), ids(sequences.validation)) == ([[*b"ab", 256], [*b"ef", 256]], [[*b"cd", 256]])


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("data.path=blank", "blank holds no text"),
        ("data.path=absent", "Cannot read data.path at absent"),
        ("data.validation_path=short", "short is too short: it has 3 tokens"),
        ("data.validation_path=text.txt", "has all the files of data.path"),
        ("data.cache_dir=short", "Cannot keep the tokens in short"),
    ],
)
def test_unusable_data_is_refused(load, override, message):
    Path("blank").write_text(" \n")
    Path("short").write_text("ab")
    with pytest.raises(RecipeError, match=message):
        load(override)


def test_analysis_folder_is_named_by_the_tokens_and_lengths_alone(load):
    rows = load(documents("a", "bcd", "efgh"), "data.sequence_length=3", "data.packing=false").train
    name = hash_arrays(torch.tensor([97, 256, *b"bcdefg"], dtype=torch.int32), torch.tensor([2, 3, 3]))
    assert analyze(rows, ["seqlen"], None, "runs").folder.name == name


def test_cache_goes_by_content_and_tokenizer(load, pretrained_folder):
    first, written = ids(load().train), cached()
    Path("moved.txt").write_text(TEXT)
    assert ids(load("data.path=moved.txt").train) == first
    load("data.sequence_length=5", "data.packing=false")
    assert cached() == written
    Path("text.txt").write_text(TEXT.replace("T", "t", 1))
    assert ids(load().train)[0][0] == ord("t")
    for _ in range(2):
        load(f"data.tokenizer={pretrained_folder}")
    assert len(cached()) == 3


def test_large_file_is_hashed_again_when_it_changes(load, monkeypatch):
    monkeypatch.setattr(token_cache, "_ALWAYS_HASHED", 0)
    assert ids(load().train) == ids(load().train)
    Path("text.txt").write_text("A" + TEXT)
    assert ids(load().train)[0][0] == ord("A")


def test_damaged_or_unfinished_cache_is_written_again(load):
    first = ids(load().train)
    (path,) = cached()
    path.write_bytes(path.read_bytes()[:100])
    path.parent.with_suffix(".unfinished").mkdir()
    assert ids(load().train) == first
    assert [folder for folder in Path("runs/tokens").iterdir() if folder.is_dir()] == [path.parent]


def test_one_of_several_callers_tokenises_and_a_failure_leaves_nothing(recipe_file):
    calls = []

    def encode(omissions):
        calls.append(None)
        yield encoding.Encoded(np.array([70_000, 1]))
        time.sleep(0.2)
        if len(calls) == 1:
            Path("text.txt").write_text("changed")

    def load(_):
        return token_cache.cached_corpus(Path("cache"), [Path("text.txt")], None, 70_001, encode).ids.tolist()

    with pytest.raises(RecipeError, match="changed while it was read"):
        load(0)
    assert not list(Path("cache").glob("*/*"))
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(load, range(4))) == [[70_000, 1]] * 4
    assert len(calls) == 2


def test_memory_does_not_grow_with_one_long_line_of_text(load, monkeypatch):
    monkeypatch.setattr(encoding, "_BATCH", 2**16)
    peaks = []
    for size in (2**20, 2**22):
        Path("text.txt").write_text("世" * (size // 12) + "word" * (size * 3 // 16), encoding="utf-8")
        tracemalloc.start()
        load("data.sequence_length=1024")
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.3 * peaks[0]


def trained_tokenizer(kind, text, folder):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = {
        "bytes": pre_tokenizers.ByteLevel(add_prefix_space=False),
        "digits in threes": pre_tokenizers.Split(Regex(r"\d{1,3}| ?\w+|[^\s\w]+\n*|\s*\n+|\s+(?!\S)"), "isolated"),
        "a space in front": pre_tokenizers.Metaspace(prepend_scheme="first", split=False),
    }[kind]
    tokenizer.normalizer = normalizers.NFC()
    trainer = trainers.BpeTrainer(vocab_size=400, special_tokens=["<s>", "</s>"], show_progress=False)
    tokenizer.train_from_iterator([text[:5000]], trainer)
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A </s>", special_tokens=[("<s>", 0), ("</s>", 1)])
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>").save_pretrained(folder)
    return PretrainedTokenizer(str(folder), "data.tokenizer")


@pytest.mark.parametrize("kind", ["bytes", "digits in threes", "a space in front"])
def test_long_document_gets_the_tokens_that_it_would_in_one_piece(kind, tmp_path, monkeypatch):
    draw = random.Random(0)
    words = [" ", " ", "\n", "\n\n", "   ", ".", "the", "number", "e\u0301", "世界", "😀", "</s>", "1234567", "=" * 30]
    text = "".join(draw.choices(words, k=20_000)) + "".join(draw.choices("世界😀.", k=10_000))
    tokenizer = trained_tokenizer(kind, text, tmp_path)
    monkeypatch.setattr(encoding, "_PIECE", 1024)
    parts = list(encoding.encode_documents([[text[:777], text[777:]]], tokenizer))
    assert max(len(part.ids) for part in parts) < len(text) / 8
    assert np.concatenate([part.ids for part in parts]).tolist() == [*tokenizer.encode(text), tokenizer.end_id]

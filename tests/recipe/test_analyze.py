import json
import os
import signal
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
import torch
from support.analyses import DEEPSPEED, ROWS, contents, write_pair
from transformers import AutoModelForCausalLM, AutoTokenizer

from speed_strategy.cli import distributions
from speed_strategy.cli.main import main
from speed_strategy.data import IndexedDataset, SequenceLength, open_metric

TEXTS = ["The number after 1 is 2.", "Grüße", "The number after 10 is 11. " * 4 + "The"]
SAVED_AS = {
    "clean": lambda text: text.encode(),
    "byte-order mark and CRLF": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "blank lines and spaces": lambda text: ("\n" + text.replace("\n", " \n\n")).encode(),
}


def json_lines(texts, key="text"):
    return "".join(json.dumps({key: text}, ensure_ascii=False) + "\n" for text in texts)


@pytest.fixture
def analyze(tmp_path, monkeypatch, capsys):
    """Runs the command beside some data, and gives the exit status, stdout and stderr."""
    monkeypatch.chdir(tmp_path)
    Path("a.jsonl").write_text(json_lines(TEXTS), encoding="utf-8")
    write_pair("tokens", ROWS, "u2", 8)

    def run(line, *more):
        capsys.readouterr()
        return main(["analyze", "--out", "out", *line.split(), *map(str, more)]), *capsys.readouterr()

    return run


def bars(text):
    rows = (line.split("|") for line in text.splitlines() if "|" in line)
    return {label.strip(): int(rest.split()[-1].replace(",", "")) for label, rest in rows}


def histogram(values):
    return bars(distributions.bars(*distributions.even_bins(values)))


@pytest.mark.parametrize("data", ["tokens", "tokens.bin", "tokens.idx"])
def test_a_token_file_gives_deepspeeds_bytes(analyze, data):
    status, out, _ = analyze(f"{data} --metric seqlen --metric vocab_rarity --metric token_counts")
    assert status == 0
    assert contents("out") == contents(DEEPSPEED / "distributed_analyzer_1rank")
    _, seqlen, drawn, *_, counts = ["", *out.split("\n\n")]
    lengths = sorted(map(len, ROWS))
    shown = dict(zip(*(line.split() for line in seqlen.splitlines()[-2:]), strict=True))
    assert [int(shown[key]) for key in ("min", "50%", "max")] == [lengths[0], lengths[99], lengths[-1]]
    assert sum(bars(drawn).values()) == 200
    assert f"{sum(lengths):,} tokens" in counts


@pytest.mark.parametrize("save", SAVED_AS.values(), ids=SAVED_AS)
@pytest.mark.parametrize(("name", "text"), [("b.txt", "\n".join(TEXTS)), ("b.JSONL", json_lines(TEXTS, "body"))])
def test_each_line_is_a_sample_however_the_file_was_saved(analyze, name, text, save):
    Path(name).write_bytes(save(text))
    assert analyze(f"{name} --text-field body --metric seqlen")[0] == 0
    tokens = IndexedDataset("out/analyzed_tokens")
    assert [row.tolist() for row in tokens] == [[*text.encode(), 256] for text in TEXTS]
    metric = open_metric("out", "seqlen")
    assert metric.values.tolist() == [25, 8, 112]
    metric.check(tokens)


def test_each_row_of_a_table_is_a_sample(analyze):
    Path("a.csv").write_text('id,text\n1,"a\nb"\n2,007.0\n')
    assert analyze("a.csv --metric seqlen")[0] == 0
    assert open_metric("out", "seqlen").values.tolist() == [4, 6]


def test_a_finished_analysis_is_reused_until_something_changes(analyze):
    def reused(line=""):
        out = analyze(f"a.jsonl --metric seqlen {line}")[1]
        return [line.split(":")[0] for line in out.splitlines() if "reused from" in line]

    assert reused() == []
    written = os.stat("out/analyzed_tokens.bin").st_mtime_ns
    assert reused("--metric vocab_rarity") == ["seqlen"]
    assert reused("--metric vocab_rarity --workers 2") == ["seqlen", "vocab_rarity"]
    assert os.stat("out/analyzed_tokens.bin").st_mtime_ns == written
    assert reused("--overwrite") == []
    assert reused("--pad-id 256") == []
    Path("a.jsonl").write_text(json_lines(["a", "bc", "d"]))
    assert reused("--pad-id 256") == []
    assert open_metric("out", "seqlen").values.tolist() == [1, 2, 1]


def test_duplicates_are_reported_as_shares_of_samples_and_of_tokens(analyze):
    text = "The quick brown fox jumps over the lazy dog, and runs into the wood."
    Path("b.jsonl").write_bytes(
        json_lines([text, "Grüße", text, text.replace("wood", "woods"), "x" * 34, text]).encode()
    )
    status, out, _ = analyze("b.jsonl --validation a.jsonl")
    assert status == 0
    assert "Exact duplicates: 33.3% of the samples (2), and 43.1% of the tokens (138)" in out
    assert "Exact and near duplicates: 50.0% of the samples (3), and 65.0% of the tokens (208)" in out
    assert "Shared with the validation data: 16.7% of the samples (1), and 2.5% of the tokens (8)" in out
    assert bars(out.split("\n\n")[-2]) == {"0": 3, "1": 1, "2 to 3": 2}

    Path("a.jsonl").write_text(json_lines([text]))
    out = analyze("b.jsonl --validation a.jsonl --threshold 0.97 --pad-id 256")[1]
    assert "Exact and near duplicates: 33.3%" in out
    assert "Shared with the validation data: 50.0% of the samples (3), and 65.0% of the tokens (204)" in out


def test_histograms_are_drawn_and_the_files_name_stays_text(analyze):
    Path("a.jsonl").rename(name := "$_{&数$.jsonl")
    assert analyze(name)[0] == 0
    texts = {text.strip() for text in ElementTree.parse("out/histograms.svg").getroot().itertext()}
    assert {name, "seqlen", "exact_duplicate", "near_duplicate", "3"} <= texts


@pytest.mark.parametrize("workers", [1, 2])
def test_loss_uses_the_models_tokenizer_and_context(analyze, pretrained_folder, workers):
    assert analyze(f"a.jsonl --metric loss --workers {workers} --model", pretrained_folder)[0] == 0
    model = AutoModelForCausalLM.from_pretrained(pretrained_folder, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(pretrained_folder)
    rows = [torch.tensor([[*tokenizer.encode(text), 0]]) for text in TEXTS]
    assert rows[2].shape[1] > model.config.n_positions
    losses = open_metric("out", "loss").values.tolist()
    assert losses[:2] == pytest.approx([model(row, labels=row).loss.item() for row in rows[:2]], abs=1e-5)
    assert "reused from" in analyze("a.jsonl --metric loss --model", pretrained_folder)[1]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("a.jsonl --metric seq_len", "Did you mean 'seqlen'"),
        ("a.jsonl --metric loss", "needs a language model"),
        ("other.txt --metric loss --tokenizer builtin:bytes --model ./empty", "Cannot load --model=./empty"),
        ("a.jsonl --text-field txet", "a.jsonl, line 1: Unknown --text-field 'txet'"),
        ("a.jsonl --tokenizer builtin:words", "Unknown --tokenizer"),
        ("a.jsonl --workers 0", "--workers must be at least 1"),
        ("a.jsonl --out tokens.bin", "--out must be a folder"),
        ("a.jsonl --out tokens.bin/below", "--out can be written"),
        ("missing.jsonl", "Cannot read DATA at missing.jsonl"),
        ("missing.bin", "missing.idx doesn't exist"),
        ("empty", "There is no file for DATA at empty"),
        ("blank.txt", "holds no text"),
        ("cut.idx", "cut.idx is truncated"),
        ("no-rows.bin", "dataset is empty"),
        ("floats.bin", "integer token ids"),
        ("a.jsonl --metric validation_overlap", "Give their file as --validation"),
        ("other.txt --validation missing.jsonl", "Cannot read --validation at missing.jsonl"),
        ("other.txt --validation blank.txt", "Set --validation to a file that does"),
        ("tokens --validation a.jsonl", "Give those tokens' --tokenizer"),
        ("other.txt --metric near_duplicate --threshold 70", "from 0.1 to 1"),
        ("a.jsonl --ngram 3", "need --metric near_duplicate"),
        ("tokens --tokenizer builtin:bytes", "holds tokens already"),
    ],
)
def test_bad_input_is_one_line_and_the_earlier_analysis_stays(analyze, line, message):
    Path("empty").mkdir()
    Path("blank.txt").write_text(" \n")
    Path("other.txt").write_text("other")
    Path("cut.idx").write_bytes(Path("tokens.idx").read_bytes()[:100])
    write_pair("no-rows", [], "u2", 8)
    write_pair("floats", [[0.5]], "f8", 6)
    analyze("a.jsonl --metric seqlen")
    status, _, error = analyze(f"{line} --metric seqlen")
    assert status == 2
    assert error.splitlines()[-1].startswith("speed: error: ")
    assert message in error
    open_metric("out", "seqlen").check(IndexedDataset("out/analyzed_tokens"))


def test_a_model_folder_runs_no_code(analyze, folder_with_code):
    assert analyze("tokens --metric loss --model", folder_with_code)[0] == 2
    assert not Path("ran").exists()


def test_ctrl_c_says_how_to_resume(analyze, monkeypatch, capsys):
    monkeypatch.setattr(SequenceLength, "measure", lambda *_: signal.default_int_handler(signal.SIGINT, None))
    with pytest.raises(SystemExit, match="130"):
        analyze("tokens --metric seqlen")
    assert "run the command again to resume" in capsys.readouterr().err


def test_percentiles_are_values_that_occur():
    titles, cells = distributions.percentiles(np.arange(1, 201)).splitlines()
    assert titles.split() == ["min", "1%", "5%", "10%", "25%", "50%", "75%", "90%", "95%", "99%", "max"]
    assert cells.split() == ["1", "2", "10", "20", "50", "100", "150", "180", "190", "198", "200"]


@pytest.mark.parametrize("dtype", ["u1", "i1", "u4", "i8", "u8"])
@pytest.mark.parametrize(("count", "spread"), [(1, 1), (50, 1), (500, 5), (500, 100)])
@pytest.mark.parametrize("outliers", [0, 1, 2])
def test_each_bar_counts_the_values_that_it_names(dtype, count, spread, outliers):
    random, limits = np.random.default_rng(0), np.iinfo(dtype)
    values = sorted([*random.integers(0, spread, count).tolist(), *[limits.max, limits.min][:outliers]])
    shown = histogram(np.array(values, dtype))
    assert sum(shown.values()) == len(values)
    for label, size in shown.items():
        ends = [int(end.replace(",", "")) for end in label.split(" to ")]
        assert size == sum(ends[0] <= value <= ends[-1] for value in values)


@pytest.mark.parametrize("values", [[0.5], [2.0, 2.0], np.linspace(3, 3.0001, 300), [*np.linspace(-1, 1, 300), 1e9]])
def test_floats_fall_in_bars_with_distinct_labels(values):
    assert sum(histogram(np.array(values)).values()) == len(values)

"""The duplicate metrics, against Python's own sets and a comparison of all pairs."""

import multiprocessing
import os
import random
import signal
import sys
import tracemalloc
from collections import Counter

import numpy as np
import pytest
import torch
import torch.distributed as dist
from support.analyses import OpensOnce, contents, write_pair
from support.live_ranks import on_live_ranks
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import Subset

from speed_strategy.data import (
    DataAnalyzer,
    ExactDuplicate,
    IndexedDataset,
    NearDuplicate,
    ValidationOverlap,
    open_metric,
)
from speed_strategy.data.duplicates import minhash, search
from speed_strategy.data.rows import write_rows

NAMES = ["exact_duplicate", "near_duplicate", "validation_overlap"]
forks = pytest.mark.skipif(sys.platform != "linux", reason="only a fork passes on the test's own objects")


def text(draw, length):
    return [draw.randrange(1, 5000) for _ in range(length)]


def corpus():
    """Samples of 0 to 120 tokens, and copies of them, or of copies, with up to six tokens replaced."""
    draw = random.Random(0)
    rows = [text(draw, draw.choice([draw.randrange(8), draw.randrange(120)])) for _ in range(150)]
    for _ in range(250):
        rows.append(row := list(draw.choice(rows)))
        for _ in range(draw.choice([0, 1, 1, 2, 6]) if row else 0):
            row[draw.randrange(len(row))] = draw.randrange(1, 5000)
    draw.shuffle(rows)
    return rows[:340], rows[340:]


ROWS, HELD_OUT = corpus()


def similarities(rows, others, ngram):
    def sets(rows):
        return [{tuple(r[i : i + ngram]) for i in range(len(r) - ngram + 1)} or {tuple(r)} for r in rows]

    columns = list(zip(others, sets(others), strict=True))
    return np.array(
        [
            [len(a & b) / len(a | b) if min(len(row), len(other)) > ngram else row == other for other, b in columns]
            for row, a in zip(rows, sets(rows), strict=True)
        ]
    )


def analyzer(folder, dataset=ROWS, **options):
    options = {"metric_names": NAMES, "validation": HELD_OUT, "progress": False, **options}
    return DataAnalyzer(dataset, save_path=folder, **options)


@pytest.fixture
def values(tmp_path):
    def run(dataset, function, **options):
        analyzer(tmp_path, dataset, metric_names=["m"], metric_functions=[function], **options).run_map_reduce()
        return open_metric(tmp_path, "m").values.tolist()

    return run


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    analyzer(folder := tmp_path_factory.mktemp("plain")).run_map_reduce()
    return contents(folder)


def count_earlier(keys):
    return [keys[:position].count(key) for position, key in enumerate(keys)]


@pytest.mark.parametrize(
    ("threshold", "ngram"), [(0.7, 5), (0.4, 3), (1, 13), pytest.param(0.9, 1, marks=pytest.mark.slow)]
)
def test_the_metrics_are_those_of_comparing_all_pairs(values, monkeypatch, threshold, ngram):
    # Enough bands that chance hides no pair. The next test measures that chance.
    monkeypatch.setattr(minhash, "_MISSED", 1e-5)
    leaders = []
    for sample, row in enumerate(similarities(ROWS, ROWS, ngram)):
        best = max(sorted(set(leaders)), key=row.__getitem__, default=None)
        own = sample if best is None or row[best] < threshold else best
        leaders.append(leaders[first] if (first := ROWS.index(ROWS[sample])) < sample else own)
    leaked = similarities(ROWS, HELD_OUT, ngram).max(1) >= threshold
    assert 20 < leaked.sum() < 150 < len(set(leaders)) < 300
    assert values(ROWS, ExactDuplicate()) == count_earlier(ROWS)
    assert values(ROWS, NearDuplicate(threshold=threshold, ngram=ngram)) == count_earlier(leaders)
    assert values(ROWS, ValidationOverlap(threshold=threshold, ngram=ngram)) == leaked.tolist()


def test_pairs_at_just_the_threshold_are_found_and_those_just_below_are_not(values):
    draw = random.Random(0)
    rows = [text(draw, 104) for _ in range(1000)]
    found = values([*rows, *(row[: 74 - number % 2] for number, row in enumerate(rows))], NearDuplicate())
    assert sum(found[1000::2]) >= 485
    assert sum(found[:1000]) == sum(found[1001::2]) == 0


def test_a_chain_of_small_edits_is_not_one_cluster(values):
    long = text(random.Random(0), 600)
    windows = [long[start : start + 104] for start in range(0, 480, 5)]
    # Windows 15 tokens apart have a similarity of 85/115, and those 20 apart have 80/120.
    assert values(windows, NearDuplicate()) == [0, 1, 2, 3] * 24


def test_short_samples_are_like_their_copies_only(values):
    rows = [[], [1], [1, 2], [2, 1], [1, 2, 0], [1, 2], [], [1, 2, 3, 4, 5], [1, 2, 3, 4, 5]]
    assert values(rows, NearDuplicate(threshold=0.1)) == [0, 0, 0, 0, 0, 1, 1, 0, 1]
    assert values(rows, ValidationOverlap([[1, 2], [9]])) == [0, 0, 1, 0, 0, 1, 0, 0, 0]


def test_boilerplate_takes_linear_work_and_hides_no_duplicate(values, monkeypatch):
    draw, work, verify = random.Random(0), Counter(), search.Index.most_similar
    header = text(draw, 100)

    def counting(index, sample, candidates, threshold):
        work[len(index.first)] += len(set(candidates.tolist()))
        return verify(index, sample, candidates, threshold)

    monkeypatch.setattr(search.Index, "most_similar", counting)
    for count in (500, 2000):
        pages = [header + text(draw, 30) for _ in range(count - 100)]
        assert values([*pages, *(page[:-3] for page in pages[:100])], NearDuplicate()) == [0] * len(pages) + [1] * 100
    assert 0 < work[2000] < 5 * work[500]


def test_copies_are_never_compared(values, monkeypatch):
    monkeypatch.delattr(search.Index, "most_similar")
    assert values(torch.arange(20).repeat(70_000, 1), NearDuplicate()) == list(range(70_000))


def test_memory_does_not_grow_with_the_tokens(values, tmp_path):
    def peak(samples):
        write_rows(tmp_path / "t", np.random.default_rng(0).integers(0, 9999, samples * 500), np.full(samples, 500))
        tracemalloc.start()
        try:
            assert not any(values(IndexedDataset(tmp_path / "t"), NearDuplicate(), batch_size=128))
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(6000) - peak(1000) < 5000 * 100


def pad(samples):
    ids = pad_sequence([torch.tensor(sample, dtype=torch.int64) for sample in samples], batch_first=True)
    return {"input_ids": ids, "attention_mask": ids != 0}


@pytest.mark.parametrize(
    "options",
    [{"batch_size": 1}, {"batch_size": 400}, {"num_threads": 3}, {"collate_fn": pad, "batch_size": 7}],
    ids=lambda options: "-".join(options),
)
def test_the_result_does_not_depend_on_how_the_work_is_cut(tmp_path, monkeypatch, expected, options):
    monkeypatch.setattr(minhash, "PIECE_TOKENS", 100)
    monkeypatch.setattr(search, "_BLOCK", 50)
    analyzer(tmp_path, **options).run_map_reduce()
    assert contents(tmp_path) == expected


def test_separate_workers_on_a_token_file_give_the_same_result(tmp_path, expected):
    dataset = IndexedDataset(write_pair(tmp_path / "tokens", ROWS, "u2", 8))
    for worker_id in range(3):
        analyzer(tmp_path, dataset, num_workers=3, worker_id=worker_id).run_map()
    analyzer(tmp_path, dataset).run_reduce()
    assert contents(tmp_path) == expected
    assert not [path for path in tmp_path.glob("*/*") if path.is_dir()]


def test_ranks_give_the_same_result(tmp_path, expected):
    on_live_ranks(2, lambda: analyzer(tmp_path).run_map_reduce(dist.group.WORLD))
    assert contents(tmp_path) == expected


@forks
def test_with_processes_this_one_reads_no_validation_sample(tmp_path, expected):
    shared = OpensOnce(ROWS + HELD_OUT)
    parts = {"dataset": Subset(shared, range(340)), "validation": Subset(shared, range(340, 400))}
    analyzer(tmp_path, num_threads=2, **parts).run_map_reduce()
    assert contents(tmp_path) == expected
    assert shared.opened_by is None


@forks
@pytest.mark.parametrize(("owner", "name", "calls"), [(minhash.MinHash, "sketches", 100), (search, "_links", 3)])
def test_a_killed_analysis_resumes_and_sketches_only_what_is_missing(
    tmp_path, monkeypatch, expected, owner, name, calls
):
    made, sketches = [], minhash.MinHash.sketches

    def doomed():
        real, left = getattr(owner, name), iter(range(calls))
        setattr(owner, name, lambda *a: os.kill(os.getpid(), signal.SIGKILL) if next(left, None) is None else real(*a))
        analyzer(tmp_path).run_map_reduce()

    process = multiprocessing.get_context("fork").Process(target=doomed)
    process.start()
    process.join(60)
    assert process.exitcode == -signal.SIGKILL
    shards = list(tmp_path.glob("near_duplicate/shards-*/*.npz"))
    damaged = bytearray(shards[0].read_bytes())
    damaged[damaged.index(b"sketch-0-keys") + 300] ^= 1
    shards[0].write_bytes(damaged)
    monkeypatch.setattr(minhash.MinHash, "sketches", lambda *given: made.append(1) or sketches(*given))
    analyzer(tmp_path, reuse=True).run_map_reduce()
    assert contents(tmp_path) == expected
    assert len(made) == 2 * (57 - len(shards)) + 1


@pytest.mark.parametrize("reuse", [None, True])
def test_a_change_to_any_validation_sample_or_setting_is_analysed_again(tmp_path, reuse):
    dataset, validation = torch.arange(80).view(8, 10), [[number] * 10 for number in range(1000)]

    def computed(**options):
        functions = [None, NearDuplicate(**options), None]
        return analyzer(tmp_path, dataset, validation=validation, metric_functions=functions, reuse=reuse)

    assert computed().run_map_reduce() == NAMES
    assert computed().run_map_reduce() == []
    validation[1] = dataset[3].tolist()
    with pytest.raises(RuntimeError, match="'validation_overlap' has no result"):
        computed().run_reduce()
    assert computed().run_map_reduce() == ["validation_overlap"]
    assert open_metric(tmp_path, "validation_overlap").values.tolist() == [0, 0, 0, 1, 0, 0, 0, 0]
    assert computed(threshold=0.71).run_map_reduce() == ["near_duplicate"]
    with pytest.raises(ValueError, match="different dataset"):
        open_metric(tmp_path, "near_duplicate").check(dataset + 1)


IMAGE = torch.rand(3, 4, 4, generator=torch.Generator().manual_seed(0))
KINDS = {
    "text": (["ab", "a", "ab", ("a", "b"), ("ab", ""), None], [0, 0, 1, 0, 0, 0]),
    "images": ([(IMAGE, 1), (IMAGE, 2), (IMAGE.flip(1), 1), (IMAGE.clone(), 1)], [0, 0, 0, 1]),
    "shapes": ([np.zeros((2, 3)), np.zeros((3, 2)), torch.zeros(2, 3), np.zeros((2, 3), int)], [0, 0, 1, 0]),
    "digits": ([[1.0], [1 + 1e-12], [2**70], [2**71], [2**70]], [0, 0, 0, 0, 1]),
    "keys": ([{"a": 1, "b": 2}, {"a": 2, "b": 1}, {"b": 2, "a": 1}], [0, 0, 1]),
    "padding": ([{"input_ids": [5, 6, 0], "attention_mask": [1, 1, 0]}, {"input_ids": [5, 6]}], [0, 1]),
    "answers": ([{"input_ids": [5, 0], "attention_mask": [1, 0], "labels": [7, n]} for n in (8, 9, 8)], [0, 0, 1]),
    "numbered": ([{"index": number, "text": "a"} for number in (2, 1, 0)], [2, 1, 0]),
}  # fmt: skip


@pytest.mark.parametrize(("dataset", "counts"), KINDS.values(), ids=KINDS)
def test_exact_duplicates_are_whole_samples_of_any_kind(values, dataset, counts):
    assert values(dataset, ExactDuplicate()) == counts


def test_exact_duplicates_may_leave_out_fields_and_padding(values):
    records = [{"url": url, "text": text} for url, text in zip("abc", "xyx", strict=True)]
    assert values(records, ExactDuplicate(fields=["text"])) == [0, 0, 1]
    assert values([[1, 2, 0], [0, 1, 2], [1, 2]], ExactDuplicate(pad_id=0)) == [0, 1, 2]


@pytest.mark.parametrize(
    ("run", "message"),
    [
        (lambda values: NearDuplicate(threshold=70), "from 0.1 to 1"),
        (lambda values: ValidationOverlap(ngram=0), "ngram is a number of tokens"),
        (lambda values: ExactDuplicate(fields="text"), "fields must be a list"),
        (lambda values: values([{"a": 1}], ExactDuplicate(fields=["b"])), r"a sample has the keys \['a'\]"),
        (lambda values: values([object()], ExactDuplicate()), "something of type object"),
        (lambda values: values(["text"], NearDuplicate()), "Tokenize the dataset"),
        (lambda values: values([[1]], lambda batch: NearDuplicate()(batch)), "can't be called on a batch"),
        (lambda values: values([[1]], ValidationOverlap(), validation=None), "validation=dataset"),
        (lambda values: values([[1]], ValidationOverlap([])), "validation dataset is empty"),
    ],
)
def test_a_mistake_is_named(values, run, message):
    with pytest.raises(ValueError, match=message):
        run(values)

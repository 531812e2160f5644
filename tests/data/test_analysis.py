import json
import random
import shutil
import warnings

import numpy as np
import pytest
import torch
from support.analyses import DEEPSPEED, EXPECTED, FIXTURES, ROWS, contents, padded, write_pair
from torch.utils.data import Subset, TensorDataset

from speed_strategy.data import DataAnalyzer, IndexedDataset, SequenceLength, open_metric, open_total
from speed_strategy.data.analysis import write_metric
from speed_strategy.data.rows import write_rows

NAMES = ["seqlen", "vocab_rarity"]
# Written by this package in format 1. Never write it again: it stands for the analyses that users have stored.
FORMAT_1 = FIXTURES / "format_1"


def ascending_ids(values):
    return sorted(range(len(values)), key=values.__getitem__)


def analysed(dataset, folder, **options):
    DataAnalyzer(dataset, metric_names=["seqlen"], save_path=folder, progress=False, **options).run_map_reduce()
    return open_metric(folder, "seqlen")


@pytest.fixture
def theirs(tmp_path):
    return shutil.copytree(DEEPSPEED / "analyzer_2workers", tmp_path / "theirs")


@pytest.mark.parametrize("folder", ["analyzer_2workers", "distributed_analyzer_1rank"])
@pytest.mark.parametrize("name", NAMES)
def test_deepspeeds_analyses_are_read(folder, name):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        metric = open_metric(DEEPSPEED / folder, name)
    assert metric.values.tolist() == EXPECTED[name]
    assert metric.order.tolist() == ascending_ids(EXPECTED[name])
    metric.check(ROWS)
    with pytest.raises(ValueError, match="different dataset: it covers 200 samples, and this dataset has 199"):
        metric.check(ROWS[1:])
    assert open_total(DEEPSPEED / folder, "token_counts").tolist() == EXPECTED["token_counts"]


def test_deepspeeds_corrupt_ids_are_reported_and_rebuilt():
    with pytest.warns(UserWarning, match=r"seqlen_index_to_sample\.bin are corrupt"):
        metric = open_metric(DEEPSPEED / "analyzer_dict_batches_CORRUPT", "seqlen")
    assert metric.values.tolist() == EXPECTED["seqlen"]
    assert metric.order.tolist() == ascending_ids(EXPECTED["seqlen"])


@pytest.mark.parametrize(("name", "factor"), [("sum", 1), ("eighths", -1 / 8)])
def test_an_analysis_in_format_1_opens_and_knows_its_dataset(name, factor):
    samples = torch.tensor([row[:4] for row in ROWS])
    metric, values = open_metric(FORMAT_1, name), [factor * value for value in samples.sum(1).tolist()]
    assert metric.values.tolist() == values
    assert metric.order.tolist() == ascending_ids(values)
    metric.check(samples)
    metric.check(samples.tolist())
    for position in (0, min({*range(200)} - {*metric.fingerprint.positions})):
        with pytest.raises(ValueError, match="different dataset"):
            metric.check(samples.index_fill(0, torch.tensor(position), 0))
    assert open_total(FORMAT_1, "columns").tolist() == samples.sum(0).tolist()


@pytest.mark.parametrize("change", [{"text": "e"}, {"pair": (2, [1.0, 1.5])}, {"raw": b"x"}])
def test_format_1_knows_samples_of_mixed_fields(change):
    samples = [{"text": "é" * n, "pair": (n, [n / 2, 1.0]), "raw": bytes(n), "none": None} for n in range(3)]
    metric = open_metric(FORMAT_1, "fields")
    metric.check(samples)
    with pytest.raises(ValueError, match="sample 2 is not"):
        metric.check([*samples[:2], samples[2] | change])


@pytest.mark.parametrize(
    ("low", "high"), [(0, 3), (-9, 9), (0, 2**20), (0, 2**32), (-(2**31), 2**31), (2**40, 2**41), (-(2**63), 2**63 - 1)]
)
def test_integers_of_any_range_are_ordered_with_ties_by_id(tmp_path, low, high):
    random = np.random.default_rng(0)
    values = random.choice([low, high - 1, *random.integers(low, high, 300)], 2000)
    write_metric(tmp_path, "m", values)
    metric = open_metric(tmp_path, "m")
    assert metric.values.tolist() == values.tolist()
    assert metric.order.tolist() == ascending_ids(values.tolist())


@pytest.mark.parametrize(
    "same",
    [
        lambda ids: ids.numpy().astype(np.uint16),
        lambda ids: ids.tolist(),
        lambda ids: Subset(ids, range(len(ids))),
        lambda ids: TensorDataset(ids, ids.roll(1, 1)),
        lambda ids: [{"input_ids": row, "index": number} for number, row in enumerate(ids)],
    ],
)
def test_the_same_samples_pass_however_they_are_wrapped(tmp_path, same):
    analysed(padded(), tmp_path).check(same(padded()))


@pytest.mark.parametrize(
    ("other", "cause"),
    [
        (lambda ids: ids[:150], "it covers 200 samples, and this dataset has 150"),
        (lambda ids: ids.flip(0), "sample 0 is not"),
        (lambda ids: (ids + 1).tolist(), "sample 0 is not"),
        (lambda ids: [{"input_ids": row + 1, "label": 0} for row in ids], "sample 0 is not"),
    ],
)
def test_another_dataset_is_refused(tmp_path, other, cause):
    with pytest.raises(ValueError, match=f"is of a different dataset: {cause}"):
        analysed(padded(), tmp_path).check(other(padded()))


def test_one_changed_token_of_a_token_file_is_seen(tmp_path):
    metric = analysed(IndexedDataset(write_pair(tmp_path / "a", ROWS, "u2", 8)), tmp_path)
    metric.check(ROWS)
    position = min({*range(200)} - {*metric.fingerprint.positions})
    rows = [[0, *row[1:]] if number == position else row for number, row in enumerate(ROWS)]
    with pytest.raises(ValueError, match="some of its samples are not"):
        metric.check(IndexedDataset(write_pair(tmp_path / "b", rows, "u2", 8)))


def test_augmented_fields_are_ignored_and_checking_draws_no_random_numbers(tmp_path):
    class Augmented(Subset):
        __getitems__ = None

        def __getitem__(self, index):
            return self.dataset[index], torch.rand(3), random.random(), np.random.rand(3)

    def state():
        return torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1:3][1]

    metric = analysed(Augmented(ROWS, ROWS), tmp_path)
    before = state()
    metric.check(Augmented(ROWS, ROWS))
    assert state() == before
    with pytest.raises(ValueError, match="different dataset"):
        metric.check(Augmented(ROWS[::-1], ROWS))


@pytest.mark.parametrize("name", ["sample_to_metric", "index_to_metric", "index_to_sample"])
@pytest.mark.parametrize("end", ["idx", "bin"])
def test_a_truncated_file_is_named(theirs, name, end):
    path = theirs / "seqlen" / f"seqlen_{name}.{end}"
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(ValueError, match=rf"seqlen_{name}\.{end} .*truncated"):
        open_metric(theirs, "seqlen")


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("sample_to_metric", lambda flat: flat[1:], "don't belong together"),
        ("sample_to_metric", lambda flat: flat + 1, "disagree about the values"),
        ("sample_to_metric", lambda flat: np.where(np.arange(200) == 7, np.nan, flat), "is NaN for sample 7"),
        ("index_to_metric", lambda flat: flat[::-1], "don't ascend"),
    ],
)
def test_files_that_contradict_each_other_are_refused(theirs, name, change, message):
    prefix = theirs / "seqlen" / f"seqlen_{name}"
    write_rows(prefix, change(IndexedDataset(prefix).flat.copy()))
    with pytest.raises(ValueError, match=message):
        open_metric(theirs, "seqlen")


def test_a_changed_byte_of_our_files_is_seen(tmp_path):
    analysed(ROWS, tmp_path)
    path = tmp_path / "seqlen" / "seqlen_index_to_sample.bin"
    path.write_bytes(path.read_bytes()[::-1])
    with pytest.raises(ValueError, match=r"index_to_sample\.bin is not the file that was written"):
        open_metric(tmp_path, "seqlen")


@pytest.mark.parametrize("text", ["", "[]", '{"format_version": 1}', '{"format_version": "1"}'])
def test_a_damaged_record_is_named(tmp_path, text):
    analysed(ROWS, tmp_path)
    (tmp_path / "seqlen" / "seqlen_analysis.json").write_text(text)
    with pytest.raises(ValueError, match=r"seqlen_analysis\.json is truncated or damaged"):
        open_metric(tmp_path, "seqlen")


def test_a_later_format_is_neither_read_nor_written_over(tmp_path):
    analysed(ROWS, tmp_path)
    (tmp_path / "seqlen" / "seqlen_analysis.json").write_text(json.dumps({"format_version": 2}))
    before = contents(tmp_path)
    with pytest.raises(ValueError, match=r"format version 2.*Upgrade"):
        open_metric(tmp_path, "seqlen")
    with pytest.raises(ValueError, match="format version 2"):
        analysed(ROWS[1:], tmp_path, metric_functions=[SequenceLength(pad_id=1)], reuse=False)
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    ("call", "name", "message"),
    [
        (open_metric, "seq_len", "Did you mean 'seqlen'"),
        (open_metric, "begun", "is unfinished"),
        (open_metric, "token_counts", "is a sum over the dataset"),
        (open_total, "seqlen", "Use open_metric"),
    ],
)
def test_what_is_missing_is_named(theirs, call, name, message):
    (theirs / "begun").mkdir()
    with pytest.raises((FileNotFoundError, ValueError), match=message):
        call(theirs, name)


def test_a_missing_folder_says_how_to_make_it(theirs):
    with pytest.raises(FileNotFoundError, match="`speed analyze` first"):
        open_metric(theirs / "nowhere", "seqlen")


def test_a_metrics_own_folder_is_told_from_the_analysis(tmp_path):
    write_metric(tmp_path, "m", [1, 2])
    with pytest.raises(FileNotFoundError, match="is the folder of metric 'm' itself"):
        open_metric(tmp_path / "m", "m")

from collections import Counter

import numpy as np
import pytest
from support.curricula import LENGTHS, METRICS, RARITY, SAMPLES
from support.feeding import drive, flat
from torch.utils.data import DataLoader, Subset

from speed_strategy.data.analysis import write_metric
from speed_strategy.data.curriculum import CurriculumOptions
from speed_strategy.data.fingerprint import Fingerprint
from speed_strategy.data.order import Samples
from speed_strategy.data.select import SelectOptions

IDS = list(range(SAMPLES))


def epoch_of(techniques, dataset=IDS, **options):
    steps, _ = drive(techniques, DataLoader(dataset, 5, collate_fn=list, **options), None)
    return [ids for (ids,) in steps]


@pytest.mark.parametrize(
    ("options", "kept"),
    [
        ({"by_value": {"seqlen": 7}}, LENGTHS <= 7),
        ({"by_value": {"seqlen": [7, None]}}, LENGTHS >= 7),
        ({"by_value": {"seqlen": (5, 9), "rarity": 0.5}}, (LENGTHS >= 5) & (LENGTHS <= 9) & (RARITY <= 0.5)),
        ({"by_percentile": {"rarity": [25, 75]}}, np.isin(IDS, RARITY.argsort()[12:36])),
        ({"by_percentile": {"rarity": 50}, "by_value": {"seqlen": 7}}, (np.median(RARITY) > RARITY) & (LENGTHS <= 7)),
    ],
)
def test_an_epoch_has_each_sample_within_the_limits_once(options, kept):
    assert sorted(flat(epoch_of([SelectOptions(METRICS, **options)]))) == np.flatnonzero(kept).tolist()


def test_limits_beyond_a_narrow_dtype_and_equal_values_are_taken_as_written():
    narrow = {"small": np.full(1000, 7, np.uint8)}
    assert SelectOptions(narrow, by_value={"small": [-1, 300]}).frequencies(Samples(range(1000))).all()
    kept = SelectOptions(narrow, by_percentile={"small": 10.1}).frequencies(Samples(range(1000)))
    assert kept.sum() == 101 and 30 < kept[:500].sum() < 70


def test_drop_last_leaves_only_whole_batches():
    select = SelectOptions({"id": IDS}, by_value={"id": 22})
    assert list(map(len, epoch_of([select]))) == [5, 5, 5, 5, 3]
    assert list(map(len, epoch_of([select], drop_last=True))) == [5] * 4


@pytest.mark.parametrize("weight", [1, lambda values: values])
def test_a_weight_is_how_often_a_sample_comes_in_a_pass(weight):
    weights = np.array([0, 0.1, 0.25, 0.65, 1, 1.5, 2.5, 3])
    select = SelectOptions({"weight": weights}, weights={"weight": weight})
    steps, _ = drive([select], DataLoader(range(8), 9, collate_fn=list), 400)
    counts = np.array([np.bincount(ids, minlength=8) for (ids,) in steps])
    assert (counts.sum(1) == 9).all() and (abs(counts - weights) < 1).all()
    assert counts.mean(0) == pytest.approx(weights, abs=0.06)


def test_only_kept_samples_are_weighted():
    select = SelectOptions({"n": [0, 1, 1]}, by_value={"n": [1, None]}, weights={"n": -1})
    assert Counter(*epoch_of([select], range(3))) == {1: 1, 2: 1}


def test_a_curriculum_ranks_the_kept_samples():
    easy = CurriculumOptions({"id": IDS}, by_percentile={"id": lambda step: 50})
    batches = epoch_of([SelectOptions({"id": IDS}, by_value={"id": [8, 27]}), easy])
    assert len(batches) == 4 and set(flat(batches)) == set(range(8, 18))


def test_a_stored_analysis_selects_from_a_subset_and_a_stale_one_is_refused(tmp_path):
    write_metric(tmp_path, "seqlen", LENGTHS, fingerprint=Fingerprint.of(IDS))
    select = SelectOptions(tmp_path, by_value={"seqlen": 7})
    assert sorted(flat(epoch_of([select], Subset(IDS, IDS[::2])))) == [i for i in IDS[::2] if LENGTHS[i] <= 7]
    with pytest.raises(ValueError, match="is of a different dataset"):
        epoch_of([select], IDS[::-1])


def test_another_selection_of_as_many_samples_starts_a_new_pass():
    data = DataLoader(IDS, 5, collate_fn=list)
    _, states = drive([SelectOptions({"id": IDS}, by_value={"id": 19})], data, 2)
    with pytest.warns(UserWarning, match="with a new pass"):
        steps, _ = drive([SelectOptions({"id": IDS}, by_value={"id": [1, 20]})], data, 4, state=states[-1])
    assert sorted(i for (ids,) in steps for i in ids) == list(range(1, 21))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "Select has no metric"),
        ({"by_value": ["seqlen"]}, "by_value must be a dict"),
        ({"by_value": {"seqlen": "7"}}, "must be the highest to keep"),
        ({"by_value": {"seqlen": [1, 2, 3]}}, "must be the highest to keep"),
        ({"by_value": {"seqlen": float("nan")}}, "must be the highest to keep"),
        ({"by_value": {"seqlen": [9, 3]}}, "the lowest and then the highest"),
        ({"by_percentile": {"seqlen": 120}}, "from 0 to 100"),
        ({"by_value": {"seqlem": 3}}, "seqlem.*seqlen"),
        ({"by_value": {"seqlen": 0}}, "Select keeps none of the 48 samples"),
        ({"weights": {"seqlen": "inverse"}}, "must be a power or a function"),
        ({"weights": {"seqlen": lambda values: 1}}, "must return a number for each"),
        ({"weights": {"seqlen": lambda values: 1 / (values - LENGTHS[0])}}, "gives sample 0 the weight inf"),
        ({"weights": {"seqlen": lambda values: 0 * values}}, "Select keeps none"),
        ({"weights": {"seqlen": 9}}, "times as long as the data"),
    ],
)
def test_bad_input_is_refused(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        epoch_of([SelectOptions(METRICS, **options)])

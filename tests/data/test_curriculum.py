import math
import random

import numpy as np
import pytest
import torch
from support.analyses import DEEPSPEED, ROWS
from torch.utils.data import Subset

from speed_strategy.data import IndexedDataset
from speed_strategy.data.analysis import write_metric
from speed_strategy.data.curriculum import CurriculumOptions, CurriculumOrder
from speed_strategy.data.fingerprint import Fingerprint
from speed_strategy.data.order import Samples, shuffle_keys


def constant(value):
    return {"values": [value], "until": []}


def order_of(metrics, batch_size=4, dataset=None, **options):
    dataset = range(len(next(iter(metrics.values())))) if dataset is None else dataset
    return CurriculumOrder(CurriculumOptions(metrics, **options), Samples(dataset), batch_size)


def run(order, steps, shares=1, cursor=(0, 0)):
    """Each step's samples, and the cursor after it."""
    draws = []
    for step in steps:
        batches, cursor = order.draw(cursor, step, shares)
        assert len(batches) == shares and len({len(ids) for ids in batches}) == 1
        draws.append((np.concatenate(batches).tolist(), cursor))
    return draws


def pool_of(order, step=1):
    return set(run(order, [step], shares=200)[0][0])


def random_case(seed):
    """Up to three metrics with ties, in which sample 0 is the easiest, so that no pool is empty."""
    rng, numbers = random.Random(seed), np.random.default_rng(seed)
    count = rng.choice([1, 3, 50, 700])
    metrics, options = {}, {"by_value": {}, "by_percentile": {}, "seed": rng.randrange(100)}
    for name in "abc"[: rng.randint(1, 3)]:
        metrics[name] = rng.choice([numbers.integers(1, 100, count), numbers.random(count) * 100])
        metrics[name][0] = 0
        levels = [rng.randint(1, 100) for _ in range(4)]
        options[rng.choice(["by_value", "by_percentile"])][name] = rng.choice(
            [
                {"start": min(levels), "end": 100, "steps": rng.randint(1, 25), "root": rng.choice([1, 2])},
                {"values": levels, "until": [3, 9, 14]},
                lambda step, levels=levels: levels[step % 4],
            ]
        )
    return metrics, options


def admitted(metrics, options, step):
    limits = CurriculumOptions(metrics, **options).difficulties(step)
    pools = []
    for name, values in metrics.items():
        ids = sorted(range(len(values)), key=values.__getitem__)
        if name in options["by_value"]:
            pools.append({i for i in ids if values[i] <= limits[name]})
        else:
            pools.append(set(ids[: math.ceil(limits[name] * len(ids) / 100)]))
    return set.intersection(*pools)


@pytest.mark.parametrize("seed", range(30))
def test_the_order_is_shuffled_passes_that_skip_what_is_too_hard(seed):
    metrics, options = random_case(seed)
    everything = np.arange(len(metrics["a"]))
    passes = (i for lap in range(10**6) for i in shuffle_keys(everything, options["seed"], lap).argsort().tolist())
    for step, (ids, _) in enumerate(run(order_of(metrics, 6, **options), range(1, 21)), 1):
        pool = admitted(metrics, options, step)
        assert ids == [next(i for i in passes if i in pool) for _ in range(6)]


@pytest.mark.parametrize("seed", range(30))
def test_any_split_of_the_global_batch_resumes_as_if_there_were_no_stop(seed):
    metrics, options = random_case(seed)
    whole = run(order_of(metrics, 12, **options), range(1, 21))
    for stop, shares in zip(random.Random(seed).sample(range(1, 20), 3), [2, 3, 12], strict=True):
        resumed = order_of(metrics, 12 // shares, **options)
        assert run(resumed, range(stop + 1, 21), shares, whole[stop - 1][1]) == whole[stop:]


def test_each_pass_has_the_whole_pool_in_an_order_of_its_own():
    def passes(seed):
        order = order_of({"a": np.arange(100)}, 40, by_value={"a": constant(39)}, seed=seed)
        return [tuple(ids) for ids, _ in run(order, range(1, 4))]

    orders = passes(0) + passes(1)
    assert len(set(orders)) == 6 and all(sorted(ids) == list(range(40)) for ids in orders)


def test_every_sample_is_as_likely_to_come_first():
    firsts = [shuffle_keys(np.arange(10), 0, lap).argmin() for lap in range(3000)]
    assert np.abs(np.bincount(firsts) - 300).max() < 60


def test_a_pool_smaller_than_a_batch_fills_it_evenly():
    ids, _ = run(order_of({"a": np.arange(100)}, 30, by_value={"a": constant(2)}), [1])[0]
    assert sorted(ids) == [0] * 10 + [1] * 10 + [2] * 10


@pytest.mark.parametrize(("count", "percentile", "size"), [(200, 50, 100), (7, 1, 1), (7, 100, 7), (1000, 0.1, 1)])
@pytest.mark.filterwarnings("ignore:The percentile of")
def test_a_percentile_is_a_share_of_the_samples_rounded_up(count, percentile, size):
    assert pool_of(order_of({"a": np.zeros(count)}, by_percentile={"a": constant(percentile)})) == set(range(size))


@pytest.mark.parametrize("folder", ["analyzer_2workers", "distributed_analyzer_1rank"])
def test_deepspeeds_files_give_deepspeeds_pools(folder):
    def stored(name, suffix):
        return [row.tolist() for row in IndexedDataset(DEEPSPEED / folder / name / f"{name}_{suffix}")]

    rows = zip(stored("seqlen", "index_to_metric"), stored("seqlen", "index_to_sample"), strict=True)
    short = {i for (length,), ids in rows if length <= 20 for i in ids}
    common = set([i for ids in stored("vocab_rarity", "index_to_sample") for i in ids][: 200 // 100 * 15])
    by_value, by_percentile = {"by_value": {"seqlen": constant(20)}}, {"by_percentile": {"vocab_rarity": constant(15)}}
    for options, pool in (by_value, short), (by_percentile, common), (by_value | by_percentile, short & common):
        assert pool_of(order_of(DEEPSPEED / folder, dataset=ROWS, **options)) == pool
    assert short == {i for i, row in enumerate(ROWS) if len(row) <= 20} != common


def test_subsets_of_the_analysed_dataset_take_their_values_along():
    dataset = Subset(Subset(range(10), [9, 7, 5, 3, 1]), [4, 0, 3])
    assert pool_of(order_of({"a": torch.arange(10)}, dataset=dataset, by_value={"a": constant(3)})) == {0, 2}


@pytest.mark.parametrize("of_subset", [True, False])
def test_a_subset_that_only_reorders_may_have_been_analysed_or_not(tmp_path, of_subset):
    dataset = Subset(range(4), [3, 2, 1, 0])
    analysed = dataset if of_subset else dataset.dataset
    write_metric(tmp_path, "a", list(analysed), fingerprint=Fingerprint.of(analysed))
    assert pool_of(order_of(tmp_path, dataset=dataset, by_value={"a": constant(0)})) == {3}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"by_value": {"a": constant(4)}}, r"empty at step 1: 'a' up to 4 admits 0 \(its lowest value is 5\)"),
        ({"by_percentile": {"a": constant(0)}}, "empty at step 1: 'a' up to percentile 0 admits 0"),
        ({"by_value": {"a": {"values": [9, 1], "until": [500]}}}, "empty at step 501"),
        ({"by_value": {"a": constant(5), "b": constant(5)}}, "no sample is in all of these"),
        ({"by_value": {"nan": constant(5)}}, "Metric 'nan' is NaN for sample 1"),
        ({"by_value": {"short": constant(5)}}, "different dataset: it has 2 values, and this dataset has 3"),
        ({"by_value": {"table": constant(5)}}, r"needs one number a sample, but is float64\[3, 2\]"),
        ({"by_value": {"shrot": constant(5)}}, "shrot.*short"),
        ({"by_percentile": {"a": {"start": 8, "end": 512, "steps": 9}}}, "up to 512, past 100. Did you mean by_value"),
        ({"by_percentile": {"a": lambda step: 101}}, "past 100"),
        ({"by_percentile": {"a": constant(5)}, "by_value": {"a": constant(5)}}, "'a' is in both"),
        ({"by_value": "a"}, "must be a dict from a metric's name to its schedule"),
        ({"by_value": {"start": 1, "end": 9, "steps": 5}}, "must be a dict from a metric's name to its schedule"),
        ({"by_value": {"a": constant(5)}, "seed": -1}, "seed must be at least 0"),
        ({}, "has no metric"),
    ],
)
def test_bad_input_is_refused_before_the_first_step(options, message):
    metrics = {"a": [5, 6, 7], "b": [7, 6, 5], "nan": [1, math.nan, 1], "short": [1, 2], "table": np.zeros((3, 2))}
    with pytest.raises((ValueError, TypeError), match=message):
        order_of(metrics, **options)


@pytest.mark.parametrize("schedule", [{"start": 0.1, "end": 1.0, "steps": 9}, {"values": [0.5, 1], "until": [3]}])
def test_a_percentile_given_as_a_fraction_is_warned_of(schedule):
    with pytest.warns(UserWarning, match="99% of the samples will never be trained on"):
        CurriculumOptions({}, by_percentile={"a": schedule})


def test_a_function_that_empties_the_pool_is_an_error_at_that_step():
    order = order_of({"a": [5, 6, 7]}, by_value={"a": lambda step: 7 - step})
    with pytest.raises(ValueError, match="empty at step 3"):
        run(order, range(1, 4))


def test_a_missing_or_truncated_analysis_is_refused(tmp_path):
    options = {"dataset": range(50), "by_value": {"a": constant(9)}}
    with pytest.raises(FileNotFoundError, match="holds no analysis of 'a'"):
        order_of(tmp_path, **options)
    write_metric(tmp_path, "a", np.arange(50))
    index = tmp_path / "a" / "a_sample_to_metric.idx"
    index.write_bytes(index.read_bytes()[:100])
    with pytest.raises(ValueError, match="truncated"):
        order_of(tmp_path, **options)

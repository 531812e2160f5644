import numpy as np
import pytest

from speed_strategy.data.curriculum import CurriculumOptions
from speed_strategy.data.order import Cursor, Samples
from speed_strategy.data.packing.fit import best_fit
from speed_strategy.data.packing.options import PackingOptions
from speed_strategy.data.packing.order import PackingOrder


def random_lengths(seed):
    rng = np.random.default_rng(seed)
    capacity = int(rng.choice([1, 7, 64, 255, 256, 1000]))
    return rng.integers(1, rng.integers(1, capacity + 1) + 1, rng.choice([1, 6, 300])), capacity


def rows_when_filled_in_turn(lengths, capacity):
    rows, room = 0, 0
    for length in lengths:
        rows, room = (rows, room - length) if length <= room else (rows + 1, capacity - length)
    return rows


@pytest.mark.parametrize("seed", range(40))
def test_rows_are_as_full_as_when_each_sample_is_placed_by_itself(seed):
    lengths, capacity = random_lengths(seed)
    totals = []
    for length in sorted(lengths, reverse=True):
        if fitting := [total for total in totals if total + length <= capacity]:
            totals[totals.index(max(fitting))] += length
        else:
            totals.append(length)
    order, edges = best_fit(lengths, capacity)
    assert sorted(order) == list(range(len(lengths)))
    assert sorted(np.add.reduceat(lengths[order], edges[:-1])) == sorted(totals)


@pytest.mark.parametrize("seed", range(40))
def test_a_pass_has_each_sample_once_in_batches_that_fit_their_rows(seed):
    lengths, capacity = random_lengths(seed)
    rows, shares = 1 + seed % 3, 1 + seed % 4
    order = PackingOrder(PackingOptions({"seqlen": lengths}, row_length=capacity), Samples(lengths), rows)
    draws = [order.draw(Cursor(), 1, shares)]
    while not draws[-1].cursor.lap:
        draws.append(order.draw(draws[-1].cursor, 1, shares))
    batches = [ids for draw in draws for ids in draw.batches]
    assert len(batches) == order.steps_left(Cursor(), shares) * shares
    assert all(1 <= rows_when_filled_in_turn(lengths[ids], capacity) <= rows for ids in batches)
    ids = np.concatenate(batches)
    assert set(ids) == set(range(len(lengths))) and len(ids) == max(len(lengths), len(batches))


def test_rows_are_nearly_full_and_have_other_samples_in_each_pass():
    lengths = np.random.default_rng(0).lognormal(4, 1, 5000).astype(int).clip(1, 512)
    order = PackingOrder(PackingOptions({"seqlen": lengths}, row_length=512), Samples(lengths), 1)
    first, second = ({frozenset(ids) for ids in order.packs(lap) if len(ids) > 1} for lap in (0, 1))
    assert lengths.sum() / (512 * order.steps_left(Cursor(), 1)) > 0.99
    assert len(first & second) < 0.1 * len(first)


def test_under_a_curriculum_the_rows_are_filled_with_admitted_samples():
    lengths = np.random.default_rng(0).integers(1, 60, 2000)
    samples, easy = Samples(lengths), CurriculumOptions({"seqlen": lengths}, by_value={"seqlen": lambda step: 30})
    order = PackingOrder(PackingOptions({"seqlen": lengths}, row_length=128), samples, 3)
    curriculum, cursor, batches = order.curriculum_order(easy, samples), Cursor(), []
    for step in range(1, 11):
        drawn, cursor = order.draw_admitted(curriculum, cursor, step, 2)
        batches += drawn
    ids = np.concatenate(batches)
    assert [rows_when_filled_in_turn(lengths[ids], 128) for ids in batches] == [3] * 20
    assert len(set(ids)) == len(ids) and lengths[ids].max() == 30 and lengths[ids].sum() > 0.95 * 60 * 128


def test_a_sample_longer_than_a_row_is_named_by_its_index():
    with pytest.raises(ValueError, match="row_length=8 is too few for 1 of the samples: sample 2 takes 9"):
        PackingOrder(PackingOptions({"seqlen": [1, 8, 9]}, row_length=8), Samples(range(3)).at(np.array([2, 0])), 1)

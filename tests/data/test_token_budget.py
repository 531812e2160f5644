import random

import numpy as np
import pytest

from speed_strategy.data.curriculum import CurriculumOptions
from speed_strategy.data.order import Cursor, Samples
from speed_strategy.data.schedule import Schedule
from speed_strategy.data.token_budget import BudgetOrder, TokenBudgetOptions


def order_of(lengths, **options):
    return BudgetOrder(TokenBudgetOptions({"seqlen": lengths}, **options), Samples(lengths))


def random_case(seed):
    rng = random.Random(seed)
    lengths = np.random.default_rng(seed).integers(0, rng.choice([2, 9, 200]), rng.choice([1, 5, 40, 300]), np.uint8)
    options = {
        "max_tokens": int(lengths.max()) + 8 + rng.choice([0, 30, 300]),
        "max_batch_size": rng.choice([None, None, 1, 7]),
        "pad_to_multiple_of": rng.choice([1, 8]),
        "seed": seed,
    }
    return lengths, options, rng.choice([1, 2, 3, 8])


def rest_of_pass(order, cursor, shares):
    draws = [order.draw(cursor, 1, shares)]
    while draws[-1].cursor.lap == cursor.lap:
        draws.append(order.draw(draws[-1].cursor, 1, shares))
    return draws


def batches_of(draws):
    return [ids.tolist() for draw in draws for ids in draw.batches]


def assert_fits(draws, lengths, options, shares):
    unit = options["pad_to_multiple_of"]
    assert {len(draw.batches) for draw in draws} == {shares}
    for ids in batches_of(draws):
        assert 1 <= len(ids) <= (options["max_batch_size"] or len(ids))
        assert len(ids) * -(-int(lengths[ids].max()) // unit) * unit <= options["max_tokens"]


@pytest.mark.parametrize("seed", range(60))
def test_a_pass_gives_each_share_as_many_batches_within_the_budget_and_loses_no_sample(seed):
    lengths, options, shares = random_case(seed)
    order = order_of(lengths, **options)
    for lap in 0, 1:
        draws = rest_of_pass(order, Cursor(lap, 0), shares)
        assert_fits(draws, lengths, options, shares)
        assert len(draws) == order.steps_left(Cursor(), shares)
        ids = [i for batch in batches_of(draws) for i in batch]
        assert set(ids) == set(range(len(lengths)))
        # A sample comes twice only if there are more batches than samples.
        assert len(ids) == max(len(lengths), len(draws) * shares)


@pytest.mark.parametrize("seed", range(60))
def test_a_resume_equals_no_stop_and_with_other_shares_finishes_the_pass(seed):
    lengths, options, shares = random_case(seed)
    whole = rest_of_pass(order_of(lengths, **options), Cursor(), shares)
    for stop in {1, len(whole) // 2, len(whole) - 1} - {0, len(whole)}:
        cursor, order = whole[stop - 1].cursor, order_of(lengths, **options)
        assert batches_of(rest_of_pass(order, cursor, shares)) == batches_of(whole[stop:])
        rest = rest_of_pass(order, cursor, 5)
        assert_fits(rest, lengths, options, 5)
        assert len(rest) == order.steps_left(cursor, 5)
        assert {i for batch in batches_of(whole[:stop] + rest) for i in batch} == set(range(len(lengths)))


def test_batches_are_nearly_full_and_differ_from_pass_to_pass():
    lengths = np.random.default_rng(0).integers(10, 100, 3000)
    order = order_of(lengths, max_tokens=1000)
    first, second = (batches_of(rest_of_pass(order, Cursor(lap, 0), 1)) for lap in (0, 1))
    assert lengths.sum() / (1000 * len(first)) > 0.94
    assert len({frozenset(ids) for ids in first} & {frozenset(ids) for ids in second}) < 5
    assert abs(np.corrcoef(range(len(first)), [lengths[ids].max() for ids in first])[0, 1]) < 0.25


@pytest.mark.parametrize("seed", range(30))
def test_under_a_curriculum_a_step_packs_its_next_samples(seed):
    lengths, options, shares = random_case(seed)
    limit = Schedule(start=int(lengths.min()), end=int(lengths.max()), steps=4)
    curriculum = CurriculumOptions({"seqlen": lengths}, by_value={"seqlen": limit})
    order = order_of(lengths, **options)
    easy = order.curriculum_order(curriculum, Samples(lengths))
    cursor = Cursor()
    for step in range(1, 4):
        draw = order.draw_admitted(easy, cursor, step, shares)
        assert_fits([draw], lengths, options, shares)
        ids = np.concatenate(draw.batches)
        assert lengths[ids].max() <= limit(step)
        alone = easy.draw(cursor, step, len(ids))
        assert sorted(ids) == sorted(np.concatenate(alone.batches)) and draw.cursor == alone.cursor
        cursor = draw.cursor


@pytest.mark.parametrize("seed", range(20))
def test_under_a_curriculum_a_pass_has_each_sample_of_the_pool_once(seed):
    lengths, options, _ = random_case(seed)
    count = len(lengths) // 2 + 1
    curriculum = CurriculumOptions({"id": np.arange(len(lengths))}, by_value={"id": lambda step: count - 1})
    easy = order_of(lengths, **options).curriculum_order(curriculum, Samples(lengths))
    for ids in np.concatenate(easy.draw(Cursor(), 1, 3 * count).batches).reshape(3, count):
        assert sorted(ids) == list(range(count))


@pytest.mark.parametrize("shares", [1, 4])
@pytest.mark.parametrize("longest", [60, 100])
def test_under_a_curriculum_of_lengths_batches_are_nearly_full_and_differ_from_pass_to_pass(longest, shares):
    lengths = np.random.default_rng(0).integers(10, 100, 6000)
    order = order_of(lengths, max_tokens=1000)
    curriculum = CurriculumOptions({"seqlen": lengths}, by_value={"seqlen": lambda step: longest})
    easy, draws = order.curriculum_order(curriculum, Samples(lengths)), []
    while not draws or draws[-1].cursor.lap < 2:
        draws.append(order.draw_admitted(easy, draws[-1].cursor if draws else Cursor(), 1, shares))
    batches = batches_of(draws)
    assert sum(lengths[ids].sum() for ids in batches) / (1000 * len(batches)) > 0.9
    assert len(set(map(frozenset, batches))) > 0.95 * len(batches)


def test_under_a_curriculum_a_vast_budget_is_bounded_by_the_batch_size():
    curriculum = CurriculumOptions({"seqlen": [1, 2]}, by_value={"seqlen": lambda step: 2})
    order = order_of([1, 2], max_tokens=10**12, max_batch_size=3)
    draw = order.draw_admitted(order.curriculum_order(curriculum, Samples(range(2))), Cursor(), 1, 2)
    assert list(map(len, draw.batches)) == [3, 3]


@pytest.mark.parametrize(
    ("lengths", "options", "message"),
    [
        ([3, 11, 12], {}, "max_tokens=10 is too few for 2 of the samples: sample 2 takes 12"),
        ([3, 9], {"pad_to_multiple_of": 8}, "sample 1 takes 16"),
        ([3, 0.5], {}, "is not a length: it is 0.5 for sample 1"),
        ([-3, 5], {}, "is not a length: it is -3 for sample 0"),
        ([3], {"max_tokens": 0}, "max_tokens must be at least 1"),
        ([3], {"max_tokens": "4k"}, "max_tokens must be a whole number"),
        ([3], {"lr_scaling": "liner", "base_batch_size": 8}, "liner.*linear"),
        ([3], {"lr_scaling": "sqrt"}, "lr_scaling and base_batch_size go together"),
        ([3], {"base_batch_size": 8}, "lr_scaling and base_batch_size go together"),
    ],
)
def test_bad_input_is_refused(lengths, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        order_of(lengths, **{"max_tokens": 10} | options)

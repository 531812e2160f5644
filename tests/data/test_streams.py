import random
import warnings
from itertools import islice
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from support import curricula
from support.curricula import DOCUMENTS, METRICS
from support.feeding import Stream, drive, flat, short_windows, stream_length
from support.fitting import assert_close
from support.live_ranks import on_live_ranks
from support.ranks import rank
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from speed_strategy.data.curriculum import CurriculumOptions
from speed_strategy.data.feed import Feed
from speed_strategy.data.progress import Progress
from speed_strategy.data.select import SelectOptions
from speed_strategy.data.token_budget import TokenBudgetOptions

LENGTH = {"seqlen": len}
BUDGET = TokenBudgetOptions(LENGTH, max_tokens=40)
SHORT = SelectOptions(LENGTH, by_value={"seqlen": 11})
NUMBERS = range(47)
pytestmark = pytest.mark.usefixtures("windows_of_12")


@pytest.fixture
def windows_of_12():
    with short_windows():
        yield


def run(techniques, stream=None, *, loading=None, **options):
    loader = DataLoader(stream or Stream(NUMBERS), 3, collate_fn=curricula.as_tensor, **loading or {})
    steps, states = drive(techniques, loader, None, **options)
    assert all(batch.numel() <= 40 for step in steps for batch in step)
    return [[i for batch in step for i in curricula.ids_of(batch)] for step in steps], states


@pytest.mark.parametrize("techniques", [[BUDGET], [SHORT], [SHORT, BUDGET]])
@pytest.mark.parametrize("accumulation", [1, 2])
def test_an_epoch_has_each_kept_sample_and_resumes_at_any_step(techniques, accumulation):
    whole, states = run(techniques, accumulation=accumulation)
    kept = [number for number in NUMBERS if SHORT not in techniques or stream_length(number) <= 11]
    assert sorted(flat(whole[:-1]) + list(set(whole[-1]))) == kept
    for step, state in enumerate(states, 1):
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            assert run(techniques, accumulation=accumulation, state=state)[0] == whole[step:]
    again = run(techniques, accumulation=accumulation, state=states[2], epoch=1)[0]
    assert again != whole and set(flat(again)) == set(kept)


def test_only_the_last_step_is_short_and_drop_last_leaves_it_out():
    select = SelectOptions(LENGTH, by_value={"seqlen": 11})
    sizes = [list(map(len, run([select], loading={"drop_last": drops})[0])) for drops in (False, True)]
    kept = sum(stream_length(number) <= 11 for number in NUMBERS)
    assert kept % 3 and sizes == [[3] * (kept // 3) + [kept % 3], [3] * (kept // 3)]


def test_workers_give_the_same_steps():
    assert run([BUDGET], loading={"num_workers": 2})[0] == run([BUDGET])[0]


def test_a_metric_is_not_sent_to_the_workers():
    budget = TokenBudgetOptions({"seqlen": lambda sample: len(sample) * (get_worker_info() is None)}, max_tokens=40)
    assert run([budget], loading={"num_workers": 1})[0] == run([BUDGET])[0]


def test_an_endless_stream_is_read_only_a_window_ahead():
    class Endless(IterableDataset):
        read = 0

        def __iter__(self):
            while True:
                self.read += 1
                yield DOCUMENTS[self.read % 48]

    feed, stream = Feed([SelectOptions(LENGTH, by_value={"seqlen": 99})], Progress(), 0, 1, 1), Endless()
    assert feed.attach(DataLoader(stream, 3, collate_fn=curricula.as_tensor), 1) is None
    assert [stream.read for _ in zip(range(8), feed.batches(None, 1), strict=False)] == list(range(15, 39, 3))


def test_a_stream_that_has_changed_is_warned_of():
    state = run([BUDGET])[1][5]
    with pytest.warns(UserWarning, match="other samples at the checkpoint's position"):
        run([BUDGET], Stream(NUMBERS[::-1]), state=state)
    with pytest.warns(UserWarning, match="other samples at the checkpoint's position"):
        assert run([BUDGET], Stream(NUMBERS[:5]), state=state)[0] == []


def test_another_budget_goes_on_from_the_same_window():
    state = next(state for state in run([BUDGET])[1] if state["chosen"]["window"] == 2)
    with pytest.warns(UserWarning, match="up to 12 samples repeat"):
        steps, _ = run([TokenBudgetOptions(LENGTH, max_tokens=30)], state=state)
    assert sorted(flat(steps)) == list(NUMBERS[24:])


def test_select_reads_on_through_windows_that_it_keeps_nothing_of():
    with pytest.warns(UserWarning, match="kept none of the stream's first 360 samples"):
        assert run([SHORT], Stream([5] * 400 + [1]))[0] == [[1]]


def test_ranks_get_the_steps_of_one_whether_or_not_the_stream_is_divided():
    whole, states = run([BUDGET], accumulation=2)

    def on_rank():
        place = {"rank": rank(), "ranks": 2}
        divided, uneven = Stream(NUMBERS, lambda: (rank(), 2)), Stream([NUMBERS[:5], NUMBERS[5:]][rank()])
        with short_windows():
            runs = [run([BUDGET], stream, **place) for stream in (None, divided, uneven)]
            return [steps for steps, _ in [*runs, run([BUDGET], divided, state=states[3], **place)]]

    joined = [[a + b for a, b in zip(*pair, strict=True)] for pair in zip(*on_live_ranks(2, on_rank), strict=True)]
    assert joined[0] == joined[1] == whole and joined[3] == whole[4:]
    assert set(flat(joined[2])) == set(NUMBERS)


def test_ranks_that_split_a_model_get_all_of_a_stream_whether_or_not_it_is_divided_between_them():
    def on_rank():
        with short_windows():
            return [run([BUDGET], stream, copies=2)[0] for stream in (None, Stream(NUMBERS, lambda: (rank(), 2)))]

    assert on_live_ranks(2, on_rank) == [[run([BUDGET])[0]] * 2] * 2


def test_a_row_of_a_large_tensor_travels_alone():
    class Rows(IterableDataset):
        def __iter__(self):
            return iter(torch.ones(1000, 4)[:5])

    steps, _ = drive([BUDGET], DataLoader(Rows(), collate_fn=lambda rows: rows[0].untyped_storage().nbytes()), None)
    assert steps == [[16]]


class Listed(IterableDataset):
    def __init__(self, samples):
        self.samples = samples

    def __iter__(self):
        return iter(self.samples)


def test_tensors_of_any_kind_arrive_as_they_were():
    matrix = torch.arange(12.0).view(3, 4)
    sample = [matrix.T, matrix[:1, 1], matrix[0, ::2], matrix[1, 1], matrix[:0], matrix.bfloat16(), matrix > 4]
    steps, _ = drive([BUDGET], DataLoader(Listed([sample]), collate_fn=list), None)
    assert_close(steps, [[[sample]]], 0)


def test_objects_that_hold_tensors_resume_too():
    def numbers(state=None):
        samples = [SimpleNamespace(ids=torch.tensor([number])) for number in range(12)]
        loader = DataLoader(Listed(samples), 3, collate_fn=lambda some: [int(each.ids) for each in some])
        return samples, *drive([SelectOptions({"one": bool}, by_value={"one": 1})], loader, None, state=state)

    _held, whole, states = numbers()
    assert numbers(states[0])[1] == whole[1:]


class Shuffled(Stream):
    def __iter__(self):
        samples = list(super().__iter__())
        while samples:
            yield samples.pop((random.randrange(47) + np.random.randint(47) + torch.randint(47, ())) % len(samples))


def test_a_stream_that_shuffles_with_the_global_generators_resumes_and_leaves_them_alone():
    before = torch.get_rng_state(), random.getstate()
    whole, states = run([BUDGET], Shuffled(NUMBERS), epoch=1)
    assert torch.equal(torch.get_rng_state(), before[0]) and random.getstate() == before[1]
    assert run([BUDGET], Shuffled(NUMBERS), epoch=1, state=states[4])[0] == whole[5:]
    assert set(flat(run([BUDGET], Shuffled(NUMBERS))[0][:2])) != set(flat(whole[:2]))


def test_the_workers_of_ranks_that_were_seeded_alike_shuffle_alike():
    class Divided(Shuffled):
        def __iter__(self):
            return islice(super().__iter__(), self.rank, None, 2)

    def on_rank():
        torch.manual_seed(0)
        stream = Divided(range(24))
        stream.rank = rank()
        loading = {"num_workers": 1, "multiprocessing_context": "fork"}
        return flat(run([BUDGET], stream, loading=loading, rank=rank(), ranks=2)[0])

    assert set(flat(on_live_ranks(2, on_rank))) == set(range(24))


def test_a_weight_holds_on_average_though_a_window_has_less_than_one_sample_of_it():
    select = SelectOptions(LENGTH, by_value={"seqlen": 2}, weights={"seqlen": lambda n: n / n.max() / 4})
    loader = DataLoader(Listed([[0] * (2 if number % 24 == 0 else 3) for number in range(24 * 200)]), collate_fn=list)
    assert len(drive([select], loader, None)[0]) == pytest.approx(50, abs=15)


def test_drop_last_keeps_an_only_step():
    assert sorted(flat(run([SHORT], Stream([0, 1]), loading={"drop_last": True})[0])) == [0, 1]


@pytest.mark.parametrize(("numbers", "message"), [([], "the stream is empty"), ([5, 8], "keeps none of the stream's")])
def test_an_epoch_without_samples_is_refused(numbers, message):
    with pytest.raises(ValueError, match=message):
        run([SHORT], Stream(numbers))


class Counting(DataLoader):
    def __iter__(self):
        return enumerate(super().__iter__())


@pytest.mark.parametrize(
    ("technique", "loader", "message"),
    [
        (CurriculumOptions(LENGTH, by_value={"seqlen": lambda step: 9}), DataLoader, "Curriculum needs a dataset with"),
        (SelectOptions(LENGTH, by_percentile={"seqlen": 9}), DataLoader, "by_percentile needs a dataset with indices"),
        (TokenBudgetOptions(METRICS, max_tokens=40), DataLoader, "give a dict with a function of a sample"),
        (TokenBudgetOptions("analysis", max_tokens=40), DataLoader, "give a dict with a function of a sample"),
        (TokenBudgetOptions({"length": len}, max_tokens=40), DataLoader, "seqlen.*length"),
        (TokenBudgetOptions({"seqlen": torch.clone}, max_tokens=40), DataLoader, "needs one number a sample"),
        (TokenBudgetOptions(LENGTH, max_tokens=5), DataLoader, "one in the stream takes 14"),
        (BUDGET, Counting, "a Counting may do more with what it loads"),
    ],
)
def test_what_a_stream_cannot_serve_is_refused(technique, loader, message):
    with pytest.raises(ValueError, match=message):
        drive([technique], loader(Stream(NUMBERS)), None)


def test_a_function_in_place_of_values_is_refused_for_a_dataset_with_indices():
    with pytest.raises(ValueError, match="is a function, which is for an IterableDataset"):
        drive([BUDGET], DataLoader(DOCUMENTS), None)

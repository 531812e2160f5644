import random
import warnings
from itertools import count, islice

import numpy as np
import pytest
import torch
from lightning.fabric.utilities.distributed import DistributedSamplerWrapper
from support import curricula
from support.curricula import DOCUMENTS, LENGTHS, MAX_TOKENS, METRICS, SAMPLES, ids_of
from support.feeding import drive, flat
from support.live_ranks import on_live_ranks
from support.ranks import rank
from torch.utils.data import BatchSampler, DataLoader, SubsetRandomSampler, WeightedRandomSampler

from speed_strategy.data.curriculum import CurriculumOptions
from speed_strategy.data.select import SelectOptions
from speed_strategy.data.token_budget import TokenBudgetOptions

WEIGHTS = np.arange(SAMPLES) % 3
BUDGET = TokenBudgetOptions(METRICS, max_tokens=MAX_TOKENS)
SHORT = SelectOptions(METRICS, by_value={"seqlen": 12})
CURRICULUM = CurriculumOptions(METRICS, by_percentile={"seqlen": {"start": 30, "end": 100, "steps": 20}})


class Endless:
    def __iter__(self):
        rng = random.Random(0)
        return (rng.randrange(20) for _ in count())


class EndlessWithLength(Endless):
    def __len__(self):
        return 24


class ByEpoch:
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return 12

    def __iter__(self):
        return iter(range(self.epoch, self.epoch + 12))


SAMPLERS = {
    "weighted": lambda: WeightedRandomSampler(WEIGHTS, 24),
    "own generator": lambda: WeightedRandomSampler(WEIGHTS, 24, generator=torch.Generator().manual_seed(3)),
    "subset": lambda: SubsetRandomSampler(range(10, 30)),
    "endless": Endless,
    "endless with a length": EndlessWithLength,
    "by epoch": ByEpoch,
}


def run(techniques, sampler, steps, batch_size=4, workers=0, **options):
    loader = DataLoader(DOCUMENTS, batch_size, sampler=sampler, collate_fn=curricula.as_dict, num_workers=workers)
    batches, states = drive(techniques, loader, steps, **options)
    return [[i for batch in step for i in ids_of(batch)] for step in batches], states


@pytest.mark.parametrize("techniques", [[BUDGET], [SHORT], [SHORT, BUDGET]])
def test_each_pass_has_what_the_sampler_alone_would_give(techniques):
    steps, states = run(techniques, SAMPLERS["own generator"](), 30)
    alone, laps = SAMPLERS["own generator"](), [state["chosen"]["number"] for state in states]
    for lap in range(3):
        expected = [i for i in alone if SHORT not in techniques or LENGTHS[i] <= 12]
        ids = [i for ids, at in zip(steps, laps, strict=True) if at == lap for i in ids]
        assert sorted(ids) == sorted(expected)
        assert BUDGET in techniques or ids == expected


@pytest.mark.parametrize("technique", [BUDGET, CURRICULUM])
def test_samples_come_as_often_as_their_weights_say(technique):
    before = torch.get_rng_state(), random.getstate()
    steps, _ = run([technique], WeightedRandomSampler(WEIGHTS, 200), 500)
    counts = np.bincount(WEIGHTS[flat(steps)])
    assert counts[0] == 0 and counts[2] / counts[1] == pytest.approx(2, rel=0.15)
    assert torch.equal(torch.get_rng_state(), before[0]) and random.getstate() == before[1]


@pytest.mark.parametrize("sampler", SAMPLERS)
@pytest.mark.parametrize("techniques", [[BUDGET], [SHORT], [CURRICULUM], [CURRICULUM, BUDGET]])
def test_a_resume_at_any_step_equals_no_stop(sampler, techniques):
    whole, states = run(techniques, SAMPLERS[sampler](), 26)
    assert states[-1]["chosen"]["number"] >= 1
    for step in range(1, 26, 3):
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            assert run(techniques, SAMPLERS[sampler](), 26 - step, state=states[step - 1])[0] == whole[step:]


def test_a_sampler_that_never_ends_gives_its_length_in_each_pass():
    steps, states = run([SelectOptions(METRICS, by_value={"seqlen": 99})], EndlessWithLength(), 30)
    assert flat(steps) == list(islice(Endless(), 120)) and states[-1]["chosen"]["number"] == 4


def test_a_budget_regroups_the_samples_of_a_batch_sampler():
    class Pairs(BatchSampler):
        pass

    loader = DataLoader(DOCUMENTS, batch_sampler=Pairs(ByEpoch(), 2, drop_last=False), collate_fn=curricula.as_dict)
    steps, states = drive([BUDGET], loader, 9)
    for lap in 0, 1:
        batches = [batch for (batch,), state in zip(steps, states, strict=True) if state["chosen"]["number"] == lap]
        assert sorted(flat(map(ids_of, batches))) == list(range(lap, lap + 12))


def test_workers_that_load_ahead_change_neither_the_passes_nor_a_state():
    (whole, states), (ahead, their_states) = (run([BUDGET], ByEpoch(), 9, workers=workers) for workers in (0, 1))
    assert ahead == whole
    assert [state["chosen"]["ids"].tolist() for state in their_states] == [s["chosen"]["ids"].tolist() for s in states]


def test_a_pass_is_finished_even_if_the_sampler_cannot_draw_it_again():
    def unseeded():
        return WeightedRandomSampler(WEIGHTS, 40, generator=torch.Generator().manual_seed(next(seeds)))

    seeds = count()
    whole, states = run([BUDGET], unseeded(), 8)
    assert run([BUDGET], unseeded(), 5, state=states[2])[0] == whole[3:]


def test_ranks_share_one_draw_and_join_the_parts_of_a_sampler_that_divides_it():
    def on_rank():
        options = {"batch_size": 2, "rank": rank(), "ranks": 2}
        samplers = SAMPLERS["weighted"](), list(range(30))[rank() :: 2]
        # So do ranks that split a model, and share their batches.
        assert run([SHORT], samplers[1], 9, copies=2)[0] == run([SHORT], list(range(30)), 9)[0]
        return [run([SHORT], sampler, 9, **options)[0] for sampler in samplers]

    first, second = on_live_ranks(2, on_rank)
    for sampler, ours, theirs in zip((SAMPLERS["weighted"](), list(range(30))), first, second, strict=True):
        alone = run([SHORT], sampler, 9, batch_size=2, accumulation=2)[0]
        assert [one + other for one, other in zip(ours, theirs, strict=True)] == alone


def test_ranks_whose_samplers_differ_under_lightnings_wrapper_all_have_their_turns():
    def on_rank():
        samplers = [range(20 * rank(), 20 * rank() + 16), range(16)[:: 1 - 2 * rank()]]
        everything = SelectOptions(METRICS, by_value={"seqlen": 99})
        wrapped = (DistributedSamplerWrapper(sampler, shuffle=False) for sampler in samplers)
        return [flat(run([everything], sampler, 2, rank=rank(), ranks=2)[0]) for sampler in wrapped]

    apart, reordered = (sorted(flat(parts)) for parts in zip(*on_live_ranks(2, on_rank), strict=True))
    assert apart == [*range(0, 16, 2), *range(21, 36, 2)] and reordered == list(range(16))

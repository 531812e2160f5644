import random

import pytest
import torch
from torch import nn

from speed_strategy.config import SpeedConfig
from speed_strategy.zero.layout import ALIGNMENT, Layout, choose_keepers
from speed_strategy.zero.plan import make_plan


@pytest.mark.parametrize(
    ("bucket_size", "on_gpu", "width", "layers"),
    [(None, False, 2**10, 2), (None, True, 2**10, 8), (2**20, True, 2**10, 2), (None, True, 2**13, 1)],
)
def test_buckets_are_larger_on_gpus_by_default_but_a_large_block_is_cut_alike(bucket_size, on_gpu, width, layers):
    with torch.device("meta"):
        blocks = (nn.Sequential(*(nn.Linear(width, width, bias=False) for _ in range(2))) for _ in range(8))
        model = nn.Sequential(*blocks)
    config, optimizers = SpeedConfig(bucket_size=bucket_size), [torch.optim.AdamW(model.parameters())]
    plan = make_plan(model, optimizers, config, torch.device("meta"), True, set(), on_gpu)
    assert {len(bucket.params) for bucket in plan.buckets} == {layers}


@pytest.mark.parametrize("seed", range(40))
def test_every_element_has_exactly_one_owner(seed):
    draw = random.Random(seed)
    sizes = [draw.choice([0, 1, 63, 64, 65, draw.randrange(2000)]) for _ in range(draw.randint(1, 8))]
    ranks = draw.choice([1, 2, 3, 7, 64])
    layout = Layout(sizes, ranks)
    places = []
    for index, size in enumerate(sizes):
        segments = {rank: layout.segment(index, rank) for rank in range(ranks) if layout.segment(index, rank)}
        assert list(segments) == list(layout.owners(index)) != []
        assert [i for segment in segments.values() for i in range(size)[segment.in_parameter]] == list(range(size))
        for rank, segment in segments.items():
            in_buffer = range(layout.size)[segment.in_buffer]
            assert in_buffer == range(layout.size)[layout.shard(rank)][segment.in_shard]
            assert in_buffer == range(layout.size)[layout.spans[index]][segment.in_parameter]
            assert segment.in_shard.start % ALIGNMENT == segment.in_parameter.start % ALIGNMENT == 0
            places += in_buffer
    assert len(places) == len(set(places))
    assert layout.size <= sum(sizes) + ALIGNMENT * (len(sizes) + ranks)


def test_sizes_past_32_bits():
    layout = Layout([2**33 + 1, 5], 2)
    assert layout.segment(0, 1).in_parameter == slice(2**32 + 64, 2**33 + 1)
    assert list(layout.owners(1)) == [1]


@pytest.mark.parametrize("world_size", [1, 2, 3, 8, 64])
def test_keepers_share_the_work_evenly_though_every_block_is_cut_alike(world_size):
    sizes = [4096, 1024, 1024, 4096, 11_000, 11_000, 11_000, 0]
    layout = Layout(sizes, world_size)
    spans = [{rank: layout.segment(index, rank).in_shard for rank in layout.owners(index)} for index in range(8)]
    keepers = choose_keepers([{rank: s.stop - s.start for rank, s in each.items()} for each in spans] * 40, world_size)
    loads = [sum(size for size, k in zip(sizes * 40, keepers, strict=True) if k == rank) for rank in range(world_size)]
    assert max(loads) <= sum(loads) / world_size + max(sizes)


def test_a_parameter_stays_where_most_of_it_is():
    assert choose_keepers([{0: 10}, {0: 2, 1: 8}, {1: 5, 2: 5}, {2: 3}, {2: 4}], 3)[:2] == [0, 1]

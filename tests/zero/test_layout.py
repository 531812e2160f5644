import random

import pytest

from speed_strategy.zero.layout import ALIGNMENT, Layout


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
            assert in_buffer == range(layout.size)[layout.share(rank)][segment.in_share]
            assert in_buffer == range(layout.size)[layout.spans[index]][segment.in_parameter]
            assert segment.in_share.start % ALIGNMENT == segment.in_parameter.start % ALIGNMENT == 0
            places += in_buffer
    assert len(places) == len(set(places))
    assert layout.size <= sum(sizes) + ALIGNMENT * (len(sizes) + ranks)


def test_sizes_past_32_bits():
    layout = Layout([2**33 + 1, 5], 2)
    assert layout.segment(0, 1).in_parameter == slice(2**32 + 64, 2**33 + 1)
    assert list(layout.owners(1)) == [1]

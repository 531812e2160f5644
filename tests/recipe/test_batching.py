import numpy as np
import pytest
import torch

from speed_strategy.recipe.data.batches import TrainingBatches, ValidationBatches
from speed_strategy.recipe.data.cache import Corpus
from speed_strategy.recipe.data.packing import IGNORED_LABEL, pack

ROWS = pack(Corpus(np.arange(7), np.array([7]), None), length=1, joins=True)


def stream(start, count, batch_size, world_size, seed=0):
    options = {"rows": ROWS, "seed": seed, "start": start, "count": count, "batch_size": batch_size}
    ranks = [TrainingBatches(**options, rank=rank, world_size=world_size) for rank in range(world_size)]
    ids = [[batch["input_ids"] for batch in batches] for batches in ranks]
    return torch.cat([torch.cat(step, dim=1).flatten() for step in zip(*ids, strict=True)]).tolist()


def test_each_pass_reads_every_row_once_in_a_new_order():
    rows = stream(start=0, count=7, batch_size=1, world_size=2)
    assert sorted(rows[:7]) == sorted(rows[7:]) == list(range(7))
    assert rows[:7] != rows[7:]
    assert rows != stream(start=0, count=7, batch_size=1, world_size=2, seed=1)


def test_stream_continues_at_any_position_on_any_number_of_ranks():
    whole = stream(start=0, count=27, batch_size=1, world_size=1)
    assert stream(start=9, count=3, batch_size=2, world_size=3) == whole[9:]


@pytest.mark.parametrize("world_size", [1, 2, 3, 9])
def test_validation_counts_each_row_once_and_keeps_ranks_in_step(world_size):
    counted = []
    for rank in range(world_size):
        loader = ValidationBatches(rows=ROWS, batch_size=2, rank=rank, world_size=world_size)
        batches = list(loader)
        assert len(batches) == len(loader) == -(-7 // (2 * world_size))
        counted += [label for batch in batches for label in batch["labels"].flatten().tolist()]
    assert sorted(label for label in counted if label != IGNORED_LABEL) == list(range(7))

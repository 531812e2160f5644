import pytest
import torch

from speed_strategy.recipe.packing import IGNORED_LABEL, TrainingBatches, ValidationBatches, pack
from speed_strategy.recipe.sections import DataSection
from speed_strategy.recipe.tokenizer import ByteTokenizer

ROWS = torch.arange(7, dtype=torch.int32).view(7, 1)


def test_documents_are_joined_cut_and_split():
    sequences = pack(["abcd", "efghi"], ByteTokenizer(), DataSection(path="x", sequence_length=3))
    assert sequences.train.tolist() == [[*b"abc"], [ord("d"), 256, ord("e")]]
    assert sequences.validation.tolist() == [[*b"fgh"]]


def stream(start, count, batch_size, world_size, seed=0):
    options = {"rows": ROWS, "seed": seed, "start": start, "count": count, "batch_size": batch_size}
    ranks = [TrainingBatches(**options, rank=rank, world_size=world_size) for rank in range(world_size)]
    return torch.cat([torch.cat(batches, dim=1).flatten() for batches in zip(*ranks, strict=True)]).tolist()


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
        counted += [label for _, labels in batches for label in labels.flatten().tolist() if label != IGNORED_LABEL]
    assert sorted(counted) == list(range(7))

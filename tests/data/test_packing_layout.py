"""A padded batch of any kind becomes rows of whole samples, unless it contradicts the analysis."""

from dataclasses import dataclass

import numpy as np
import pytest
import torch
from support.packing import bare, pairs, with_labels
from transformers import BatchEncoding

from speed_strategy.data.packing.layout import Layout, PaddedBatch, Padding, Targets, fill_rows

SAMPLES = [torch.tensor(ids) for ids in ([1, 2, 3, 4], [5, 6], [7, 8, 9])]
ROWS = [[1, 2, 3, 4, 5, 6], [7, 8, 9, 0, 0, 0]]


@dataclass(frozen=True)
class Batch:
    input_ids: torch.Tensor
    features: torch.Tensor
    step: int = 3


def pack(batch, lengths=(4, 2, 3), padding=None, **targets):
    padded = PaddedBatch(batch, np.array(lengths), padding or Padding())
    return padded.packed(Layout.of(padded.counts, fill_rows(np.array(lengths), 6), 6), Targets(**targets))


@pytest.mark.parametrize("side", ["right", "left"])
def test_each_kind_of_batch_keeps_its_type(side):
    ids = bare(SAMPLES, side)
    assert pack(ids).tolist() == ROWS
    packed = pack(Batch(ids, ids[..., None] * torch.ones(2)))
    assert (packed.input_ids.tolist(), packed.features[..., 1].tolist(), packed.step) == (ROWS, ROWS, 3)
    packed = pack(BatchEncoding(with_labels(SAMPLES, side) | {"token_type_ids": ids % 2}), shifted=True)
    assert packed.labels.tolist() == [[-100, 2, 3, 4, -100, 6], [-100, 8, 9, -100, -100, -100]]
    assert packed.attention_mask.tolist() == [[1] * 6, [1, 1, 1, 0, 0, 0]]
    assert packed.token_type_ids.equal(packed.input_ids % 2)


@pytest.mark.parametrize("side", ["right", "left"])
def test_inputs_and_targets_are_each_a_token_shorter(side):
    inputs, targets = pack(pairs(SAMPLES, side))
    assert targets.tolist() == [[2, 3, 4, 6, -100, -100], [8, 9, -100, -100, -100, -100]]
    assert inputs[targets > 0].tolist() == [1, 2, 3, 5, 7, 8]


def test_a_batch_without_padding_is_filled_as_earlier_ones_were():
    pack(bare(SAMPLES), padding=(padding := Padding()))
    assert pack(torch.tensor([[1, 2], [3, 4]]), (2, 2), padding).tolist() == [[1, 2, 3, 4, 0, 0]]


@pytest.mark.parametrize(
    ("batch", "lengths", "message"),
    [
        (with_labels(SAMPLES), (4, 3, 3), "has 3 tokens, but by the batch's attention_mask it has 2"),
        (bare(SAMPLES), (3, 1, 2), "collate_fn adds tokens"),
        (bare(SAMPLES), (5, 2, 3), "has 5 tokens, but the batch's rows have only 4"),
        ((bare(SAMPLES), torch.zeros(3)), (4, 2, 3), "entry 1 into rows.*TokenBudget"),
        ({"input_ids": bare(SAMPLES), "attention_mask": torch.ones(3, 4, 4)}, (4, 2, 3), "'attention_mask' into rows"),
        (bare(SAMPLES[::2], "left"), (4, 3), "on which side"),
        (torch.cat(SAMPLES)[None], (4, 2, 3), "Use one that pads"),
    ],
)
def test_a_batch_that_cannot_be_packed_is_refused(batch, lengths, message):
    with pytest.raises(ValueError, match=message):
        pack(batch, lengths)

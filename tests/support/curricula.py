"""Data whose batches tell which samples they hold, and the techniques that both trainers' tests run on it."""

import numpy as np
import pytest
import torch
from torch import nn

SAMPLES, LONGEST = 48, 16
LENGTHS = np.random.default_rng(0).integers(2, LONGEST + 1, SAMPLES)
RARITY = np.random.default_rng(1).random(SAMPLES)
METRICS = {"seqlen": LENGTHS, "rarity": RARITY}
# A sample's first token is its id plus one. Padding is 0.
DOCUMENTS = [(torch.arange(length) * 7 + index) % SAMPLES + 1 for index, length in enumerate(LENGTHS)]

DIFFICULTY = {"start": 4, "end": LONGEST, "steps": 10}
LENGTH = {"start": 2, "end": LONGEST, "steps": 12, "multiple_of": 2}
MAX_TOKENS = 40


@pytest.fixture(autouse=True)
def one_thread():
    """On a busy machine, threads that wait for each other make these tiny fits ten times slower."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def techniques(adapter, names, **budget):
    """`names` are joined by +."""
    makers = {
        "curriculum": lambda: adapter.Curriculum(METRICS, by_value={"seqlen": DIFFICULTY}),
        "budget": lambda: adapter.TokenBudget(METRICS, max_tokens=MAX_TOKENS, **budget),
        "truncate": lambda: adapter.SequenceLengthWarmup(LENGTH),
        "reshape": lambda: adapter.SequenceLengthWarmup(LENGTH, mode="reshape"),
    }
    return [makers[name]() for name in names.split("+")]


def as_tensor(documents):
    return nn.utils.rnn.pad_sequence(documents, batch_first=True)


def as_tuple(documents):
    return as_tensor(documents), torch.tensor([document[0] - 1 for document in documents])


def as_dict(documents):
    tokens, ids = as_tuple(documents)
    return {"id": ids, "input_ids": tokens, "attention_mask": (tokens != 0).long()}


def tokens_of(batch):
    return batch["input_ids"] if isinstance(batch, dict) else batch if isinstance(batch, torch.Tensor) else batch[0]


def ids_of(batch):
    return (batch["id"] if isinstance(batch, dict) else tokens_of(batch)[:, 0] - 1).tolist()


class Guesser(nn.Module):
    """Its loss is a mean over rows, so it doesn't depend on how a step's rows are split evenly."""

    def __init__(self, dropout=0.0):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(nn.Embedding(SAMPLES + 1, 8), nn.Dropout(dropout), nn.Linear(8, SAMPLES + 1))

    def forward(self, batch):
        tokens = tokens_of(batch)
        losses = nn.functional.cross_entropy(self.layers(tokens).mT, tokens // 2, reduction="none")
        return (losses * (tokens != 0)).sum(1).mean()


def by_step(*ranks):
    """From each rank's (step, batch) pairs, each step's sorted sample ids."""
    steps = {}
    for step, batch in (pair for pairs in ranks for pair in pairs):
        steps[step] = sorted(steps.get(step, []) + ids_of(batch))
    return steps


def real_tokens(*ranks):
    return sum(int((tokens_of(batch) != 0).sum()) for pairs in ranks for _, batch in pairs)

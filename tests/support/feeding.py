"""Drives a `Feed` as a trainer would, and streams to drive it with."""

from unittest import mock

import numpy as np
import torch
from torch.utils.data import IterableDataset, get_worker_info

from speed_strategy.data.feed import Feed
from speed_strategy.data.progress import Progress


def drive(techniques, loader, steps, *, accumulation=1, state=None, rank=0, ranks=1, epoch=0, copies=1):
    """This rank's batches of each step, and the state after each. `steps` is None for the rest of an epoch."""
    feed, batches, states = Feed(techniques, Progress(), rank, ranks, ranks * copies), [], []
    if state:
        feed.progress.load_state_dict(state)
    length = feed.attach(loader, accumulation)
    for number, batch in enumerate(
        feed.batches(length if steps is None else steps * accumulation, accumulation, epoch)
    ):
        batch, counts = feed.prepare(batch)
        if number % accumulation == 0:
            batches.append([])
        batches[-1].append(batch)
        feed.add(*counts)
        if (number + 1) % accumulation == 0:
            feed.finish_step()
            states.append(feed.progress.state_dict())
    return batches, states


def flat(lists):
    return [item for items in lists for item in items]


def short_windows():
    return mock.patch("speed_strategy.data.sources.stream.WINDOW", 12)


def stream_length(number):
    return 2 + number * number % 13


class Stream(IterableDataset):
    """A sample's first token is its number plus one. Workers take turns, and so do ranks that `place` names."""

    def __init__(self, numbers, place=lambda: (0, 1)):
        self.numbers, self.place = numbers, place

    def __iter__(self):
        worker, (rank, ranks) = get_worker_info(), self.place()
        numbers = np.array(self.numbers)[rank::ranks]
        for number in numbers[worker.id :: worker.num_workers] if worker else numbers:
            yield (torch.arange(stream_length(number)) * 7 + number) % 48 + 1

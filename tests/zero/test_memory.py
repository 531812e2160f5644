"""What a rank really holds, counted from the allocator's own records and not from the engine's."""

import os
from functools import partial
from unittest.mock import patch

import pytest
import torch
from support.cases import slow
from support.fitting import fit, speed
from support.marking import Marked, marked_peak
from support.ranks import on_ranks
from torch import nn
from torch.profiler import profile

from speed_strategy.zero.comm.groups import ProcessGroups

WIDTH, LAYERS = 192, 24
PARAMETERS = WIDTH * WIDTH * LAYERS


class Stack(nn.Sequential):
    def __init__(self):
        super().__init__(*(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(LAYERS)))

    def batch(self, generator):
        return (torch.randn(1, WIDTH, generator=generator),)

    def forward(self, hidden):
        for layer in self:
            hidden = hidden + 0.1 * layer(hidden)
        return hidden.square().mean()


class WithSharedMemory(Marked):
    first_marked = 2

    def on_train_end(self):
        runtime = getattr(self.trainer.strategy, "runtime", None)
        outbox = runtime and runtime.engine.ranks._messages.outbox
        self.shared = os.fstat(outbox.file.fileno()).st_blocks * 512 if outbox else 0
        super().on_train_end()


def peak_bytes_per_parameter(strategy, **options):
    """The peak of live tensor memory in the third step, and the shared memory that the system has given the rank."""
    # The profiler misses what gloo's own thread frees, as it may the buffer of the first broadcast.
    with profile(profile_memory=True) as profiler, patch.object(ProcessGroups, "broadcast", lambda *_: None):
        task = WithSharedMemory(Stack, lambda model: torch.optim.AdamW(model.parameters()))
        fit(task, strategy, max_steps=3, gradient_clip_val=1.0, **options)
    return (marked_peak(profiler) + task.shared) / PARAMETERS


@pytest.mark.parametrize(
    ("ranks", "name", "precision", "micro_batches", "promised"),
    [
        # Weights, local gradients, and a shard of the reduced gradients, the moments and any remainders.
        (2, "speed_stage_1", "32-true", 1, 4 + 4 + 12 / 2),
        slow(2, "speed_stage_2", "32-true", 2, 4 + 12 / 2),
        (3, "speed_stage_2", "32-true", 2, 4 + 12 / 3),
        (3, "speed", "32-true", 1, 4 + 12 / 3),
        (3, "speed", "32-true", 2, 4 + 4 + 12 / 3),
        (3, "speed_stage_1", "bf16-mixed", 1, 2 + 2 + 14 / 3),
        (3, "speed_stage_2", "bf16-mixed", 2, 2 + 14 / 3),
        (1, "speed", "bf16-mixed", 1, 14),
    ],
)
def test_peak_memory_is_what_the_stage_promises(ranks, name, precision, micro_batches, promised):
    strategy = partial(speed, name, bucket_size=WIDTH * WIDTH)
    options = {"precision": precision, "accumulate_grad_batches": micro_batches}
    # Up to six of the 24 buckets, in fp32, are on their way at any time.
    in_flight = 6 * 4 / LAYERS
    for peak in on_ranks(ranks, lambda: peak_bytes_per_parameter(strategy(), **options)):
        assert promised - 0.1 <= peak <= promised + in_flight


def test_the_same_count_finds_ddps_twenty_bytes():
    assert min(on_ranks(2, lambda: peak_bytes_per_parameter("ddp"))) >= 20

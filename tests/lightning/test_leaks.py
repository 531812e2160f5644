"""Counts what is alive. benchmarks/steady_memory.py measures resident memory over longer runs."""

import gc
import threading

import psutil
import pytest
import torch
from support.cases import slow_except
from support.fitting import BEYOND_STAGE_2, Task, fit, speed
from support.ranks import on_ranks

MODES = {"speed": {}} | {name: BEYOND_STAGE_2[name] for name in ("stage 3", "stage 3, all in a file")}


def alive():
    gc.collect()
    ours = (each for each in gc.get_objects() if str(type(each).__module__).startswith("speed_strategy"))
    tensors = (each for each in gc.get_objects() if issubclass(type(each), torch.Tensor))
    return sum(1 for _ in ours), sum(1 for _ in tensors), threading.active_count(), len(psutil.Process().open_files())


class Counts(Task):
    def on_before_optimizer_step(self, optimizer):
        torch.nn.utils.clip_grad_norm_(self.parameters(), 0.5)

    def on_train_batch_end(self, *_):
        if self.global_step in (10, 20):
            # A rank holds a message until it learns that the other has read it, which depends on timing.
            self.trainer.strategy.barrier()
            ranks = self.trainer.strategy.runtime.engine.ranks
            for outbox in filter(None, (ranks._messages.outbox, ranks.replies.outbox)):
                outbox._collect_receipts()
            self.seen.append(alive())


@pytest.mark.parametrize("mode", slow_except(MODES, "speed", "stage 3, all in a file"))
def test_steps_and_fits_leave_nothing_behind(mode):
    def run():
        gc.freeze()  # What the imports made needn't be counted.
        during, after = fit(Counts(), speed(**MODES[mode]), max_steps=20, precision="bf16-mixed").seen, []
        for _ in range(3):
            fit(Task(), speed(**MODES[mode]), max_steps=2, precision="bf16-mixed")
            after.append(alive())
        assert during[0] == during[1]
        assert after[0] == after[2]

    on_ranks(2, run)

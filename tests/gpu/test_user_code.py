"""Stand-ins, aliases, skipped steps and failures, where the device isn't the host."""

from functools import partial

import pytest
import torch
from gpu.simulator import probes
from support.cases import each_once, slow_except
from support.failing import STAGES, assert_exact_after_an_exception, assert_survivors_save_what_is_left
from support.fitting import Task, assert_close, fit, oracle, outcome
from support.gpus import accelerator, needs_gpu, on_gpus, on_live_gpus, prepared
from support.ranks import outcomes_on_ranks, rank
from support.touching import HABITS, Drawn, assert_habit_matches_ddp

pytestmark = [pytest.mark.gpu, needs_gpu]


def check(habit, precision, stages=(2, 3)):
    # The simulated GPU can't load the kernels that TorchScript compiles.
    with torch.jit.optimized_execution(not probes.active()):
        assert_habit_matches_ddp(habit, precisions=[precision], stages=stages, accelerator=accelerator())


@each_once(habit=HABITS, stage=[2, 3])
def test_habit_gives_ddps_result(habit, stage):
    on_live_gpus("nccl", partial(check, habit, "bf16-mixed", [stage]))


@pytest.mark.parametrize("seed", slow_except(range(7), 0, 5))
def test_drawn_reads_writes_and_aliases_give_ddps_result(seed):
    on_live_gpus("nccl" if seed < 4 else "one", lambda: check(Drawn(seed), ["32-true", "bf16-mixed"][seed % 2]))


def test_clipping_by_value_rescues_an_infinite_gradient_and_many_skips_stop_the_run():
    class Poisoned(Task):
        def loss(self, index):
            return super().loss(index) + self.model.head.bias[0] * (torch.inf if index % 2 and rank() else 0)

    def run():
        train = partial(fit, accelerator=accelerator(), max_steps=4, gradient_clip_val=0.1)
        expected = outcome(train(Poisoned(), oracle(), gradient_clip_algorithm="value"))
        for strategy in STAGES.values():
            assert_close(outcome(train(Poisoned(), strategy(), gradient_clip_algorithm="value")), expected)
            with pytest.raises(FloatingPointError, match="2 of the last 3 optimizer steps"):
                train(Poisoned(), strategy(max_skipped_steps=2))

    on_gpus("nccl", run)


@each_once(failure=[("in backward", [1]), ("on_train_batch_end", [0]), ("in backward", [0, 1])], stage=[3, 2])
def test_weights_are_exact_and_saved_after_an_exception(failure, stage, tmp_path):
    hook, ranks = failure
    on_gpus("nccl", lambda: assert_exact_after_an_exception(tmp_path, stage, hook, ranks, accelerator=accelerator()))


@pytest.mark.parametrize(("stage", "lost"), [(2, (3, 0)), (3, (0, 2))])
def test_survivor_of_a_killed_rank_saves_what_is_left(stage, lost, tmp_path):
    def run():
        return assert_survivors_save_what_is_left(tmp_path, stage, "on_train_batch_start", 1, accelerator=accelerator())

    outcomes = outcomes_on_ranks(2, partial(prepared, run, 2), backend="nccl")
    assert outcomes == [(True, lost), (False, "died with status -9")]

"""Ranks that are late, branch or read alone, on GPUs where loading a kernel blocks the process's CUDA calls."""

import random
import threading
import time
from functools import partial

import pytest
import torch
import torch.distributed as dist
from gpu.simulator import probes
from lightning.pytorch.utilities import grad_norm
from support.cases import slow
from support.fitting import CatchesFailures, Task, assert_close, fit, oracle, outcome, speed, stage_3
from support.gpus import accelerator, needs_simulator, on_gpus
from support.models import MLP
from support.ranks import rank
from torch import nn

from speed_strategy.zero.comm import schedule

pytestmark = [pytest.mark.gpu, needs_simulator]

# Longer than a rank waits for the others before it reads their shards.
LATE = 0.3


def fit_lazily(task, strategy, **options):
    schedule._PATIENCE = schedule._PATIENCE_TO_REDUCE = LATE / 3
    with probes.lazy_loading(True):
        return fit(task, strategy, accelerator=accelerator(), **{"max_steps": 4} | options)


def assert_follows_ddp(make_task, *strategies, **options):
    """DDP comes last, so that it doesn't load the kernels first."""
    actual = [outcome(fit_lazily(make_task(), strategy, **options)) for strategy in strategies]
    expected = outcome(fit_lazily(make_task(), oracle(), **options))
    for each in actual:
        assert_close(each, expected)


def be_late(task, *steps):
    """Rank 1 goes ahead, and loads a kernel. Rank 0 does the same when it comes."""
    if task.global_step in steps:
        time.sleep(LATE * (rank() == 0))
        probes.load_kernel()


def test_gradient_norms_are_read_while_a_rank_is_late():
    class Reads(Task):
        def on_before_optimizer_step(self, _):
            be_late(self, 0, 2)
            self.seen.append(grad_norm(self, 2)["grad_2.0_norm_total"].item())

    on_gpus("nccl", lambda: assert_follows_ddp(Reads, speed(), stage_3(), gradient_clip_val=0.5))


def test_one_backward_pass_is_slow():
    class Slow(Task):
        def on_train_start(self):
            # By step 3 the ranks have agreed on all of a pass's collectives ahead.
            def slow_down(_, __, output):
                output.register_hook(lambda _: be_late(self, 0, 3))

            self.model.blocks[1].register_forward_hook(slow_down)

    on_gpus("nccl", lambda: assert_follows_ddp(Slow, stage_3(), speed(), max_steps=5, gradient_clip_val=0.5))


@pytest.mark.parametrize("collective", ["all_reduce", slow("barrier")])
def test_one_rank_reads_while_the_other_is_in_the_users_collective(collective):
    class ReadsAlone(Task):
        def read(self, gradients):
            if rank() == 0 and self.global_step >= 2:
                time.sleep(LATE / 3)
                weight = self.model.blocks[0].weight
                self.seen.append((weight.grad if gradients else weight).detach().cpu().clone())
                self.seen.append(self.loss(99).item() if not gradients else 0.0)
            dist.barrier() if collective == "barrier" else dist.all_reduce(torch.ones(1, device=self.device))
            probes.load_kernel()

        def on_before_optimizer_step(self, _):
            self.read(gradients=True)

        def on_train_batch_end(self, *_):
            with torch.no_grad():
                self.read(gradients=False)

    on_gpus("nccl", lambda: assert_follows_ddp(ReadsAlone, speed(), stage_3(), max_steps=3))


def test_training_goes_on_after_a_backward_pass_that_fails_at_different_points():
    def run():
        strategies = speed(), stage_3()
        actual = [fit_lazily(CatchesFailures(["blocks.1", "head"]), strategy).state_dict() for strategy in strategies]
        assert_close(actual, [fit_lazily(CatchesFailures(None), oracle()).state_dict()] * 2)

    on_gpus("nccl", run)


class Averaged(torch.autograd.Function):
    """Its backward pass has a collective, as SyncBatchNorm's has."""

    @staticmethod
    def forward(ctx, values, task):
        ctx.task = task
        return values.clone()

    @staticmethod
    def backward(ctx, grad):
        be_late(ctx.task, 0, 3)
        dist.all_reduce(grad := grad.contiguous().clone(), group=ctx.task.group)
        return grad / dist.get_world_size(ctx.task.group), None


@pytest.mark.parametrize("layout", ["four"])
def test_a_rank_is_late_for_the_users_collective_among_replicas(layout):
    class Averages(Task):
        def __init__(self, group):
            super().__init__()
            self.group = group
            self.model.blocks[1].register_forward_hook(lambda _, __, output: Averaged.apply(output, self))

    def run():
        across, _ = dist.new_subgroups_by_enumeration([[0, 2], [1, 3]])
        for group in None, across:
            assert_follows_ddp(partial(Averages, group), speed(shard_size=2), stage_3(shard_size=2))

    on_gpus(layout, run)


def test_stage_3_goes_on_when_a_layer_is_unfrozen_after_its_passes_were_agreed_ahead():
    class Chain(nn.Sequential):
        batch = MLP.batch

        def __init__(self):
            super().__init__(nn.Linear(7, 33).requires_grad_(False), *(nn.Linear(33, 33) for _ in range(6)))

        def forward(self, inputs, targets):
            return (super().forward(inputs) - targets).square().mean()

    class Unfreezes(Task):
        def on_train_batch_start(self, *_):
            self.model[0].requires_grad_(self.global_step >= 4)

    def run():
        # DDP would leave the new gradients unreduced.
        actual, expected = (fit_lazily(Unfreezes(Chain), each(), max_steps=8) for each in (stage_3, speed))
        assert_close(actual.state_dict(), expected.state_dict())

    on_gpus("nccl", run)


class Branching(MLP):
    route = (0, 1, 2)

    def hidden(self, hidden):
        for index in self.route:
            hidden = hidden + self.blocks[index](hidden).tanh()
            probes.load_kernel()
        return hidden


class Wanders(Task):
    """The ranks repeat a route until its collectives are agreed ahead. Then each takes its own, and may be late."""

    def __init__(self, seed):
        super().__init__(Branching)
        self.seed = seed

    def on_train_batch_start(self, *_):
        self.model.route = Branching.route
        if self.global_step % 5 >= 3:
            draw = random.Random(f"{self.seed} {self.global_step} {rank()}")
            self.model.route = draw.choices(range(3), k=draw.randrange(5))
            time.sleep(draw.choice([0, 0, LATE]))


def test_ranks_that_branch_queue_the_same_collectives_from_the_threads_that_compute():
    def run():
        computing = {threading.get_native_id()}
        leaf = torch.ones(1, device="cuda", requires_grad=True)
        leaf.register_hook(lambda _: computing.add(threading.get_native_id()))
        (2 * leaf).backward()
        with probes.recording() as log:
            assert_follows_ddp(lambda: Wanders(0), stage_3(), speed(), max_steps=10)
            assert_follows_ddp(
                lambda: Wanders(1), stage_3(offload_optimizer=True, offload_parameters=True), max_steps=5
            )
        assert {call.thread for call in log.collectives} == computing
        return [(call.name, call.communicator, call.bytes) for call in log.collectives]

    first, second = on_gpus("nccl", run)
    assert first == second


@pytest.mark.parametrize(("layout", "backend"), [("nccl", "gloo"), ("four", "nccl")])
def test_a_rank_leaves_the_agreed_route_for_a_collective_on_the_host_or_in_a_smaller_group(layout, backend):
    class LeavesEarly(Task):
        def __init__(self, group):
            super().__init__(Branching)
            self.group = group

        def on_train_batch_start(self, *_):
            self.model.route = (0,) if self.global_step == 3 and rank() == 0 else Branching.route

        def on_train_start(self):
            self.model.head.register_forward_pre_hook(self.compare)

        def compare(self, _, inputs):
            total = inputs[0].detach().mean().cpu().to("cpu" if backend == "gloo" else self.device)
            dist.all_reduce(total, group=self.group)
            self.seen.append(total.item())

    def run():
        pairs, _ = dist.new_subgroups(2, backend=backend)
        assert_follows_ddp(partial(LeavesEarly, pairs), stage_3())

    on_gpus(layout, run)

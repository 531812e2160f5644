"""Ranks that skip batches, run out of them or want to stop. DDP hangs on these, so the oracle is one device."""

import os
import signal
from functools import partial
from itertools import zip_longest

import pytest
import torch
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.utilities.exceptions import SIGTERMException
from support.fitting import Task, adamw, assert_close, every_stage, fit, speed, stage_3, world_size
from support.models import MLP, ConvNet, Irregular, Recurrent
from support.ranks import on_ranks, rank
from torch.utils.data import DataLoader

# For each rank, the seeds of its batches. It skips the negative ones.
SKIPS = [[0, -1, 2, 3, -1, -1, 6, -1], [-1, 11, 12, -1, -1, -1, 16, 17]]
LENGTHS = [[0, 1], [10, 11, 12, 13, 14], [20, 21, 22]]


class Whole(torch.optim.AdamW):
    """A class that the engine doesn't know, and so steps on every rank."""


def whole(model):
    return Whole(model.parameters(), eps=1e-4)


class Stream:
    def __init__(self, batches):
        self.batches = batches

    def __iter__(self):
        return iter(self.batches)


class Sized(Stream):
    def __len__(self):
        return len(self.batches)


class Planned(Task):
    """On one device it takes all ranks' batches, of which an absent one counts as zero."""

    def __init__(self, plan, model=MLP, optimizer=adamw, loader=Sized):
        super().__init__(model, optimizer)
        self.plan, self.loader = plan, loader

    def train_dataloader(self):
        if world_size() > 1:
            return self.loader([seed if seed is None else [seed] for seed in self.plan[rank()]])
        return self.loader([*map(list, zip_longest(*self.plan))])

    def loss(self, seeds):
        batches = [self.model.batch(torch.Generator().manual_seed(s)) for s in seeds if s is not None and s >= 0]
        return sum(self.model(*batch) for batch in batches) * world_size() / len(self.plan) if batches else None

    def training_step(self, seeds):
        return self.loss(seeds)

    def on_train_epoch_end(self):
        self.seen.append(self.global_step)


def assert_matches_one_device(make_task, strategies=every_stage, tolerance=1e-5, **options):
    def result(strategy):
        plugins = options.get("plugins", list)()
        task = fit(make_task(), strategy, **{"max_steps": -1, "max_epochs": 2} | options | {"plugins": plugins})
        state = [optimizer.state_dict()["state"] for optimizer in task.trainer.optimizers]
        return task.state_dict(), state, task.seen, [plugin.state_dict() for plugin in plugins]

    (expected,) = on_ranks(1, partial(result, "auto"))
    for results in on_ranks(len(make_task().plan), lambda: [*map(result, strategies())]):
        assert_close(results, [expected] * len(results), tolerance)


def sparse(model):
    return torch.optim.SGD(model.parameters(), 0.1)


@pytest.mark.parametrize("accumulation", [1, 2])
def test_a_rank_that_returns_no_loss_contributes_zero(accumulation):
    assert_matches_one_device(
        partial(Planned, SKIPS, Irregular), accumulate_grad_batches=accumulation, gradient_clip_val=0.5
    )


@pytest.mark.parametrize("optimizer", [adamw, whole])
def test_skipping_under_a_loss_scale(optimizer):
    def plugins():
        return [MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=64, growth_interval=5))]

    assert_matches_one_device(partial(Planned, SKIPS, MLP, optimizer), lambda: [speed()], 1e-3, plugins=plugins)


def test_hooks_see_no_outputs_for_a_skipped_batch():
    class Sees(Planned):
        def on_train_batch_end(self, outputs, *_):
            self.losses.append(bool(outputs))

    seen = on_ranks(2, lambda: fit(Sees(SKIPS), speed(), max_epochs=1).losses)
    assert seen == [[seed >= 0 for seed in seeds] for seeds in SKIPS]


@pytest.mark.parametrize(("loader", "accumulation"), [(Sized, 2), (Stream, 1), (Stream, 2)])
def test_ranks_with_unequal_batch_counts_finish_the_epoch(loader, accumulation):
    class Validates(Planned):
        def configure_optimizers(self):
            self.seen.append(self.trainer.estimated_stepping_batches if loader is Sized else 0)
            return super().configure_optimizers()

        def training_step(self, seeds):
            self.log("a collective of the user's", 1.0, sync_dist=True, batch_size=1)
            return self.loss(seeds)

        def val_dataloader(self):
            return DataLoader(range(3))

        def validation_step(self, *_):
            pass

        def on_validation_end(self):
            self.seen.append(self.global_step)

    assert_matches_one_device(
        partial(Validates, LENGTHS, Irregular, loader=loader), accumulate_grad_batches=accumulation
    )


@pytest.mark.parametrize(
    ("model", "optimizer", "precision", "tolerance"),
    [
        pytest.param(MLP, whole, "32-true", 1e-5, id="whole gradients"),
        pytest.param(partial(Recurrent, True), sparse, "32-true", 1e-5, id="sparse"),
        pytest.param(MLP, adamw, "bf16-mixed", 1e-3, id="split weights"),
    ],
)
def test_a_borrowed_batch_adds_to_no_kind_of_gradient(model, optimizer, precision, tolerance):
    task = partial(Planned, [[], [0, 1, 2]], model, optimizer, Stream)
    strategies = (lambda: [speed(), stage_3()]) if optimizer is adamw else (lambda: [speed()])
    assert_matches_one_device(task, strategies, tolerance, precision=precision, accumulate_grad_batches=2)


def test_a_loader_that_yields_none_on_one_rank():
    assert_matches_one_device(partial(Planned, [[0, None, 2, 3], [10, 11, 12, None]]), lambda: [speed(), stage_3()])


def test_buffers_are_broadcast_while_a_rank_skips_or_has_run_out():
    def run():
        task = fit(Planned([[0, -1, 2], [-1, 11, 12, 13]], ConvNet, loader=Stream), speed(), max_epochs=2)
        return task.global_step, list(task.parameters())

    first, second = on_ranks(2, run)
    assert first[0] == 8
    assert_close(first, second, 0)


class Manual(Planned):
    def __init__(self, *args, clip=None, **kwargs):
        super().__init__(*args, **kwargs)
        self.automatic_optimization, self.clip = False, clip

    def training_step(self, seeds):
        optimizer = self.optimizers()
        optimizer.zero_grad()
        for seed in seeds:
            # Each rank has a number of passes of its own.
            for extra in range(0 if seed is None or seed < 0 else 1 + seed % 3):
                self.manual_backward(self.loss([seed + 100 * extra]))
        if self.clip == "Lightning's":
            self.clip_gradients(optimizer, 0.5, "norm")
        elif self.clip == "torch's":
            torch.nn.utils.clip_grad_norm_(self.parameters(), 0.5)
        optimizer.step()
        self.lr_schedulers().step()


@pytest.mark.parametrize(("clip", "optimizer"), [("Lightning's", adamw), ("torch's", adamw), ("torch's", whole)])
def test_manual_optimization_with_more_backward_passes_on_some_ranks(clip, optimizer):
    plan = [SKIPS[0], [*SKIPS[1], 18]]
    strategies = every_stage if optimizer is adamw else lambda: [speed()]
    assert_matches_one_device(partial(Manual, plan, Irregular, optimizer, clip=clip), strategies)


def test_a_rank_that_leaves_out_its_step_is_told_how_to_skip():
    class Returns(Manual):
        def training_step(self, seeds):
            if seeds != [-1]:
                super().training_step(seeds)

    def run():
        with pytest.raises(RuntimeError, match=r"another is ending a batch.*leave out only manual_backward"):
            fit(Returns(SKIPS), speed())

    on_ranks(2, run)


def test_ranks_that_step_different_optimizers_are_refused():
    class Differs(Manual):
        def configure_optimizers(self):
            return [torch.optim.Adam(part.parameters()) for part in (self.model.first, self.model.head)]

        def training_step(self, seeds):
            self.manual_backward(self.loss(seeds))
            self.optimizers()[rank()].step()

    def run():
        with pytest.raises(RuntimeError, match="one is at optimizer 0 while another is at optimizer 1"):
            fit(Differs(LENGTHS[:2]), speed())

    on_ranks(2, run)


def test_all_ranks_stop_when_one_wants_to():
    class Stops(Task):
        def on_train_batch_end(self, *_):
            self.trainer.should_stop = rank() == 1 and self.global_step == 3

    assert on_ranks(2, lambda: fit(Stops(), speed()).global_step) == [3, 3]


@pytest.mark.skipif(os.name != "posix", reason="sends a signal")
def test_sigterm_on_one_rank_ends_all_after_the_same_step():
    class Terminated(Task):
        def on_before_backward(self, loss):
            if rank() == 1 and self.global_step == 2:
                os.kill(os.getpid(), signal.SIGTERM)

    def run():
        task = Terminated()
        with pytest.raises(SIGTERMException):
            fit(task, speed())
        return task.global_step

    assert on_ranks(2, run) == [3, 3]

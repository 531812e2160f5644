"""Ranks that skip batches, run out of them or want to stop. DDP hangs on these, so the oracle is one device."""

import os
import signal
from datetime import timedelta
from functools import partial
from itertools import zip_longest

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.plugins.environments import SLURMEnvironment
from lightning.pytorch.trainer.connectors import signal_connector
from lightning.pytorch.tuner import Tuner
from lightning.pytorch.utilities.exceptions import SIGTERMException
from support import saving
from support.cases import each_once, slow_except
from support.fitting import (
    EVERY_STAGE,
    Task,
    adamw,
    assert_close,
    fit,
    make_trainer,
    oracle,
    speed,
    stage_3,
    world_size,
)
from support.live_ranks import on_live_ranks
from support.models import MLP, ConvNet, Irregular, Recurrent
from support.ranks import on_ranks, rank
from torch.utils.data import DataLoader

from speed_strategy.lightning import SequenceLengthWarmup

# For each rank, the seeds of its batches. It skips the negative ones.
SKIPS = [[0, -1, 2, 3, -1, -1, 6, -1], [-1, 11, 12, -1, -1, -1, 16, 17]]
MORE_PASSES = [SKIPS[0], [*SKIPS[1], 18]]
LENGTHS = [[0, 1], [10, 11, 12, 13, 14], [20, 21, 22]]


class Replicated(torch.optim.AdamW):
    """A class that the engine doesn't know, and so steps on every rank."""


def replicated(model):
    return Replicated(model.parameters(), eps=1e-4)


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


def assert_matches_one_device(make_task, setup="speed", tolerance=1e-5, **options):
    def result(setup):
        plugins = options.get("plugins", list)()
        strategy = saving.strategy(setup)
        task = fit(make_task(), strategy, **{"max_steps": -1, "max_epochs": 2} | options | {"plugins": plugins})
        state = [optimizer.state_dict()["state"] for optimizer in task.trainer.optimizers]
        return task.state_dict(), state, task.seen, [plugin.state_dict() for plugin in plugins]

    ranks = len(make_task().plan)
    assert_close(
        on_live_ranks(ranks, partial(result, setup)), on_live_ranks(1, partial(result, "ddp")) * ranks, tolerance
    )


def sparse(model):
    return torch.optim.SGD(model.parameters(), 0.1)


@each_once(setup=EVERY_STAGE, accumulation=[2, 1])
def test_a_rank_that_returns_no_loss_contributes_zero(setup, accumulation):
    task = partial(Planned, SKIPS, Irregular)
    assert_matches_one_device(task, setup, accumulate_grad_batches=accumulation, gradient_clip_val=0.5)


@pytest.mark.parametrize("manual", [False, True])
@pytest.mark.parametrize("optimizer", [adamw, replicated])
def test_skipping_under_a_loss_scale(optimizer, manual):
    def plugins():
        return [MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=64, growth_interval=5))]

    # After a manual step without any gradient, torch's scaler raises.
    task = partial(Manual, [seeds[:4] for seeds in SKIPS]) if manual else partial(Planned, SKIPS)
    assert_matches_one_device(partial(task, MLP, optimizer), "speed", 1e-3, plugins=plugins)


def test_hooks_see_no_outputs_for_a_skipped_batch():
    class Sees(Planned):
        def on_train_batch_end(self, outputs, *_):
            self.losses.append(bool(outputs))

    seen = on_live_ranks(2, lambda: fit(Sees(SKIPS), speed(), max_epochs=1).losses)
    assert seen == [[seed >= 0 for seed in seeds] for seeds in SKIPS]


@each_once(setup=EVERY_STAGE, loader=[Stream, Sized], accumulation=[2, 1])
def test_ranks_with_unequal_batch_counts_finish_the_epoch(setup, loader, accumulation):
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
        partial(Validates, LENGTHS, Irregular, loader=loader), setup, accumulate_grad_batches=accumulation
    )


@pytest.mark.parametrize(
    ("model", "optimizer", "setup", "precision", "tolerance"),
    [
        pytest.param(MLP, replicated, "speed", "32-true", 1e-5, id="full gradients"),
        pytest.param(partial(Recurrent, True), sparse, "speed", "32-true", 1e-5, id="sparse"),
        pytest.param(MLP, adamw, "speed", "bf16-mixed", 1e-3, id="split weights"),
        pytest.param(MLP, adamw, "stage 3", "bf16-mixed", 1e-3, id="sharded weights"),
    ],
)
def test_a_borrowed_batch_adds_to_no_kind_of_gradient(model, optimizer, setup, precision, tolerance):
    task = partial(Planned, [[], [0, 1, 2]], model, optimizer, Stream)
    assert_matches_one_device(task, setup, tolerance, precision=precision, accumulate_grad_batches=2)


class Validated(Planned):
    def val_dataloader(self):
        return Sized([0, 1])

    def validation_step(self, *_):
        self.log("loss", 1.0, sync_dist=True, batch_size=1)

    def on_validation_end(self):
        self.seen.append(self.global_step)


def test_a_validation_interval_may_be_longer_than_a_ranks_loader():
    assert_matches_one_device(partial(Validated, LENGTHS[:2]), val_check_interval=3)


def test_all_ranks_validate_when_the_time_is_up_on_one():
    class Late(Validated):
        def on_train_batch_end(self, *_):
            if rank() == 1 and self.global_step == 2:
                self.trainer._last_val_time -= 3600

    options = {"val_check_interval": timedelta(hours=1), "num_sanity_val_steps": 0, "max_steps": 4}
    assert on_live_ranks(2, lambda: fit(Late(SKIPS), speed(), **options).seen) == [[2, 4]] * 2


def test_resuming_trains_on_the_batches_that_ddp_or_one_device_does(tmp_path):
    def resumed(plan, when, strategy):
        keeper = ModelCheckpoint(tmp_path / str(world_size()), "last", enable_version_counter=False, **when)
        fit(Planned(plan), strategy(), max_steps=3, callbacks=keeper, enable_checkpointing=True)
        task = fit(Planned(plan), strategy(), keeper.best_model_path, max_steps=8)
        return task.seen, task.state_dict()

    at_the_end = partial(resumed, [[0, 1, 2], [10, 11, 12]], {})
    after_one_has_run_out = partial(resumed, LENGTHS[:2], {"every_n_train_steps": 3})

    def run():
        assert_close(at_the_end(speed), at_the_end(oracle))
        return after_one_has_run_out(speed)

    # Lightning starts a plain loader anew. The short rank's is over by then, and adds nothing to that epoch.
    def restarted():
        task = Planned([[None, None], LENGTHS[1][:2]])
        task.on_train_epoch_end = lambda: setattr(task, "plan", LENGTHS[:2])
        task.train_dataloader = lambda: Sized([*map(list, zip_longest(*task.plan)), *[None] * 3][:5])
        path = tmp_path / "2" / "last.ckpt"
        return fit(task, "auto", path, max_steps=8, reload_dataloaders_every_n_epochs=1).state_dict()

    results = on_live_ranks(2, run)
    assert_close(results, [([5, 8], *on_live_ranks(1, restarted))] * 2)


def test_the_learning_rate_finder_leaves_out_a_batch_that_one_rank_skips():
    def run():
        task, trainer = Planned([[0, -1, 2, 3], [10, 11, -1, 13]]), make_trainer(speed(), default_root_dir="..")
        found = Tuner(trainer).lr_find(task, max_lr=1e-3, num_training=4, update_attr=False)
        return torch.tensor(found.results["loss"]).isnan().tolist()

    assert on_ranks(2, run) == [[False, True, True, False]] * 2


def test_a_borrowed_batch_is_not_among_the_tokens_trained_on():
    class Tokens(Task):
        def train_dataloader(self):
            return Sized([torch.ones(2, 8, dtype=torch.int64)] * (1 + 2 * rank()))

    def run():
        warmup = SequenceLengthWarmup({"start": 4, "end": 8, "steps": 1000, "multiple_of": 4})
        fit(Tokens(), speed(), max_epochs=1, callbacks=warmup)
        return warmup.tokens

    assert on_live_ranks(2, run) == [(1 + 3) * 2 * 4] * 2


@pytest.mark.parametrize("setup", ["speed", "stage 3"])
def test_a_loader_that_yields_none_on_one_rank(setup):
    assert_matches_one_device(partial(Planned, [[0, None, 2, 3], [10, 11, 12, None]]), setup)


def test_buffers_are_broadcast_while_a_rank_skips_or_has_run_out():
    def run():
        task = fit(Planned([[0, -1, 2], [-1, 11, 12, 13]], ConvNet, loader=Stream), speed(), max_epochs=2)
        return task.global_step, list(task.parameters())

    first, second = on_live_ranks(2, run)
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


@each_once(setup=EVERY_STAGE, clip=["Lightning's", "torch's"])
def test_manual_optimization_with_more_backward_passes_on_some_ranks(setup, clip):
    assert_matches_one_device(partial(Manual, MORE_PASSES, Irregular, clip=clip), setup, max_epochs=1)


def test_more_backward_passes_on_some_ranks_with_a_replicated_optimizer():
    assert_matches_one_device(partial(Manual, MORE_PASSES, Irregular, replicated, clip="torch's"))


@pytest.mark.parametrize("setup", slow_except(EVERY_STAGE, "speed", "stage 3"))
def test_manual_accumulation_over_batches_that_some_ranks_skip(setup):
    class Accumulates(Manual):
        def training_step(self, seeds, index):
            if (loss := self.loss(seeds)) is not None:
                self.manual_backward(loss)
            if index % 2:
                torch.nn.utils.clip_grad_norm_(self.parameters(), 0.5)
                self.optimizers().step()
                self.zero_grad()

    assert_matches_one_device(partial(Accumulates, SKIPS, Irregular), setup, max_epochs=1)


class SumsLocally(Manual):
    def training_step(self, seeds, index):
        with self.optimizers().toggle_model(sync_grad=bool(index % 2)):
            if (loss := self.loss(seeds)) is not None:
                self.manual_backward(loss)
        if index % 2:
            if self.clip == "torch's":
                torch.nn.utils.clip_grad_norm_(self.parameters(), 0.5)
            self.clip_gradients(self.optimizers(), 0.5, "norm")
            self.optimizers().step()
            self.zero_grad()


@pytest.mark.parametrize("setup", EVERY_STAGE)
def test_local_sums_are_reduced_if_some_or_all_ranks_skip_the_pass_that_reduces(setup):
    assert_matches_one_device(
        partial(SumsLocally, [[0, -1, 2, -1, -1, 5], [10, 11, 12, -1, 14, -1]]), setup, max_epochs=1
    )


@pytest.mark.parametrize("optimizer", [adamw, replicated])
def test_clipping_a_local_sum_in_place_of_the_gradient_is_refused(optimizer):
    def run():
        with pytest.raises(RuntimeError, match="held only its own sum of micro-batches"):
            fit(SumsLocally([[0, -1], [10, 11]], MLP, optimizer, clip="torch's"), speed())

    on_ranks(2, run)


@each_once(setup=EVERY_STAGE, set_to_none=[True, False])
def test_zeroing_between_two_passes_of_which_a_rank_leaves_out_one_is_refused(setup, set_to_none):
    class Zeroes(Manual):
        def training_step(self, seeds):
            if self.global_rank == 0:
                self.manual_backward(self.loss([100]))
            self.optimizers().zero_grad(set_to_none)
            self.manual_backward(self.loss(seeds))
            self.optimizers().step()

    def run():
        with pytest.raises(RuntimeError, match="zeroed its gradients between two backward passes"):
            fit(Zeroes([[0, 1], [10, 11]]), saving.strategy(setup))

    on_live_ranks(2, run)


def test_a_rank_that_leaves_out_its_step_is_told_how_to_skip():
    class Returns(Manual):
        def training_step(self, seeds):
            if seeds != [-1]:
                super().training_step(seeds)

    def run():
        with pytest.raises(RuntimeError, match=r"another is leaving training_step.*leave out only manual_backward"):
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


def interrupted(hook, act, strategy=None, **options):
    """A task, and what fits it while one rank acts, once, in this hook."""
    acts = [act] if rank() == 1 else []
    callback = LambdaCallback(**{hook: lambda trainer, *_: acts and acts.pop()(trainer)})
    task = Validated([range(4), range(10, 14)])
    options |= {"max_steps": 6, "val_check_interval": 2, "num_sanity_val_steps": 0}
    return task, partial(fit, task, strategy or speed(), callbacks=callback, **options)


@pytest.mark.parametrize(
    ("hook", "steps"),
    [
        ("train_start", 0),
        ("train_epoch_start", 0),
        ("train_batch_end", 1),
        ("validation_end", 2),
        ("train_epoch_end", 4),
    ],
)
def test_all_ranks_stop_when_one_wants_to(hook, steps):
    def run():
        _, start = interrupted(f"on_{hook}", lambda trainer: setattr(trainer, "should_stop", True))
        return start().global_step

    assert on_live_ranks(2, run) == [steps] * 2


@pytest.mark.skipif(os.name != "posix", reason="sends a signal")
@pytest.mark.parametrize(("hook", "steps"), [("before_backward", 1), ("validation_end", 2), ("train_epoch_end", 4)])
def test_sigterm_on_one_rank_ends_all_after_the_same_step(hook, steps):
    def run():
        signal.signal(signal.SIGTERM, signal.SIG_DFL)  # Importing Composer has set a handler that exits.
        task, start = interrupted(f"on_{hook}", lambda _: signal.raise_signal(signal.SIGTERM))
        with pytest.raises(SIGTERMException):
            start()
        return task.global_step

    assert on_ranks(2, run) == [steps] * 2


@pytest.mark.skipif(os.name != "posix", reason="sends a signal")
def test_slurms_signal_saves_a_checkpoint_after_the_batch_and_requeues(tmp_path):
    def run():
        os.environ.update(SLURM_NTASKS="2", SLURM_NTASKS_PER_NODE="2", SLURM_JOB_ID="7", SLURM_NODEID="0")
        os.environ.update(SLURM_PROCID=str(rank()), SLURM_LOCALID=str(rank()))
        commands = []
        signal_connector.call = commands.append
        options = {"plugins": SLURMEnvironment(), "default_root_dir": tmp_path}
        _, start = interrupted(
            "on_before_backward", lambda _: signal.raise_signal(signal.SIGUSR1), stage_3(), **options
        )
        start()
        return commands, fit(Validated(SKIPS), speed(), "hpc", max_steps=1, default_root_dir=tmp_path).global_step

    assert on_ranks(2, run) == [([["scontrol", "requeue", "7"]], 1), ([], 1)]

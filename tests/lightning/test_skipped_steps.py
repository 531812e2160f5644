"""Steps whose gradients are not finite."""

import pytest
import torch
from lightning.pytorch.plugins import MixedPrecision
from support import saving
from support.cases import slow
from support.fitting import Task, adamw, assert_close, fit, oracle, outcome, speed, stage_3
from support.live_ranks import on_live_ranks
from support.models import MLP
from support.optimizers import unknown
from support.ranks import on_ranks

OPTIMIZERS = {
    "fused": adamw,
    "element-wise": lambda model: torch.optim.SGD(model.parameters(), 0.05, momentum=0.9, dampening=0.1),
    "replicated": unknown,
}


class Poisoned(Task):
    """One element of one gradient is infinite, on the last rank alone."""

    bad_steps = (2, 3)
    poison = float("inf")

    def loss(self, index):
        loss = super().loss(index)
        if self.global_step in self.bad_steps and self.global_rank == self.trainer.world_size - 1:
            loss = loss + self.model.head.bias[0] * self.poison
        return loss


class SkipsByHand(Task):
    def on_before_optimizer_step(self, optimizer):
        if self.global_step in Poisoned.bad_steps:
            self.zero_grad()

    def configure_gradient_clipping(self, *args, **kwargs):
        if self.global_step not in Poisoned.bad_steps:
            super().configure_gradient_clipping(*args, **kwargs)


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_non_finite_step_is_skipped_on_every_rank(ranks, optimizer):
    def run():
        expected = fit(SkipsByHand(MLP, OPTIMIZERS[optimizer]), oracle(), max_steps=6, gradient_clip_val=0.5)
        actual = fit(Poisoned(MLP, OPTIMIZERS[optimizer]), speed(), max_steps=6, gradient_clip_val=0.5)
        assert_close(actual.state_dict(), expected.state_dict())

    on_live_ranks(ranks, run)


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed", "bf16-true"])
def test_skipped_steps_are_reported(precision, caplog):
    fit(Poisoned(), speed(), max_steps=6, precision=precision, gradient_clip_val=1)
    assert [message for message in caplog.messages if "skipped" in message] == [
        "speed: skipped optimizer step 3, whose gradients were not finite (1 skipped so far).",
        "speed: skipped optimizer step 4, whose gradients were not finite (2 skipped so far).",
    ]


def test_gradients_that_the_user_repairs_are_stepped():
    class Repairs(Poisoned):
        def on_before_optimizer_step(self, optimizer):
            self.model.head.bias.grad.nan_to_num_(posinf=1.0)

    on_live_ranks(2, lambda: assert_close(*(fit(Repairs(), s, max_steps=6).state_dict() for s in (speed(), oracle()))))


def test_long_streak_stops_the_run_and_keeps_the_last_good_weights():
    def run():
        task = Poisoned()
        task.bad_steps = (1, 2, 15, 16, 17, 18)
        with pytest.raises(FloatingPointError, match="not finite in 3 optimizer steps in a row"):
            fit(task, speed(max_skipped_steps=3), precision="bf16-mixed")
        assert task.global_step == 17
        good = Poisoned()
        good.bad_steps = (1, 2)
        assert_close(task.state_dict(), fit(good, speed(), precision="bf16-mixed", max_steps=15).state_dict(), 0)

    on_ranks(2, run)


@pytest.mark.parametrize(
    ("optimizer", "setup"),
    [
        ("fused", "speed"), ("fused", "stage 3, all in a file"), ("element-wise", "stage 3"), ("replicated", "speed"),
        slow("fused", "stage 3"), slow("element-wise", "speed"), slow("element-wise", "stage 3, all in a file"),
    ],
)  # fmt: skip
@pytest.mark.parametrize("ranks", [slow(1), 2])
def test_clipping_by_value_rescues_an_infinite_gradient_but_not_nan(ranks, optimizer, setup):
    def train(kind, setup, poison=float("inf")):
        task = kind(MLP, OPTIMIZERS[optimizer])
        task.poison = poison
        return fit(task, saving.strategy(setup), max_steps=6, gradient_clip_val=0.1, gradient_clip_algorithm="value")

    def run():
        assert_close(outcome(train(Poisoned, setup)), outcome(train(Poisoned, "ddp")))
        assert_close(train(Poisoned, setup, float("nan")).state_dict(), train(SkipsByHand, "ddp").state_dict())

    on_live_ranks(ranks, run)


def poisoned(steps):
    task = Poisoned()
    task.bad_steps = steps
    return task


def test_many_skips_stop_the_run_though_they_are_not_in_a_row():
    def run():
        for strategy in speed, stage_3:
            with pytest.raises(FloatingPointError, match="not finite in 4 of the last 10 optimizer steps"):
                fit(poisoned(range(0, 30, 3)), strategy(max_skipped_steps=4))
        assert fit(poisoned(range(0, 30, 6)), speed(max_skipped_steps=4), max_steps=30).global_step == 30

    on_ranks(2, run)


def test_short_run_that_has_skipped_most_steps_does_not_end_normally():
    with pytest.raises(FloatingPointError, match="not finite in 7 of this run's 8 optimizer steps"):
        fit(poisoned(range(1, 8)), speed(), max_steps=8)
    assert fit(poisoned(range(1, 8)), speed(max_skipped_steps=1000), max_steps=8).global_step == 8


def test_skips_of_a_loss_scaler_count_only_in_a_row():
    def train(strategy):
        plugin = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu"))
        return fit(poisoned({*range(12)} - {2, 5, 8, 11}), strategy, max_steps=12, plugins=[plugin]).state_dict()

    assert_close(train(speed(max_skipped_steps=3)), train(oracle()), 1e-3)

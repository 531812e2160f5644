"""Non-finite gradients, and ranks that fail or disagree."""

import os
import signal

import pytest
import torch
from support.fitting import CatchesFailures, Task, adamw, assert_close, every_stage, fit, make_trainer, oracle, speed
from support.models import MLP
from support.optimizers import unknown
from support.ranks import on_ranks, outcomes_on_ranks, rank

OPTIMIZERS = {
    "fused": adamw,
    "element-wise": lambda model: torch.optim.SGD(model.parameters(), 0.05, momentum=0.9, dampening=0.1),
    "replicated": unknown,
}


class Poisoned(Task):
    """One element of one gradient is infinite, on the last rank alone."""

    bad_steps = (2, 3)

    def loss(self, index):
        loss = super().loss(index)
        if self.global_step in self.bad_steps and self.global_rank == self.trainer.world_size - 1:
            loss = loss + self.model.head.bias[0] * float("inf")
        return loss


class SkipsByHand(Task):
    def on_before_optimizer_step(self, optimizer):
        if self.global_step in Poisoned.bad_steps:
            self.zero_grad()


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_non_finite_step_is_skipped_on_every_rank(ranks, optimizer):
    def run():
        expected = fit(SkipsByHand(MLP, OPTIMIZERS[optimizer]), oracle(), max_steps=6, gradient_clip_val=0.5)
        actual = fit(Poisoned(MLP, OPTIMIZERS[optimizer]), speed(), max_steps=6, gradient_clip_val=0.5)
        assert_close(actual.state_dict(), expected.state_dict())

    on_ranks(ranks, run)


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed", "bf16-true"])
def test_skipped_steps_are_reported(precision, caplog):
    fit(Poisoned(), speed(), max_steps=6, precision=precision, gradient_clip_val=1, gradient_clip_algorithm="value")
    assert [message for message in caplog.messages if "skipped" in message] == [
        "speed: skipped optimizer step 3, whose gradients were not finite (1 skipped so far).",
        "speed: skipped optimizer step 4, whose gradients were not finite (2 skipped so far).",
    ]


def test_gradients_that_the_user_repairs_are_stepped():
    class Repairs(Poisoned):
        def on_before_optimizer_step(self, optimizer):
            self.model.head.bias.grad.nan_to_num_(posinf=1.0)

    on_ranks(2, lambda: assert_close(*(fit(Repairs(), s, max_steps=6).state_dict() for s in (speed(), oracle()))))


def test_long_streak_stops_the_run_and_keeps_the_last_good_weights():
    def run():
        task = Poisoned()
        task.bad_steps = (1, 2, 4, 5, 6, 7)
        with pytest.raises(FloatingPointError, match="not finite in 3 optimizer steps in a row"):
            fit(task, speed(max_skipped_steps=3), precision="bf16-mixed")
        assert task.global_step == 6
        good = Poisoned()
        good.bad_steps = (1, 2)
        assert_close(task.state_dict(), fit(good, speed(), precision="bf16-mixed", max_steps=4).state_dict(), 0)

    on_ranks(2, run)


@pytest.mark.parametrize("hook", ["on_before_backward", "on_before_optimizer_step", "on_train_batch_end"])
@pytest.mark.thorough
def test_survivors_of_a_killed_rank_raise_and_keep_a_usable_model(hook):
    def die(self, *_):
        if self.global_step == 2 and self.global_rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)

    def run():
        task = type("Dies", (Task,), {hook: die})()
        with pytest.warns(UserWarning, match="rounded weights"), pytest.raises(RuntimeError):
            fit(task, speed(), precision="bf16-mixed")
        return task.loss(0).isfinite().item()

    assert outcomes_on_ranks(3, run, timeout=60) == [(True, True), (False, "died with status -9"), (True, True)]


@pytest.mark.thorough
def test_exception_on_one_rank_ends_the_others():
    class Raises(Task):
        def on_train_batch_start(self, batch, index):
            if index == 2 and self.global_rank == 1:
                raise KeyError("the user's own")

    (first_ok, first), (second_ok, second) = outcomes_on_ranks(2, lambda: fit(Raises(), speed()), timeout=60)
    assert (first_ok, second_ok) == (False, False)
    assert "RuntimeError" in first
    assert second.endswith('KeyError: "the user\'s own"\n')


def test_checkpoint_after_an_exception_on_all_ranks_is_whole(tmp_path):
    class Raises(Task):
        def on_train_batch_start(self, batch, index):
            if index == 3:
                raise KeyError

    def run():
        trainer = make_trainer(speed(), precision="bf16-mixed")
        with pytest.raises(KeyError):
            trainer.fit(Raises())
        trainer.save_checkpoint(tmp_path / "rescued.ckpt")
        expected = fit(Task(), speed(), precision="bf16-mixed", max_steps=3)
        rescued = torch.load(tmp_path / "rescued.ckpt")
        assert_close(rescued["state_dict"], expected.state_dict(), 0)
        assert_close(rescued["optimizer_states"][0]["state"], expected.trainer.optimizers[0].state_dict()["state"], 0)

    on_ranks(2, run)


def test_ranks_out_of_step_get_an_error_and_not_a_hang():
    class ExtraBackward(Task):
        def on_before_optimizer_step(self, optimizer):
            if self.global_rank == 0:
                self.trainer.strategy.backward(self.loss(0), None)

    def run():
        with pytest.raises(RuntimeError, match="one is starting a backward pass while another is stepping"):
            fit(ExtraBackward(), speed())

    on_ranks(2, run)


def test_ranks_with_different_models_are_refused_by_name():
    def model():
        mlp = MLP()
        mlp.head = torch.nn.Linear(33, 1 + rank())
        return mlp

    def run():
        with pytest.raises(RuntimeError, match=r"rank 0 has model\.head\.weight of shape \(1, 33\).*\(2, 33\)"):
            fit(Task(model), speed())

    on_ranks(2, run)


def test_ranks_with_different_precisions_are_refused():
    def run():
        with pytest.raises(RuntimeError, match=r"rank 0 holds its linear weights in torch.bfloat16.*their own dtype"):
            fit(Task(), speed(), precision=["bf16-mixed", "32-true"][rank()])

    on_ranks(2, run)


def test_training_goes_on_after_a_backward_pass_that_fails_alike_on_all_ranks():
    def run():
        expected = fit(CatchesFailures(None), oracle(), max_steps=4).state_dict()
        for strategy in every_stage():
            assert_close(fit(CatchesFailures(["first"] * 2), strategy, max_steps=4).state_dict(), expected)

    on_ranks(2, run)


def test_a_backward_pass_that_fails_at_different_points_is_an_error_and_not_a_hang():
    def run():
        with pytest.raises(RuntimeError, match="failed at different points on different ranks"):
            fit(CatchesFailures(["blocks.1", "head"]), speed())

    on_ranks(2, run)

"""Ranks that fail together, or disagree."""

import pytest
import torch
from support.fitting import (
    EVERY_STAGE,
    CatchesFailures,
    Task,
    assert_close,
    fit,
    make_trainer,
    oracle,
    speed,
)
from support.live_ranks import on_live_ranks, once
from support.models import MLP
from support.ranks import on_ranks, rank
from support.saving import strategy


def test_checkpoint_after_an_exception_on_all_ranks_is_complete(tmp_path):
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


@pytest.mark.parametrize("setup", EVERY_STAGE)
def test_training_goes_on_after_a_backward_pass_that_fails_alike_on_all_ranks(setup):
    def run():
        expected = once(lambda: fit(CatchesFailures(None), oracle(), max_steps=4).state_dict())
        assert_close(fit(CatchesFailures(["first"] * 2), strategy(setup), max_steps=4).state_dict(), expected)

    on_live_ranks(2, run)


def test_a_backward_pass_that_fails_at_different_points_is_an_error_and_not_a_hang():
    def run():
        with pytest.raises(RuntimeError, match="failed at different points on different ranks"):
            fit(CatchesFailures(["blocks.1", "head"]), speed())

    on_ranks(2, run)

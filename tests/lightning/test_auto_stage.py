from contextlib import nullcontext
from functools import partial

import pytest
import torch
from support import weaving
from support.fitting import Task, assert_close, assert_matches_ddp, fit, make_trainer, oracle, outcome, speed
from support.live_ranks import on_live_ranks, once
from support.models import MLP
from support.ranks import on_ranks, rank
from support.squeezing import AUTO, too_large_below_stage_3

from speed_strategy.memory.choosing import NothingFits
from speed_strategy.zero.offload.mmap_weights import is_mapped


class Watched(Task):
    def on_train_start(self):
        self.stage = self.trainer.strategy.runtime.engine.config.stage

    def test_step(self, *_):
        self.stage = self.trainer.strategy.runtime.engine.config.stage
        self.seen.append(self.loss(0))


class BuiltLate(Watched):
    def __init__(self, *args):
        super().__init__(lambda: None, *args)

    def configure_model(self):
        torch.manual_seed(rank())
        self.model = self.model or MLP()


def sgd(model):
    return torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)


CHOICES = {
    "all fit": (nullcontext, 2),
    "only stage 3 fits": (too_large_below_stage_3, 3),
    "the optimizer overturns stage 3": (partial(too_large_below_stage_3, [torch.optim.SGD]), 2),
}


@pytest.mark.parametrize("choice", CHOICES)
@pytest.mark.parametrize("built_late", [False, True])
def test_each_choice_matches_ddp_even_when_the_optimizer_overturns_the_first(choice, built_late):
    def body():
        squeeze, stage = CHOICES[choice]
        task = BuiltLate(sgd) if built_late else Watched(MLP, sgd)
        with squeeze():
            fit(task, speed(**AUTO), max_steps=4)
        assert task.stage == stage and not any(map(is_mapped, task.parameters()))
        assert_close(outcome(task), once(lambda: outcome(fit(Task(MLP, sgd), oracle(), max_steps=4))))

    on_live_ranks(2, body)


def test_a_call_without_training_chooses_too():
    def body():
        task = fit(BuiltLate(sgd), speed(**AUTO), max_steps=1)
        with too_large_below_stage_3():
            make_trainer(speed(**AUTO)).test(task, torch.utils.data.DataLoader(range(2)), verbose=False)
        assert task.stage == 3

    on_live_ranks(2, body)


def test_all_ranks_follow_the_one_that_needs_most_and_all_raise_if_nothing_fits():
    def body():
        with too_large_below_stage_3() if rank() else nullcontext():
            assert fit(Watched(), speed(**AUTO), max_steps=1).stage == 3
        with pytest.raises(NothingFits, match=r"no mode that fits within 90% of memory_limit, 1\.0 MiB"):
            fit(Watched(), speed(**AUTO, memory_limit="1TiB" if rank() else "1MiB"))

    on_live_ranks(2, body)


def test_one_device_matches_plain_lightning_in_mixed_precision():
    assert_matches_ddp(Task, speed(**AUTO), max_steps=3, precision="bf16-mixed")


def test_fabric_chooses_once_it_has_the_optimizer():
    def script(fabric):
        with fabric.init_module():
            model = MLP()
        model = fabric.setup_module(model)
        optimizer = fabric.setup_optimizers(sgd(model))
        return weaving.train(fabric, model, optimizer), weaving.state_of(model, optimizer)

    def body():
        expected = script(weaving.launched(oracle()))
        for fitting, stage in (([], 3), ([torch.optim.SGD], 2)):
            fabric = weaving.launched(weaving.speed(**AUTO))
            with too_large_below_stage_3(fitting):
                assert_close(script(fabric), expected)
            assert fabric.strategy.runtime.engine.config.stage == stage
            fabric.strategy.teardown()

    on_live_ranks(2, body)


def test_a_trace_that_fails_on_one_rank_leaves_no_other_waiting_in_a_collective():
    class Summing(Watched):
        def forward(self, rows):
            torch.distributed.all_reduce(rows.view(2))
            return rows

    def body():
        task = Summing()
        task.example_input_array = torch.ones(2 + rank())
        assert fit(task, speed(**AUTO), max_steps=1).stage == 2

    on_ranks(2, body)


def test_a_resumed_fit_may_choose_another_stage(tmp_path):
    def body():
        expected = outcome(fit(Task(MLP, sgd), oracle(), max_steps=4))
        first, second = Watched(MLP, sgd), Watched(MLP, sgd)
        with too_large_below_stage_3():
            fit(first, speed(**AUTO), max_steps=2)
        first.trainer.save_checkpoint(tmp_path / "two.ckpt")
        fit(second, speed(**AUTO), max_steps=4, ckpt_path=tmp_path / "two.ckpt")
        assert (first.stage, second.stage) == (3, 2)
        second.losses[:0] = first.losses
        assert_close(outcome(second), expected)

    on_live_ranks(2, body)

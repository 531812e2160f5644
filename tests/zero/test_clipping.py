"""A step takes its finite check from the sum that clipping has made, but only if no gradient has changed since."""

import pytest
import torch
import torch.distributed as dist
from support.cases import each_once
from support.fitting import Task, assert_close, fit, oracle, speed, stage_3
from support.live_ranks import on_live_ranks
from torch.nn.utils import clip_grad_norm_


def weight(task):
    return task.model.blocks[1].weight


def another_pass(task, factor):
    task.manual_backward(task.loss(7) * factor)


def clamp(task):
    task.clip_gradients(task.optimizers(), 0.01, "value")


def clip_again(task):
    task.clip_gradients(task.optimizers(), 0.01)


def spoil_on_one_rank(task):
    # Whichever rank owns an element, the last one sees it spoilt.
    for param in task.parameters() if task.global_rank == task.trainer.world_size - 1 else ():
        param.grad.fill_(torch.nan)


# What user code does between clipping and the step. Each comes with what the loss is multiplied by before that, and
# whether the gradients are finite in the end.
CHANGES = {
    "nothing": (1, lambda task: None, True),
    "nothing, overflowed": (torch.inf, lambda task: None, False),
    "written": (1, lambda task: weight(task).grad.add_(1), True),
    "written, infinite": (1, lambda task: weight(task).grad.data.view(-1)[-1].fill_(torch.inf), False),
    "written on one rank": (1, spoil_on_one_rank, False),
    "scaled": (1, lambda task: weight(task).grad.mul_(torch.tensor(3.0)), True),
    "scaled, infinite": (1, lambda task: weight(task).grad.mul_(torch.tensor(torch.inf)), False),
    "replaced, infinite": (1, lambda task: setattr(weight(task), "grad", torch.full((33, 33), torch.nan)), False),
    "repaired": (torch.nan, lambda task: [param.grad.nan_to_num_(0.5) for param in task.parameters()], True),
    "zeroed": (torch.nan, lambda task: task.zero_grad(set_to_none=False), True),
    "dropped": (1, lambda task: setattr(weight(task), "grad", None), True),
    "another pass": (1, lambda task: another_pass(task, 1), True),
    "another pass, infinite": (1, lambda task: another_pass(task, torch.inf), False),
    "made anew": (torch.nan, lambda task: (task.zero_grad(), another_pass(task, 1)), True),
    "clamped": (1, clamp, True),
    "clipped again": (1, clip_again, True),
    "clipped by torch": (1, lambda task: clip_grad_norm_(task.parameters(), 0.01), True),
}


class Changes(Task):
    """In its second step. The oracle leaves that step out if it is not to be taken."""

    def __init__(self, change, is_oracle):
        super().__init__()
        self.automatic_optimization, self.change, self.is_oracle = False, change, is_oracle

    def training_step(self, _, index):
        factor, change, finite = CHANGES[self.change if index == 1 else "nothing"]
        self.optimizers().zero_grad()
        self.manual_backward(self.loss(index) * factor)
        self.clip_gradients(self.optimizers(), 0.1)
        change(self)
        if finite or not self.is_oracle:
            self.optimizers().step()

    def on_train_end(self):
        self.skipped = None if self.is_oracle else self.trainer.strategy.runtime.engine.skips.total


def check(change, strategy):
    options = {"max_steps": -1, "max_epochs": 1, "limit_train_batches": 3}
    # In a manual step DDP reduces only some passes, so each of its ranks takes the batches of all.
    expected = Changes(change, is_oracle=True)
    expected.stands_for = range(dist.get_world_size()) if dist.is_initialized() else ()
    ours = fit(Changes(change, is_oracle=False), strategy, **options)
    assert_close(ours.state_dict(), fit(expected, oracle(), **options).state_dict())
    assert ours.skipped == (not CHANGES[change][2])


@pytest.mark.parametrize("change", CHANGES)
def test_a_step_is_skipped_only_if_its_gradients_are_not_finite_in_the_end(change):
    check(change, speed())


@each_once(change=list(CHANGES), stage=[2, 3])
def test_ranks_skip_a_step_only_if_its_gradients_are_not_finite_in_the_end(change, stage):
    on_live_ranks(2, lambda: check(change, speed() if stage == 2 else stage_3()))

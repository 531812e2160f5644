"""Backward may write the gradients of adjacent split weights straight into the buffer that is sent."""

from unittest.mock import patch

import pytest
import torch
from support.fitting import Task, assert_matches_ddp, fit, outcome, speed
from support.live_ranks import on_live_ranks
from torch import nn

from speed_strategy.zero.grads import gradients


class Pair(torch.autograd.Function):
    """Two products of one input, whose weights' gradients come from one product."""

    @staticmethod
    def forward(ctx, hidden, model, *weights):
        halves = [weight._split.read().bfloat16() for weight in weights]
        ctx.model, ctx.weights, ctx.hidden, ctx.half = model, weights, hidden.bfloat16(), torch.cat(halves)
        return ctx.hidden @ ctx.half.T

    @staticmethod
    def backward(ctx, grad):
        space = ctx.weights[0]._split.gradient_space(ctx.half.numel()) if ctx.model.asks else None
        ctx.model.given.append(space is not None)
        joint = grad.T @ ctx.hidden if space is None else torch.mm(grad.T, ctx.hidden, out=space.view_as(ctx.half))
        ctx.model.before_taking()
        for weight, part in zip(ctx.weights, joint.chunk(2), strict=True):
            assert weight._split.take_gradient(part)
        return grad @ ctx.half, None, None, None


class Paired(nn.Module):
    def __init__(self, asks, uses, width):
        super().__init__()
        self.asks, self.uses, self.width, self.given, self.before_taking = asks, uses, width, [], lambda: None
        self.layers = nn.ModuleList(nn.Linear(width, width, bias=False) for _ in range(3))

    def batch(self, generator):
        return (torch.randn(4, self.width, generator=generator),)

    def forward(self, hidden):
        hidden = self.layers[0](hidden)
        for _ in range(self.uses):
            hidden = torch.mul(*Pair.apply(hidden, self, self.layers[1].weight, self.layers[2].weight).chunk(2, 1))
        return hidden.float().square().mean()


class SendsEarly(Task):
    """As a GPU rank does when another waits for it."""

    def on_train_start(self):
        self.model.before_taking = self.trainer.strategy.runtime.engine.ranks.schedule.reduce


class Fails(Task):
    """Each step begins with a pass that fails once it has written its gradients, and before it has given them."""

    def __init__(self, model):
        super().__init__(model)
        self.automatic_optimization = False

    def training_step(self, _, index):
        self.zero_grad()
        with patch.object(self.model, "before_taking", side_effect=MemoryError), pytest.raises(MemoryError):
            self.manual_backward(self.loss(100 + index))
        self.model.given.pop()
        self.manual_backward(self.loss(index))
        self.optimizers().step()


@pytest.mark.parametrize(
    ("case", "given"),
    [
        ({}, [True]),
        ({"options": {"stage": 3, "min_sharded_size": 40}}, [True]),
        ({"task": SendsEarly}, [True]),
        ({"task": SendsEarly, "options": {"stage": 1}}, [True]),
        ({"task": SendsEarly, "uses": 2}, [True, False]),
        ({"uses": 2}, [True, False]),
        ({"width": 7}, [False]),
        ({"micro_batches": 2}, [False, False]),
        ({"micro_batches": 2, "options": {"accumulate_locally": False}}, [True, True]),
        ({"task": Fails}, [True]),
    ],
    ids=[
        "stage 2", "stage 3", "sent early", "sent early from a kept buffer", "sent early and used twice", "used twice",
        "gap", "accumulating", "accumulating in shards", "after a failed pass",
    ],
)  # fmt: skip
def test_gradients_that_are_written_in_place_give_the_same_bits(case, given):
    def run(asks):
        task = case.get("task", Task)(lambda: Paired(asks, case.get("uses", 1), case.get("width", 8)))
        options = {"precision": "bf16-mixed", "accumulate_grad_batches": case.get("micro_batches", 1)}
        return outcome(fit(task, speed(**case.get("options", {})), max_steps=3, **options)), task.model.given

    for (in_place, spaces), (copied, _) in on_live_ranks(2, lambda: (run(True), run(False))):
        assert spaces == 3 * given
        torch.testing.assert_close(in_place, copied, rtol=0, atol=0)


def test_small_gradient_that_views_an_activations_is_copied_before_a_hook_changes_that():
    class Positions(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.positions = nn.LayerNorm(12), nn.Parameter(torch.zeros(5, 12))

        def batch(self, generator):
            return (torch.randn(1, 5, 12, generator=generator),)

        def forward(self, hidden):
            hidden = self.first(hidden)
            hidden.register_hook(lambda grad: grad.clamp_(-0.01, 0.01))
            return (hidden + self.positions[None]).square().mean()

    def run():
        with patch.object(gradients, "foreach_copy_", wraps=gradients.foreach_copy_) as copy:
            assert_matches_ddp(lambda: Task(Positions), max_steps=3)
        # The other gradients are still copied together.
        assert {tuple(grad.shape) for call in copy.call_args_list for grad in call.args[1]} == {(12,)}

    on_live_ranks(2, run)

"""Loops beyond one optimizer and one backward pass, at every stage, against DDP or one device."""

import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.utilities import grad_norm
from support import saving
from support.cases import each_once, slow_except
from support.fitting import (
    EVERY_STAGE,
    STAGES,
    Task,
    assert_close,
    every_stage,
    fit,
    oracle,
    outcome,
    speed,
    stage_3,
    world_size,
)
from support.live_ranks import on_live_ranks, once
from support.models import MLP, ConvNet, Recurrent
from support.optimizers import unknown
from support.ranks import rank
from torch import nn

from speed_strategy import full_grad
from speed_strategy.zero.grads.lazy_grad import LazyGrad


def assert_matches_ddp(make_task, setup, *depends_on, **options):
    expected = once(lambda: outcome(fit(make_task(), oracle(), **options)), *depends_on)
    assert_close(outcome(fit(make_task(), saving.strategy(setup), **options)), expected)


SETUPS = [*EVERY_STAGE, "stage 3, all in a file"]
every_setup = pytest.mark.parametrize("setup", slow_except(SETUPS, "speed", "stage 3"))


class Players(nn.Module):
    def __init__(self):
        super().__init__()
        self.generator = nn.Sequential(nn.Linear(5, 19), nn.Tanh(), nn.Linear(19, 7))
        first = nn.utils.parametrizations.spectral_norm(nn.Linear(7, 23))
        self.critic = nn.Sequential(first, nn.Tanh(), nn.Linear(23, 9), nn.Tanh(), nn.Linear(9, 1))


class GAN(Task):
    """The critic has a gradient penalty, two backward passes, and two steps for each of the generator's."""

    def __init__(self, toggles):
        super().__init__(Players)
        self.automatic_optimization, self.toggles = False, toggles

    def configure_optimizers(self):
        generator, critic = self.model.generator.parameters(), self.model.critic.parameters()
        return torch.optim.Adam(generator, 3e-3, eps=1e-4), torch.optim.RMSprop(critic, 1e-3, eps=1e-3)

    def training_step(self, _, index):
        random = torch.Generator().manual_seed(1000 * index + rank())
        real, fake = torch.randn(6, 7, generator=random), self.model.generator(torch.randn(6, 5, generator=random))
        for_generator, for_critic = self.optimizers()
        self.play(for_critic, lambda: F.softplus(self.model.critic(fake.detach())).mean(), lambda: self.penalty(real))
        if index % 2:
            self.play(for_generator, lambda: F.softplus(-self.model.critic(fake)).mean())

    def penalty(self, real):
        score = self.model.critic(real.requires_grad_())
        (slope,) = torch.autograd.grad(score.sum(), real, create_graph=True)
        return F.softplus(-score).mean() + (slope.norm(dim=1) - 1).square().mean()

    def play(self, optimizer, *losses):
        if self.toggles:
            self.toggle_optimizer(optimizer)
        optimizer.zero_grad()
        for loss in losses:
            self.manual_backward(loss())
        self.clip_gradients(optimizer, 0.5, "norm")
        optimizer.step()
        if self.toggles:
            self.untoggle_optimizer(optimizer)


@each_once(setup=SETUPS, toggles=[False, True])
def test_gan_with_a_gradient_penalty(setup, toggles):
    on_live_ranks(2, lambda: assert_matches_ddp(lambda: GAN(toggles), setup, toggles, max_steps=6))


@pytest.mark.parametrize("setup", slow_except(SETUPS, "speed", "speed_stage_2", "stage 3"))
def test_manual_accumulation_and_closures(setup):
    class Accumulates(Task):
        def __init__(self):
            super().__init__()
            self.automatic_optimization = False

        def training_step(self, _, index):
            optimizer, last = self.optimizers(), index % 3 == 2

            def closure():
                first, second = self.loss(2 * index), self.loss(2 * index + 1)
                self.manual_backward(first, retain_graph=True)
                self.manual_backward(first * second)

            with optimizer.toggle_model(sync_grad=last):
                if last:
                    optimizer.step(closure)
                    optimizer.zero_grad()
                else:
                    closure()

    on_live_ranks(2, lambda: assert_matches_ddp(Accumulates, setup, max_steps=3))


@pytest.mark.parametrize("shape", [(), (1,)])
def test_lbfgs_searches_one_line_on_all_ranks(shape):
    """Under DDP each rank searches with its own loss, and the ranks part ways."""

    class Shaped(Task):
        def loss(self, index):
            return super().loss(index).reshape(shape)

    def run():
        task = Shaped(MLP, lambda net: torch.optim.LBFGS(net.parameters(), max_iter=3, line_search_fn="strong_wolfe"))
        task.stands_for = range(2) if world_size() == 1 else ()
        return fit(task, speed() if world_size() > 1 else "auto", max_steps=3, precision="64-true").state_dict()

    assert_close(on_live_ranks(2, run), on_live_ranks(1, run) * 2, 1e-7)


def test_a_closure_may_return_a_loss_for_each_sample():
    class Several(Task):
        def __init__(self):
            super().__init__(MLP, unknown)
            self.automatic_optimization = False

        def training_step(self, _, index):
            def closure():
                self.zero_grad()
                losses = torch.stack([self.loss(2 * index), self.loss(2 * index + 1)])
                self.manual_backward(losses.mean())
                return losses

            self.seen.append(self.optimizers().step(closure).detach())

    on_live_ranks(2, lambda: assert_matches_ddp(Several, "speed", max_steps=2))


@every_setup
def test_sparse_embeddings_with_an_optimizer_of_their_own(setup):
    class Sparse(Task):
        def __init__(self):
            super().__init__(lambda: Recurrent(sparse=True))
            self.automatic_optimization = False

        def configure_optimizers(self):
            embedding, *rest = self.parameters()
            return torch.optim.SparseAdam([embedding], eps=1e-4), torch.optim.AdamW(rest, eps=1e-4)

        def training_step(self, _, index):
            self.zero_grad()
            self.manual_backward(self.loss(index))
            for optimizer in self.optimizers():
                optimizer.step()

        def on_train_end(self):
            self.zero_grad()

    on_live_ranks(2, lambda: assert_matches_ddp(Sparse, setup, max_steps=8))


class SyncedNorm(nn.BatchNorm2d):
    """Has SyncBatchNorm's collectives, in both passes. torch's own runs only on GPUs."""

    def forward(self, inputs):
        from torch.distributed.nn.functional import all_reduce

        moments = torch.stack([inputs.mean((0, 2, 3)), inputs.square().mean((0, 2, 3))])
        mean, square = (all_reduce(moments) / world_size())[..., None, None]
        self.running_mean.lerp_(mean.detach().flatten(), self.momentum)
        return (inputs - mean) * (square - mean**2 + self.eps).rsqrt() * self.weight[:, None, None]


@every_setup
def test_a_layer_with_collectives_in_both_passes(setup):
    def model():
        net = ConvNet()
        net.layers[1] = SyncedNorm(9)
        return net

    on_live_ranks(2, lambda: assert_matches_ddp(lambda: Task(model), setup, max_steps=6))


class Norms(Task):
    def on_before_optimizer_step(self, optimizer):
        self.seen.append(grad_norm(self, 2))
        self.seen.append(torch.nn.utils.clip_grad_norm_(self.parameters(), 0.3))
        if rank() == 1:
            self.seen.append(full_grad(self.model.blocks[0].weight).clone())


class ClipsOnShards(Task):
    def on_before_optimizer_step(self, optimizer):
        if rank() == 1 and self.global_step % 3 == 0:
            self.seen.append(self.model.first.weight.grad.norm())
        if self.global_step % 4:
            self.seen.append(torch.nn.utils.clip_grad_norm_(self.model.blocks.parameters(), 0.2))
            self.seen.append(torch.nn.utils.clip_grad_norm_(self.parameters(), 0.3))
        self.seen.append(torch.norm(self.model.blocks[1].weight.grad, p=2))
        self.fetched = [type(p.grad) is not LazyGrad for p in self.parameters()]


@each_once(setup=SETUPS, task=[ClipsOnShards, Norms])
def test_norms_and_torchs_clipping_before_the_step(setup, task):
    options = {"max_steps": 5, "accumulate_grad_batches": 2, "gradient_clip_val": 0.25}
    on_live_ranks(2, lambda: assert_matches_ddp(task, setup, task, **options))


def test_torchs_clipping_fetches_no_gradient():
    def run():
        return [fit(ClipsOnShards(), strategy, max_steps=3).fetched for strategy in (speed(), stage_3())]

    assert on_live_ranks(3, run) == [[[False] * 11] * 2] * 3


def test_other_norms_of_a_gradient_are_those_of_the_full_gradient():
    class Others(Task):
        def on_before_optimizer_step(self, optimizer):
            first, second, third = (block.weight.grad for block in self.model.blocks)
            self.seen += [first.norm(1), second.norm(2, 0), third.norm(dim=1), self.model.head.weight.grad.mul_(0.5)]
            self.seen += [self.model.first.weight.grad.norm(keepdim=True), self.model.gain.grad.item()]
            self.seen.append(torch.nn.utils.clip_grad_norm_(self.parameters(), 0.1, "inf"))

    on_live_ranks(2, lambda: assert_matches_ddp(Others, "speed", max_steps=3))


def test_full_grad_is_an_ordinary_tensor_or_none():
    class Asks(Task):
        def on_train_start(self):
            assert full_grad(self.model.gain) is None

        def on_before_optimizer_step(self, optimizer):
            self.seen += [type(full_grad(param)) for param in self.parameters()]

    assert set(fit(Asks(), speed(), max_steps=1).seen) == {torch.Tensor}
    with pytest.raises(TypeError, match="needs a parameter, but got MLP"):
        full_grad(MLP())


class SharpnessAware(torch.optim.Optimizer):
    """Shares its groups with an inner optimizer, and steps with the gradient at a point uphill."""

    def __init__(self, params):
        super().__init__(params, {"lr": 0.05})
        self.inner = torch.optim.SGD(self.param_groups, momentum=0.9)
        self.param_groups = self.inner.param_groups

    @torch.no_grad()
    def step(self, closure):
        closure()
        params = self.param_groups[0]["params"]
        moves = [0.05 * p.grad / torch.nn.utils.get_total_norm([p.grad for p in params]) for p in params]
        torch._foreach_add_(params, moves)
        closure()
        torch._foreach_sub_(params, moves)
        self.inner.step()


@pytest.mark.parametrize("setup", slow_except(STAGES, "speed"))
def test_a_scheduler_reaches_an_inner_optimizer(setup):
    class WarmsUp(Task):
        def configure_optimizers(self):
            optimizer = SharpnessAware(self.parameters())
            scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: step / 4)
            return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}

        def on_train_batch_end(self, *_):
            self.seen.append(self.trainer.optimizers[0].inner.param_groups[0]["lr"])

    def run():
        assert_matches_ddp(WarmsUp, setup, max_steps=4)
        assert fit(WarmsUp(), speed(), max_steps=4).seen[-1] == 0.05

    on_live_ranks(2, run)


def test_groups_chosen_by_shape_in_a_model_built_for_stage_3():
    class Late(Task):
        def __init__(self):
            super().__init__(nn.Identity)

        def configure_model(self):
            with torch.device("meta"):
                self.model = nn.Sequential(nn.Linear(7, 33), nn.Linear(33, 9))

        def loss(self, index):
            return self.model(torch.ones(7)).sum()

    def run():
        matrices, rest = fit(Late(), stage_3(), max_steps=1).trainer.optimizers[0].param_groups
        return [[tuple(param.shape) for param in group["params"]] for group in (matrices, rest)]

    assert on_live_ranks(2, run) == [[[(33, 7), (9, 33)], [(33,), (9,)]]] * 2


def test_buffers_and_an_fp32_layer_keep_their_precision_under_bf16():
    class Precise(MLP):
        def __init__(self):
            super().__init__()
            self.register_buffer("frequencies", 1 + torch.arange(33) * 1e-4)

        def hidden(self, hidden):
            with torch.autocast("cpu", enabled=False):
                self.exact = self.blocks[0](self.frequencies)
            return hidden + self.exact

    def run():
        expected, *models = (
            fit(Task(Precise), strategy, max_steps=1, precision="bf16-mixed").model
            for strategy in (oracle(), *every_stage())
        )
        assert_close([(m.exact, m.frequencies) for m in models], [(expected.exact, expected.frequencies)] * 4, 0)

    on_live_ranks(2, run)

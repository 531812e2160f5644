"""Code that reads or writes gradients, weights or optimizer state gives what it gives under DDP."""

import copy
import io
import warnings
from functools import partial

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import StochasticWeightAveraging
from lightning.pytorch.utilities import grad_norm
from support import torchscript
from support.cases import each_once
from support.fitting import BEYOND_STAGE_2, Task, assert_close, fit, oracle, outcome, speed, stage_3, world_size
from support.live_ranks import on_live_ranks, once
from support.models import ConvNet
from support.ranks import on_ranks
from support.touching import in_each_setting
from torch import nn
from torch.nn.utils import parametrize, prune


def weight(task):
    return task.model.blocks[1].weight


def full_state(task):
    return task.trainer.optimizers[0].state


class ReadsGradients(Task):
    def on_after_backward(self):
        self.seen.append(weight(self).grad.clone())

    def on_before_optimizer_step(self, optimizer):
        self.seen.append(grad_norm(self, 2))


class ReadsClippedGradientsLater(Task):
    def on_train_batch_end(self, *_):
        self.seen.append(weight(self).grad.sum())

    def on_before_zero_grad(self, optimizer):
        self.seen.append(self.model.head.weight.grad)


class ReadsOnOneRankWhileTheOthersWait(Task):
    def on_train_batch_end(self, *_):
        if self.global_rank == self.global_step % world_size():
            self.seen.append((weight(self).grad.clone(), weight(self).detach().clone()))
            self.seen.append(copy.deepcopy(self.trainer.optimizers[0].state_dict()["state"]))
        self.trainer.strategy.barrier()


class ReadsBetweenMicroBatchesOnOneRank(Task):
    def on_after_backward(self):
        if self.global_rank == 0:
            self.seen.append(weight(self).grad.norm())


class ClipsWithTorch(Task):
    def on_before_optimizer_step(self, optimizer):
        self.seen.append(nn.utils.clip_grad_norm_(self.parameters(), 0.05))
        nn.utils.clip_grad_value_(self.parameters(), 0.004, foreach=True)


class ClipsTwice(Task):
    def configure_gradient_clipping(self, optimizer, **_):
        for limit, algorithm in (0.3, "norm"), (0.02, "value"), (0.05, "norm"):
            self.trainer.precision_plugin.clip_gradients(optimizer, limit, algorithm)


class EditsGradients(Task):
    def on_before_optimizer_step(self, optimizer):
        blocks = self.model.blocks
        blocks[0].weight.grad[:5] = 0
        blocks[0].bias.grad.data = blocks[0].bias.grad.data.sign()
        blocks[1].weight.grad = blocks[1].weight.grad * 2
        blocks[1].bias.grad, blocks[2].bias.grad = blocks[2].bias.grad, blocks[1].bias.grad
        blocks[2].weight.grad = None


class DropsAGradientOnOneRankBetweenMicroBatches(Task):
    def on_train_batch_start(self, batch, index):
        if self.global_rank == 0:
            weight(self).grad = None


class ZeroesInPlace(Task):
    def optimizer_zero_grad(self, epoch, index, optimizer):
        optimizer.zero_grad(set_to_none=False)


class NeverZeroes(Task):
    def optimizer_zero_grad(self, *_):
        pass


class KeepsGradientsInItsOwnBuffer(ZeroesInPlace):
    def on_train_start(self):
        self.buffer = torch.zeros(2, 33, 33)
        weight(self).grad = self.buffer[1]

    def on_before_optimizer_step(self, optimizer):
        self.seen.append(self.buffer.clone())


class OverridesBackward(Task):
    def backward(self, loss):
        self.model.head.zero_grad()
        loss.backward()
        self.seen.append(weight(self).grad.norm())


class HooksGradients(Task):
    def on_train_start(self):
        weight(self).register_hook(lambda grad: grad * 0.5)
        self.model.head.weight.register_post_accumulate_grad_hook(lambda param: self.seen.append(param.grad.clone()))


class PenalisesGradients(Task):
    def loss(self, index):
        loss = super().loss(index)
        (grad,) = torch.autograd.grad(loss, weight(self), create_graph=True)
        return loss + grad.square().sum()


class PenalisesWeights(Task):
    def loss(self, index):
        return super().loss(index) + 1e-2 * weight(self).square().sum()


class ZeroesAndClampsWeights(Task):
    def on_train_batch_end(self, *_):
        self.model.first.weight.data.clamp_(-0.2, 0.2)
        if self.global_step == 3:
            with torch.no_grad():
                weight(self)[::2] = 0
            nn.init.zeros_(self.model.head.weight)


class WritesThroughAStateDict(Task):
    def on_train_batch_end(self, *_):
        if self.global_step == 2:
            self.kept = self.state_dict()
        if self.global_step > 2:
            self.kept["model.blocks.1.weight"].mul_(0.9)
            self.seen.append(self.kept["model.head.weight"].clone())


class WritesThroughAnAliasOlderThanTheFit(Task):
    def setup(self, stage):
        self.alias = weight(self).data

    def on_train_batch_end(self, *_):
        self.alias.mul_(0.9)


class Prunes(Task):
    def on_train_batch_start(self, batch, index):
        if index == 4:
            prune.custom_from_mask(self.model.blocks[1], "weight", torch.ones(33, 33).tril())


class Parametrizes(Task):
    def on_train_batch_start(self, batch, index):
        if index == 4:
            parametrize.register_parametrization(self.model.blocks[1], "weight", nn.Tanh())


class Rebinds(Task):
    def on_train_batch_end(self, *_):
        if self.global_step == 2:
            weight(self).data = (weight(self).data * 0.5).t().contiguous().t()
        if self.global_step == 4:
            vector = nn.utils.parameters_to_vector(param.contiguous() for param in self.parameters())
            nn.utils.vector_to_parameters(vector * 0.9, self.parameters())


class AveragesWeights(Task):
    def on_train_start(self):
        self.teachers = [copy.deepcopy(self.model)]

    def on_train_batch_end(self, *_):
        with torch.no_grad():
            torch._foreach_lerp_(list(self.teachers[0].parameters()), list(self.model.parameters()), 0.01)

    def on_train_end(self):
        self.seen.append(self.teachers[0].state_dict())
        if dist.is_initialized():
            dist.all_reduce(weight(self).data)


class ReloadsWeightsAndOptimizer(Task):
    def on_train_batch_end(self, *_):
        optimizer = self.trainer.optimizers[0]
        if self.global_step == 2:
            self.file = io.BytesIO()
            torch.save((self.model.state_dict(), optimizer.state_dict()), self.file)
        if self.global_step == 5:
            weights, state = torch.load(io.BytesIO(self.file.getvalue()))
            self.model.load_state_dict(weights)
            optimizer.load_state_dict(state)


class RunsOutsideAutocast(Task):
    def on_train_batch_end(self, *_):
        if self.global_step == 3:
            with torch.inference_mode():
                self.seen.append(self.model(*self.model.batch(torch.Generator().manual_seed(0))).clone())


class TracesAndTransforms(Task):
    def on_train_batch_end(self, *_):
        inputs = torch.ones(2, 33)
        with torch.autocast("cpu", enabled=self.trainer.precision == "bf16-mixed"), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            if self.global_step == 1:
                self.seen.append(torchscript.trace(self.model.blocks[0], inputs, check_trace=False).weight.clone())
            if self.global_step == 2:
                self.seen.append(torch.vmap(torch.func.jacrev(self.model.head))(inputs).float())
            if self.global_step == 3:
                self.seen.append(torch.func.jvp(self.model.blocks[2], (inputs,), (inputs,))[1].float())


class EditsOptimizerState(Task):
    def on_train_batch_end(self, *_):
        if self.global_step == 2:
            full_state(self)[weight(self)]["exp_avg"][:7] = 0
        if self.global_step == 4:
            full_state(self).clear()


class HooksTheStep(Task):
    def on_train_start(self):
        optimizer = self.trainer.optimizers[0]
        optimizer.register_step_pre_hook(lambda *_: self.seen.append(0.0))
        optimizer.register_step_post_hook(lambda o, *_: self.seen.append(o.param_groups[0]["params"][1].clone()))


class ReplacesItsOptimizer(Task):
    def on_train_batch_start(self, batch, index):
        if index == 4:
            self.trainer.strategy.setup_optimizers(self.trainer)


class AddsAGroup(Task):
    def configure_optimizers(self):
        return torch.optim.AdamW(self.model.blocks.parameters(), eps=1e-4)

    def on_before_optimizer_step(self, optimizer):
        if self.global_step == 3:
            optimizer.add_param_group({"params": self.model.head.parameters(), "lr": 2e-3})


HABITS = [
    ReadsGradients, ReadsClippedGradientsLater, ReadsOnOneRankWhileTheOthersWait, ReadsBetweenMicroBatchesOnOneRank,
    ClipsWithTorch, ClipsTwice, EditsGradients, DropsAGradientOnOneRankBetweenMicroBatches, ZeroesInPlace, NeverZeroes,
    KeepsGradientsInItsOwnBuffer, OverridesBackward, HooksGradients, PenalisesGradients, PenalisesWeights,
    ZeroesAndClampsWeights, WritesThroughAStateDict, WritesThroughAnAliasOlderThanTheFit, Prunes,
    AveragesWeights, ReloadsWeightsAndOptimizer, RunsOutsideAutocast, EditsOptimizerState, HooksTheStep,
    ReplacesItsOptimizer, AddsAGroup, TracesAndTransforms,
]  # fmt: skip


def assert_habit_matches_ddp(habit, strategy, precision):
    options = {"gradient_clip_val": 0.3, "max_steps": 6, "accumulate_grad_batches": 2, "precision": precision}
    expected = once(lambda: outcome(fit(habit(), oracle(), **options)), habit, precision)
    actual = outcome(fit(habit(), strategy, **options))
    # Two runs in bf16 part ways once one weight rounds differently, by about this much.
    assert_close(actual["weights"], expected["weights"], 1e-5 if precision == "32-true" else 1e-3)
    assert_close(actual, expected, 1e-5 if precision == "32-true" else 2e-2)


@in_each_setting
@pytest.mark.parametrize("habit", HABITS)
def test_habit_gives_ddps_result(habit, ranks, stage, precision):
    make = speed if stage == 2 else partial(stage_3, accumulate_locally=True)
    on_live_ranks(ranks, lambda: assert_habit_matches_ddp(habit, make(), precision))


@each_once(
    habit=[ReadsOnOneRankWhileTheOthersWait, NeverZeroes, ReloadsWeightsAndOptimizer, EditsOptimizerState], ranks=[2, 1]
)
def test_habit_that_touches_shards_in_a_file_gives_ddps_result(habit, ranks):
    make = partial(speed, **BEYOND_STAGE_2["stage 3, all in a file"], accumulate_locally=True)
    on_live_ranks(ranks, lambda: assert_habit_matches_ddp(habit, make(), "32-true"))


def test_weight_averaging_callback():
    def run():
        def swa():
            return StochasticWeightAveraging(1e-3, swa_epoch_start=2, annealing_epochs=1, device=None)

        options = {"max_steps": -1, "max_epochs": 4, "limit_train_batches": 2}
        expected, actual = (fit(Task(), s, callbacks=swa(), **options) for s in (oracle(), speed()))
        assert_close(actual.state_dict(), expected.state_dict())

    on_live_ranks(2, run)


class Unfreezes(Task):
    def setup(self, stage):
        self.model.first.requires_grad_(False)

    def on_train_batch_start(self, batch, index):
        self.model.first.requires_grad_(index >= 5)


@pytest.mark.parametrize("habit", [Unfreezes, Parametrizes, Rebinds], ids=lambda habit: habit.__name__)
@pytest.mark.parametrize(("precision", "tolerance"), [("32-true", 1e-5), ("bf16-mixed", 1e-3)])
def test_habit_that_ddp_gets_wrong_gives_the_result_of_one_device(habit, precision, tolerance):
    def run():
        task = habit()
        task.stands_for = range(2) if world_size() == 1 else ()
        options = {"gradient_clip_val": 0.3, "accumulate_grad_batches": 2, "max_steps": 7, "precision": precision}
        return fit(task, oracle() if world_size() == 1 else speed(), **options).state_dict()

    (expected,) = on_live_ranks(1, run)
    for actual in on_live_ranks(2, run):
        assert_close(actual, expected, tolerance)


@pytest.mark.parametrize("ranks", [1, 2])
def test_manual_optimization_with_two_optimizers(ranks):
    class Manual(Task):
        def __init__(self):
            super().__init__(ConvNet)
            self.automatic_optimization = False

        def configure_optimizers(self):
            layers = self.model.layers
            return torch.optim.Adam(layers[:3].parameters(), eps=1e-4), torch.optim.SGD(layers[3:].parameters(), 0.1)

        def training_step(self, _, index):
            for optimizer in self.optimizers():
                self.toggle_optimizer(optimizer)
                optimizer.zero_grad()
                self.manual_backward(self.loss(2 * index))
                self.manual_backward(self.loss(2 * index + 1))
                self.clip_gradients(optimizer, 0.5, "norm")
                optimizer.step()
                self.untoggle_optimizer(optimizer)

    on_live_ranks(ranks, lambda: assert_close(*(outcome(fit(Manual(), s, max_steps=12)) for s in (speed(), oracle()))))


def test_stage_2_refuses_to_show_a_gradient_between_micro_batches():
    def run():
        with pytest.raises(RuntimeError, match=r"model\.blocks\.1\.weight\.grad was used between micro-batches"):
            fit(ReadsGradients(), speed("speed_stage_2"), accumulate_grad_batches=2)

    on_ranks(2, run)


def test_reshaping_a_weight_is_an_error_that_names_it():
    class Reshapes(Task):
        def on_before_optimizer_step(self, optimizer):
            weight(self).data = torch.zeros(3, 3)

    with (
        pytest.warns(UserWarning, match="could not be put back after the error"),
        pytest.raises(RuntimeError, match=r"model\.blocks\.1\.weight changed from \(33, 33\)"),
    ):
        fit(Reshapes(), speed())


def test_weights_are_split_again_after_an_occasional_use_and_stay_unsplit_under_a_frequent_one():
    class Reads(Task):
        def on_train_batch_start(self, batch, index):
            self.seen.append(type(weight(self)) is not nn.Parameter)
            if index in (1, 11, 13) and self.global_rank == 1:
                weight(self).norm()

    seen = on_live_ranks(2, lambda: fit(Reads(), speed(), precision="bf16-mixed", max_steps=16).seen)
    assert seen == [[True] * 14 + [False] * 2] * 2

from functools import partial
from unittest.mock import patch

import pytest
import torch
from lightning.pytorch.plugins import MixedPrecision
from support.cases import each_once, pairwise, slow
from support.fitting import STAGES, Task, assert_close, assert_matches_ddp, fit, oracle, outcome, speed
from support.live_ranks import on_live_ranks, once
from support.models import MLP, ConvNet, Irregular, Llama, Recomputed, Recurrent
from support.optimizers import Unknown

from speed_strategy.ops import FusedAdamW


@pairwise(model=[MLP, Irregular, ConvNet, Recurrent, Llama], ranks=[1, 2, 3], name=STAGES)
def test_clipping_accumulation_groups_and_a_scheduler(model, ranks, name):
    def run():
        options = {"max_steps": 6, "gradient_clip_val": 0.5, "accumulate_grad_batches": 2}
        expected = once(lambda: outcome(fit(Task(model), oracle(), **options)), model)
        assert_close(outcome(fit(Task(model), speed(name), **options)), expected)

    on_live_ranks(ranks, run)


@each_once(ranks=[1, 2, 3], clipping=[{}, {"gradient_clip_val": 0.02, "gradient_clip_algorithm": "value"}])
def test_twenty_steps_without_accumulation(ranks, clipping):
    on_live_ranks(ranks, lambda: assert_matches_ddp(partial(Task, Irregular), **clipping))


def test_a_model_smaller_than_the_world_trains():
    class Tiny(torch.nn.Linear):
        def __init__(self):
            super().__init__(1, 1)

        def batch(self, generator):
            return (torch.randn(4, 1, generator=generator),)

        def forward(self, inputs):
            return (super().forward(inputs) - 3 * inputs).square().mean()

    on_live_ranks(3, lambda: assert_matches_ddp(partial(Task, Tiny), gradient_clip_val=1.0, max_steps=6))


@pytest.mark.parametrize("name", STAGES)
def test_a_gradient_that_arrives_twice_is_summed(name):
    # DDP refuses this model, but it gives the plain model's gradients.
    class Plain(MLP):
        def hidden(self, hidden):
            for index in 0, 1, 0, 2:
                hidden = hidden + self.blocks[index](hidden).tanh()
            return hidden

    def run():
        options = {"max_steps": 4, "gradient_clip_val": 0.5, "accumulate_grad_batches": 2}
        expected = fit(Task(Plain), oracle(), **options)
        assert_close(fit(Task(Recomputed), speed(name), **options).state_dict(), expected.state_dict())

    on_live_ranks(2, run)


def test_unused_parameter_gets_no_weight_decay():
    def run():
        task = Task(Irregular)
        before = task.model.unused.weight.clone()
        fit(task, speed(), max_steps=4)
        return before, task.model.unused.weight, task.model.unused.weight.grad

    (before, after, grad), _ = on_live_ranks(2, run)
    assert torch.equal(before, after)
    assert grad is None


OPTIMIZERS = {
    "Adam": lambda p: torch.optim.Adam(p, 3e-3, eps=1e-4, weight_decay=0.01),
    "AdamW fused": lambda p: torch.optim.AdamW(p, 3e-3, eps=1e-4, fused=True),
    "AdamW amsgrad": lambda p: torch.optim.AdamW(p, 3e-3, eps=1e-4, amsgrad=True),
    "AdamW maximize": lambda p: torch.optim.AdamW(p, torch.tensor(1e-4), eps=1e-4, maximize=True),
    "FusedAdamW": lambda p: FusedAdamW(p, 3e-3, eps=1e-4),
    "SGD": lambda p: torch.optim.SGD(p, 0.02, momentum=0.9, nesterov=True, weight_decay=0.01, foreach=True),
    "Adadelta": lambda p: torch.optim.Adadelta(p),
    "Adafactor": lambda p: torch.optim.Adafactor(p),
    "unknown": lambda p: Unknown(p),
    "Adagrad": lambda p: torch.optim.Adagrad(p, eps=1e-4, initial_accumulator_value=0.1),
    "Adamax": lambda p: torch.optim.Adamax(p, eps=1e-4),
    "ASGD": lambda p: torch.optim.ASGD(p, t0=5),
    "NAdam": lambda p: torch.optim.NAdam(p, eps=1e-4),
    "RAdam": lambda p: torch.optim.RAdam(p, eps=1e-4),
    "RMSprop": lambda p: torch.optim.RMSprop(p, 1e-3, eps=1e-4, momentum=0.5, centered=True),
    "Rprop": lambda p: torch.optim.Rprop(p, 1e-3),
}


@pytest.mark.parametrize("ranks", [slow(1), 2])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_torchs_optimizers(name, ranks):
    task = partial(Task, MLP, lambda model: OPTIMIZERS[name](model.parameters()))
    on_live_ranks(ranks, lambda: assert_matches_ddp(task, gradient_clip_val=0.5, max_steps=8))


def test_lbfgs_runs_its_closure_on_full_gradients():
    def run():
        task = partial(Task, MLP, lambda model: torch.optim.LBFGS(model.parameters(), 0.1, max_iter=3))
        expected, actual = (fit(task(), strategy, max_steps=3) for strategy in (oracle(), speed()))
        assert len(actual.losses) == 9
        assert_close(actual.state_dict(), expected.state_dict())

    on_live_ranks(2, run)


def test_sparse_gradients():
    def optimizer(model):
        return torch.optim.SGD(model.parameters(), 0.5)

    def run():
        task = partial(Task, partial(Recurrent, sparse=True), optimizer)
        expected = fit(task(), "ddp", accumulate_grad_batches=2, max_steps=4)
        assert_close(fit(task(), speed(), accumulate_grad_batches=2, max_steps=4).state_dict(), expected.state_dict())

    on_live_ranks(2, run)


class SignSGD(torch.optim.Optimizer):
    def __init__(self, params):
        super().__init__(params, {"lr": 1e-3})
        self.largest_state = 0

    @torch.no_grad()
    def step(self, closure=None):
        loss = closure() if closure else None
        for group in self.param_groups:
            for param in group["params"]:
                mean = self.state[param].setdefault("mean", torch.zeros_like(param)).lerp_(param.grad, 0.1)
                param -= group["lr"] * (100 * mean).tanh()
        self.largest_state = sum(state["mean"].numel() for state in self.state.values())
        return loss


@pytest.mark.parametrize("declared", [False, True])
def test_unknown_optimizer_is_sharded_only_if_declared_elementwise(declared):
    def run():
        task = partial(Task, MLP, lambda model: SignSGD(model.parameters()))
        expected, task = (fit(task(), s, max_steps=4) for s in (oracle(), speed(elementwise_optimizer=declared)))
        assert_close(outcome(task), outcome(expected))
        return task.trainer.optimizers[0].largest_state / sum(param.numel() for param in task.parameters())

    assert sum(on_live_ranks(2, run)) == pytest.approx(1 if declared else 2)


def test_fused_adamws_own_clipping_is_global():
    def run():
        ours = Task(MLP, lambda model: FusedAdamW(model.parameters(), eps=1e-4, max_grad_norm=0.1))
        torchs = Task(MLP, lambda model: torch.optim.AdamW(model.parameters(), eps=1e-4))
        expected = fit(torchs, oracle(), gradient_clip_val=0.1, max_steps=6).state_dict()
        assert_close(fit(ours, speed(), max_steps=6).state_dict(), expected)

    on_live_ranks(2, run)


def test_parameters_that_share_memory():
    class Shared(MLP):
        def __init__(self):
            super().__init__()
            self.blocks[1].weight = torch.nn.Parameter(self.blocks[0].weight.data.t())

    on_live_ranks(2, lambda: assert_matches_ddp(partial(Task, Shared), max_steps=4))


def test_collectives_of_the_gpu_path_give_the_same_result():
    def run():
        direct = fit(Task(), speed(), precision="bf16-mixed", max_steps=6)
        with patch("speed_strategy.zero.comm.groups._POINT_TO_POINT", ()):
            assert_matches_ddp(Task, gradient_clip_val=0.5, max_steps=6)
            assert_close(fit(Task(), speed(), precision="bf16-mixed", max_steps=6).state_dict(), direct.state_dict())

    on_live_ranks(2, run)


# Lower precision


@pytest.mark.parametrize(("ranks", "micro_batches"), [(1, 3), (2, 1), slow(1, 1), slow(2, 3), slow(3, 1), slow(3, 3)])
def test_bf16_loss_curve_tracks_autocast(ranks, micro_batches):
    def run():
        options = {"precision": "bf16-mixed", "gradient_clip_val": 1.0, "accumulate_grad_batches": micro_batches}
        task = partial(Task, Llama, lambda model: torch.optim.AdamW(model.parameters(), 6e-3, eps=1e-4))
        expected, actual = (fit(task(), strategy, max_steps=30, **options).losses for strategy in (oracle(), speed()))
        assert sum(expected[-3:]) < 0.8 * sum(expected[:3])
        assert actual == pytest.approx(expected, rel=5e-3)

    on_live_ranks(ranks, run)


def fp16():
    # Lightning turns precision="16-mixed" into bf16 on a CPU. The scale is high enough to overflow at first.
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**20, growth_interval=4)
    return {"plugins": MixedPrecision("16-mixed", "cpu", scaler)}


@pytest.mark.parametrize("ranks", [1, 2])
def test_gradients_that_user_code_has_unscaled_are_not_unscaled_again(ranks):
    """Lightning leaves unscaling to a fused optimizer, so that manual code may do it first, to clip."""

    class Unscaling(Task):
        def __init__(self):
            super().__init__(optimizer=lambda model: torch.optim.AdamW(model.parameters(), eps=1e-4, fused=True))
            self.automatic_optimization = False

        def training_step(self, _, index):
            self.zero_grad()
            self.manual_backward(self.loss(index))
            self.trainer.precision_plugin.scaler.unscale_(self.optimizers().optimizer)
            self.optimizers().step()

    def first_moments(strategy):
        plugin = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=256.0))
        (states,) = outcome(fit(Unscaling(), strategy, max_steps=1, plugins=plugin))["optimizers"]
        return {index: state["exp_avg"] for index, state in states.items()}

    on_live_ranks(ranks, lambda: assert_close(first_moments(speed(param_dtype="fp32")), first_moments(oracle())))


def off_the_ties(model):
    """Autocast rounds a tie to even and the split rounds it away from zero, so start from weights with none."""
    model = model()
    for param in model.parameters():
        param.data.view(torch.int32).bitwise_or_(1)
    return model


@each_once(model=[ConvNet, Llama, Recurrent], ranks=[1, 2])
def test_first_bf16_gradients_are_autocasts(ranks, model):
    task = partial(Task, partial(off_the_ties, model))
    options = {"precision": "bf16-mixed", "max_steps": 1, "accumulate_grad_batches": 2}
    on_live_ranks(ranks, lambda: assert_matches_ddp(task, speed(fuse=False), tolerance=1e-6, **options))


def test_weight_used_many_times_sums_its_gradients_in_fp32():
    class Looped(MLP):
        def hidden(self, hidden):
            for _ in range(40):
                hidden = hidden + 0.1 * self.blocks[0](hidden).tanh()
            return hidden

    task = partial(Task, partial(off_the_ties, Looped))
    on_live_ranks(1, lambda: assert_matches_ddp(task, tolerance=1e-6, precision="bf16-mixed", max_steps=1))


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("optimizer", ["Adam", "SGD", "Adadelta", "Adafactor", "unknown"])
def test_fp16_scales_skips_and_clips_as_ddp_does(ranks, optimizer):
    class Watched(Task):
        def on_train_batch_end(self, *_):
            self.seen.append(self.trainer.precision_plugin.scaler.get_scale())

    def run():
        task = partial(Watched, MLP, lambda model: OPTIMIZERS[optimizer](model.parameters()))
        expected, actual = (fit(task(), s, gradient_clip_val=0.5, max_steps=12, **fp16()) for s in (oracle(), speed()))
        assert actual.seen == expected.seen
        assert actual.seen[1] < actual.seen[0]
        assert actual.losses == pytest.approx(expected.losses, rel=5e-3)
        assert_close(actual.state_dict(), expected.state_dict(), 1e-3)

    on_live_ranks(ranks, run)


@each_once(optimizer=["Adam", "FusedAdamW"], ranks=[2, 1])
def test_bf16_true_keeps_the_optimizers_dtypes_and_tracks_ddp(ranks, optimizer):
    def run():
        task = partial(Task, Llama, lambda model: OPTIMIZERS[optimizer](model.parameters()))
        options = {"precision": "bf16-true", "gradient_clip_val": 1.0, "max_steps": 8}
        expected, actual = (fit(task(), strategy, **options) for strategy in (oracle(), speed()))
        assert actual.losses == pytest.approx(expected.losses, rel=1e-2)
        ours, theirs = (
            [{name: (value.dtype, value.shape) for name, value in state.items()} for state in optimizer.state.values()]
            for optimizer in (actual.trainer.optimizers[0], expected.trainer.optimizers[0])
        )
        assert ours == theirs

    on_live_ranks(ranks, run)


def test_double_precision():
    on_live_ranks(
        2, lambda: assert_matches_ddp(Task, tolerance=1e-7, precision="64-true", gradient_clip_val=0.5, max_steps=6)
    )


def test_param_dtype_bf16_also_splits_embeddings_and_still_learns():
    class Watched(Task):
        def on_train_end(self):
            self.seen.append(type(self.model.llama.lm_head.weight).__name__)

    def run():
        expected, actual = (
            fit(Watched(Llama), speed(param_dtype=dtype), precision="bf16-mixed", max_steps=8)
            for dtype in ("auto", "bf16")
        )
        assert (expected.seen, actual.seen) == (["Parameter"], ["SplitParameter"])
        assert actual.losses == pytest.approx(expected.losses, rel=2e-2)

    on_live_ranks(2, run)

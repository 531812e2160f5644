"""A script that trains under Fabric's DDP trains under speed, to the same result."""

import copy
import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from lightning.fabric import Fabric
from lightning.fabric.plugins import MixedPrecision
from support.cases import each_once
from support.compiling import graphs_compiled
from support.fitting import Task, adamw, assert_close
from support.live_ranks import on_live_ranks
from support.models import MLP, ConvNet, Irregular, Llama, Recomputed
from support.ranks import on_ranks, rank
from support.weaving import MAIN_MODES, MODES, assert_matches_ddp, batch, launched, set_up, speed, state_of, train
from torch import nn
from torch.utils.data import DataLoader

import speed_strategy
from speed_strategy.registry import PRESETS
from speed_strategy.zero.params.sharded_parameter import ShardedParameter
from speed_strategy.zero.params.split_parameter import SplitParameter


def plain(kind=MLP, make_optimizer=adamw, **options):
    def script(fabric):
        model, optimizer = set_up(fabric, kind, make_optimizer)
        return train(fabric, model, optimizer, **options), state_of(model, optimizer)

    return script


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)


def test_every_name_gives_its_options():
    for name, (_, options) in PRESETS.items():
        strategy = Fabric(strategy=name, accelerator="cpu").strategy
        assert strategy.config == speed_strategy.SpeedStrategy(**options).config


def test_what_cannot_work_is_refused_before_any_rank_starts():
    with pytest.raises(ValueError, match=r"fabric\.save\(filter="):
        speed(save_frozen=False)
    with pytest.raises(TypeError, match="Did you mean 'stage'"):
        speed(stgae=3)
    with pytest.raises(ValueError, match='needs precision="bf16-mixed"'):
        Fabric(strategy=speed(param_dtype="bf16"), accelerator="cpu")


@each_once(mode=MODES, ranks=[3, 2])
def test_accumulating_and_clipping_match_ddp_in_every_mode(mode, ranks):
    on_live_ranks(ranks, lambda: assert_matches_ddp(plain(micro_batches=2, clip={"max_norm": 0.3}), [mode]))


@pytest.mark.parametrize("mode", MODES)
def test_accumulating_and_clipping_on_one_device_match_in_every_mode(mode):
    on_live_ranks(1, lambda: assert_matches_ddp(plain(micro_batches=2, clip={"max_norm": 0.3}), [mode]))


@pytest.mark.parametrize(
    "script",
    [
        plain(Irregular, clip={"clip_val": 0.05}),
        plain(ConvNet, sgd, micro_batches=2, clip={"max_norm": 0.5, "norm_type": 1}),
    ],
    ids=["by value", "by the 1-norm"],
)
def test_other_models_and_kinds_of_clipping_match_ddp(script):
    on_live_ranks(2, lambda: assert_matches_ddp(script))


def test_fused_model_matches_ddp_and_computes_no_logits():
    def script(fabric):
        model, optimizer = set_up(fabric, lambda: Llama().llama)
        for step in range(2):
            (tokens,) = Llama.batch(None, torch.Generator().manual_seed(9 * step + rank()))
            output = model(tokens, labels=tokens if step else None)
            fabric.backward(output.loss if step else F.cross_entropy(output.logits.flatten(0, 1), tokens.flatten()))
            if hasattr(fabric.strategy, "config"):
                assert output.logits._value.tensor is None
            optimizer.step()
            optimizer.zero_grad()
        return output.logits + 0, state_of(model)

    def check():
        assert_matches_ddp(script)
        assert_matches_ddp(script, ["speed"], 2e-2, lambda: {"precision": "bf16-mixed"})

    on_live_ranks(2, check)


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("precision", ["64-true", "bf16-true", "bf16-mixed", "16-mixed"])
def test_precisions_match_ddp(precision, ranks):
    def adam(model):
        return torch.optim.Adam(model.parameters(), eps=1e-2)

    def split(fabric):
        model, optimizer = set_up(fabric, MLP, adam)
        seen = train(fabric, model, optimizer, clip={"max_norm": 0.3})
        assert isinstance(model.first.weight, SplitParameter) == hasattr(fabric.strategy, "config")
        return seen, state_of(model)

    def scaled(fabric):
        """The first scales overflow."""
        model, optimizer = set_up(fabric, MLP, adam)
        seen = train(fabric, model, optimizer, range(4))
        assert fabric.strategy.precision.scaler.get_scale() < 2**18
        seen += train(fabric, model, optimizer, range(4, 8), clip={"max_norm": 0.3, "error_if_nonfinite": False})
        return seen, state_of(model), fabric.strategy.precision.state_dict()

    def options():
        if precision != "16-mixed":
            return {"precision": precision}
        return {"plugins": MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=2**18))}

    script, tolerance = {
        "64-true": (plain(), 1e-5),
        "bf16-true": (plain(MLP, sgd), 3e-2),
        "bf16-mixed": (split, 2e-3),
        "16-mixed": (scaled, 2e-3),
    }[precision]
    on_live_ranks(ranks, lambda: assert_matches_ddp(script, tolerance=tolerance, options=options))


def separate_setup_with_a_scheduler(fabric):
    with fabric.init_module():
        model = MLP()
    model = fabric.setup_module(model)
    with torch.no_grad():
        seen = [model(*batch(model, 9))]
    optimizer = fabric.setup_optimizers(adamw(model))
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2)
    for step in range(4):
        model(*batch(model, step)).backward()
        seen.append(torch.nn.utils.clip_grad_norm_(model.parameters(), 0.3))
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
    return seen, state_of(model, optimizer)


def optimizer_comes_after_forward(fabric):
    model = fabric.setup(MLP())
    loss = model(*batch(model, 0))
    optimizer = fabric.setup_optimizers(adamw(model))
    fabric.backward(loss)
    optimizer.step()
    return state_of(model)


def optimizer_is_not_set_up(fabric):
    model = fabric.setup(MLP())
    return train(fabric, model, adamw(model)), state_of(model)


def lightning_module(fabric):
    class Module(Task):
        def training_step(self, index):
            return {"loss": self.model(*self.model.batch(torch.Generator().manual_seed(index + 9 * rank())))}

    model, optimizer = set_up(fabric, Module)
    for step in range(2):
        fabric.backward(model.training_step(step)["loss"])
        optimizer.step()
    return state_of(model)


@pytest.mark.parametrize(
    ("script", "modes"),
    [
        (separate_setup_with_a_scheduler, MAIN_MODES),
        (optimizer_is_not_set_up, MAIN_MODES),
        (lightning_module, MAIN_MODES),
        (optimizer_comes_after_forward, ["speed"]),
    ],
)
def test_other_ways_to_set_up_and_to_call_backward_match_ddp(script, modes):
    on_live_ranks(2, lambda: assert_matches_ddp(script, modes))


def network(inputs, outputs):
    return nn.Sequential(nn.Linear(inputs, 17), nn.Tanh(), nn.Linear(17, outputs))


def noise(step, width):
    return torch.randn(6, width, generator=torch.Generator().manual_seed(100 * step + rank()))


def gan(fabric):
    generator, for_generator = set_up(fabric, lambda: network(3, 5))
    critic, for_critic = set_up(fabric, lambda: network(5, 1), sgd)
    for step in range(3):
        fake, real = generator(noise(step, 3)), noise(step, 5).requires_grad_()
        for_critic.zero_grad()
        fabric.backward(critic(fake.detach()).mean())
        score = critic(real)
        (slope,) = torch.autograd.grad(score.sum(), real, create_graph=True)
        fabric.backward(slope.square().mean() - score.mean())
        for_critic.step()
        for_generator.zero_grad()
        fabric.backward(-critic(fake).mean())
        fabric.clip_gradients(generator, for_generator, max_norm=0.1)
        for_generator.step()
    return state_of(generator, critic, for_generator, for_critic)


def one_optimizer_for_two_models(fabric):
    encoder, decoder = fabric.setup(network(5, 3)), fabric.setup(network(3, 5))
    temperature = nn.Parameter(torch.ones(()))
    both, for_temperature = fabric.setup_optimizers(
        adamw(nn.ModuleList([encoder, decoder])), torch.optim.SGD([temperature], lr=0.1)
    )
    for step in range(4):
        # Only one of the two is told to wait.
        with fabric.no_backward_sync(decoder, enabled=step % 2 == 0):
            fabric.backward((decoder(encoder(noise(step, 5))) * temperature).square().mean())
        for optimizer in (both, for_temperature) if step % 2 else ():
            optimizer.step()
            optimizer.zero_grad()
    return state_of(encoder, decoder, both), temperature


@pytest.mark.parametrize(("ranks", "mode"), [(1, "speed"), (2, "speed"), (2, "stage 3, all in a file")])
@pytest.mark.parametrize("script", [gan, one_optimizer_for_two_models])
def test_several_models_match_ddp(script, ranks, mode):
    on_live_ranks(ranks, lambda: assert_matches_ddp(script, [mode]))


@pytest.mark.parametrize("mode", MAIN_MODES)
@pytest.mark.parametrize("penalised", [True, False], ids=["penalty", "recomputed"])
def test_passes_that_ddp_cannot_follow_give_the_mean_gradient(penalised, mode):
    def penalty(model):
        """Its backward pass doesn't come through the model's output."""
        inputs = noise(0, 5).requires_grad_()
        return torch.autograd.grad(model(inputs).sum(), inputs, create_graph=True)[0].square().mean()

    def recomputed(model):
        return model(*MLP.batch(None, torch.Generator().manual_seed(rank())))

    def fail(_):
        raise MemoryError

    def check():
        kind, loss_of = (lambda: network(5, 1), penalty) if penalised else (Recomputed, recomputed)
        fabric = launched(speed(mode))
        model, optimizer = set_up(fabric, kind)
        twin = copy.deepcopy(model.module)
        if penalised:
            (output := model(noise(0, 5))).register_hook(fail)
            with pytest.raises(MemoryError):
                output.sum().backward()
            optimizer.zero_grad()
        loss_of(model).backward()
        loss_of(twin).backward()
        for ours, theirs in zip(model.parameters(), twin.parameters(), strict=True):
            assert_close(ours.grad, theirs.grad if theirs.grad is None else fabric.all_reduce(theirs.grad))
        fabric.strategy.teardown()

    on_live_ranks(2, check)


def test_no_backward_sync_keeps_gradients_local():
    def script(fabric):
        model, _ = set_up(fabric)
        with fabric.no_backward_sync(model):
            fabric.backward(model(*batch(model, 0)))
        return [param.grad.clone() for param in model.parameters()]

    on_live_ranks(2, lambda: assert_matches_ddp(script, ["speed"]))


def test_one_rank_may_evaluate_copy_and_take_gradients_alone():
    def script(fabric):
        model, optimizer = set_up(fabric)
        seen = train(fabric, model, optimizer, range(2))
        if rank() == 0:
            inputs, targets = batch(model, 7)
            seen += torch.autograd.grad(model.module(inputs.requires_grad_(), targets), inputs)
            with torch.no_grad():
                seen += [copy.deepcopy(model.module)(inputs, targets), copy.deepcopy(state_of(optimizer))]
        return seen, train(fabric, model, optimizer, range(2, 4)), state_of(model)

    on_live_ranks(2, lambda: assert_matches_ddp(script))


def test_models_are_sharded_until_dropped_or_torn_down():
    def check():
        fabric = launched(speed("stage 3"))
        with torch.device("meta"):
            model = MLP()
        model.gain = nn.Parameter(torch.ones(()))
        model, optimizer = fabric.setup(model, adamw(model))
        assert all(loss.isfinite() for loss in train(fabric, model, optimizer, range(2)))
        assert isinstance(model.first.weight, ShardedParameter)
        first = weakref.ref(model.first.weight)
        del model, optimizer

        model, optimizer = set_up(fabric)
        gc.collect()
        assert first() is None
        train(fabric, model, optimizer, range(2))
        with pytest.raises(RuntimeError, match="is a copy of one that was set up"):
            fabric.backward(copy.deepcopy(model)(*batch(model, 0)))
        expected = copy.deepcopy((model.module, state_of(optimizer)))
        fabric.strategy.teardown()
        assert all(type(param) is nn.Parameter for param in model.parameters())
        assert_close(state_of(model, optimizer), [expected[0].state_dict(), *expected[1]], 0)

    on_ranks(2, check)


def test_one_device_behaves_as_strategy_auto():
    def check():
        fabric = launched(speed())
        model, _ = set_up(fabric)
        assert model.hidden(torch.zeros(33)).shape == (33,)  # No method needs marking.
        assert type(fabric.setup_dataloaders(DataLoader(range(5))).sampler).__name__ == "SequentialSampler"
        assert not torch.distributed.is_initialized()

    on_ranks(1, check)


def test_compiled_model_matches_ddp():
    def script(fabric):
        torch.compiler.reset()
        model, before = torch.compile(MLP(), backend="aot_eager"), graphs_compiled()
        model, optimizer = fabric.setup(model, adamw(model))
        seen = train(fabric, model, optimizer, micro_batches=2)
        assert graphs_compiled() == before + 1
        return seen, state_of(model)

    on_live_ranks(2, lambda: assert_matches_ddp(script))

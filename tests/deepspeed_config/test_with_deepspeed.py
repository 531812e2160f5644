"""Against a real DeepSpeed, where one is installed."""

import copy
import random

import pytest
import torch
from support.deepspeed_configs import random_ltd
from support.models import MLP
from support.ranks import on_ranks

from speed_strategy.data import Schedule
from speed_strategy.deepspeed_config import configure
from speed_strategy.deepspeed_config.precision import GradScaler, LossScale
from speed_strategy.deepspeed_config.scheduler import ConfigScheduler

deepspeed = pytest.importorskip("deepspeed")

from deepspeed.runtime import lr_schedules  # noqa: E402
from deepspeed.runtime.data_pipeline.data_routing.scheduler import RandomLTDScheduler  # noqa: E402
from deepspeed.runtime.fp16 import loss_scaler  # noqa: E402

STEPS, RATES, FLAGS = [1, 2, 3, 7, 20], [0.01, 0.3], [True, False]
WARMUP = {"warmup_num_steps": STEPS, "warmup_type": ["log", "linear"]}
BETWEEN = WARMUP | {"warmup_min_lr": RATES, "warmup_max_lr": RATES}
# What each needs, and what it may be given.
SCHEDULERS = {
    "WarmupLR": ({}, BETWEEN),
    "WarmupDecayLR": ({"total_num_steps": STEPS}, BETWEEN),
    "WarmupCosineLR": ({"total_num_steps": STEPS}, WARMUP | {"warmup_min_ratio": RATES, "cos_min_ratio": RATES}),
    "LRRangeTest": (
        {},
        {"lr_range_test_step_size": STEPS, "lr_range_test_staircase": FLAGS}
        | dict.fromkeys(("lr_range_test_min_lr", "lr_range_test_step_rate"), RATES),
    ),
    "OneCycle": (
        {"cycle_min_lr": [0.001], "cycle_max_lr": RATES},
        {"cycle_momentum": FLAGS, "cycle_first_step_size": STEPS}
        | dict.fromkeys(("cycle_second_step_size", "decay_step_size"), (0, *STEPS))
        | dict.fromkeys(("cycle_first_stair_count", "cycle_second_stair_count"), (0, 2, 3))
        | dict.fromkeys(("decay_lr_rate", "decay_mom_rate", "cycle_min_mom"), RATES),
    ),
}


def translated(config):
    return configure({}, config)[1]


@pytest.mark.parametrize("name", SCHEDULERS)
def test_schedulers_give_the_same_values(name):
    draw, (needed, optional) = random.Random(0), SCHEDULERS[name]
    for _ in range(100):
        choices = needed | {key: values for key, values in optional.items() if draw.random() < 0.7}
        params = {key: draw.choice(values) for key, values in choices.items()}
        ours, theirs = (torch.optim.Adam([torch.ones(1)], lr=0.2) for _ in range(2))
        schedule = translated({"scheduler": {"type": name, "params": params}}).scheduler.schedule(lambda: None)
        steppers = ours, ConfigScheduler(ours, schedule), getattr(lr_schedules, name)(theirs, **params)
        for step in range(50):
            actual, expected = ((g["lr"], *g["betas"]) for g in (*ours.param_groups, *theirs.param_groups))
            assert actual == pytest.approx(expected, rel=1e-12, abs=1e-15), (params, step)
            for stepper in steppers:
                stepper.step()


def test_the_loss_scale_takes_the_same_path(monkeypatch):
    monkeypatch.setattr(loss_scaler.dist, "get_rank", lambda: 1)
    draw = random.Random(0)
    for _ in range(40):
        window, hysteresis, consecutive = draw.randint(1, 4), draw.randint(1, 3), draw.choice(FLAGS)
        theirs = loss_scaler.DynamicLossScaler(8, window, 2, hysteresis, consecutive, raise_error_at_min_scale=False)
        keys = {"loss_scale_window": window, "hysteresis": hysteresis, "consecutive_hysteresis": consecutive}
        ours = GradScaler("cpu", LossScale(initial_scale_power=3, min_loss_scale=2, **keys))
        optimizer = torch.optim.SGD([param := torch.nn.Parameter(torch.ones(1))])
        for overflows in (draw.random() < 0.35 for _ in range(40)):
            optimizer.zero_grad()
            ours.scale(param.sum() * (torch.inf if overflows else 1)).backward()
            ours.step(optimizer)
            ours.update()
            theirs.update_scale(overflows)
            assert ours.get_scale() == theirs.cur_scale


@pytest.mark.parametrize("ramp", [(128, 512, 70, 16), (10, 101, 33, 8), (8, 9, 5, 8), (8, 8, 5, 8), (4, 64, 3, 1)])
def test_random_ltd_keeps_as_many_tokens(ramp):
    keys = {"total_layer_num": 4, "random_ltd_layer_num": 2, "global_batch_size": 1}
    config = random_ltd(*ramp, layer_token_lr_schedule={"enabled": False}, **keys)
    ours = Schedule.of(translated(config).techniques["TokenDropping"].keywords["schedule"])
    theirs = RandomLTDScheduler(config["data_efficiency"]["data_routing"]["random_ltd"])
    for done in range(100):
        theirs.update_seq(done)
        assert ours(done + 1) == theirs.get_current_seq()


@pytest.mark.timeout(900)  # DeepSpeed compiles its kernels first.
@pytest.mark.parametrize(
    ("name", "params"),
    [
        ("Adam", {"eps": 1e-4}),
        ("Adam", {"eps": 1e-4, "weight_decay": 0.1}),
        ("Adam", {"eps": 1e-4, "weight_decay": 0.1, "adam_w_mode": False}),
        ("AdamW", {"eps": 1e-4, "torch_adam": True}),
        ("Adagrad", {"eps": 1e-4}),
        ("SGD", {"momentum": 0.9}),
    ],
)
def test_optimizers_reach_the_same_weights(name, params):
    def run():
        deepspeed.init_distributed("gloo")
        config = {"train_micro_batch_size_per_gpu": 8, "gradient_clipping": 0}
        config["optimizer"] = {"type": name, "params": params}
        torch.manual_seed(0)
        theirs = copy.deepcopy(ours := MLP())
        optimizer = translated(config).optimizer.build(ours)
        engine = deepspeed.initialize(model=theirs, model_parameters=theirs.parameters(), config=config)[0]
        for step in range(10):
            batch = ours.batch(torch.Generator().manual_seed(step))
            engine.backward(engine(*batch))
            engine.step()
            ours(*batch).backward()
            optimizer.step()
            optimizer.zero_grad()
        torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=1e-5, atol=1e-5)

    on_ranks(2, run, timeout=800)


@pytest.mark.timeout(900)
@pytest.mark.parametrize("params", [{}, {"lr": 0.01, "adam_lr": 1e-3, "momentum": 0.8, "weight_decay": 0.1}])
def test_muon_reaches_the_same_weights(params):
    def run():
        from deepspeed.runtime.zero.muon import original_muon

        original_muon.ns_compute_dtype = lambda _: torch.float32
        deepspeed.init_distributed("gloo")
        config = {"train_micro_batch_size_per_gpu": 8, "gradient_clipping": 0}
        config["optimizer"] = {"type": "Muon", "params": params | {"eps": 1e-4, "torch_adam": True}}
        torch.manual_seed(0)
        theirs = copy.deepcopy(ours := MLP())
        optimizer = translated(config).optimizer.build(ours)
        engine = deepspeed.initialize(model=theirs, model_parameters=theirs.parameters(), config=config)[0]
        for step in range(3):
            batch = ours.batch(torch.Generator().manual_seed(step))
            engine.backward(engine(*batch))
            with torch.compiler.set_stance("force_eager"):
                engine.step()
            ours(*batch).backward()
            optimizer.step()
            optimizer.zero_grad()
        torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=1e-5, atol=1e-5)

    on_ranks(2, run, timeout=800)

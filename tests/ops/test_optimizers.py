"""What FusedAdamW shares with these, such as loss scaling and load hooks, is tested in test_fused_adamw.py."""

import copy
import random

import pytest
import torch
from ops.cases import BF16, F32, assert_same_bits, margins, placed
from ops.stepping import (
    assert_close,
    each_dtype,
    make_parameters,
    masters,
    parameters_of,
    set_grads,
    through_a_file,
    train,
    twins,
)
from support.optimizers import PAIRS, Lamb
from torch.nn import Parameter

from speed_strategy.ops import FusedAdagrad, FusedLAMB, FusedLion, FusedSGD
from speed_strategy.ops.optim.master_weights import join_master, split_master
from speed_strategy.ops.optim.update import Entry, update

each_optimizer = pytest.mark.parametrize("name", PAIRS)
torchs = pytest.mark.parametrize("name", ["SGD momentum", "Adagrad"])


@each_optimizer
@each_dtype
def test_tracks_its_oracle_with_groups_clipping_and_a_scheduler(device, dtype, name):
    def groups(parameters):
        return [{"params": parameters[:1], "weight_decay": 0.3}, {"params": parameters[1:], "maximize": True}]

    parameters = make_parameters(dtype, device)
    others = twins(parameters, F32)
    ours, theirs = PAIRS[name][0](groups(parameters), max_grad_norm=6.0), PAIRS[name][1](groups(others))
    schedulers = [torch.optim.lr_scheduler.CosineAnnealingLR(each, 12) for each in (ours, theirs)]
    for step in range(10):
        set_grads(ours, theirs)
        if step % 3 == 0:
            parameters[1].grad = others[1].grad = None
        torch.nn.utils.clip_grad_norm_(others, 6.0)
        for stepper in (ours, theirs, *schedulers):
            stepper.step()
    assert_close(ours, theirs)
    for parameter, other in zip(parameters, others, strict=True):
        state = {key: value for key, value in ours.state[parameter].items() if not key.startswith("master_")}
        torch.testing.assert_close(state, theirs.state[other], check_device=False)


@pytest.mark.parametrize("name", ["SGD", "SGD Nesterov", "Adagrad", "Lion"])
def test_every_format_matches_float64_at_any_length_and_alignment(device, name):
    draw, (ours, theirs) = random.Random(0), PAIRS[name]
    rule = (optimizer := ours([torch.zeros(1)]))._rule(optimizer.defaults)
    entries, expected = [], []
    for weight_dtype, grad_dtype, dtype, *has_remainder in rule.op.variants:
        for numel, spread in (0, 1), (7, 9), (4097, 1), (4097, 9):
            master, grad = torch.randn(numel).to(dtype), torch.randn(numel).to(grad_dtype)
            state = {moment.name: (torch.rand(numel) + 0.1).to(dtype) for moment in rule.moments(dtype)}
            state |= {scalar: torch.tensor(3.0) for scalar in rule.scalars}
            oracle = theirs([parameter := master.double()])
            parameter.grad = (0.5 * grad.double()).clamp(-0.7, 0.7)
            oracle.state[parameter] = {key: value.double() for key, value in state.items()}
            oracle.step()
            expected.append({"weight": parameter, **oracle.state[parameter]})

            def place(tensor, spread=spread):
                return placed(tensor, draw.randrange(spread), device) if tensor.dim() else tensor.to(device)

            weight, *extra = map(place, split_master(master, weight_dtype) if has_remainder else [master])
            entries.append(Entry(weight, place(grad), {key: place(value) for key, value in state.items()}, *extra))

    update([(rule, entries)], grad_scale=torch.tensor(0.5, device=device), grad_limit=0.7)
    for (weight, _, state, extra), wanted in zip(entries, expected, strict=True):
        for key, actual in {"weight": weight if extra is None else join_master(weight, extra), **state}.items():
            # A few fp32 roundings of values near 1, then one to the stored dtype.
            eps = torch.finfo(actual.dtype).eps
            torch.testing.assert_close(actual.cpu().double(), wanted[key], rtol=eps, atol=5e-7)
        assert all((margins(each) == 7).all() for each in (weight, *state.values()) if each.dim())


@each_optimizer
def test_step_with_a_non_finite_gradient_changes_nothing(device, name):
    parameters = make_parameters(BF16, device)
    optimizer = PAIRS[name][0](parameters)
    train(optimizer)
    before = copy.deepcopy((parameters, optimizer.state_dict()["state"]))
    parameters[1].grad[5] = float("inf")
    optimizer.step()
    torch.testing.assert_close((parameters, optimizer.state_dict()["state"]), before, rtol=0, atol=0)
    assert optimizer.skipped_steps == 1


@each_optimizer
@each_dtype
def test_resumed_run_has_the_same_bits(dtype, name):
    original = PAIRS[name][0](make_parameters(dtype))
    train(original)
    resumed = type(original)(twins(parameters_of(original)))
    resumed.load_state_dict(through_a_file(original.state_dict()))
    train(original, resumed)
    for actual, expected in zip(masters(resumed), masters(original), strict=True):
        assert_same_bits(actual, expected)


@torchs
def test_state_dicts_go_both_ways_with_torch(name):
    make_ours, make_theirs = PAIRS[name]
    first = make_theirs(make_parameters())
    train(first)
    ours = make_ours.func(twins(parameters_of(first)))
    assert ours.param_groups[0].keys() == first.param_groups[0].keys()
    ours.load_state_dict(first.state_dict())
    train(ours, first)
    assert_close(ours, first)

    last = make_theirs.func(twins(parameters_of(ours)))
    last.load_state_dict(through_a_file(ours.state_dict()))
    train(ours, last)
    assert_close(ours, last)


@torchs
@pytest.mark.parametrize("dtype", [torch.float64, torch.complex64])
def test_dtypes_with_no_kernel_match_torch(dtype, name):
    parameters = [Parameter(torch.randn(4, 3, dtype=dtype).t())]
    ours, theirs = PAIRS[name][0](parameters), PAIRS[name][1](twins(parameters))
    train(ours, theirs)
    torch.testing.assert_close(parameters, parameters_of(theirs))


@each_dtype
def test_momentum_may_come_and_go(dtype):
    parameters = make_parameters(dtype)
    ours, theirs = FusedSGD(parameters, 0.1), torch.optim.SGD(twins(parameters, F32), 0.1)
    for momentum in 0, 0.9, 0, 0.5:
        ours.param_groups[0]["momentum"] = theirs.param_groups[0]["momentum"] = momentum
        train(ours, theirs, steps=2)
    assert_close(ours, theirs)


@pytest.mark.parametrize("always_adapt", [False, True])
def test_lamb_measures_each_of_many_tensors_of_any_size_and_format(device, always_adapt):
    sizes = [70_001, 0, *range(1, 100), 16_385]
    parameters = [Parameter(torch.randn(size, device=device).to([F32, F32, BF16][size % 3])) for size in sizes]
    parameters += [Parameter(torch.zeros(5, device=device)), *make_parameters(F32, device)]
    options = {"lr": 0.01, "betas": (0.9, 0.99), "eps": 1e-4, "weight_decay": 0.1, "always_adapt": always_adapt}
    ours, theirs = (
        kind([{"params": each[:-4]}, {"params": each[-4:], "weight_decay": 0}], **options)
        for kind, each in ((FusedLAMB, parameters), (Lamb, twins(parameters, F32)))
    )
    train(ours, theirs, steps=2)
    assert_close(ours, theirs)


def test_lion_leaves_a_weight_with_no_direction_alone(device):
    parameter = Parameter(torch.ones(3, device=device))
    parameter.grad = torch.tensor([0.0, 1e-20, -5.0], device=device)
    FusedLion([parameter], lr=0.25).step()
    assert parameter.tolist() == [1, 0.75, 1.25]


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        (FusedSGD, {"momentum": -1}, "momentum must be"),
        (FusedSGD, {"nesterov": True}, "nesterov=True needs a momentum"),
        (FusedLion, {"betas": (0.9, 1)}, "betas must be"),
        (FusedAdagrad, {"lr_decay": -1}, "lr_decay must be"),
        (FusedAdagrad, {"initial_accumulator_value": None}, "initial_accumulator_value must be"),
    ],
)
def test_bad_option_is_named(kind, options, message):
    with pytest.raises(ValueError, match=message):
        kind(make_parameters(), **options)


def test_dampening_is_refused_with_the_way_out():
    theirs = torch.optim.SGD(make_parameters(), momentum=0.9, dampening=0.1)
    with pytest.raises(ValueError, match=r"FusedSGD doesn't support dampening=0\.1\. Use torch\.optim\.SGD"):
        FusedSGD(make_parameters()).load_state_dict(theirs.state_dict())

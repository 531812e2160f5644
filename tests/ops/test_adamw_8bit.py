import copy
import random

import pytest
import torch
from ops.cases import BF16, F32, assert_same_bits, margins, placed
from ops.stepping import each_dtype, make_parameters, masters, parameters_of, through_a_file, train, twins
from torch.nn import Parameter

from speed_strategy.ops import FusedAdamW, FusedAdamW8bit
from speed_strategy.ops.optim.adamw_8bit import ADAMW_8BIT, Adam8bitOptions
from speed_strategy.ops.optim.master_weights import join_master, split_master
from speed_strategy.ops.optim.update import Entry, update

LEVELS = {"exp_avg": 127, "exp_avg_root": 255}


def decoded(state, name):
    """The documented format, in float64."""
    codes = state[f"{name}_codes"].cpu().double() / LEVELS[name]
    return codes * codes.abs() * state[f"{name}_scales"].cpu().double().repeat_interleave(64)[: len(codes)]


def assert_codes_round(state, name, exact):
    """Each scale is its block's largest value, and each code one of the two beside its value."""
    largest = torch.tensor([block.abs().max() for block in exact.split(64) if len(block)], dtype=torch.float64)
    torch.testing.assert_close(state[f"{name}_scales"].cpu().double(), largest, rtol=1e-5, atol=1e-7)
    wanted = LEVELS[name] * exact.sign() * (exact.abs() / largest.repeat_interleave(64)[: len(exact)]).sqrt()
    assert ((state[f"{name}_codes"].cpu() - wanted).abs() < 1).all()


@pytest.mark.parametrize("decoupled", [True, False])
def test_step_is_torchs_from_the_decoded_moments_at_any_length_and_alignment(device, decoupled):
    draw, entries, expected = random.Random(0), [], []
    for weight_dtype, grad_dtype, _, *has_remainder in ADAMW_8BIT.variants:
        for numel, spread in (0, 1), (1, 1), (67, 9), (4096 + 1090, 1), (4096 + 63, 9):
            master, grad, blocks = torch.randn(numel), torch.randn(numel).to(grad_dtype), -(-numel // 64)
            state = {
                "exp_avg_codes": torch.randint(-127, 128, (numel,), dtype=torch.int8),
                "exp_avg_scales": torch.rand(blocks),
                "exp_avg_root_codes": torch.randint(128, 256, (numel,), dtype=torch.uint8),
                "exp_avg_root_scales": torch.rand(blocks) + 1,
            }
            oracle = torch.optim.Adam([weight := master.double()], 0.01, weight_decay=0.1)
            oracle.param_groups[0]["decoupled_weight_decay"] = decoupled
            weight.grad = (0.5 * grad.double()).clamp(-0.7, 0.7)
            moments = {"exp_avg": decoded(state, "exp_avg"), "exp_avg_sq": decoded(state, "exp_avg_root") ** 2}
            oracle.state[weight] = {"step": torch.tensor(3.0), **moments}
            oracle.step()
            expected.append((weight, moments["exp_avg"], moments["exp_avg_sq"].sqrt()))

            def place(tensor, spread=spread):
                return placed(tensor, draw.randrange(spread), device)

            half, *extra = map(place, split_master(master, weight_dtype) if has_remainder else [master])
            state = {key: place(value) for key, value in state.items()} | {"step": torch.tensor(3.0, device=device)}
            entries.append(Entry(half, place(grad), state, *extra))

    rule = Adam8bitOptions.from_group(oracle.param_groups[0])
    update([(rule, entries)], grad_scale=torch.tensor(0.5, device=device), grad_limit=0.7)
    for (half, _, state, extra), (weight, m, root) in zip(entries, expected, strict=True):
        actual = half if extra is None else join_master(half, extra)
        torch.testing.assert_close(actual.cpu().double(), weight, rtol=torch.finfo(F32).eps, atol=5e-7)
        assert_codes_round(state, "exp_avg", m)
        assert_codes_round(state, "exp_avg_root", root)
        assert state["step"] == 4
        assert all((margins(each) == 7).all() for each in (half, *state.values()) if each.dim())


def test_moments_decay_beside_a_neighbour_that_keeps_the_scale_up():
    ours, theirs = (kind([Parameter(torch.zeros(64))], weight_decay=0) for kind in (FusedAdamW8bit, torch.optim.AdamW))
    for step in range(3000):
        for optimizer in ours, theirs:
            grad = torch.linspace(1, 0.3, 64)
            grad[1:] *= step < 1000
            parameters_of(optimizer)[0].grad = grad
            optimizer.step()
    (state,), (exact,) = ours.state.values(), theirs.state.values()
    assert not state["exp_avg_codes"][1:].any()
    # Rounding to the nearest code would leave these 2.7 times too large.
    torch.testing.assert_close(decoded(state, "exp_avg_root").float(), exact["exp_avg_sq"].sqrt(), rtol=0.1, atol=0)
    torch.testing.assert_close(masters(ours), masters(theirs), rtol=0.05, atol=0)


def test_gradients_of_any_size_in_one_block_never_give_a_wild_step(device):
    parameter = Parameter(torch.zeros(128, device=device))
    optimizer = FusedAdamW8bit([parameter], lr=1, eps=1e-30, weight_decay=0)
    for _ in range(30):
        before = parameter.detach().clone()
        parameter.grad = torch.randn_like(parameter) * torch.logspace(6, -12, 128, device=device)
        parameter.grad[64:] = 0
        optimizer.step()
        assert (parameter - before).abs().max() < 10
    assert not parameter[64:].any()


def test_a_bf16_parameter_takes_about_8_bytes_in_all():
    optimizer = FusedAdamW8bit([parameter := Parameter(torch.randn(640, 100).to(BF16))])
    train(optimizer)
    tensors = [parameter, parameter.grad, *optimizer.state[parameter].values()]
    assert sum(tensor.nbytes for tensor in tensors) == 8.125 * parameter.numel() + 4


def test_step_with_a_non_finite_gradient_changes_nothing(device):
    optimizer = FusedAdamW8bit(parameters := make_parameters(BF16, device))
    train(optimizer)
    before = copy.deepcopy((parameters, optimizer.state_dict()["state"]))
    parameters[1].grad[5] = float("nan")
    optimizer.step()
    torch.testing.assert_close((parameters, optimizer.state_dict()["state"]), before, rtol=0, atol=0)


def images(dtype=F32, memory_format=torch.channels_last):
    return [Parameter(torch.randn(2, 50, 2, 2).to(dtype, memory_format=memory_format)), *make_parameters(dtype)]


@each_dtype
def test_resumed_run_has_the_same_bits(dtype):
    original = FusedAdamW8bit(images(dtype))
    train(original)
    resumed = FusedAdamW8bit(twins(parameters_of(original)))
    resumed.load_state_dict(through_a_file(original.state_dict()))
    train(original, resumed)
    for actual, expected in zip(masters(resumed), masters(original), strict=True):
        assert_same_bits(actual, expected)


def test_state_passes_from_torch_through_8_bits_and_another_memory_format_to_fp32():
    first = torch.optim.AdamW(parameters := images())
    for parameter in parameters:
        parameter.grad = (1 + torch.rand_like(parameter)) * torch.randn_like(parameter).sign()
    parameters[0].grad[:, 25:] *= 4
    first.step()
    state_dict = first.state_dict()
    for kind, memory_format in (
        (FusedAdamW8bit, torch.channels_last),
        (FusedAdamW8bit, torch.contiguous_format),
        (FusedAdamW, torch.channels_last),
    ):
        optimizer = kind(images(F32, memory_format))
        optimizer.load_state_dict(through_a_file(state_dict))
        state_dict = optimizer.state_dict()
    # Two roundings, each by up to half a code of at least 127 / sqrt(8), which is squared.
    torch.testing.assert_close(state_dict["state"], first.state_dict()["state"], rtol=0.05, atol=0)


def test_memory_format_may_change_between_steps():
    kept = FusedAdamW8bit(images())
    changed = FusedAdamW8bit(twins(parameters_of(kept)))
    train(kept, changed)
    parameters_of(changed)[0].data = parameters_of(changed)[0].data.contiguous()
    train(kept, changed)
    torch.testing.assert_close(masters(changed), masters(kept), rtol=0, atol=0)


def test_torchs_adamw_does_not_take_codes_for_moments():
    ours = FusedAdamW8bit(make_parameters())
    train(ours)
    theirs = torch.optim.AdamW(make_parameters())
    theirs.load_state_dict(ours.state_dict())
    with pytest.raises(KeyError, match="exp_avg"):
        train(theirs)


def test_complex_parameters_are_refused_with_the_way_out():
    with pytest.raises(ValueError, match="Give the complex ones to FusedAdamW"):
        FusedAdamW8bit([Parameter(torch.zeros(3, dtype=torch.complex64))])

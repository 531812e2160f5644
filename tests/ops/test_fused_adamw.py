import copy
import pickle

import pytest
import torch
from ops.cases import BF16, F16, F32, assert_same_bits
from ops.stepping import (
    assert_close,
    each_dtype,
    each_half,
    make_parameters,
    masters,
    parameters_of,
    set_grads,
    through_a_file,
    train,
    twins,
)
from torch.nn import Parameter

from speed_strategy.ops import FusedAdamW


@each_dtype
@pytest.mark.parametrize("torch_class", [torch.optim.AdamW, torch.optim.Adam])
def test_tracks_torch_in_fp32_with_groups_clipping_and_a_scheduler(device, dtype, torch_class):
    def groups(parameters):
        return [{"params": parameters[:1], "weight_decay": 0.3}, {"params": parameters[1:], "maximize": True}]

    parameters = make_parameters(dtype, device)
    others = twins(parameters, F32)
    ours = FusedAdamW(groups(parameters), decoupled_weight_decay=torch_class is torch.optim.AdamW, max_grad_norm=6.0)
    theirs = torch_class(groups(others), weight_decay=0.01)
    schedulers = [torch.optim.lr_scheduler.OneCycleLR(each, 0.05, total_steps=12) for each in (ours, theirs)]
    for step in range(10):
        set_grads(ours, theirs)
        if step % 3 == 0:
            parameters[1].grad = others[1].grad = None
        torch.nn.utils.clip_grad_norm_(others, 6.0)
        for stepper in (ours, theirs, *schedulers):
            stepper.step()
    assert_close(ours, theirs)
    assert [ours.state[parameter]["step"] for parameter in parameters] == [10, 6, 10, 10]


@each_half
def test_updates_too_small_for_the_weight_add_up(dtype):
    parameter = Parameter(torch.ones(3, dtype=dtype))
    parameter.grad = torch.ones_like(parameter)
    optimizer = FusedAdamW([parameter], lr=2**-13, weight_decay=0)
    for _ in range(64):
        optimizer.step()
    assert parameter.tolist() == [1 - 2**-7] * 3


@each_half
def test_write_to_a_weight_is_not_undone(device, dtype):
    parameters = make_parameters(dtype, device)
    optimizer = FusedAdamW(parameters)
    train(optimizer)
    parameters[0].data.zero_()
    parameters[1].data = torch.full_like(parameters[1], 3)
    optimizer.param_groups[0]["lr"] = 0
    train(optimizer, steps=1)
    assert (parameters[0] == 0).all() and (parameters[1] == 3).all()


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex64])
def test_dtypes_with_no_kernel_match_torch(dtype):
    parameters = [Parameter(torch.randn(4, 3, dtype=dtype).t())]
    ours, theirs = FusedAdamW(parameters, lr=0.1), torch.optim.AdamW(twins(parameters), lr=0.1)
    train(ours, theirs)
    torch.testing.assert_close(parameters, parameters_of(theirs))


@each_dtype
@pytest.mark.parametrize("contiguous_grads", [False, True])
def test_strided_parameters_match_torch_and_keep_their_memory(device, dtype, contiguous_grads):
    whole = torch.randn(6, 8, dtype=dtype, device=device)
    gaps = whole[:, 1::2].clone()
    image = torch.randn(4, 3, 2, 2, dtype=dtype, device=device).to(memory_format=torch.channels_last)
    parameters = [Parameter(image), Parameter(torch.randn_like(whole).t()), Parameter(whole[:, ::2])]
    layouts = [(parameter.data_ptr(), parameter.stride()) for parameter in parameters]
    ours, theirs = FusedAdamW(parameters, lr=0.1), torch.optim.AdamW(twins(parameters, F32), lr=0.1)
    for _ in range(3):
        set_grads(ours, theirs)
        for parameter in parameters if contiguous_grads else []:
            parameter.grad = parameter.grad.contiguous()
        ours.step()
        theirs.step()
    assert_close(ours, theirs)
    assert [(parameter.data_ptr(), parameter.stride()) for parameter in parameters] == layouts
    assert torch.equal(whole[:, 1::2], gaps)


def test_model_may_be_cast_between_steps():
    model = torch.nn.Linear(3, 2)
    optimizer = FusedAdamW(model.parameters())
    for dtype in (F32, BF16, F16, torch.float64):
        before = model.to(dtype).weight.detach().clone()
        train(optimizer, steps=1)
        assert (model.weight - before).abs().max() < 0.01
    assert optimizer.state[model.weight]["step"] == 4


@pytest.mark.parametrize("value", ["nan", "inf"])
def test_step_with_a_non_finite_gradient_is_skipped_and_counted(device, value):
    parameters = make_parameters(BF16, device)
    optimizer = FusedAdamW(parameters, max_grad_norm=1.0)
    train(optimizer)
    before = copy.deepcopy((parameters, optimizer.state_dict()["state"]))
    parameters[1].grad[5] = float(value)
    optimizer.step()
    torch.testing.assert_close((parameters, optimizer.state_dict()["state"]), before, rtol=0, atol=0)
    train(optimizer)
    assert optimizer.skipped_steps == 1


@pytest.mark.parametrize("unscale_first", [False, True])
def test_grad_scaler_gives_what_it_gives_with_torchs_optimizer(device, unscale_first):
    parameters = make_parameters(F32, device)[:3]
    ours, theirs = FusedAdamW(parameters, 0.1, max_grad_norm=2.0), torch.optim.AdamW(twins(parameters), 0.1)
    scalers = [torch.amp.GradScaler(device.type, init_scale=1024, growth_interval=2) for _ in range(2)]
    for factor in (1, 0.01, float("inf"), 1, 1):
        for optimizer, scaler in zip((ours, theirs), scalers, strict=True):
            optimizer.zero_grad()
            scaler.scale(factor * sum(parameter.square().sum() for parameter in parameters_of(optimizer))).backward()
            if unscale_first or optimizer is theirs:
                scaler.unscale_(optimizer)
            if optimizer is theirs:
                torch.nn.utils.clip_grad_norm_(parameters_of(theirs), 2.0)
            elif unscale_first:
                torch.nn.utils.clip_grad_value_(parameters, 1e6)
            scaler.step(optimizer)
            scaler.update()
    assert_close(ours, theirs)
    assert scalers[0].get_scale() == scalers[1].get_scale()
    assert ours.skipped_steps == 1


def test_closure_runs_with_gradients_on_and_its_loss_is_returned():
    parameter = Parameter(torch.ones(()))

    def closure():
        (loss := 3 * parameter).backward()
        return loss

    with torch.no_grad():
        assert FusedAdamW([parameter], lr=0.5, weight_decay=0).step(closure) == 3
    assert parameter.item() == pytest.approx(0.5)


def test_backward_through_a_weight_that_has_since_been_stepped_fails():
    parameter = Parameter(torch.ones(3))
    loss = parameter.square().sum()
    train(FusedAdamW([parameter]), steps=1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@each_dtype
def test_resumed_run_has_the_same_bits(device, dtype):
    original = FusedAdamW(make_parameters(dtype, device), lr=0.03)
    train(original)
    resumed = FusedAdamW(twins(parameters_of(original)))
    resumed.load_state_dict(through_a_file(original.state_dict()))
    train(original, resumed)
    for actual, expected in zip(masters(resumed), masters(original), strict=True):
        assert_same_bits(actual, expected)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda optimizer: pickle.loads(pickle.dumps(optimizer))])
def test_copy_carries_on_the_same(clone):
    original = FusedAdamW(make_parameters(BF16), max_grad_norm=0.5)
    train(original)
    parameters_of(original)[1].grad[0] = float("nan")
    original.step()
    copied = clone(original)
    assert (copied.max_grad_norm, copied.skipped_steps) == (0.5, 1)
    train(original, copied)
    torch.testing.assert_close(masters(copied), masters(original), rtol=0, atol=0)


@pytest.mark.parametrize("torch_class", [torch.optim.AdamW, torch.optim.Adam])
def test_state_dicts_go_both_ways_with_torch(device, torch_class):
    first = torch_class(make_parameters(F32, device), lr=0.03, weight_decay=0.2)
    train(first)
    ours = FusedAdamW(twins(parameters_of(first)))
    assert ours.param_groups[0].keys() == first.param_groups[0].keys()
    ours.load_state_dict(first.state_dict())
    train(ours, first)
    assert_close(ours, first)

    last = torch_class(twins(parameters_of(ours)))
    last.load_state_dict(through_a_file(ours.state_dict()))
    train(ours, last)
    assert_close(ours, last)


@each_half
def test_master_that_went_through_torchs_optimizer_is_dropped(dtype):
    parameters = make_parameters(dtype)
    ours, theirs = FusedAdamW(parameters), torch.optim.AdamW(parameters, eps=1e-3)
    train(ours)
    theirs.load_state_dict(ours.state_dict())
    ours.load_state_dict(theirs.state_dict())
    torch.testing.assert_close(masters(ours), [parameter.float() for parameter in parameters], rtol=0, atol=0)
    assert ours.state[parameters[0]]["exp_avg"].dtype == F32


def test_load_hooks_see_the_whole_state():
    optimizer = FusedAdamW(make_parameters())
    train(optimizer)
    seen = []
    optimizer.register_load_state_dict_pre_hook(lambda _, loaded: seen.append(len(loaded["state"])))
    optimizer.register_load_state_dict_post_hook(lambda loaded: seen.append(len(loaded.state)))
    optimizer.load_state_dict(optimizer.state_dict())
    assert seen == [4, 4]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda parameters: torch.optim.AdamW(parameters, amsgrad=True), "doesn't support amsgrad=True"),
        (lambda parameters: torch.optim.AdamW(parameters[::-1]), r"exp_avg has shape \(0, 2\).*shape \(7, 5\)"),
        (lambda parameters: torch.optim.AdamW(parameters[:2]), r"groups of sizes \[2\].*\[4\]"),
        (lambda parameters: torch.optim.SGD(parameters, momentum=0.9), r"keys \['momentum_buffer'\]"),
    ],
)
def test_state_that_does_not_fit_is_refused_whole(make, message):
    ours, theirs = FusedAdamW(make_parameters(), lr=0.5), make(make_parameters())
    train(theirs)
    with pytest.raises(ValueError, match=message):
        ours.load_state_dict(theirs.state_dict())
    assert not ours.state and ours.param_groups[0]["lr"] == 0.5


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *[("lr", value) for value in (-1, float("nan"), "1e-3", torch.ones(2))],
        *[("betas", value) for value in (0.9, (0.9, 1.0), (0.9,), torch.tensor(0.9))],
        ("eps", -1e-8),
        ("weight_decay", None),
        ("max_grad_norm", 0),
    ],
)
def test_bad_option_is_named(name, value):
    with pytest.raises(ValueError, match=name):
        FusedAdamW(make_parameters(), **{name: value})
    with pytest.raises(ValueError, match=name):
        FusedAdamW([{"params": make_parameters(), name: value}])


def test_sparse_gradient_is_refused_with_the_way_out():
    embedding = torch.nn.Embedding(5, 4, sparse=True)
    embedding(torch.tensor([1])).sum().backward()
    with pytest.raises(RuntimeError, match=r"sparse gradient .* \(5, 4\).*sparse=False"):
        FusedAdamW(embedding.parameters()).step()


def test_step_works_inside_a_compiled_function():
    parameters = make_parameters()
    ours, theirs = FusedAdamW(parameters), torch.optim.AdamW(twins(parameters))
    set_grads(ours, theirs)
    torch.compile(lambda: ours.step(), backend="eager")()
    theirs.step()
    assert_close(ours, theirs)

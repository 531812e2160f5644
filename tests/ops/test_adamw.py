import random

import pytest
import torch
from ops.cases import (
    BF16,
    F32,
    OPTIONS,
    AdamTensors,
    adam_step,
    assert_same_bits,
    assert_same_entry,
    clone_entry,
    each_format,
    make_entry,
    margins,
    master_of,
    options,
    untouched_zeros,
)

from speed_strategy.ops.optim.adamw import ADAMW

FP32 = (F32, F32, F32)


def torch_step(entry, chosen, grad):
    """torch's own optimizer, in float64, from the entry's state. Returns the weight and both moments."""
    parameter = master_of(entry).cpu().double()
    parameter.grad = grad.cpu().double()
    optimizer = (torch.optim.AdamW if chosen.decoupled else torch.optim.Adam)(
        [parameter], chosen.lr, (chosen.beta1, chosen.beta2), chosen.eps, chosen.weight_decay, maximize=chosen.maximize
    )
    state = {key: getattr(entry, key).cpu().double() for key in ("step", "exp_avg", "exp_avg_sq")}
    optimizer.state[parameter] = state
    optimizer.step()
    return parameter, state["exp_avg"], state["exp_avg_sq"]


def assert_matches(entry, expected):
    for actual, wanted in zip((master_of(entry), entry.exp_avg, entry.exp_avg_sq), expected, strict=True):
        # A few fp32 roundings of values near 1, then one to the stored dtype.
        torch.testing.assert_close(actual.cpu().double(), wanted, rtol=torch.finfo(actual.dtype).eps, atol=5e-7)


@each_format
def test_step_matches_torch_at_any_length_and_alignment(device, variant):
    draw = random.Random(0)
    entries = [
        make_entry(variant, numel, device, offsets=offsets, step=draw.choice([1, 7, 5000]))
        for numel in (0, 1, 7, 1023, 4096, 4097, 0, 70_001, 0)
        for offsets in ([0] * 5, [draw.randrange(9) for _ in range(5)])
    ]
    before = [clone_entry(entry) for entry in entries]
    adam_step([(OPTIONS, entries)])
    for entry, old in zip(entries, before, strict=True):
        assert_matches(entry, torch_step(old, OPTIONS, old.grad))
        assert entry.step == old.step + 1
        assert_same_bits(entry.grad, old.grad)
        assert all((margins(tensor) == 7).all() for tensor in entry if tensor is not None and tensor.dim())


def test_groups_and_formats_mix_in_one_call(device):
    choices = [options(decoupled=False), options(maximize=True, lr=0.1, eps=0.1), options(beta1=0.0, beta2=0.5)]
    choices.append(options(decoupled=False, maximize=True))
    groups = [(chosen, [make_entry(v, 100, device, step=3) for v in ADAMW.variants]) for chosen in choices]
    expected = [(entry, torch_step(entry, chosen, entry.grad)) for chosen, entries in groups for entry in entries]
    adam_step([(OPTIONS, []), *groups])
    for entry, wanted in expected:
        assert_matches(entry, wanted)


def test_first_step_is_bias_corrected(device):
    entry = make_entry(FP32, 1000, device)
    expected = torch_step(entry, options(beta2=0.99999), entry.grad)
    adam_step([(options(beta2=0.99999), [entry])])
    assert_matches(entry, expected)


def test_more_tensors_than_fit_one_launch(device):
    entries = [make_entry(FP32, 0 if 60 < index < 140 else index, device, step=index + 1) for index in range(160)]
    expected = [torch_step(entry, OPTIONS, entry.grad) for entry in entries]
    adam_step([(OPTIONS, entries)])
    for index, (entry, wanted) in enumerate(zip(entries, expected, strict=True)):
        assert_matches(entry, wanted)
        assert entry.step == index + 2


def test_many_tensors_share_a_launch(emulated_gpu):
    adam_step([(OPTIONS, [make_entry(FP32, 10)])])
    emulated_gpu.launches.clear()
    adam_step([(OPTIONS, [make_entry(FP32, 10) for _ in range(60)])])
    assert emulated_gpu.launches == ["optimizer_advance", "optimizer_update"]


@pytest.mark.parametrize(("scale", "limit"), [(0.25, None), (None, 0.5), (4.0, 0.5)])
def test_gradient_is_scaled_and_then_clamped(device, scale, limit):
    entry = make_entry((BF16, BF16, F32, torch.int16), 1000, device, step=2)
    grad = entry.grad.double() * (scale or 1)
    expected = torch_step(entry, OPTIONS, grad.clamp(-limit, limit) if limit else grad)
    grad_scale = scale and torch.tensor(scale, device=device)
    adam_step([(OPTIONS, [entry])], grad_scale=grad_scale, grad_limit=limit, skip=torch.zeros((), device=device))
    assert_matches(entry, expected)


def test_clamping_does_not_hide_a_nan(device):
    entry = make_entry(FP32, 100, device)
    entry.grad[3] = float("nan")
    adam_step([(OPTIONS, [entry])], grad_limit=1.0)
    assert entry.weight.isnan().nonzero().tolist() == [[3]]


@pytest.mark.parametrize("skip", [1.0, float("nan")])
def test_skip_leaves_everything_untouched(device, skip):
    entries = [make_entry(variant, 100, device, step=2) for variant in ADAMW.variants]
    for entry in entries:
        entry.grad[0] = float("inf")
    before = [clone_entry(entry) for entry in entries]
    adam_step([(OPTIONS, entries)], skip=torch.tensor(skip, device=device))
    for entry, old in zip(entries, before, strict=True):
        assert_same_entry(entry, old)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"grad": torch.zeros(9)}, ValueError, r"grad must .* have 10 elements.* shape \(9,\)"),
        ({"exp_avg": torch.zeros(20)[::2]}, ValueError, r"exp_avg must be contiguous.* strides \(2,\)"),
        ({"exp_avg_sq": torch.zeros(10, device="meta")}, ValueError, "exp_avg_sq must .* on cpu.* on meta"),
        ({"step": torch.zeros(0)}, ValueError, "step must .* have 1 elements"),
        ({"step": torch.tensor(0)}, TypeError, r"no format with .*step=torch\.int64"),
        ({"grad": torch.zeros(10, dtype=BF16)}, TypeError, r"no format with .*grad=torch\.bfloat16"),
        ({"remainder": torch.zeros(10)}, TypeError, r"no format with .*remainder=torch\.float32"),
    ],
)
def test_bad_entry_is_refused_before_anything_changes(change, error, message):
    good = make_entry(FP32, 10)
    before = clone_entry(good)
    with pytest.raises(error, match=message):
        adam_step([(OPTIONS, [good]), (OPTIONS, [make_entry(FP32, 10)._replace(**change)])])
    assert_same_entry(good, before)


def test_tensor_whose_storage_was_freed_is_refused():
    entry = make_entry(FP32, 10)
    entry.weight.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="has no memory of its own"):
        adam_step([(OPTIONS, [entry])])


def test_scalar_of_another_dtype_is_refused():
    with pytest.raises(ValueError, match=r"skip must be a 0-dim torch\.float32 tensor on cpu"):
        adam_step([(OPTIONS, [make_entry(FP32, 10)])], skip=torch.tensor(True))


def test_elements_past_2_to_the_31_are_updated(emulated_gpu):
    adam_step([(OPTIONS, [make_entry((BF16, BF16, BF16), 1)])])
    entry = AdamTensors(*(untouched_zeros(2**31 + 4096 + 5, BF16) for _ in range(4)), torch.zeros(()))
    entry.grad[-5:] = 1
    emulated_gpu.only_last_block = True
    adam_step([(options(lr=0.5), [entry])])
    assert entry.weight[-6:].tolist() == [0] + [-0.5] * 5

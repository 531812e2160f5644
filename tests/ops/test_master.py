import pytest
import torch
from ops.cases import BF16, F16, F32, adam_step, assert_same_bits, every_kind_of_float, make_entry, master_of, options

from speed_strategy.ops.optim.master_weights import REMAINDER_DTYPES, join_master, split_frozen, split_master

each_dtype = pytest.mark.parametrize("dtype", [BF16, F16], ids=["bf16", "fp16"])


@each_dtype
def test_every_kind_of_value_round_trips(dtype):
    master = every_kind_of_float(random_count=2_000_000)
    weight, remainder = split_master(master, dtype)
    assert (weight.dtype, remainder.dtype) == (dtype, REMAINDER_DTYPES[dtype])
    assert torch.equal(weight.isnan(), master.isnan())
    assert_same_bits(join_master(weight, remainder), master)


def test_bf16_weight_is_torchs_cast_except_that_ties_round_away_from_zero():
    master = every_kind_of_float()
    weight, _ = split_master(master, BF16)
    tie = (master.view(torch.int32) & 0xFFFF == 0x8000) & master.isfinite()
    assert_same_bits(weight[~tie], master[~tie].bfloat16())
    assert (weight[tie].float().abs() > master[tie].abs()).all()


@each_dtype
def test_weight_written_after_the_split_wins(dtype):
    _, old_extra = split_master(every_kind_of_float(), dtype)
    edges = torch.tensor([0.0, -0.0, float("inf"), -float("inf"), float("nan"), 1.0], dtype=dtype)
    for weight in (edges[torch.randint(6, old_extra.shape)], every_kind_of_float().flip(0).to(dtype)):
        assert_same_bits(split_master(join_master(weight, old_extra), dtype)[0], weight)


@each_dtype
@pytest.mark.parametrize("shape", [(), (0, 3), (3, 4, 5)])
def test_shapes_are_kept_and_memory_is_not_shared(dtype, shape):
    master = torch.randn(shape[::-1]).permute(*[list(reversed(range(len(shape))))]).requires_grad_()
    weight, remainder = split_master(master, dtype)
    joined = join_master(weight, remainder)
    assert torch.equal(joined, master)
    joined += 1
    assert torch.equal(join_master(weight, remainder), master)
    remainder += 1
    assert not master.numel() or not torch.equal(remainder.float(), master)


@pytest.mark.parametrize("dtype", [BF16, torch.float16])
def test_frozen_weights_round_as_autocast_does_and_come_back_exact(dtype):
    bits = torch.randint(-(2**31), 2**31, (2**16,)).int()
    exact = torch.cat([bits, bits & ~0x7FFF]).view(torch.float32)
    weight, remainder = split_frozen(exact, dtype)
    torch.testing.assert_close(weight, exact.to(dtype), rtol=0, atol=0, equal_nan=True)
    assert torch.equal(join_master(weight, remainder).view(torch.int32), exact.view(torch.int32))
    assert not split_frozen(weight.float().nan_to_num(0, 0, 0), dtype)[1].any()


def test_mismatched_arguments_are_refused():
    with pytest.raises(TypeError, match=r"Can't split a torch\.float64 master"):
        split_master(torch.zeros(3, dtype=torch.float64), BF16)
    with pytest.raises(TypeError, match="Pass the pair that split_master returned"):
        join_master(torch.zeros(3, dtype=BF16), torch.zeros(3))


@each_dtype
@pytest.mark.parametrize("stale", [False, True], ids=["own remainder", "stale remainder"])
def test_kernels_join_and_split_as_plain_torch_does(device, dtype, stale):
    master = every_kind_of_float()
    entry = make_entry((dtype, dtype, F32, REMAINDER_DTYPES[dtype]), len(master), device, master=master)
    entry.grad.zero_()
    if stale:
        entry.remainder.copy_(entry.remainder[torch.randperm(len(master))])
    weight, remainder = split_master(master_of(entry), dtype)
    adam_step([(options(weight_decay=0), [entry])])
    assert_same_bits(entry.weight, weight)
    assert_same_bits(entry.remainder, remainder)


@each_dtype
def test_kernels_round_plain_16_bit_values_as_torch_does(device, dtype):
    values = every_kind_of_float()
    entry = make_entry((dtype, F32, dtype), len(values), device)
    entry.grad.copy_(values)
    adam_step([(options(beta1=0), [entry])])
    assert_same_bits(entry.exp_avg, (values + 0.0).to(dtype))

import pytest
import torch
from ops.cases import BF16, F16, F32, assert_same_bits, margins, placed

from speed_strategy.ops.accumulate import sum_into


@pytest.mark.parametrize("dtype", [F32, BF16, F16])
def test_sources_are_summed_in_fp32_in_order(device, dtype):
    for numel, count, scale in ((0, 2, 1.0), (1, 1, 0.3), (257, 1, 1.0), (257, 2, 1.0), (70_001, 5, 0.3)):
        sources = [placed(torch.randn(numel).to(dtype), offset, device) for offset in range(count)]
        total = sum(source.float() for source in sources) * scale
        out = placed(torch.full((numel,), float("nan")), 3, device)
        sum_into(out, sources, scale=scale)
        assert_same_bits(out, total)
        start = out.normal_().clone()
        sum_into(out, sources, scale=scale, add=True)
        assert_same_bits(out, start + total)
        assert (margins(out) == 7).all()


def test_out_may_be_a_source(device):
    out, other = torch.randn(2, 1000, device=device)
    expected = (other + other + out) / 2
    sum_into(out, [other, other, out], scale=0.5)
    assert_same_bits(out, expected)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("dtype", [torch.float64, torch.complex64, BF16])
def test_other_dtypes_use_torch_quietly(use_library, dtype):
    use_library("there is no library")
    out, *sources = torch.randn(4, 100, dtype=dtype)
    wide = torch.promote_types(dtype, F32)
    expected = out.to(wide) + sum(source.to(wide) for source in sources) / 4
    sum_into(out, sources, scale=0.25, add=True)
    assert torch.equal(out, expected.to(dtype))


def test_sources_may_differ_in_dtype_and_shape():
    out = torch.empty(6)
    sum_into(out, [torch.full((2, 3), 256.0, dtype=BF16), torch.ones(6)])
    assert out.tolist() == [257] * 6


def test_version_counter_moves():
    out = torch.zeros(3)
    sum_into(out, [torch.ones(3)])
    assert out._version == 1


def test_bad_arguments_are_refused():
    with pytest.raises(ValueError, match="got no sources"):
        sum_into(torch.zeros(3), [])
    with pytest.raises(ValueError, match=r"Each source must .* have 3 elements"):
        sum_into(torch.zeros(3), [torch.zeros(2)])
    with pytest.raises(ValueError, match="out must be contiguous"):
        sum_into(torch.zeros(6)[::2], [torch.zeros(3)])

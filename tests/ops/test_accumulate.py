import pytest
import torch
from ops.cases import BF16, F16, F32, assert_same_bits, every_kind_of_float, margins, placed, untouched_zeros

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


@pytest.mark.parametrize("dtype", [F32, BF16, F16])
@pytest.mark.parametrize("numel", [4096, 4100, 4101], ids=["whole chunks", "aligned", "misaligned"])
def test_rows_of_one_buffer_are_summed_up_to_the_boundary(device, dtype, numel):
    rows = torch.randn(8, numel).to(device, dtype)
    before, out = rows.clone(), placed(torch.randn(numel), 4, device)
    expected = out + sum(row.float() for row in rows) / 8
    sum_into(out, rows.unbind(), scale=1 / 8, add=True)
    assert_same_bits(out, expected)
    assert_same_bits(rows, before)
    assert (margins(out) == 7).all()


@pytest.mark.parametrize("dtype", [F32, BF16, F16])
def test_a_lone_source_keeps_its_zeros_infinities_and_subnormals(device, dtype):
    source = every_kind_of_float(0)[::5].to(dtype).contiguous()
    source[:2] = torch.tensor([-0.0, 0.0])
    out = torch.empty(source.shape, device=device)
    sum_into(out, [source.to(device)])
    assert_same_bits(out, source.float())


@pytest.mark.parametrize("count", [256, 257, 600])
def test_more_sources_than_a_launch_carries(device, count):
    *others, out = torch.randn(count, 2052, device=device)
    expected = out + (sum(others) + out) * 0.3
    sum_into(out, [*others, out], scale=0.3, add=True)
    assert_same_bits(out, expected)


def test_a_gpu_takes_one_launch_and_no_temporary(emulated_gpu):
    out, rows = torch.zeros(5000), torch.ones(64, 5000, dtype=BF16).unbind()
    sum_into(out, rows)
    emulated_gpu.launches.clear()
    with torch.profiler.profile() as profiler:
        sum_into(out, rows, scale=0.5, add=True)
    assert emulated_gpu.launches == ["sum_into"]
    assert [event.name for event in profiler.events() if event.name.startswith("aten::")] == []
    assert (out == 96).all()


def test_elements_past_2_to_the_31_are_summed(emulated_gpu):
    sum_into(torch.zeros(1), [torch.zeros(1, dtype=BF16)])
    out, source = (untouched_zeros(2**31 + 4096 + 5, dtype) for dtype in (F32, BF16))
    source[-5:] = 3
    emulated_gpu.only_last_block = True
    sum_into(out, [source, source])
    assert out[-6:].tolist() == [0, 6, 6, 6, 6, 6]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_launch_does_not_wait_for_the_gpu():
    out, *rows = torch.ones(301, 5000, device="cuda")
    sum_into(out, rows)
    torch.cuda.set_sync_debug_mode("error")
    try:
        sum_into(out, rows, add=True)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert (out == 600).all()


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

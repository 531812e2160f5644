import pytest
import torch
from ops.cases import BF16, F16, F32, placed, untouched_zeros

from speed_strategy.ops import grad_norm
from speed_strategy.ops.optim.grad_norm import sum_of_squares


def test_mixed_tensors_sum_as_in_float64(device):
    tensors = [
        placed(torch.randn(numel).to(dtype), offset, device)
        for dtype in (F32, BF16, F16)
        for numel in (0, 1, 63, 16384, 40_003, 0)
        for offset in (0, 1)
    ]
    for chosen in [*([tensor] for tensor in tensors), tensors]:
        expected = sum(tensor.double().square().sum() for tensor in chosen)
        torch.testing.assert_close(sum_of_squares(chosen), expected, rtol=3e-7, atol=0)


def test_more_tensors_than_fit_one_launch(device):
    tensors = [torch.full((3,), float(index), device=device) for index in range(170)]
    assert sum_of_squares(tensors) == 3 * sum(index**2 for index in range(170))


def test_other_dtypes_and_layouts_are_counted(device):
    tensors = [
        torch.randn(5, dtype=torch.float64, device=device),
        torch.randn(5, dtype=torch.complex64, device=device).conj(),
        torch.randn(2, 3, 4, 5, device=device).to(memory_format=torch.channels_last),
        torch.randn(10, device=device)[::3],
        torch.randn(1, device=device).expand(7),
    ]
    expected = sum(tensor.abs().double().square().sum() for tensor in tensors)
    torch.testing.assert_close(sum_of_squares(tensors), expected, rtol=3e-7, atol=0)


@pytest.mark.parametrize("dtype", [F32, BF16, F16])
def test_one_non_finite_element_shows(device, dtype):
    for index, value in ((0, "nan"), (500, "inf"), (1002, "-inf")):
        tensor = torch.ones(1003, dtype=dtype, device=device)
        tensor[index] = float(value)
        assert not sum_of_squares([torch.ones(5, device=device), tensor]).isfinite()


def test_largest_fp16_values_do_not_overflow(device):
    assert sum_of_squares([torch.full((2,), 65504, dtype=F16, device=device)]) == 2 * 65504**2


def test_elements_past_2_to_the_31_are_counted():
    tensor = untouched_zeros(2**31 + 100, BF16)
    tensor[0], tensor[2**31], tensor[-1] = 1, 2, 3
    assert sum_of_squares([tensor]) == 14


def test_bad_lists_are_refused():
    with pytest.raises(ValueError, match="got no tensors"):
        sum_of_squares([])
    with pytest.raises(ValueError, match=r"on cpu .* but it is on meta"):
        sum_of_squares([torch.ones(3), torch.ones(3, device="meta")])


def test_grad_norm_is_what_clip_grad_norm_returns(device):
    model = torch.nn.Sequential(torch.nn.Linear(9, 7), torch.nn.Linear(7, 3)).to(device)
    model[0].bias.requires_grad_(False)
    model(torch.randn(4, 9, device=device)).sum().backward()
    torch.testing.assert_close(grad_norm(model[1].weight), model[1].weight.grad.norm())
    torch.testing.assert_close(grad_norm(model.parameters()), torch.nn.utils.clip_grad_norm_(model.parameters(), 1))


def test_grad_norm_adds_up_repeated_rows_of_a_sparse_gradient():
    embedding = torch.nn.Embedding(5, 4, sparse=True)
    embedding(torch.tensor([1, 1])).sum().backward()
    assert grad_norm(embedding.parameters()) == 4


def test_grad_norm_without_gradients_is_zero():
    assert grad_norm(torch.nn.Linear(2, 2).parameters()) == 0

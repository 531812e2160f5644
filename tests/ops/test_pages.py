"""Large CPU tensors on huge pages."""

from pathlib import Path

import pytest
import torch

from speed_strategy.ops.core import pages
from speed_strategy.ops.core.pages import LARGEST_BLOCK, cast_copy, on_huge_pages


def asks_for_huge_pages(tensor):
    middle, inside = tensor.data_ptr() + tensor.nbytes // 2, False
    for line in Path("/proc/self/smaps").read_text("utf-8", "replace").splitlines():
        first, *rest = line.split()
        if not first.endswith(":"):
            start, end = (int(each, 16) for each in first.split("-"))
            inside = start <= middle < end
        elif inside and first == "VmFlags:":
            return "hg" in rest


@pytest.mark.skipif(not Path("/sys/kernel/mm/transparent_hugepage").exists(), reason="needs Linux's huge pages")
def test_large_tensor_and_the_gradient_of_its_cast_ask_for_them():
    assert asks_for_huge_pages(on_huge_pages(torch.empty(LARGEST_BLOCK, dtype=torch.uint8)))
    weight = torch.ones(LARGEST_BLOCK // 2, requires_grad=True)
    half = cast_copy(weight, torch.bfloat16)
    assert asks_for_huge_pages(half) and asks_for_huge_pages(torch.autograd.grad(half, weight, half.detach())[0])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_cast_is_torchs_copy_to_the_second_derivative(monkeypatch, dtype):
    monkeypatch.setattr(pages, "LARGEST_BLOCK", 0)
    weight, found = torch.randn(50, 90).T.requires_grad_(), []
    for copy in (cast_copy(weight, dtype), weight.to(dtype, copy=True)):
        assert copy.data_ptr() != weight.data_ptr()
        (grad,) = torch.autograd.grad(copy.sin().sum(), weight, create_graph=True)
        found.append([copy, grad, torch.autograd.grad(grad.square().sum(), weight, retain_graph=True)[0]])
        found[-1] += torch.autograd.grad(copy.sum(), weight, torch.ones(2), is_grads_batched=True)
    torch.testing.assert_close(*found, rtol=0, atol=0, check_stride=True)

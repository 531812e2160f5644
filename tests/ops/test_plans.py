import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from ops.accuracy import outputs_and_gradients
from ops.test_composition import each_function, listed, make
from torch.nn import functional

from speed_strategy.ops import rms_norm
from speed_strategy.ops.backend import Op
from speed_strategy.ops.core import plans

each_kernel = pytest.mark.parametrize("device", ["cpu", "emulated", "cuda"], indirect=True)

LAYOUTS = [
    lambda x: x,
    lambda x: functional.pad(x.flatten(), (1, 0))[1:].view_as(x),
    lambda x: functional.pad(x, (0, 4))[..., :-4],
    lambda x: x.repeat_interleave(2, -1)[..., ::2],
]


@each_kernel
@each_function
def test_kept_plans_give_the_same_bits_as_new_ones(device, name, monkeypatch):
    """All the layouts have one shape and dtype. The first pass leaves plans for other tensors, which stay alive."""

    def calls():
        for layout in LAYOUTS:
            function, inputs = make(name)
            inputs = [layout(x.detach().to(device)).requires_grad_(x.requires_grad) for x in inputs]
            yield function, inputs, [torch.randn_like(output) for output in listed(function(*inputs))]

    earlier, later, expected = list(calls()), list(calls()), []
    for call in later:
        plans._plans.clear()
        expected.append(outputs_and_gradients(*call)[:2])
    plans._plans.clear()
    for call in earlier:
        outputs_and_gradients(*call)
    monkeypatch.setattr(Op, "run", None)
    torch.testing.assert_close([outputs_and_gradients(*call)[:2] for call in later], expected, rtol=0, atol=0)


def test_threads_do_not_write_into_each_others_plans():
    inputs = torch.randn(4, 64, 512)
    expected = [rms_norm(input) for input in inputs]

    def repeat(input, result):
        return all(torch.equal(rms_norm(input), result) for _ in range(200))

    with ThreadPoolExecutor(len(inputs)) as pool:
        assert all(pool.map(repeat, inputs, expected))


def test_plans_are_few_and_keep_no_tensor_alive(monkeypatch):
    monkeypatch.setattr(plans, "_MOST_PLANS", 4)
    for rows in range(1, 8):
        input, weight = torch.randn(rows, 8), torch.ones(8, requires_grad=True)
        rms_norm(input, weight).sum().backward()
        assert 0 < len(plans._plans) <= 4
    references = [weakref.ref(tensor) for tensor in (input, weight, weight.grad)]
    del input, weight
    assert [reference() for reference in references] == [None] * 3


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad])
def test_tensor_that_has_outlived_a_transform_is_read(mode):
    input, weight, leaked = torch.randn(3, 8), torch.ones(8, requires_grad=True), []
    torch.func.grad(lambda x: leaked.append(x * 1) or x.sum())(input)
    with mode():
        torch.testing.assert_close(rms_norm(leaked[0], weight), rms_norm(input, weight))

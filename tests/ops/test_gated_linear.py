import pytest
import torch
import torch.nn.functional as F

from speed_strategy import ops
from speed_strategy.ops.activation import gated_linear
from speed_strategy.ops.activation_kernel import GELU_TANH, SILU

APART = {SILU: ops.swiglu, GELU_TANH: lambda gate, up: ops.geglu(gate, up, "tanh")}


@pytest.mark.parametrize(
    ("kind", "dtype", "trained"),
    [(SILU, torch.bfloat16, (0, 1, 2)), (SILU, torch.bfloat16, (2,)), (GELU_TANH, torch.float32, (0, 1, 2))],
)
@pytest.mark.parametrize("create_graph", [False, True])
def test_gives_what_the_two_ops_give(device, kind, dtype, trained, create_graph):
    torch.manual_seed(0)
    tensors = [torch.randn(shape).to(device, dtype) for shape in ((3, 5, 24), (3, 5, 24), (7, 24))]
    leaves = [tensors[index].requires_grad_() for index in trained]
    upstream = torch.randn(3, 5, 7).to(device, dtype)
    together, apart = gated_linear(*tensors, kind), F.linear(APART[kind](*tensors[:2]), tensors[2])
    results = [(y, torch.autograd.grad(y, leaves, upstream, create_graph=create_graph)) for y in (together, apart)]
    torch.testing.assert_close(*results)


def test_backward_may_run_under_an_autocast_that_forward_did_not(device):
    torch.manual_seed(0)
    tensors = [torch.randn(shape).to(device).requires_grad_() for shape in ((5, 24), (5, 24), (7, 24))]
    together, apart = gated_linear(*tensors, SILU), F.linear(ops.swiglu(*tensors[:2]), tensors[2])
    with torch.autocast(tensors[0].device.type, torch.bfloat16):
        torch.testing.assert_close(*[torch.autograd.grad(y.sum(), tensors) for y in (together, apart)])


def test_saves_only_its_arguments_and_may_be_changed_in_place(device):
    tensors = [torch.ones(shape, device=device, requires_grad=True) for shape in ((2, 3, 8), (2, 3, 8), (4, 8))]
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.data_ptr()) or t, lambda t: t):
        output = gated_linear(*tensors, SILU)
    output.relu_().sum().backward()
    assert saved == [tensor.data_ptr() for tensor in tensors]

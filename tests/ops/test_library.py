import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode

from speed_strategy.ops.core.library import define, needs_reference, reference_gradients


def _backward(ctx, grad):
    if torch.is_grad_enabled():
        return reference_gradients(torch.mul, ctx.saved_tensors, [grad], ctx.needs_input_grad)
    left, right = ctx.saved_tensors
    return grad * right, grad * left


_product = define(
    "test_product(Tensor left, Tensor right) -> Tensor",
    kernel=lambda left, right: torch.from_numpy(left.numpy(force=True) * right.numpy(force=True)),
    fake=lambda left, right: torch.empty_like(left),
    setup_context=lambda ctx, arguments, output: ctx.save_for_backward(*arguments),
    backward=_backward,
)


def product(left, right):
    return left * right if needs_reference(left, right) else _product(left, right)


@pytest.fixture
def x():
    return torch.randn(5, requires_grad=True)


def test_defined_op_passes_opcheck(x):
    results = torch.library.opcheck(torch.ops.speed_strategy.test_product.default, (x, torch.randn(5)))
    assert set(results.values()) == {"SUCCESS"}


def test_double_backward_is_right_when_one_argument_depends_on_another(x):
    (first,) = torch.autograd.grad(product(x, product(x, x)).sum(), x, create_graph=True)
    (second,) = torch.autograd.grad(first.sum(), x)
    torch.testing.assert_close([first, second], [3 * x**2, 6 * x])


def test_op_compiles_into_one_graph(x):
    graphs = []
    compiled = torch.compile(product, fullgraph=True, backend=lambda graph, inputs: graphs.append(graph) or graph)
    compiled(x, torch.nn.Parameter(torch.full((5,), 2.0))).sum().backward()
    assert "speed_strategy.test_product" in graphs[0].code
    assert x.grad.tolist() == [2] * 5


def test_modes_tracers_and_the_profiler_see_the_op(x):
    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            seen.append(function)
            return function(*args, **kwargs)

    seen, x = [], x.detach()
    with Recorder():
        product(x, x)
    assert seen == [torch.ops.speed_strategy.test_product.default]
    assert "speed_strategy.test_product" in make_fx(product)(x, x).code
    with torch.profiler.profile() as profiler:
        product(x, x)
    assert "speed_strategy::test_product" in [event.name for event in profiler.events()]


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_ordinary_call_skips_the_dispatcher(monkeypatch, x, mode):
    monkeypatch.setattr(torch.ops.speed_strategy.test_product.default, "_op", None)
    with mode():
        torch.testing.assert_close(product(x, x), x * x)


def test_zero_tensor_without_memory_is_read_as_zeros(x):
    assert product(x.detach(), torch._efficientzerotensor(5)).tolist() == [0] * 5


def test_transforms_and_forward_mode_get_the_reference(x):
    torch.testing.assert_close(torch.func.vmap(torch.func.grad(lambda x: product(x, x)))(x), 2 * x)
    with torch.autograd.forward_ad.dual_level():
        dual = torch.autograd.forward_ad.make_dual(x, torch.ones(5))
        torch.testing.assert_close(torch.autograd.forward_ad.unpack_dual(product(dual, dual)).tangent, 2 * x)


def test_only_tensors_that_kernels_can_read_are_given_to_them(x):
    class Watched(torch.nn.Parameter):
        pass

    class Wrapper(torch.Tensor):
        @classmethod
        def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
            raise NotImplementedError

    assert not needs_reference(x, None, x.half(), Watched(x))
    for other in (x.double(), x.to("meta"), torch.Tensor._make_wrapper_subclass(Wrapper, (5,))):
        assert needs_reference(x, other)

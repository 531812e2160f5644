"""The norms, activations and rotary together with the rest of torch."""

import functools

import pytest
import torch
from ops.accuracy import outputs_and_gradients
from ops.cases import BF16, F16, F32, assert_same_bits
from torch.utils import checkpoint

from speed_strategy.ops import bias_gelu, geglu, layer_norm, rms_norm, rotary, swiglu
from speed_strategy.ops.native.cpu import CpuLibrary

ROWS, VECTOR = "rows", "vector"


def rotate_heads(query, key, cos, sin):
    query, key = (x.unflatten(-1, (-1, 10)).transpose(1, 2) for x in (query, key[..., :10]))
    return rotary(query, key, *(x[:10].detach().expand(query.shape[2], 10) for x in (cos, sin)))


FUNCTIONS = {
    "rms_norm": (rms_norm, [ROWS, VECTOR]),
    "layer_norm": (lambda x, r, w, b: layer_norm(x, w, b, residual=r), [ROWS, ROWS, VECTOR, VECTOR]),
    "swiglu": (swiglu, [ROWS, ROWS]),
    "geglu": (functools.partial(geglu, approximate="tanh"), [ROWS, ROWS]),
    "bias_gelu": (bias_gelu, [ROWS, VECTOR]),
    "rotary": (rotate_heads, [ROWS, ROWS, VECTOR, VECTOR]),
}

each_function = pytest.mark.parametrize("name", FUNCTIONS)


def make(name, dtype=F32, shape=(2, 3, 20), vector_dtype=F32):
    function, kinds = FUNCTIONS[name]
    inputs = [
        torch.randn(shape).to(dtype) if kind == ROWS else torch.randn(shape[-1]).to(vector_dtype) for kind in kinds
    ]
    learned = 2 if name == "rotary" else len(inputs)
    return function, [tensor.requires_grad_(index < learned) for index, tensor in enumerate(inputs)]


def listed(outputs):
    return [outputs] if isinstance(outputs, torch.Tensor) else list(outputs)


def loss_of(function):
    return lambda *inputs: sum(output.sin().sum() for output in listed(function(*inputs)))


def doubled(inputs):
    return [tensor.detach().double().requires_grad_(tensor.requires_grad) for tensor in inputs]


def assert_same_run(function, other, inputs):
    outputs, gradients, upstream = outputs_and_gradients(function, inputs)
    torch.testing.assert_close(outputs_and_gradients(other, inputs, upstream)[:2], (outputs, gradients), rtol=0, atol=0)


def block(x, weight, bias, cos):
    """All the ops in a row, with the dtypes that they have under autocast."""
    hidden = rms_norm(x, weight, out_dtype=BF16)
    query, key = rotate_heads(hidden, hidden, cos, cos)
    hidden, x = layer_norm(query.transpose(1, 2).flatten(2), weight, bias, residual=x, out_dtype=BF16)
    return swiglu(*bias_gelu(hidden, bias).chunk(2, dim=-1)), key, x


def block_inputs(shape=(2, 3, 20)):
    return [torch.randn(size, requires_grad=True) for size in (shape, 20, 20)] + [torch.randn(20)]


def test_registered_ops_pass_opcheck():
    x, other = (torch.randn(2, 3, 8, requires_grad=True) for _ in range(2))
    narrow, weight = x.detach().bfloat16().requires_grad_(), torch.randn(8, requires_grad=True)
    heads, angles = torch.randn(2, 3, 4, 8).transpose(1, 2).requires_grad_(), torch.randn(1, 3, 8)
    plain, vector = x.detach(), weight.detach()
    calls = [
        ("norm", (x, None, None, None, 1e-5, False, F32)),
        ("norm", (narrow, other, weight, weight, 1e-5, True, BF16)),
        ("norm_backward", (plain, None, plain, vector, torch.rand(2, 3, 2), True, True, BF16, True, None)),
        ("activation", (x, other, None, 0)),
        ("activation", (narrow, None, weight, 1)),
        ("activation_backward", (plain, plain, None, vector, 2, True, False, True, False)),
        ("rotary", (heads, heads.detach()[:, :2].requires_grad_(), angles, angles, False, None)),
    ]
    for name, arguments in calls:
        results = torch.library.opcheck(getattr(torch.ops.speed_strategy, name).default, arguments)
        assert set(results.values()) == {"SUCCESS"}, name


def test_ops_compile_into_one_graph_for_any_shape():
    compiled = torch.compile(block, fullgraph=True, dynamic=True, backend="aot_eager")
    assert_same_run(block, compiled, block_inputs())
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_same_run(block, compiled, block_inputs((5, 7, 20)))


@pytest.mark.parametrize("dtype", [BF16, F16], ids=str)
def test_autocast_changes_nothing(device, dtype):
    assert_same_run(block, torch.autocast(device.type, dtype)(block), [x.to(device) for x in block_inputs()])


@pytest.mark.parametrize("kind", ["reentrant", "non-reentrant", "selective"])
def test_checkpointing_changes_nothing(kind):
    saved = [torch.ops.speed_strategy.norm.default]
    contexts = functools.partial(checkpoint.create_selective_checkpoint_contexts, saved)
    keywords = {"use_reentrant": kind == "reentrant", **({"context_fn": contexts} if kind == "selective" else {})}
    inputs = block_inputs()
    expected = torch.autograd.grad(loss_of(block)(*inputs), inputs[:3])
    checkpoint.checkpoint(loss_of(block), *inputs, **keywords).backward()
    torch.testing.assert_close([tensor.grad for tensor in inputs[:3]], list(expected), rtol=0, atol=0)


@each_function
def test_double_backward_matches_float64(name):
    def second_derivatives(inputs):
        learned = [tensor for tensor in inputs if tensor.requires_grad]
        first = torch.autograd.grad(loss_of(function)(*inputs), learned, create_graph=True)
        return torch.autograd.grad(sum(gradient.square().sum() for gradient in first), learned)

    function, inputs = make(name)
    actual, expected = second_derivatives(inputs), second_derivatives(doubled(inputs))
    for ours, exact in zip(actual, expected, strict=True):
        assert (ours - exact).norm() <= 1e-5 * exact.norm()


@each_function
def test_transforms_agree_with_autograd(name):
    function, inputs = make(name)
    loss = loss_of(function)
    (expected,) = torch.autograd.grad(loss(*inputs), inputs[0])
    of_first = functools.partial(lambda rest, first: loss(first, *rest), inputs[1:])
    torch.testing.assert_close(torch.func.vmap(torch.func.grad(of_first))(inputs[0][None])[0], expected)
    torch.testing.assert_close(torch.func.jacfwd(of_first)(inputs[0]), expected)


@each_function
def test_vectorized_jacobian_can_be_differentiated(name):
    function, inputs = make(name, shape=(1, 2, 20))

    def penalty_gradient(first, *others):
        def outputs(x):
            return listed(function(x, *others))[0].sin()

        jacobian = torch.autograd.functional.jacobian(outputs, first, create_graph=True, vectorize=True)
        return torch.autograd.grad(jacobian.square().sum(), first)[0]

    expected = penalty_gradient(*doubled(inputs)).float()
    torch.testing.assert_close(penalty_gradient(*inputs), expected, rtol=1e-4, atol=1e-4)


@each_function
def test_batched_gradients_agree_with_single_ones(name):
    function, inputs = make(name)
    output = listed(function(*inputs))[0]
    upstream = torch.randn(3, *output.shape)
    gradient = functools.partial(torch.autograd.grad, output, inputs[0], retain_graph=True)
    expected = torch.stack([gradient(one)[0] for one in upstream])
    torch.testing.assert_close(gradient(upstream, is_grads_batched=True)[0], expected)
    torch.testing.assert_close(torch.func.vmap(gradient)(upstream)[0], expected)


@each_function
def test_backward_saves_no_more_than_the_inputs_and_inference_nothing(name):
    function, inputs = make(name, BF16)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda x: x):
        for mode in (torch.no_grad, torch.inference_mode):
            with mode():
                assert not any(output.requires_grad for output in listed(function(*inputs)))
        assert not saved
        outputs = listed(function(*inputs))
    known = {tensor.untyped_storage().data_ptr() for tensor in [*inputs, *outputs[1:]]}
    others = [tensor.shape for tensor in saved if tensor.untyped_storage().data_ptr() not in known]
    assert others == ([(2, 3, 2)] if name.endswith("norm") else [])


@each_function
def test_inputs_and_gradients_are_left_alone(name):
    function, inputs = make(name)
    upstream = [torch.randn_like(output) for output in listed(function(*inputs))]
    before = [tensor.clone() for tensor in inputs + upstream]
    outputs_and_gradients(function, inputs, upstream)
    torch.testing.assert_close(inputs + upstream, before, rtol=0, atol=0)


@each_function
def test_first_output_may_be_changed_in_place(name):
    function, inputs = make(name)
    assert_same_run(lambda *x: listed(function(*x))[0] * 2, lambda *x: listed(function(*x))[0].mul_(2), inputs)


@each_function
def test_negated_view_is_read_with_its_sign(name):
    function, (first, *rest) = make(name)
    negated = torch._neg_view(-first.detach())
    torch.testing.assert_close(function(negated, *rest), function(first, *rest))


@each_function
def test_meta_tensors_give_the_shapes_and_dtypes(name):
    function, inputs = make(name, BF16)
    real, meta = (outputs_and_gradients(function, x)[:2] for x in (inputs, [tensor.to("meta") for tensor in inputs]))
    assert [(x.shape, x.dtype) for x in meta[0] + meta[1]] == [(x.shape, x.dtype) for x in real[0] + real[1]]


@each_function
@pytest.mark.parametrize("dtype", [F32, BF16, F16], ids=str)
def test_threads_and_instruction_sets_give_the_same_bits(use_library, name, dtype):
    function, inputs = make(name, dtype, (3, 101, 530), vector_dtype=dtype)
    outputs, gradients, upstream = outputs_and_gradients(function, inputs)
    torch.set_num_threads(3)
    for instruction_set in CpuLibrary().instruction_sets:
        use_library(CpuLibrary(instruction_set))
        other_outputs, other_gradients, _ = outputs_and_gradients(function, inputs, upstream)
        for actual, expected in zip(other_outputs + other_gradients, outputs + gradients, strict=True):
            assert_same_bits(actual.detach().contiguous(), expected.detach().contiguous())

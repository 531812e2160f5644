"""The experts' op, beside a loop over the experts in plain torch."""

import pytest
import torch
import torch.nn.functional as F
from ops.accuracy import assert_as_accurate_as_torch, outputs_and_gradients
from torch._subclasses import FakeTensorMode

from speed_strategy.ops.activation_kernel import GELU, GELU_TANH, SILU
from speed_strategy.ops.experts import grouped
from speed_strategy.ops.experts.block import Form, run_experts
from speed_strategy.ops.experts.gate import Gate, expert_gate, expert_gate_backward

EXPERTS, TOKENS = 5, 23
# Each form, with its gate as a model would write it.
FORMS = {
    "swiglu": (Form(Gate(), False), lambda both: F.silu(both.chunk(2, -1)[0]) * both.chunk(2, -1)[1]),
    "geglu": (
        Form(Gate(GELU_TANH), True),
        lambda both: F.gelu(both.chunk(2, -1)[0], approximate="tanh") * both.chunk(2, -1)[1],
    ),
    "interleaved": (Form(Gate(GELU, True), False), lambda both: F.gelu(both[:, ::2]) * both[:, 1::2]),
    "clamped": (
        Form(Gate(SILU, True, 1.5, 1.702, 1.0), True),
        lambda both: (g := both[:, ::2].clamp(max=1.5)) * (1.702 * g).sigmoid() * (both[:, 1::2].clamp(-1.5, 1.5) + 1),
    ),
}
needs_grouped_mm = pytest.mark.skipif(torch.__version__ < "2.11", reason="needs torch's grouped product on the CPU")


def draw(name, dtype, width=24, inner=40, biased=False, device="cpu"):
    """The second expert is never chosen, and one choice is of no expert."""
    chosen = torch.stack([torch.tensor([0, 2, 3, 4])[torch.randperm(4)[:2]] for _ in range(TOKENS)])
    chosen[3, 1] = EXPERTS
    shapes = [(2 * inner, width), (width, inner)]
    shapes = [shape[::-1] for shape in shapes] if FORMS[name][0].transposed else shapes
    parameters = [torch.randn(EXPERTS, *shape) / 5 for shape in [*shapes, *[(2 * inner,), (width,)] * biased]]
    tensors = [torch.randn(TOKENS, width), torch.rand(TOKENS, 2), *parameters]
    return [chosen.to(device), *(each.to(device, dtype).requires_grad_() for each in tensors)]


def ours(name):
    return lambda chosen, input, scales, *parameters: run_experts(input, chosen, scales, parameters, FORMS[name][0])


def torchs(name):
    form, gate = FORMS[name]

    def run(chosen, input, scales, first, second, *biases):
        output = torch.zeros_like(input)
        for expert in range(EXPERTS):
            tokens, choices = torch.where(chosen == expert)
            up, down = (stack[expert].T if form.transposed else stack[expert] for stack in (first, second))
            before, after = [bias[expert] for bias in biases] or (None, None)
            result = F.linear(gate(F.linear(input[tokens], up, before)), down, after)
            output = output.index_add(0, tokens, result * scales[tokens, choices, None])
        return output

    return run


@pytest.mark.parametrize(
    ("name", "dtype", "sizes"),
    [
        ("swiglu", torch.float32, (19, 301, False)),
        ("swiglu", torch.bfloat16, (24, 264, False)),
        ("geglu", torch.float16, (24, 40, True)),
        ("interleaved", torch.bfloat16, (7, 33, True)),
        ("clamped", torch.float32, (24, 40, False)),
        ("clamped", torch.bfloat16, (24, 40, True)),
    ],
)
def test_results_and_gradients_are_as_accurate_as_torchs(device, name, dtype, sizes):
    assert_as_accurate_as_torch(ours(name), torchs(name), draw(name, dtype, *sizes, device=device))


def test_gate_has_torchs_gradients_at_its_limit_and_keeps_nan(device):
    both = torch.tensor([[1.5, 1.5, 2.0, -1.5, 0.0, -2.0, torch.nan, 1.0, 1.0, torch.nan]], device=device)
    (form, gate), scales = FORMS["clamped"], torch.ones(1, device=device)
    (expected,), (expected_grad,), (grad,) = outputs_and_gradients(gate, [both.requires_grad_()])
    torch.testing.assert_close(expert_gate(both.detach(), scales, *form.gate), expected, equal_nan=True)
    grad_both, _, _ = expert_gate_backward(grad, both.detach(), scales, False, *form.gate)
    torch.testing.assert_close(grad_both[:, :6], expected_grad[:, :6])


@pytest.mark.parametrize("trained", range(6))
def test_each_gradient_is_right_when_it_is_the_only_one(trained):
    chosen, *tensors = draw("clamped", torch.float32, biased=True)
    tensors = [each.requires_grad_(index == trained) for index, each in enumerate(tensors)]
    *expected, upstream = outputs_and_gradients(torchs("clamped"), [chosen, *tensors])
    *actual, _ = outputs_and_gradients(ours("clamped"), [chosen, *tensors], upstream)
    torch.testing.assert_close(actual, expected, rtol=1e-5, atol=1e-5)


def test_gradients_can_be_differentiated_again():
    chosen, *tensors = draw("swiglu", torch.float32, biased=True)

    def penalty(function):
        (grad,) = torch.autograd.grad(function(chosen, *tensors).square().sum(), tensors[0], create_graph=True)
        return torch.autograd.grad(grad.square().mean(), tensors)

    torch.testing.assert_close(penalty(ours("swiglu")), penalty(torchs("swiglu")), rtol=1e-5, atol=1e-5)


def test_only_the_first_products_result_is_saved_for_each_choice():
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda each: saved.append(each) or each, lambda each: each):
        ours("swiglu")(*draw("swiglu", torch.float32))
    assert [each.shape for each in saved if each.ndim == 2 and len(each) == 2 * TOKENS] == [(2 * TOKENS, 80)]


@needs_grouped_mm
@pytest.mark.parametrize("name", ["swiglu", "clamped"])
def test_padded_runs_for_the_grouped_kernel_give_the_same_result(name, monkeypatch):
    inputs, runs, product = draw(name, torch.bfloat16, biased=True), [], F.grouped_mm
    *expected, upstream = outputs_and_gradients(ours(name), inputs)
    monkeypatch.setattr(grouped, "_has_grouped_kernel", lambda device: True)
    monkeypatch.setattr(
        F, "grouped_mm", lambda *both, offs: runs.append(grouped._runs(offs)) or product(*both, offs=offs)
    )
    torch.testing.assert_close([*outputs_and_gradients(ours(name), inputs, upstream)[:2]], expected)
    assert len(runs) == 6 and all(size > 0 and size % 8 == 0 for sizes in runs for size in sizes)


@needs_grouped_mm
def test_with_the_grouped_kernel_the_host_reads_no_value(monkeypatch):
    """Fake tensors have no values, and the op's rules for them are those of its CUDA kernel."""
    monkeypatch.setattr(grouped, "_has_grouped_kernel", lambda device: True)
    monkeypatch.setattr(grouped, "_by_expert", None)
    monkeypatch.setattr(torch.Tensor, "cpu", None)
    inputs = draw("clamped", torch.bfloat16, biased=True)
    with FakeTensorMode() as mode:
        _, gradients, _ = outputs_and_gradients(ours("clamped"), [*map(mode.from_tensor, inputs)])
    assert [each.shape for each in gradients] == [each.shape for each in inputs[1:]]

"""Attention within documents on torch's variable-length kernels, alone and in a fit with `Packing`."""

import pytest
import torch
from support.cases import slow
from support.fitting import speed, stage_3
from support.gpus import accelerator, needs_gpu, on_gpus
from support.packing import OwnModel, assert_matches_padded, bare, llama, own_loss, shifts_inputs, with_labels

from speed_strategy import ops
from speed_strategy.ops.products import attention

pytestmark = [pytest.mark.gpu, needs_gpu]
NUMBERS = torch.tensor([[0] * 9 + [1] + [2] * 30, [2] * 25 + [3] * 15])


def with_gradients(function, inputs, **options):
    inputs = [each.clone().requires_grad_() for each in inputs]
    out = function(*inputs, **options)
    return [each.double().cpu() for each in (out, *torch.autograd.grad(out.square().sum(), inputs))]


@pytest.mark.parametrize(
    ("dtype", "widths", "options", "needs_no_mask"),
    [
        (torch.bfloat16, (16, 16), {"causal": True}, True),
        (torch.float16, (16, 16), {"causal": True, "window": 4}, True),
        (torch.float16, (16, 16), {"window": 4}, True),
        (torch.float16, (24, 16), {"causal": True}, True),
        (torch.float32, (16, 16), {"window": 30, "scale": 0.5}, True),
        (torch.float32, (16, 16), {"window": 4}, False),
        (torch.float16, (12, 12), {"causal": True}, False),
    ],
)
def test_attention_within_documents_matches_the_cpu(dtype, widths, options, needs_no_mask, monkeypatch):
    shapes = (2, 4, 40, widths[0]), (2, 2, 40, widths[0]), (2, 2, 40, widths[1])
    inputs = [torch.randn(shape).to(dtype) for shape in shapes]
    expected = with_gradients(ops.attention, [each.double() for each in inputs], documents=NUMBERS, **options)
    if needs_no_mask:
        monkeypatch.setattr(attention, "_joined_mask", None)
    actual = with_gradients(ops.attention, [each.cuda() for each in inputs], documents=NUMBERS, **options)
    for ours, theirs in zip(actual, expected, strict=True):
        assert (ours - theirs).norm() / theirs.norm() < max(2 * torch.finfo(dtype).eps, 1e-5)


def test_compiled_attention_takes_any_documents_with_two_graphs():
    compiled, inputs = torch.compile(ops.attention, backend="aot_eager", fullgraph=True), torch.randn(3, 1, 2, 40, 16)
    for size in (20, 10, 7, 3):
        options = {"documents": ops.Documents(torch.arange(40)[None] // size, "cuda"), "causal": True}
        with torch.compiler.set_stance("fail_on_recompile" if size < 10 else "default"):
            actual = with_gradients(compiled, inputs.cuda().half(), **options)
        torch.testing.assert_close(actual, with_gradients(ops.attention, inputs.cuda().half(), **options))


@pytest.mark.parametrize(("layout", "strategy"), [("one", speed), slow("nccl", stage_3), slow("nccl", lambda: "ddp")])
def test_a_fit_matches_padded_batches_with_no_mask_and_no_wait(layout, strategy):
    def loss(model, batch):
        is_watched = batch["input_ids"].is_cuda and torch.is_grad_enabled() and layout == "one"
        torch.cuda.set_sync_debug_mode("error" if is_watched else "default")
        result = own_loss(model, batch)
        torch.cuda.set_sync_debug_mode("default")
        return result

    def train():
        attention._joined_mask = None
        assert_matches_padded(llama(), loss, with_labels, strategy(), accelerator=accelerator())

    on_gpus(layout, train)


@pytest.mark.slow
def test_cuda_graphs_replay_no_earlier_boundaries():
    def train():
        strategy = speed(cuda_graphs=True)
        assert_matches_padded(OwnModel(), shifts_inputs, bare, strategy, accelerator=accelerator(), max_steps=6)

    on_gpus("one", train)

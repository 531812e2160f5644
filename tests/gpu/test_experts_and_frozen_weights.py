import warnings
from contextlib import ExitStack
from functools import partial
from unittest.mock import patch

import pytest
import torch
from support.experts import Mixture
from support.fitting import Task, assert_close, assert_matches_ddp, fit, oracle, outcome, speed
from support.frozen import MIXED, Adapted, Frozen
from support.gpus import MODES, accelerator, needs_gpu, on_live_gpus
from torch import nn

from speed_strategy.ops.experts import grouped
from speed_strategy.ops.experts.block import Form, run_experts
from speed_strategy.ops.experts.gate import Gate

pytestmark = [pytest.mark.gpu, needs_gpu]


def mixture(family, apart=False):
    model = Mixture(family, apart)
    # On an older torch, the default version asks for a property that the GPU lacks.
    model.model.set_experts_implementation("eager")
    return model


def test_ranks_that_use_different_experts_match_ddp_at_stage_3():
    make_task = partial(Task, partial(mixture, "gpt_oss", apart=True))
    on_live_gpus(
        "nccl", lambda: assert_matches_ddp(make_task, speed(**MODES["stage 3"]), accelerator=accelerator(), max_steps=2)
    )


def test_experts_in_16_bits_follow_ddp():
    def run():
        options = {"accelerator": accelerator(), "max_steps": 3, **MIXED}
        ours, ddps = (fit(Adapted(partial(mixture, "qwen3_moe")), each, **options) for each in (speed(), oracle()))
        assert sum("experts" in name for name in ours.held[-1]) == 4
        assert_close(ours.losses, ddps.losses, 1e-3)

    on_live_gpus("one", run)


def grouped_mm_by_masks(left, right, offs):
    """For a GPU that lacks the grouped kernel: its results, with the offsets read on the device."""
    places = torch.arange(len(left) if right.ndim == 3 else len(right), device=offs.device)
    own = torch.searchsorted(offs, places.int(), right=True) == torch.arange(len(offs), device=offs.device)[:, None]
    return ((left @ right) * own[..., None]).sum(0) if right.ndim == 3 else (left * own[:, None]) @ right


def test_the_host_waits_once_without_the_grouped_kernel_and_never_with_it():
    def run():
        shapes = (40, 16), (40, 2), (4, 48, 16), (4, 16, 24), (4, 48), (4, 16)
        input, scales, *weights = tensors = [
            (torch.randn(shape) / 4).cuda().bfloat16().requires_grad_() for shape in shapes
        ]
        chosen = torch.rand(40, 3).topk(2).indices.cuda()

        def step(on_kernel):
            with ExitStack() as stack:
                if on_kernel and not grouped.suits_grouped_kernel(*weights[:2]):
                    stack.enter_context(
                        patch.object(torch.nn.functional, "grouped_mm", grouped_mm_by_masks, create=True)
                    )
                stack.enter_context(patch.object(grouped, "_has_grouped_kernel", lambda device: on_kernel))
                waits = stack.enter_context(warnings.catch_warnings(record=True))
                warnings.simplefilter("always")
                torch.cuda.set_sync_debug_mode("warn")
                stack.callback(torch.cuda.set_sync_debug_mode, "default")
                output = run_experts(input, chosen, scales, weights, Form(Gate(), False))
                results = output, torch.autograd.grad(output.sum(), tensors)
            return sum("called a synchronizing" in str(each.message) for each in waits), results

        step(False)  # A new kernel is checked against its reference.
        (some, expected), (none, actual) = step(False), step(True)
        assert (some, none) == (1, 0)
        torch.testing.assert_close(actual, expected, rtol=0.02, atol=0.02)

    on_live_gpus("one", run)


@pytest.mark.parametrize("mode", ["speed", "stage 3"])
def test_frozen_weights_match_ddp_and_come_back_exact(mode):
    def run():
        options = {"accelerator": accelerator(), "max_steps": 3, **MIXED}
        make_task = partial(Frozen, torch.float16)
        ours, ddps = (fit(make_task(), each, **options) for each in (speed(**MODES[mode]), oracle()))
        assert ours.held[-1] == ["blocks.0.weight", "blocks.1.weight"]
        assert_close(outcome(ours), outcome(ddps))

    on_live_gpus("nccl", run)


def test_a_frozen_weight_never_takes_more_than_two_bytes_on_the_device():
    class Wide(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.Sequential(*(nn.Linear(512, 512, bias=False) for _ in range(64))).requires_grad_(False)
            self.gain = nn.Parameter(torch.ones(512))

        def batch(self, generator):
            return (torch.randn(2, 512, generator=generator),)

        def forward(self, inputs):
            return self.layers(inputs * self.gain).sum()

    def run():
        # The first product allocates cuBLAS's workspace.
        fit(Frozen(), speed(), accelerator=accelerator(), max_steps=1, **MIXED)
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        fit(Task(Wide), speed(), accelerator=accelerator(), max_steps=2, **MIXED)
        # Each weight passes through in fp32, beside a few temporaries.
        assert torch.cuda.max_memory_allocated() - before < (2 * 64 + 4 * 4) * 512**2

    on_live_gpus("one", run)

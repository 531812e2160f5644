from functools import partial

import pytest
import torch
from gpu.simulator import probes
from support.cases import each_once
from support.fitting import BEYOND_STAGE_2, assert_close, fit, oracle, outcome, speed
from support.gpus import accelerator, needs_simulator, on_live_gpus
from support.live_ranks import once
from support.long_sequences import long_task, offloading_small_tensors
from torch.utils.checkpoint import checkpoint

from speed_strategy.config import SpeedConfig
from speed_strategy.zero import recompute
from speed_strategy.zero.comm.streams import side_stream
from speed_strategy.zero.offload.activations import ActivationOffload, ActivationStore
from speed_strategy.zero.params.handle import saving_references

pytestmark = pytest.mark.gpu
MODES = {"stage 2, on the host": {}, "stage 3, in a file": BEYOND_STAGE_2["stage 3"] | {"nvme_path": "."}}


@each_once(mode=MODES, layout=["one", "nccl"])
def test_tiles_and_offload_match(mode, layout):
    def run():
        train = partial(fit, accelerator=accelerator(), max_steps=2)
        expected = once(lambda: outcome(train(long_task(layers=2), oracle())))
        strategy = speed(**MODES[mode], activation_checkpointing=True, tile_mlps=16, offload_activations=True)
        with offloading_small_tensors() as fetched:
            assert_close(outcome(train(long_task(layers=2), strategy)), expected)
        assert len(fetched) == 2 * 2

    on_live_gpus(layout, run)


def test_a_tile_is_repeated_with_its_dropout_mask():
    def run():
        module = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Dropout(), torch.nn.Linear(4, 4)).cuda()
        torch.nn.init.eye_(module[2].weight), torch.nn.init.zeros_(module[2].bias)
        recompute(torch.nn.Sequential(module), SpeedConfig(tile_mlps=8, units="0"))
        (output := module(torch.randn(40, 4, device="cuda"))).sum().backward()
        assert_close(module[0].bias.grad, 2.0 * (output != 0).sum(0))

    on_live_gpus("one", run)


def chain(hidden):
    for _ in range(5):
        hidden = checkpoint(torch.sin, hidden * 2, use_reentrant=False)
    return hidden.sum()


@needs_simulator
@pytest.mark.parametrize("stalled", ["compute", "to host", "to device"])
def test_the_host_never_waits_and_the_streams_wait_for_each_other(stalled):
    def run():
        leaf = torch.randn(2**14, device="cuda", requires_grad=True)
        (expected,), offload = (
            torch.autograd.grad(chain(leaf), leaf),
            ActivationOffload(ActivationStore(leaf.device, None)),
        )
        stream = torch.cuda.current_stream() if stalled == "compute" else side_stream(leaf.device, stalled)
        with probes.lazy_loading(False), probes.stalled(stream), probes.recording() as logged:
            with offload.saving(saving_references()):
                loss = chain(leaf)
            (grad,) = torch.autograd.grad(loss, leaf)
        assert logged.waits == []
        assert_close(grad, expected, 0)

    on_live_gpus("one", run)


def test_cuda_graphs_leave_blocks_with_tiles_alone():
    def run():
        train = partial(fit, accelerator=accelerator(), max_steps=4)
        expected = outcome(train(long_task(layers=2), oracle()))
        assert_close(outcome(train(long_task(layers=2), speed(tile_mlps=32, cuda_graphs=True))), expected)

    on_live_gpus("one", run)


@pytest.mark.slow
def test_fp8_layers_run_in_tiles():
    def run():
        train = partial(fit, accelerator=accelerator(), max_steps=2, precision="bf16-mixed")
        whole, tiled = (train(long_task(layers=2, length=32), speed(fp8=True, tile_mlps=each)) for each in (False, 32))
        assert_close(tiled.losses, whole.losses, 2**-7)

    on_live_gpus("one", run)

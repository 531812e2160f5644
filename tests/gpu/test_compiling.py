"""torch.compile on GPUs, where weights arrive by collectives and on other streams."""

from functools import partial

import pytest
from gpu.simulator import probes
from support.cases import slow
from support.compiling import BF16, FP32, check, in_place_blocks, in_place_model, stage_2, wrapped_blocks
from support.fitting import speed, stage_3
from support.gpus import MODES, STEPS, accelerator, on_live_gpus

pytestmark = pytest.mark.gpu
offloaded = partial(speed, **MODES["stage 3, all on the host"])


def check_on_gpus(layout, compile, **options):
    on_live_gpus(layout, lambda: check(compile, trainer={"accelerator": accelerator(), "max_steps": STEPS}, **options))


@pytest.mark.parametrize(
    ("layout", "compile", "strategy", "precision"),
    [
        ("nccl", in_place_model, stage_3, FP32),
        ("nccl", in_place_blocks, stage_2, BF16),
        slow("nccl", wrapped_blocks, stage_3, BF16),
        slow("nccl", in_place_model, stage_2, "16-mixed"),
        slow("one", in_place_model, offloaded, BF16),
    ],
)
def test_weights_stay_sharded(layout, compile, strategy, precision):
    check_on_gpus(layout, compile, strategy=strategy, precision=precision)


def test_back_end_of_cuda_graphs_matches():
    check_on_gpus("one", in_place_blocks, strategy=speed, backend="cudagraphs")


@pytest.mark.skipif(probes.active(), reason="the simulator runs no Triton")
@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_inductor_matches_ddp(mode):
    check_on_gpus("nccl", in_place_blocks, precision=FP32, backend="inductor", mode=mode)

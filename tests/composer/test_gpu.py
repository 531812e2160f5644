"""`Speed` on real GPUs, against Composer's DDP there."""

import pytest
from composer.devices import DeviceGPU
from support.composing import CONFIGS, Task, assert_matches_ddp, fit, logged, speed
from support.fitting import assert_close
from support.gpus import gpu_index, on_gpus
from support.models import Llama

pytestmark = [pytest.mark.gpu, pytest.mark.parametrize("layout", ["one", "nccl"])]


def device():
    return DeviceGPU(gpu_index(), allow_tf32=False)


def test_every_stage_matches(layout):
    def run():
        assert_matches_ddp([*CONFIGS], device=device(), precision="fp32", device_train_microbatch_size=4)

    on_gpus(layout, run)


@pytest.mark.parametrize("precision", ["amp_bf16", "amp_fp16"])
def test_loss_curve_tracks_autocast(layout, precision):
    def losses(algorithms):
        return logged(fit(Task(Llama), algorithms, device=device(), precision=precision), "loss")

    def run():
        expected = losses([])
        for config in ("stage 2", "stage 3"):
            assert_close(losses([speed(config)]), expected, 1e-2)

    on_gpus(layout, run)

"""`Speed(fp8=True)`."""

import pytest
from composer.devices import DeviceGPU
from support.composing import Task, fit, logged, speed
from support.fitting import assert_close
from support.fp8 import Gated, small_layers_in_fp8
from support.gpus import on_gpus


@pytest.mark.gpu
def test_losses_track_16_bits():
    def losses(**options):
        trainer = fit(Task(Gated), [speed(**options)], device=DeviceGPU(0), precision="amp_bf16", max_duration="3ba")
        return logged(trainer, "loss")

    def run():
        with small_layers_in_fp8() as products:
            assert_close(losses(fp8=True), losses(), 0.03)
        assert len(products) == 14 * 3

    on_gpus("one", run)


def test_a_cpu_is_refused():
    with pytest.raises(ValueError, match="fp8=True needs an NVIDIA GPU"):
        fit(Task(Gated), [speed(fp8=True)])

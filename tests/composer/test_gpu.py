"""`Speed` on GPUs, against Composer's DDP there."""

import pytest
from composer.devices import DeviceGPU
from lightning.fabric.utilities import move_data_to_device
from support.composing import Task, fit, logged, outcome, speed
from support.fitting import assert_close
from support.gpus import MAIN_MODES, MODES, STEPS, assert_modes_match, gpu_index, on_gpus
from support.models import MLP, Llama

pytestmark = [pytest.mark.gpu, pytest.mark.parametrize("layout", ["one", "nccl"])]


def fit_on_gpu(algorithm=None, model=MLP, **options):
    defaults = {"device": DeviceGPU(gpu_index(), allow_tf32=False), "precision": "fp32", "max_duration": f"{STEPS}ba"}
    return fit(Task(model), [algorithm] if algorithm else [], **defaults | options)


def on_host(trainer):
    """`Speed` leaves the optimizer's state there when a fit ends."""
    return move_data_to_device(outcome(trainer), "cpu")


def test_stages_and_offload_match(layout):
    def train(algorithm=None):
        return on_host(fit_on_gpu(algorithm, device_train_microbatch_size=4))

    on_gpus(layout, lambda: assert_modes_match(train, speed, train()))


@pytest.mark.parametrize("precision", ["amp_bf16", "amp_fp16"])
def test_loss_curve_tracks_autocast(layout, precision):
    def losses(algorithm=None):
        return logged(fit_on_gpu(algorithm, Llama if layout == "one" else MLP, precision=precision), "loss")

    on_gpus(layout, lambda: assert_modes_match(losses, speed, losses(), MAIN_MODES, 1e-2))


def test_checkpoints_go_to_ddp_and_back(layout, tmp_path):
    def train(algorithm, start, end):
        files = {"save_folder": str(tmp_path / str(start)), "save_interval": "1ba"}
        if start:
            files["load_path"] = str(tmp_path / f"{start - 1}/ep0-ba{start}-rank0.pt")
        result = on_host(fit_on_gpu(algorithm, max_duration=f"{end}ba", **files))
        return result["weights"], result["optimizer"]

    def run():
        expected = train(None, 0, 4)
        train(speed(**MODES["stage 3, all on the host"]), 1, 2)
        train(speed(), 2, 3)
        assert_close(train(None, 3, 4), expected)

    on_gpus(layout, run)

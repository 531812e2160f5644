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
    def run():
        expected = on_host(fit_on_gpu(save_folder=str(tmp_path / "0"), save_interval="1ba", max_duration="4ba"))
        for step, algorithm in enumerate([speed(**MODES["stage 3, all on the host"]), speed(), None], 1):
            files = {
                "load_path": str(tmp_path / f"{step - 1}/ep0-ba{step}-rank0.pt"),
                "save_folder": f"{tmp_path}/{step}",
            }
            actual = on_host(fit_on_gpu(algorithm, save_interval="1ba", max_duration=f"{step + 1}ba", **files))
        assert_close((actual["weights"], actual["optimizer"]), (expected["weights"], expected["optimizer"]))

    on_gpus(layout, run)

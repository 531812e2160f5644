"""`Speed` on GPUs, against Composer's DDP there."""

import pytest
from composer.devices import DeviceGPU
from lightning.fabric.utilities import move_data_to_device
from support.cases import each_once, slow, slow_except
from support.composing import Task, fit, logged, outcome, speed
from support.fitting import assert_close
from support.gpus import MAIN_MODES, MODES, STEPS, assert_mode_matches, gpu_index, on_live_gpus
from support.models import MLP, Llama

pytestmark = pytest.mark.gpu


def fit_on_gpu(algorithm, model=MLP, **options):
    defaults = {"device": DeviceGPU(gpu_index(), allow_tf32=False), "precision": "fp32", "max_duration": f"{STEPS}ba"}
    return fit(Task(model), [algorithm] if algorithm else [], **defaults | options)


def on_host(trainer):
    """`Speed` leaves the optimizer's state there when a fit ends."""
    return move_data_to_device(outcome(trainer), "cpu")


@pytest.mark.parametrize("mode", slow_except(MODES, "speed", "stage 3, all on the host"))
@pytest.mark.parametrize("layout", ["one", "nccl"])
def test_stages_and_offload_match(layout, mode):
    def train(algorithm):
        return on_host(fit_on_gpu(algorithm, device_train_microbatch_size=4))

    on_live_gpus(layout, lambda: assert_mode_matches(train, speed, None, mode))


@each_once(layout=["one", "nccl"], precision=["amp_bf16", "amp_fp16"], mode=MAIN_MODES)
def test_loss_curve_tracks_autocast(layout, precision, mode):
    def losses(algorithm):
        return logged(fit_on_gpu(algorithm, Llama if layout == "one" else MLP, precision=precision), "loss")

    on_live_gpus(layout, lambda: assert_mode_matches(losses, speed, None, mode, precision, tolerance=1e-2))


@pytest.mark.parametrize("layout", [slow("one"), "nccl"])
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

    on_live_gpus(layout, run)

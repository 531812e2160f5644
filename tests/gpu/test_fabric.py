"""Fabric's strategy on GPUs, against Fabric's own strategies there."""

import copy

import pytest
from lightning.fabric.utilities import move_data_to_device
from support.cases import each_once, slow, slow_except
from support.fitting import assert_close, oracle
from support.gpus import MAIN_MODES, MODES, STEPS, GpuMLP, accelerator, assert_mode_matches, on_live_gpus
from support.weaving import launched, set_up, speed, state_of, train

pytestmark = pytest.mark.gpu


def trained(strategy, precision="32-true", steps=STEPS, source=None, target=None, **options):
    """What `train` has seen, and the state of the model and of the optimizer, all on the host."""
    fabric = launched(strategy, accelerator=accelerator(), precision=precision)
    model, optimizer = set_up(fabric, GpuMLP)
    state = {"model": model, "optimizer": optimizer, "step": 0}
    if source:
        fabric.load(source, state)
    seen = train(fabric, model, optimizer, range(state["step"], steps), **options)
    if target:
        fabric.save(target, state | {"step": steps})
    result = copy.deepcopy(move_data_to_device([seen, *state_of(model, optimizer)], "cpu"))
    fabric.strategy.teardown()
    return result


@pytest.mark.parametrize("mode", slow_except(MODES, "speed", "stage 3, all on the host"))
@pytest.mark.parametrize("layout", ["one", "nccl"])
def test_stages_and_offload_match(layout, mode):
    def run(strategy):
        return trained(strategy, micro_batches=2, clip={"max_norm": 0.5})

    on_live_gpus(layout, lambda: assert_mode_matches(run, speed, oracle(), mode))


@each_once(layout=["one", "nccl"], precision=["bf16-mixed", "16-mixed"], mode=MAIN_MODES)
def test_loss_curve_tracks_autocast(layout, precision, mode):
    def losses(strategy):
        return trained(strategy, precision)[0]

    on_live_gpus(layout, lambda: assert_mode_matches(losses, speed, oracle(), mode, precision, tolerance=1e-2))


@pytest.mark.parametrize(
    ("layout", "mode", "kind"),
    [
        ("one", "stage 2, state on the host", "single"),
        slow("nccl", "speed", "single"),
        ("nccl", "stage 3, all on the host", "sharded"),
    ],
)
def test_resuming_changes_no_bit(layout, mode, kind, tmp_path):
    def state(steps, **files):
        return trained(speed(**MODES[mode], checkpoint=kind), "bf16-mixed", steps, **files)[1:]

    def run():
        state(2, target=tmp_path / "saved")
        assert_close(state(4, source=tmp_path / "saved"), state(4), 0)

    on_live_gpus(layout, run)

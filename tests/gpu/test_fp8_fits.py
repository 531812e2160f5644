"""Short fits with `fp8=True`. tests/ops/test_fp8.py has the arithmetic."""

import pytest
import torch
from support import weaving
from support.cases import slow
from support.fitting import Task, assert_close, fit, outcome, speed
from support.fp8 import Gated, small_layers_in_fp8
from support.gpus import MODES, accelerator, on_live_gpus

pytestmark = pytest.mark.gpu

STEPS = 6


def fit_on_gpu(task, options, *checkpoint, **more):
    defaults = {"accelerator": accelerator(), "max_steps": STEPS, "precision": "bf16-mixed"}
    return fit(task, speed(**options), *checkpoint, **defaults | more)


def assert_tracks(actual, expected):
    """One product in fp8 errs by 4% to 6%, and a loss averages many such errors."""
    assert actual != expected
    torch.testing.assert_close(actual, expected, rtol=0.03, atol=0)


@pytest.mark.parametrize("layout", [slow("one"), "nccl"])
def test_losses_track_16_bits_and_no_mode_changes_a_bit(layout):
    def losses(**options):
        return fit_on_gpu(Task(Gated), options, accumulate_grad_batches=2, max_steps=3).losses

    def run():
        with small_layers_in_fp8() as products:
            expected = losses(fp8=True, accumulate_locally=False)
            assert len(products) == 14 * 6
            assert_tracks(expected, losses())
            assert losses(fp8=True, **MODES["stage 3"]) == expected
            assert losses(fp8=True, **MODES["stage 3, all on the host"], activation_checkpointing=True) == expected

    on_live_gpus(layout, run)


@pytest.mark.parametrize("precision", ["16-mixed", "bf16-true"])
def test_other_precisions_track_16_bits(precision):
    def run():
        with small_layers_in_fp8():
            tasks = (fit_on_gpu(Task(Gated), {"fp8": fp8}, precision=precision, max_steps=3) for fp8 in (True, False))
            assert_tracks(*(task.losses for task in tasks))

    on_live_gpus("one", run)


@pytest.mark.parametrize(("layout", "mode"), [("one", "speed"), ("nccl", "stage 3")])
def test_weights_stay_in_16_bits_and_stage_3_keeps_no_copy(layout, mode):
    class Looks(Task):
        def on_before_backward(self, loss):
            self.seen.append(type(self.model.blocks[1].up.weight).__name__)

    def run():
        with small_layers_in_fp8(), pytest.MonkeyPatch.context() as patch:
            shapes, save = [], torch.autograd.function.FunctionCtx.save_for_backward

            def noting(ctx, *tensors):
                shapes.extend(tuple(each.shape) for each in tensors if each is not None and each.itemsize == 1)
                save(ctx, *tensors)

            patch.setattr(torch.autograd.function.FunctionCtx, "save_for_backward", noting)
            task = fit_on_gpu(Looks(Gated), MODES[mode] | {"fp8": True}, max_steps=2)
        assert task.seen == ["ShardedParameter" if mode == "stage 3" else "SplitParameter"] * 2
        assert shapes and ((32, 48) in shapes) == (mode != "stage 3")

    on_live_gpus(layout, run)


def test_a_step_with_an_infinite_activation_is_skipped():
    class Overflows(Task):
        def on_train_batch_start(self, _, index):
            self.seen.append(self.model.head.bias.tolist())
            self.hook = self.model.blocks[0].register_forward_pre_hook(lambda _, args: args[0] / (index != 1))

        def on_train_batch_end(self, *_):
            self.hook.remove()

    def run():
        with small_layers_in_fp8():
            task = fit_on_gpu(Overflows(Gated), {"fp8": True}, max_steps=4)
        assert torch.tensor(task.losses).isfinite().tolist() == [True, False, True, True]
        assert task.seen[0] != task.seen[1] == task.seen[2] != task.seen[3]

    on_live_gpus("one", run)


def test_cuda_graphs_change_no_bit():
    class Grows(Task):
        """Its scales change after the capture."""

        def on_train_batch_start(self, _, index):
            self.model.first.bias.data.mul_(4)

        def on_train_end(self):
            graphs = self.trainer.strategy.runtime.engine.graphs
            self.replays = sum(block.replays for block in graphs.blocks) if graphs else 0

    def run():
        with small_layers_in_fp8():
            options = {"fp8": True, "units": ["GatedBlock"]}
            eager, graphed = (fit_on_gpu(Grows(Gated), options | {"cuda_graphs": on}) for on in (False, True))
        assert graphed.replays == STEPS - 2
        assert_close(outcome(graphed), outcome(eager), 0)

    on_live_gpus("one", run)


def test_resuming_changes_no_bit(tmp_path):
    def run():
        with small_layers_in_fp8():
            fit_on_gpu(Task(Gated), {"fp8": True}, max_steps=3).trainer.save_checkpoint(tmp_path / "saved")
            resumed = outcome(fit_on_gpu(Task(Gated), {"fp8": True}, tmp_path / "saved"))
            whole = outcome(fit_on_gpu(Task(Gated), {"fp8": True}))
        assert resumed["weights"].keys() == Task(Gated).state_dict().keys()
        assert_close(resumed, whole | {"losses": whole["losses"][3:]}, 0)

    on_live_gpus("one", run)


def test_fabric_tracks_16_bits():
    def losses(**options):
        fabric = weaving.launched(weaving.speed(**options), accelerator=accelerator(), precision="bf16-mixed")
        seen = weaving.train(fabric, *weaving.set_up(fabric, Gated))
        fabric.strategy.teardown()
        return [loss.item() for loss in seen]

    def run():
        with small_layers_in_fp8() as products:
            assert_tracks(losses(fp8=True), losses())
        assert len(products) == 14 * 4

    on_live_gpus("one", run)

"""The strategy on real GPUs, against Lightning's own strategies there."""

import warnings

import pytest
import torch
from support.fitting import (
    BEYOND_STAGE_2,
    STAGES,
    Task,
    assert_close,
    assert_matches_ddp,
    every_stage,
    fit,
    make_trainer,
    oracle,
    speed,
)
from support.gpus import accelerator, every_layout, needs_gpu, on_gpus
from support.models import MLP, ConvNet, Irregular, Llama, Recomputed
from torch.utils.data import DataLoader

pytestmark = [pytest.mark.gpu, pytest.mark.thorough]


@every_layout
@pytest.mark.parametrize("model", [MLP, ConvNet, Irregular, Llama])
def test_twenty_steps_match(layout, model):
    def run():
        for name in STAGES:
            options = {"accelerator": accelerator(), "gradient_clip_val": 0.5, "accumulate_grad_batches": 2}
            expected = fit(Task(model), oracle(), **options)
            assert_close(fit(Task(model), speed(name), **options).state_dict(), expected.state_dict())

    on_gpus(layout, run)


@every_layout
@pytest.mark.parametrize("model", [Irregular, Llama])
def test_stage_3_and_offload_match(layout, model):
    on_host = [{key: value for key, value in mode.items() if key != "nvme_path"} for mode in BEYOND_STAGE_2.values()]

    def run():
        options = {"accelerator": accelerator(), "gradient_clip_val": 0.5, "accumulate_grad_batches": 2}
        expected = fit(Task(model), oracle(), **options)
        mixed = fit(Task(model), speed(), precision="bf16-mixed", **options)
        for mode in (*on_host, BEYOND_STAGE_2["stage 3, all in a file"]):
            assert_close(fit(Task(model), speed(**mode), **options).state_dict(), expected.state_dict())
            if model is Llama:
                assert_close(
                    fit(Task(model), speed(**mode), precision="bf16-mixed", **options).losses, mixed.losses, 1e-2
                )

    on_gpus(layout, run)


def test_gradient_read_after_the_last_step_survives_teardown():
    class Reads(Task):
        def on_train_batch_end(self, *_):
            self.seen = self.model.first.weight.grad.cpu()

    def run():
        task = fit(Reads(), speed(), accelerator=accelerator(), precision="bf16-mixed", max_steps=2)
        assert_close(task.model.first.weight.grad, task.seen, 0)

    on_gpus("one", run)


def test_recomputed_blocks_match():
    on_gpus("one", lambda: assert_matches_ddp(lambda: Task(Recomputed), accelerator=accelerator()))


@every_layout
@pytest.mark.parametrize("precision", ["bf16-mixed", "16-mixed"])
def test_loss_curve_tracks_autocast(layout, precision):
    def run():
        options = {"accelerator": accelerator(), "precision": precision, "gradient_clip_val": 1.0}
        actual, expected = (fit(Task(Llama), strategy, **options).losses for strategy in (speed(), oracle()))
        assert_close(actual, expected, 1e-2)

    on_gpus(layout, run)


class Watched(Task):
    """`seen` has the lines that waited for the GPU from the third step on, Lightning's loop between steps included."""

    def on_train_start(self):
        batches = [self.model.batch(torch.Generator().manual_seed(seed)) for seed in range(6)]
        self.batches = self.trainer.strategy.batch_to_device(batches)

    def train_dataloader(self):
        return DataLoader(range(6), batch_size=None)

    def training_step(self, index):
        return self.model(*self.batches[index])

    def on_train_batch_start(self, batch, index):
        if index == 2:
            warnings.filterwarnings("always", ".*synchronizing CUDA operation")
            warnings.showwarning = self.note
            self.watch("warn")

    def on_train_batch_end(self, outputs, batch, index):
        if index == 5:
            self.watch("default")

    def watch(self, mode):
        if self.device.type == "cuda":
            torch.cuda.set_sync_debug_mode(mode)

    def note(self, message, category, filename, line, *_):
        if "called a synchronizing CUDA operation" in str(message):
            self.seen.append(f"{filename}:{line}")


@pytest.mark.parametrize("layout", ["one", "nccl"])
@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed", "16-mixed"])
def test_a_step_never_waits_for_the_gpu(layout, precision):
    def run():
        options = {"accelerator": accelerator(), "precision": precision, "gradient_clip_val": 1.0, "max_steps": 6}
        for name in STAGES:
            assert fit(Watched(), speed(name), **options).seen == []
        # transformers' own forward may wait, under any strategy.
        assert [line for line in fit(Watched(Llama), speed(), **options).seen if "transformers" not in line] == []

    on_gpus(layout, run)


@needs_gpu
def test_a_wait_for_the_gpu_would_be_seen():
    class Waits(Watched):
        def on_before_backward(self, loss):
            loss.item()

    def run():
        assert len(fit(Waits(), speed(), accelerator=accelerator(), max_steps=6).seen) == 4

    on_gpus("one", run)


@every_layout
@pytest.mark.parametrize(("precision", "tolerance"), [("32-true", 1e-5), ("bf16-mixed", 1e-2)])
def test_validation_under_inference_mode_matches(layout, precision, tolerance):
    class Validated(Task):
        def val_dataloader(self):
            return DataLoader(range(4))

        def validation_step(self, _, index):
            # Lightning leaves inference mode off on gloo.
            with torch.inference_mode():
                self.seen.append(self.loss(1000 + index).item())

    def validated(strategy):
        options = {"accelerator": accelerator(), "precision": precision, "max_steps": 6, "val_check_interval": 2}
        trainer, task = make_trainer(strategy, **options), Validated(Llama)
        trainer.fit(task)
        trainer.validate(task, verbose=False)
        return task.seen, task.losses

    def run():
        expected = validated(oracle())
        for strategy in (speed(), speed(**BEYOND_STAGE_2["stage 3"]), speed(offload_optimizer=True)):
            assert_close(validated(strategy), expected, tolerance)

    on_gpus(layout, run)


@every_layout
@pytest.mark.parametrize("kind", ["single", "sharded"])
def test_a_resumed_fit_ends_where_an_unbroken_one_does(layout, kind, tmp_path):
    def run():
        def strategy():
            return speed(**BEYOND_STAGE_2["stage 3"], checkpoint=kind)

        options = {"accelerator": accelerator(), "precision": "bf16-mixed"}
        expected = fit(Task(), strategy(), max_steps=6, **options)
        fit(Task(), strategy(), max_steps=3, **options).trainer.save_checkpoint(tmp_path / "half.ckpt")
        resumed = fit(Task(), strategy(), tmp_path / "half.ckpt", max_steps=6, **options)
        assert_close(resumed.state_dict(), expected.state_dict(), 0)

    on_gpus(layout, run)


@needs_gpu
def test_sync_batchnorm_matches():
    def run():
        for strategy in every_stage():
            assert_matches_ddp(lambda: Task(ConvNet), strategy, accelerator=accelerator(), sync_batchnorm=True)

    on_gpus("nccl", run)


@needs_gpu
@every_layout
def test_gradients_that_a_side_stream_is_slow_to_produce(layout):
    class OnASideStream(MLP):
        def hidden(self, hidden):
            main, side = torch.cuda.current_stream(), torch.cuda.Stream()
            side.wait_stream(main)
            with torch.cuda.stream(side):
                hidden.record_stream(side)
                hidden = super().hidden(hidden)
                hidden.register_hook(lambda _: torch.cuda._sleep(10**7))
            main.wait_stream(side)
            hidden.record_stream(main)
            return hidden

    def run():
        for strategy in every_stage():
            assert_matches_ddp(lambda: Task(OnASideStream), strategy, accelerator=accelerator())

    on_gpus(layout, run)

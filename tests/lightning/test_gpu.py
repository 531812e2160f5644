"""The strategy on real GPUs, against Lightning's own strategies there."""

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
    oracle,
    speed,
)
from support.models import MLP, ConvNet, Irregular, Llama, Recomputed
from support.ranks import on_ranks

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def on_gpus(ranks, function):
    if torch.cuda.device_count() < ranks:
        pytest.skip(f"needs {ranks} GPUs")

    def run():
        torch.backends.cudnn.allow_tf32 = False
        function()

    on_ranks(ranks, run, backend="cpu:gloo,cuda:nccl")


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("model", [MLP, ConvNet, Irregular, Llama])
def test_twenty_steps_match(ranks, model):
    def run():
        for name in STAGES:
            options = {"accelerator": "cuda", "gradient_clip_val": 0.5, "accumulate_grad_batches": 2}
            expected = fit(Task(model), oracle(), **options)
            assert_close(fit(Task(model), speed(name), **options).state_dict(), expected.state_dict())

    on_gpus(ranks, run)


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("model", [Irregular, Llama])
def test_stage_3_and_offload_match(ranks, model):
    on_host = [{key: value for key, value in mode.items() if key != "nvme_path"} for mode in BEYOND_STAGE_2.values()]

    def run():
        options = {"accelerator": "cuda", "gradient_clip_val": 0.5, "accumulate_grad_batches": 2}
        expected = fit(Task(model), oracle(), **options)
        mixed = fit(Task(model), speed(), precision="bf16-mixed", **options)
        for mode in (*on_host, BEYOND_STAGE_2["stage 3, all in a file"]):
            assert_close(fit(Task(model), speed(**mode), **options).state_dict(), expected.state_dict())
            if model is Llama:
                assert_close(
                    fit(Task(model), speed(**mode), precision="bf16-mixed", **options).losses, mixed.losses, 1e-2
                )

    on_gpus(ranks, run)


def test_gradient_read_after_the_last_step_survives_teardown():
    class Reads(Task):
        def on_train_batch_end(self, *_):
            self.seen = self.model.first.weight.grad.cpu()

    def run():
        task = fit(Reads(), speed(), accelerator="cuda", precision="bf16-mixed", max_steps=2)
        assert_close(task.model.first.weight.grad, task.seen, 0)

    on_gpus(1, run)


def test_recomputed_blocks_match():
    on_gpus(1, lambda: assert_matches_ddp(lambda: Task(Recomputed), accelerator="cuda"))


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("precision", ["bf16-mixed", "16-mixed"])
def test_loss_curve_tracks_autocast(ranks, precision):
    def run():
        options = {"accelerator": "cuda", "precision": precision, "gradient_clip_val": 1.0}
        actual, expected = (fit(Task(Llama), strategy, **options).losses for strategy in (speed(), oracle()))
        assert_close(actual, expected, 1e-2)

    on_gpus(ranks, run)


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed", "16-mixed"])
def test_backward_and_step_never_wait_for_the_gpu(precision):
    class Watched(Task):
        def on_before_backward(self, loss):
            torch.cuda.set_sync_debug_mode("error" if self.global_step > 1 else "default")

        def on_train_batch_end(self, *_):
            torch.cuda.set_sync_debug_mode("default")

    on_gpus(1, lambda: fit(Watched(), speed(), accelerator="cuda", precision=precision, gradient_clip_val=1.0))


def test_sync_batchnorm_matches():
    def run():
        for strategy in every_stage():
            assert_matches_ddp(lambda: Task(ConvNet), strategy, accelerator="cuda", sync_batchnorm=True)

    on_gpus(2, run)


@pytest.mark.parametrize("ranks", [1, 2])
def test_gradients_that_a_side_stream_is_slow_to_produce(ranks):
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
            assert_matches_ddp(lambda: Task(OnASideStream), strategy, accelerator="cuda")

    on_gpus(ranks, run)

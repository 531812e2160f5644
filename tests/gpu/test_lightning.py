"""The strategy on GPUs, against Lightning's own strategies there."""

import os
import warnings

import pytest
import torch
from support.cases import each_once, slow
from support.fitting import STAGES, Task, assert_close, assert_matches_ddp, fit, make_trainer, oracle, outcome, speed
from support.gpus import MAIN_MODES, MODES, STEPS, accelerator, assert_mode_matches, on_gpus, on_live_gpus
from support.models import MLP, ConvNet, Irregular, Llama, Recomputed
from torch.utils.data import DataLoader

pytestmark = pytest.mark.gpu


def fit_on_gpu(task, strategy, *checkpoint, **options):
    return fit(task, strategy, *checkpoint, **{"accelerator": accelerator(), "max_steps": STEPS} | options)


def in_modes(layout, model, modes, *quick):
    """A case for each of the modes. If any are named as `quick`, the others are slow."""
    return [(layout, model, mode) if mode in (quick or modes) else slow(layout, model, mode) for mode in modes]


@pytest.mark.parametrize(
    ("layout", "model", "mode"),
    [
        *in_modes("one", Irregular, MODES, *MAIN_MODES, "stage 3, all in a file"),
        *in_modes("one", Llama, MAIN_MODES, "stage 3, all on the host"),
        *in_modes("nccl", MLP, MODES, "speed_stage_2", "stage 3, kept", "stage 2, state in a file", MAIN_MODES[-1]),
        *in_modes("nccl", Irregular, MAIN_MODES, *MAIN_MODES[:3]),
        *in_modes("nccl", ConvNet, ["speed_stage_1", "stage 3"], "speed_stage_1"),
        *in_modes("gloo", Irregular, MAIN_MODES, "speed", "stage 3, all on the host"),
        *in_modes("four", MLP, ["speed", "stage 3, all on the host"]),
    ],
)
def test_stages_and_offload_match(layout, model, mode):
    def train(strategy):
        return outcome(fit_on_gpu(Task(model), strategy, gradient_clip_val=0.5, accumulate_grad_batches=2))

    on_live_gpus(layout, lambda: assert_mode_matches(train, speed, oracle(), mode, model))


def test_one_gpu_is_the_one_asked_for_whatever_a_launcher_has_set(tmp_path):
    class Placed(Task):
        def on_train_start(self):
            self.seen = [self.device.index, torch.cuda.current_device(), self.global_rank, self.trainer.world_size]

    def run():
        os.environ.update(TORCHELASTIC_RUN_ID="a", RANK="3", LOCAL_RANK="1", GROUP_RANK="1", NODE_RANK="1")
        os.environ.update(WORLD_SIZE="4", LOCAL_WORLD_SIZE="2")
        for index in sorted({0, torch.cuda.device_count() - 1}):
            auto, ours = (fit_on_gpu(Placed(), each, accelerator="cuda", devices=[index]) for each in ("auto", speed()))
            assert_close(outcome(ours), outcome(auto))
            assert ours.seen == [index, index, 0, 1]
            ours.trainer.save_checkpoint(tmp_path / f"{index}.ckpt")
            assert torch.load(tmp_path / f"{index}.ckpt")["global_step"] == STEPS

    on_gpus("one", run)


def test_gradient_read_after_the_last_step_survives_teardown():
    class Reads(Task):
        def on_train_batch_end(self, *_):
            self.seen = self.model.first.weight.grad.cpu()

    def run():
        task = fit(Reads(), speed(), accelerator=accelerator(), precision="bf16-mixed", max_steps=2)
        assert_close(task.model.first.weight.grad, task.seen, 0)

    on_live_gpus("one", run)


def test_recomputed_blocks_match():
    on_live_gpus(
        "one", lambda: assert_matches_ddp(lambda: Task(Recomputed), accelerator=accelerator(), max_steps=STEPS)
    )


@pytest.mark.parametrize(
    ("layout", "model", "mode", "precision"),
    [
        (layout, model, mode, precision) if mode == quick else slow(layout, model, mode, precision)
        for layout, model, precision, quick in [
            ("one", Llama, "16-mixed", "speed"),
            ("one", MLP, "bf16-mixed", "stage 3, all on the host"),
            ("nccl", Llama, "bf16-mixed", "stage 3"),
            ("nccl", MLP, "16-mixed", "stage 2, state on the host"),
            ("gloo", MLP, "bf16-mixed", "speed"),
        ]
        for mode in MAIN_MODES
    ],
)
def test_loss_curve_tracks_autocast(layout, model, mode, precision):
    def losses(strategy):
        return fit_on_gpu(Task(model), strategy, precision=precision, gradient_clip_val=1.0).losses

    on_live_gpus(layout, lambda: assert_mode_matches(losses, speed, oracle(), mode, model, precision, tolerance=1e-2))


class Watched(Task):
    """`seen` has the lines that waited for the GPU from the third step on, Lightning's loop between steps included."""

    def on_train_start(self):
        batches = [self.model.batch(torch.Generator().manual_seed(seed)) for seed in range(6)]
        self.batches = self.trainer.strategy.batch_to_device(batches)

    def train_dataloader(self):
        return DataLoader(range(100), batch_size=None)

    def training_step(self, _, index):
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


@pytest.mark.parametrize(
    ("layout", "precision", "name"),
    [
        (layout, precision, name) if name == quick else slow(layout, precision, name)
        for layout, precision, quick in [
            ("one", "16-mixed", "speed"),
            ("nccl", "32-true", "speed_stage_1"),
            ("nccl", "bf16-mixed", "speed_stage_2"),
        ]
        for name in STAGES
    ],
)
def test_a_step_never_waits_for_the_gpu(layout, precision, name):
    options = {"precision": precision, "gradient_clip_val": 1.0, "max_steps": 6}
    for lines in on_live_gpus(layout, lambda: fit_on_gpu(Watched(), speed(name), **options).seen):
        assert lines == []


@pytest.mark.parametrize(
    ("layout", "precision"), [("one", "16-mixed"), slow("nccl", "32-true"), ("nccl", "bf16-mixed")]
)
def test_a_step_of_a_fused_model_never_waits_for_the_gpu(layout, precision):
    options = {"precision": precision, "gradient_clip_val": 1.0, "max_steps": 6}
    for lines in on_live_gpus(layout, lambda: fit_on_gpu(Watched(Llama), speed(), **options).seen):
        # transformers' own forward may wait, under any strategy.
        assert [line for line in lines if "transformers" not in line] == []


def test_a_wait_for_the_gpu_would_be_seen():
    class Waits(Watched):
        def on_before_backward(self, loss):
            loss.item()

    def run():
        assert len(fit(Waits(), speed(), accelerator=accelerator(), max_steps=6).seen) == 4

    on_live_gpus("one", run)


@each_once(
    layout=["one", "nccl", "gloo"],
    mode=["stage 2, state on the host", "stage 3", "speed"],
    precision=["32-true", "bf16-mixed"],
)
def test_validation_under_inference_mode_matches(layout, mode, precision):
    class Validated(Task):
        def val_dataloader(self):
            return DataLoader(range(2))

        def validation_step(self, _, index):
            # Lightning leaves inference mode off on gloo.
            with torch.inference_mode():
                self.seen.append(self.loss(1000 + index).item())

    def validated(strategy):
        options = {"accelerator": accelerator(), "precision": precision, "max_steps": 6, "val_check_interval": 2}
        trainer, task = make_trainer(strategy, **options), Validated()
        trainer.fit(task)
        trainer.validate(task, verbose=False)
        return task.seen, task.losses

    tolerance = 1e-5 if precision == "32-true" else 1e-2
    on_live_gpus(layout, lambda: assert_mode_matches(validated, speed, oracle(), mode, precision, tolerance=tolerance))


@pytest.mark.parametrize(
    ("layout", "mode", "kind", "precision"),
    [
        slow("one", "stage 3", "single", "bf16-mixed"),
        ("one", "stage 2, state on the host", "sharded", "16-mixed"),
        ("nccl", "speed", "single", "16-mixed"),
        ("nccl", "stage 3", "sharded", "bf16-mixed"),
        ("nccl", "stage 3, all on the host", "single", "bf16-mixed"),
        slow("gloo", "stage 3", "single", "bf16-mixed"),
    ],
)
def test_a_resumed_fit_ends_where_an_unbroken_one_does(layout, mode, kind, precision, tmp_path):
    def train(steps, *checkpoint):
        strategy = speed(**MODES[mode], checkpoint=kind)
        return fit_on_gpu(Task(), strategy, *checkpoint, precision=precision, max_steps=steps)

    def run():
        train(3).trainer.save_checkpoint(tmp_path / "half.ckpt")
        assert_close(train(6, tmp_path / "half.ckpt").state_dict(), train(6).state_dict(), 0)

    on_live_gpus(layout, run)


def test_checkpoints_go_to_ddp_and_back(tmp_path):
    def run():
        checkpoint = None
        for steps, strategy in enumerate([oracle(), speed(**MODES["stage 3, all on the host"]), speed(), oracle()], 1):
            task = fit_on_gpu(Task(), strategy, checkpoint, max_steps=steps)
            task.trainer.save_checkpoint(checkpoint := tmp_path / f"{steps}.ckpt")
        assert_close(task.state_dict(), fit_on_gpu(Task(), oracle(), max_steps=4).state_dict())

    on_live_gpus("nccl", run)


@pytest.mark.parametrize("mode", [slow("speed"), "stage 3"])
def test_sync_batchnorm_matches(mode):
    def train(strategy):
        return outcome(fit_on_gpu(Task(ConvNet), strategy, sync_batchnorm=True))

    on_live_gpus("nccl", lambda: assert_mode_matches(train, speed, oracle(), mode))


@each_once(layout=["nccl", "gloo", "one"], mode=[*STAGES, "stage 3"])
def test_gradients_that_a_side_stream_is_slow_to_produce(layout, mode):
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

    def train(strategy):
        return outcome(fit_on_gpu(Task(OnASideStream), strategy))

    on_live_gpus(layout, lambda: assert_mode_matches(train, speed, oracle(), mode))

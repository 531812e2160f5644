"""fit, validate, test and predict; checkpoints; and what a fit leaves behind."""

import gc
import logging
import pickle
import sys
import threading
import weakref
from functools import partial

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import LearningRateMonitor, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.tuner import Tuner
from support.cases import slow
from support.fitting import STAGES, Task, assert_close, fit, make_trainer, oracle, outcome, speed
from support.live_ranks import on_live_ranks
from support.models import MLP, ConvNet, Irregular, Llama
from support.ranks import on_ranks
from torch.utils.data import DataLoader

from speed_strategy import SpeedStrategy


class Evaluated(Task):
    def validation_step(self, batch, index):
        loss = self.loss(10_000 + index)
        self.seen.append((batch.tolist(), loss.item()))
        self.log("loss", loss, sync_dist=True)

    test_step = validation_step

    def predict_step(self, batch, index):
        return batch, self.loss(index)

    def val_dataloader(self):
        return DataLoader(range(5))

    test_dataloader = predict_dataloader = val_dataloader


@pytest.mark.parametrize("ranks", [1, 2])
def test_validate_fit_test_predict_and_fit_again(ranks):
    def calls(strategy):
        task, trainer = Evaluated(ConvNet), make_trainer(strategy, max_steps=6, val_check_interval=3)
        results = [trainer.validate(task, verbose=False)]
        trainer.fit(task)
        results += [trainer.test(task, verbose=False), trainer.predict(task)]
        trainer.fit_loop.epoch_loop.max_steps = 9
        trainer.fit(task)
        return results, outcome(task)

    on_live_ranks(ranks, lambda: assert_close(calls(speed()), calls(oracle())))


def test_one_device_has_no_process_group_and_keeps_the_loaders_order():
    class Watched(Task):
        def on_train_batch_start(self, batch, index):
            self.seen.append((batch.item(), dist.is_initialized()))

    assert fit(Watched(), "speed", max_steps=5).seen == [(index, False) for index in range(5)]


def test_evaluation_and_checkpoints_leave_weights_split(tmp_path):
    class Watched(Evaluated):
        def validation_step(self, batch, index):
            with torch.inference_mode():
                super().validation_step(batch, index)
            self.trainer.save_checkpoint(tmp_path / "now.ckpt")
            self.kinds.add(type(self.model.head.weight).__name__)

    task = Watched()
    task.kinds = set()
    assert fit(task, "speed", precision="bf16-mixed", val_check_interval=10).kinds == {"SplitParameter"}


def save(task, strategy, path, **options):
    callback = ModelCheckpoint(path.parent, path.stem, every_n_train_steps=5)
    return fit(task, strategy, max_steps=5, callbacks=callback, enable_checkpointing=True, **options)


@pytest.mark.parametrize("model", [Irregular, ConvNet, Llama])
def test_checkpoint_is_the_file_that_ddp_writes(model, tmp_path):
    def run():
        save(Task(model), oracle(), tmp_path / "ddp.ckpt")
        save(Task(model), speed(), tmp_path / "speed.ckpt")

    on_live_ranks(3, run)
    expected, actual = (torch.load(tmp_path / name, weights_only=True) for name in ("ddp.ckpt", "speed.ckpt"))
    assert actual.keys() == expected.keys()
    assert list(actual["state_dict"]) == list(expected["state_dict"])
    assert_close(actual["state_dict"], expected["state_dict"])
    assert_close(actual["optimizer_states"][0]["state"], expected["optimizer_states"][0]["state"])
    assert actual["optimizer_states"][0]["param_groups"] == expected["optimizer_states"][0]["param_groups"]


@pytest.mark.parametrize("precision", [slow("32-true"), "bf16-mixed", "bf16-true"])
def test_resuming_gives_the_uninterrupted_run_bit_for_bit(precision, tmp_path):
    def run():
        options = {"precision": precision, "gradient_clip_val": 0.5}
        expected = fit(Task(Llama), speed(), max_steps=7, **options)
        save(Task(Llama), speed(), tmp_path / "half.ckpt", **options)
        actual = fit(Task(Llama), speed(), ckpt_path=tmp_path / "half.ckpt", max_steps=7, **options)
        assert actual.losses == expected.losses[5:]
        assert_close(actual.state_dict(), expected.state_dict(), 0)

    on_live_ranks(2, run)


def sgd(model):
    return torch.optim.SGD(model.parameters(), 0.05, momentum=0.9)


@pytest.mark.parametrize("task", [partial(Task, ConvNet), slow(partial(Task, MLP, sgd))], ids=["AdamW", "SGD"])
def test_any_strategy_and_world_size_resumes_any_other(task, tmp_path):
    def write():
        save(task(), speed(), tmp_path / "speed.ckpt")
        save(task(), oracle(), tmp_path / "ddp.ckpt")

    def resume():
        expected = outcome(fit(task(), oracle(), ckpt_path=tmp_path / "ddp.ckpt", max_steps=9))
        assert_close(outcome(fit(task(), speed(), ckpt_path=tmp_path / "ddp.ckpt", max_steps=9)), expected)
        assert_close(outcome(fit(task(), oracle(), ckpt_path=tmp_path / "speed.ckpt", max_steps=9)), expected)

    on_live_ranks(2, write)
    on_live_ranks(3, resume)
    on_live_ranks(1, resume)


def test_loss_scale_moves_between_strategies(tmp_path):
    def plugin(scale):
        return MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=scale))

    for index, (first, second) in enumerate([("speed", "auto"), ("auto", "speed")]):
        path = tmp_path / str(index) / "scaled.ckpt"
        save(Task(), first, path, plugins=plugin(64.0))
        task = fit(Task(), second, ckpt_path=path, max_steps=6, plugins=plugin(2.0))
        assert task.trainer.precision_plugin.scaler.get_scale() == 64


def test_optimizer_state_of_another_shape_is_refused_by_name(tmp_path):
    save(Task(), "speed", tmp_path / "good.ckpt")
    checkpoint = torch.load(tmp_path / "good.ckpt")
    checkpoint["optimizer_states"][0]["state"][0]["exp_avg"] = torch.zeros(7, 33)
    torch.save(checkpoint, tmp_path / "bad.ckpt")
    with pytest.raises(ValueError, match=r"exp_avg for model\.first\.weight has shape \(7, 33\)"):
        fit(Task(), "speed", ckpt_path=tmp_path / "bad.ckpt")


@pytest.mark.parametrize("ranks", [1, 2])
def test_fit_leaves_an_ordinary_model_and_optimizer(ranks):
    class Watched(Task):
        def on_train_start(self):
            self.engine = weakref.ref(self.trainer.strategy.runtime.engine)

    def run():
        task = Watched(ConvNet)
        before = {name: (param, param.stride()) for name, param in task.named_parameters()}
        fit(task, speed(), precision="bf16-mixed", max_steps=3)
        for name, param in task.named_parameters():
            assert param is before[name][0]
            assert (type(param), param.dtype, param.stride()) == (torch.nn.Parameter, torch.float32, before[name][1])
            assert (type(param.grad), vars(param)) == (torch.Tensor, {})
            assert param.untyped_storage().nbytes() == param.nbytes
        pickle.dumps(task.model)
        optimizer = task.trainer.optimizers[0]
        optimizer.zero_grad()
        task.loss(0).backward()
        optimizer.step()
        assert {state["step"].item() for state in optimizer.state.values()} == {4}
        gc.collect()
        assert task.engine() is None
        assert not [thread for thread in threading.enumerate() if "speed" in thread.name]

    on_ranks(ranks, run)


def test_lr_find_then_fit_matches(tmp_path):
    def run(strategy):
        task, trainer = Task(), make_trainer(strategy, max_steps=5, default_root_dir=tmp_path)
        task.configure_optimizers = lambda: torch.optim.AdamW(task.parameters(), eps=1e-4)
        finder = Tuner(trainer).lr_find(task, max_lr=0.01, num_training=6, update_attr=False)
        trainer.fit(task)
        return finder.results, task.state_dict()

    assert_close(run("speed"), run("auto"))


def test_learning_rate_monitor_sees_the_users_groups(tmp_path):
    def rates(strategy):
        monitor = LearningRateMonitor("step")
        fit(Task(), strategy, callbacks=monitor, logger=CSVLogger(tmp_path), log_every_n_steps=1, max_steps=4)
        return monitor.lrs

    assert rates("speed") == rates("auto") != {}


def test_start_up_lines_give_stage_precision_kernels_and_memory():
    def run():
        lines = []
        trainer = make_trainer("speed_stage_2", precision="bf16-mixed", max_steps=1)
        logger = logging.getLogger("lightning.pytorch")
        logger.setLevel(logging.INFO)
        logger.handlers[0].emit = lambda record: lines.extend(record.getMessage().splitlines())
        trainer.fit(Task(partial(Llama, width=256)))
        return [line for line in lines if line.startswith("speed:")]

    (stage, kernels, memory, cores, route, fused), other_rank = on_ranks(2, run)
    assert stage == "speed: stage 2 on 2 cpu ranks, bf16-mixed, 99% of weights held in 16 bits"
    assert kernels.startswith("speed: kernels: native CPU")
    assert kernels.endswith("AdamW: fused kernel, sharded")
    # 1.2 million parameters, at 9 bytes each against 20.
    assert memory == "speed: model state per rank: 10.4 MiB, against 23.0 MiB under DDP"
    assert cores.startswith("speed: cores: 1 thread per rank, ")
    assert route == f"speed: ranks talk through {'shared memory' if sys.platform == 'linux' else 'gloo'}"
    ops = "2 x residual, 2 x projections and rotary, 2 x swiglu, 5 x rms_norm, 1 x linear_cross_entropy"
    assert fused == f"speed: fused: {ops}"
    assert other_rank == []


@pytest.mark.parametrize("name", STAGES)
def test_names_are_registered(name):
    strategy = make_trainer(name).strategy
    assert isinstance(strategy, SpeedStrategy)
    assert strategy.config == SpeedStrategy(**STAGES[name]).config


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"stgae": 1}, TypeError, "Unknown option 'stgae'. Did you mean 'stage'"),
        ({"time_out": 1}, TypeError, "Did you mean 'timeout'"),
        ({"timeout": 60}, TypeError, "timeout must be a datetime.timedelta"),
        ({"stage": "2"}, TypeError, "stage must be of type int, but is '2'"),
        ({"stage": True}, TypeError, "stage must be of type int"),
        ({"stage": 0}, ValueError, "stage must be 1, 2 or 3"),
        ({"param_dtype": "bfloat16"}, ValueError, "Did you mean 'bf16'"),
        ({"start_method": "spwan"}, ValueError, "Did you mean 'spawn'"),
        ({"bucket_size": 0}, ValueError, "bucket_size must be at least 1"),
        ({"stage": 1, "accumulate_locally": False}, ValueError, "accumulate_locally=False needs stage=2"),
        ({"offload_parameters": True}, ValueError, "offload_parameters needs stage=3, but stage=2"),
        ({"stage": 3, "offload_parameters": True}, ValueError, "needs offload_optimizer=True"),
        ({"nvme_path": "fast"}, ValueError, "nothing is offloaded"),
        ({"keep_gathered": True}, ValueError, "keep_gathered needs stage=3"),
        ({"shard_size": 3}, ValueError, "shard_size is 3, which doesn't divide the 2 ranks"),
        ({"activation_checkpointing": 0.5}, TypeError, "must be of type bool or int or list of names"),
        ({"units": [3]}, TypeError, "units takes classes, or names"),
        ({"param_dtype": "bf16"}, ValueError, 'needs precision="bf16-mixed", but precision="32-true"'),
    ],
)
def test_bad_option_fails_before_any_rank_starts(options, error, message):
    with pytest.raises(error, match=message):
        make_trainer(SpeedStrategy(**options), devices=2)

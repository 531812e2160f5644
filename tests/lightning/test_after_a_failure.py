"""What a fit leaves in memory and on the disk when a rank raises, is interrupted or dies."""

import signal
import time
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from support import weaving
from support.cases import each_once, slow, slow_except
from support.failing import (
    HOOKS,
    STAGES,
    Fails,
    assert_exact_after_an_exception,
    assert_survivors_save_what_is_left,
    die,
    quickly,
    saving,
)
from support.fitting import Task, assert_close, fit, make_trainer, speed, stage_3
from support.ranks import on_ranks, outcomes_on_ranks, rank

from speed_strategy import CheckpointError, SpeedStrategy
from speed_strategy.checkpoint import storage
from speed_strategy.checkpoint.location import Location
from speed_strategy.zero import cpu_runtime, failure
from speed_strategy.zero.optim import sharded_optimizer
from speed_strategy.zero.params import init
from speed_strategy.zero.params.replicated import Weights

KILLED = (False, "died with status -9")


@each_once(hook=HOOKS, stage=STAGES)
def test_weights_are_exact_and_saved_after_an_exception_on_one_rank(hook, stage, tmp_path):
    failing = 0 if hook == "on_before_optimizer_step" else 1
    on_ranks(2, lambda: assert_exact_after_an_exception(tmp_path, stage, hook, [failing]))


@pytest.mark.parametrize("stage", slow_except(STAGES, 2))
def test_weights_are_exact_and_saved_after_an_exception_on_all_ranks(stage, tmp_path):
    on_ranks(2, lambda: assert_exact_after_an_exception(tmp_path, stage, "in backward", [0, 1]))


@pytest.mark.parametrize(
    ("size", "options"), [(2, {"checkpoint": "sharded", "background_save": True}), (4, {"shard_size": 2})]
)
def test_one_failing_rank_gives_a_single_file_whatever_the_options(size, options, tmp_path):
    on_ranks(size, lambda: assert_exact_after_an_exception(tmp_path, 3, "in backward", [size - 1], options))


def test_ranks_that_fail_together_save_shards_and_can_go_on(tmp_path):
    def run():
        with pytest.raises(KeyError):
            fit(Fails("on_train_batch_start", [0, 1]), stage_3(checkpoint="sharded"), **saving(tmp_path))
        assert (tmp_path / "step=2.ckpt").is_dir()
        resumed = fit(Task(), stage_3(), tmp_path / "step=2.ckpt", max_steps=4)
        assert_close(resumed.state_dict(), fit(Task(), stage_3(), max_steps=4).state_dict(), 0)

    on_ranks(2, run)


def test_rank_that_is_stopped_in_a_collective_of_its_own_says_by_whom():
    def run():
        with quickly(), patch.object(cpu_runtime._log, "error") as log, pytest.raises((KeyError, RuntimeError)):
            fit(Fails("on_train_batch_end", [1]), speed())
        return [call.args[0] % call.args[1:] for call in log.call_args_list]

    (stopped,), (failing,) = on_ranks(2, run)
    assert "has lost rank 1, which has failed" in stopped and "Rank 1 has failed, and is stopping" in failing


def test_rank_that_is_slow_to_fail_keeps_the_users_process_group():
    def fail_in_turn():
        time.sleep(1.5 * rank())
        raise KeyError

    def run():
        with quickly(), pytest.raises(KeyError):
            fit(Fails("on_train_batch_start", [0, 1], fail_in_turn), speed())
        dist.all_reduce(total := torch.ones(1))
        return total.item()

    assert on_ranks(2, run) == [2, 2]


def test_failing_rank_waits_only_so_long_for_one_that_is_stuck(tmp_path):
    def act():
        while rank() == 1 and not (tmp_path / "done").exists():
            time.sleep(0.05)
        raise KeyError

    def run():
        expected = fit(Task(), stage_3(), max_steps=2).state_dict()
        task = Fails("on_train_batch_start", [0, 1], act)
        with quickly(), patch.object(failure, "_PATIENCE", 2), pytest.raises(KeyError):
            fit(task, stage_3(), **saving(tmp_path))
        if rank() == 0:
            assert_close(torch.load(tmp_path / "step=2.ckpt")["state_dict"], expected, 0)
            (tmp_path / "done").touch()
            die()

    assert outcomes_on_ranks(2, run, 60) == [KILLED, (True, None)]


@pytest.mark.parametrize("ranks", [[0, 1], [1]])
def test_large_model_in_files_is_exact_after_an_exception(ranks):
    def built_late(task):
        model, task.model = task.model, None

        def configure_model():
            torch.manual_seed(0)
            task.model = type(model)()

        task.configure_model = configure_model
        return task

    def run():
        init._SMALL_MODEL = 0
        expected = fit(built_late(Task()), stage_3(), max_steps=2).state_dict()
        task = built_late(Fails("on_before_optimizer_step", ranks))
        with quickly(), pytest.raises((KeyError, RuntimeError)):
            fit(task, stage_3())
        assert hasattr(task.model.first.weight.untyped_storage(), "_speed_mapped")
        assert_close(task.state_dict(), expected, 0)

    on_ranks(2, run)


@each_once(stage=STAGES, ranks=[[0, 1], [1]])
def test_ctrl_c_stops_all_ranks_at_the_end_of_the_batch(stage, ranks, tmp_path):
    def interrupting(*args):
        if rank() in ranks and task.global_step == 2 and not sent:
            sent.append(signal.raise_signal(signal.SIGINT))
        elif task.global_step > 2:
            raise AssertionError("The interrupt was lost.")
        launch(*args)

    launch, sent, task = sharded_optimizer.launch, [], Task()

    def run():
        signal.signal(signal.SIGINT, signal.default_int_handler)
        expected = fit(Task(), STAGES[stage](), max_steps=3, precision="bf16-mixed").state_dict()
        with quickly(), patch.object(sharded_optimizer, "launch", interrupting), pytest.raises(SystemExit):
            fit(task, STAGES[stage](), precision="bf16-mixed", **saving(tmp_path))
        assert_close(task.state_dict(), expected, 0)
        (path,) = tmp_path.iterdir()
        assert_close(torch.load(path)["state_dict"], expected, 0)
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler

    on_ranks(2, run)


def test_ctrl_c_on_one_device_lets_an_update_end():
    def interrupting(*args):
        signal.raise_signal(signal.SIGINT)
        launch(*args)

    class Pauses(Task):
        def on_train_batch_end(self, *_):
            for _ in range(3000):
                time.sleep(0.01)

    launch = sharded_optimizer.launch

    def run():
        signal.signal(signal.SIGINT, signal.default_int_handler)
        expected, task = fit(Task(), speed(), max_steps=1).state_dict(), Pauses()
        with patch.object(sharded_optimizer, "launch", interrupting), pytest.raises(SystemExit):
            fit(task, speed())
        assert_close(task.state_dict(), expected, 0)

    on_ranks(1, run)


def test_error_in_the_save_after_an_error_still_leaves_exact_weights(tmp_path):
    def run():
        expected, task = fit(Task(), stage_3(), max_steps=2).state_dict(), Fails("in backward", [1])
        with quickly(), pytest.raises([CheckpointError, KeyError][rank()]):
            fit(task, stage_3(), **saving(tmp_path / "file" / "folder"))
        assert task.trainer.strategy.runtime.engine is None
        assert_close(task.state_dict(), expected, 0)

    (tmp_path / "file").touch()
    on_ranks(2, run, timeout=60)


def test_failure_in_the_middle_of_an_update_leaves_each_weight_of_one_step_or_the_next(tmp_path):
    def run():
        before, after = (fit(Task(), speed(), max_steps=n, precision="bf16-mixed").state_dict() for n in (2, 3))
        task, distribute_update = Task(), Weights.distribute_update

        def failing(weights, stepped):
            if rank() == 1 and task.global_step == 2:
                raise MemoryError
            return distribute_update(weights, stepped)

        warns = pytest.warns(UserWarning, match="no optimizer state, because the run failed in the middle")
        with (
            quickly(),
            patch.object(Weights, "distribute_update", failing),
            warns,
            pytest.raises((MemoryError, RuntimeError)),
        ):
            fit(task, speed(), precision="bf16-mixed", **saving(tmp_path))
        for name, value in task.state_dict().items():
            assert ((value == before[name]) | (value == after[name])).all()
        assert "optimizer_states" not in torch.load(tmp_path / "step=2.ckpt")

    on_ranks(2, run)


@pytest.mark.parametrize(
    ("stage", "hook", "dead", "lost"),
    [
        slow(2, "in backward", 1, (2, 0)),
        (2, "on_train_batch_end", 0, (2, 0)),
        (3, "on_train_batch_start", 2, (0, 1)),
        slow(3, "on_before_optimizer_step", 1, (0, 2)),
    ],
)
def test_survivors_of_a_killed_rank_save_what_is_left(stage, hook, dead, lost, tmp_path):
    outcomes = outcomes_on_ranks(3, lambda: assert_survivors_save_what_is_left(tmp_path, stage, hook, dead), 60)
    assert outcomes == [KILLED if index == dead else (True, lost) for index in range(3)]
    with pytest.warns(UserWarning, match=r"after\.ckpt has no optimizer state and \d weights"):
        storage.inspect(Location.of(tmp_path / "after.ckpt"))


@pytest.mark.parametrize("save_last", [True, "link"])
def test_weights_only_checkpoint_takes_the_place_of_no_other(save_last, tmp_path):
    def run():
        options = saving(tmp_path, save_last=save_last, every_n_train_steps=2)
        with quickly(), pytest.warns(UserWarning, match="has died"), pytest.raises(RuntimeError):
            fit(Fails("on_train_batch_end", [1], die), speed(), **options)

    assert outcomes_on_ranks(2, run, 60) == [(True, None), KILLED]
    resumable = {path.name: "optimizer_states" in torch.load(path) for path in tmp_path.iterdir()}
    others = {"weights-only-last.ckpt": False} if save_last is True else {}
    assert resumable == {"step=2.ckpt": True, "last.ckpt": True, "step=3.ckpt": False} | others
    trainer = make_trainer(SpeedStrategy(), max_steps=3, **saving(tmp_path, save_last=True))
    trainer.fit(Task(), ckpt_path="last")
    assert trainer.ckpt_path.endswith("/last.ckpt") and trainer.global_step == 3


def test_under_fabric_the_others_raise_and_can_still_read_the_weights():
    def run():
        fabric = weaving.launched(weaving.speed("stage 3"))
        model, optimizer = weaving.set_up(fabric)
        weaving.train(fabric, model, optimizer, range(2))
        expected = {name: value.clone() for name, value in model.state_dict().items()}
        with quickly():
            if rank() == 0:
                with pytest.raises(RuntimeError):
                    weaving.train(fabric, model, optimizer, range(2, 4))
                assert_close(model.state_dict(), expected, 0)
            fabric.strategy._leave(failed=True)  # As the process would on its way out.

    on_ranks(2, run)

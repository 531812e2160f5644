"""The trainer and all that it holds pickle during and after a fit, as under DDP, and the fit goes on as it would."""

import copy
import pickle
from functools import partial
from unittest.mock import patch

import pytest
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from support import curricula, weaving
from support.cases import slow
from support.fitting import Task, assert_close, fit, make_trainer, oracle, outcome, speed, stage_3
from support.live_ranks import on_live_ranks
from support.models import MLP, Llama
from support.pickling import Copying, Frozen, Guessing, Spawning, Validated, copy_of
from support.ranks import on_ranks
from support.saving import BACKGROUND, SaveAt

import speed_strategy.lightning as adapter
from speed_strategy.zero.params import init


def validated(strategy, data, model=Llama, **options):
    task, options = Validated(model), {"max_steps": 3, "val_check_interval": 2, "num_sanity_val_steps": 0} | options
    make_trainer(strategy, **options).fit(task, data)
    return task


@pytest.mark.parametrize("ranks", [slow(1), 2])
@pytest.mark.parametrize(
    ("make", "precision"),
    [slow(speed, "32-true"), (speed, "bf16-mixed"), (partial(stage_3, **BACKGROUND), "32-true")],
    ids=["fp32", "bf16", "stage 3"],
)
def test_copies_have_ddps_weights_and_change_nothing(make, precision, ranks, tmp_path):
    def train(strategy, *copying, **options):
        saver = ModelCheckpoint(tmp_path, save_last="link", every_n_train_steps=2, enable_version_counter=False)
        callbacks = [*copying, saver, adapter.Monitor(peak_flops=1e12), adapter.ShardedEMA()]
        model = partial(Llama, layers=1)
        task = validated(strategy, Spawning(), model, callbacks=callbacks, enable_checkpointing=True, **options)
        for each in copying:
            each.look(task.trainer)
            assert_close(copy.deepcopy(task.trainer).lightning_module.state_dict(), task.state_dict(), 0)
        return outcome(task)

    def run():
        train(oracle(), expected := Copying())
        copied = train(make(), actual := Copying(), precision=precision)
        assert_close(copied, train(make(), precision=precision), 0)
        # Later weights are those of another precision.
        count = None if precision == "32-true" else 3
        assert_close(actual.seen[:count], expected.seen[:count])

    on_live_ranks(ranks, run)


def test_a_copy_of_the_precision_plugin_leaves_the_model_behind():
    copies = []
    copying = LambdaCallback(on_train_start=lambda trainer, _: copies.append(pickle.dumps(trainer.precision_plugin)))
    task = fit(Task(), speed(), max_steps=1, precision="bf16-mixed", callbacks=[copying])
    assert copies == [pickle.dumps(task.trainer.precision_plugin)]
    assert pickle.loads(copies[0]).precision == "bf16-mixed"


def test_a_spawned_worker_gets_the_trainer():
    """The weights that are 16-bit or sharded go as copies that are made for the purpose."""

    def run():
        make = partial(validated, model=MLP, precision="bf16-mixed")
        spawned = make(speed(), Spawning(num_workers=1, multiprocessing_context="spawn"))
        assert len(spawned.seen) == 1
        assert_close(outcome(spawned), outcome(make(speed(), Spawning())), 0)

    on_ranks(1, run)


def test_pickling_for_a_worker_leaves_in_place_what_other_ranks_may_be_reading():
    def run():
        moved = []

        def look(trainer, *_):
            copy_of(trainer.optimizers)
            shards = trainer.strategy.runtime.engine.partition.sharded[trainer.optimizers[0]].state.shards
            moved.extend(value.is_shared() for state in shards.values() for value in state.values())

        fit(Task(), speed(), max_steps=1, callbacks=[LambdaCallback(on_train_batch_end=look)])
        assert moved and not any(moved)

    on_live_ranks(2, run)


def test_the_trainer_of_a_large_model_pickles_without_the_state_that_has_stayed_sharded():
    def run():
        with patch.object(init, "_SMALL_MODEL", 0):
            task = fit(Task(), stage_3(), max_steps=2)
        twin = copy_of(task.trainer)
        assert_close(twin.lightning_module.state_dict(), task.state_dict(), 0)
        assert not twin.optimizers and task.trainer.optimizers

    on_live_ranks(2, run)


def test_the_trainer_pickles_while_it_resumes_without_frozen_weights(tmp_path):
    first = fit(Frozen(), speed(save_frozen=False), max_steps=2, callbacks=[SaveAt(tmp_path / "saved", 2)])
    assert_close(fit(Frozen(), speed(save_frozen=False), tmp_path / "saved", max_steps=3).seen, first.state_dict(), 0)


@pytest.mark.parametrize("strategy", ["auto", "speed"])
def test_data_callbacks_pickle(strategy):
    def train(*copying):
        scaled = {"lr_scaling": "linear", "base_batch_size": 8}
        callbacks = [*curricula.techniques(adapter, "curriculum+budget+truncate", **scaled), *copying]
        return fit(Guessing(), strategy, max_steps=3, callbacks=callbacks)

    task = train(Copying())
    assert_close(outcome(task), outcome(train()), 0)
    twin = copy_of(task.trainer)
    assert twin.callbacks[0].tokens == task.trainer.callbacks[0].tokens > 0
    assert len(twin.train_dataloader.dataset) == curricula.SAMPLES


def test_token_dropping_pickles():
    def train(*copying):
        dropping = adapter.TokenDropping({"start": 4, "end": 12, "steps": 4, "multiple_of": 2})
        return outcome(fit(Task(partial(Llama, layers=3)), "speed", max_steps=2, callbacks=[dropping, *copying]))

    assert_close(train(Copying()), train(), 0)


@pytest.mark.parametrize("ranks", [slow(1), 2])
@pytest.mark.parametrize(("mode", "precision"), [("speed", "32-true"), ("stage 3", "32-true"), ("speed", "bf16-mixed")])
def test_fabric_and_its_models_pickle(mode, precision, ranks):
    def train(strategy, copies, precision="32-true"):
        fabric = weaving.launched(strategy, precision=precision)
        model, optimizer = weaving.set_up(fabric, partial(Llama, layers=1))
        seen = []
        for step in range(2):
            weaving.train(fabric, model, optimizer, [step])
            if copies:
                twin, module, inner = copy_of((fabric, model.module, optimizer.optimizer))
                assert twin.world_size == ranks
                seen.append([module.state_dict(), inner.state_dict()["state"]])
        result = copy.deepcopy(weaving.state_of(model, optimizer))
        fabric.strategy.teardown()
        return result, seen

    def run():
        result, seen = train(weaving.speed(mode), True, precision)
        assert_close(result, train(weaving.speed(mode), False, precision)[0], 0)
        if precision == "32-true":
            assert_close(seen, train(oracle(), copies=True)[1])

    on_ranks(ranks, run)

"""A fit changes no more of its process's environment than the same fit under Lightning's own strategy."""

import os
import sys
import warnings
from contextlib import nullcontext

import pytest
import torch
from support.fitting import Task, fit, oracle, speed
from support.hosts import on_hosts
from support.ranks import on_ranks

from speed_strategy import SpeedStrategy
from speed_strategy.checkpoint.sharded.writing import Save
from speed_strategy.hosts import environment
from speed_strategy.zero.state_dict.sharded import ShardedStateDict


def changes_by(function):
    before = dict(os.environ)
    function()
    return {name: os.environ.get(name) for name, _ in before.items() ^ os.environ.items()}


class Failing(Task):
    def on_train_batch_end(self, *_):
        raise KeyError


@pytest.mark.parametrize(("world", "fails"), [(1, False), (2, False), (2, True)])
def test_a_fit_with_threads_set_in_code_leaves_no_more_than_lightning_does(world, fails):
    def train(strategy):
        with pytest.raises(KeyError) if fails else nullcontext():
            fit(Failing() if fails else Task(), strategy, max_steps=1)

    def changes(make_strategy):
        os.environ.pop("OMP_NUM_THREADS", None)
        torch.set_num_threads(os.cpu_count() + 1)
        return changes_by(lambda: train(make_strategy()))

    for ours, lightnings in zip(*(on_ranks(world, lambda s=s: changes(s)) for s in (speed, oracle)), strict=True):
        assert ours.items() <= lightnings.items()


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
def test_ranks_that_lightning_starts_get_the_threads_set_in_code():
    threads = os.cpu_count() + 1

    class Counting(Task):
        def on_train_start(self):
            assert torch.get_num_threads() == threads

    def run():
        os.environ.pop("OMP_NUM_THREADS", None)
        torch.set_num_threads(threads)
        return changes_by(lambda: fit(Counting(), SpeedStrategy(start_method="fork"), devices=2, max_steps=1))

    # Lightning's launcher leaves the port that it has found.
    assert on_ranks(1, run)[0].keys() == {"MASTER_PORT"}


def test_a_sharded_save_warns_of_nothing_and_leaves_the_warning_filters_alone(tmp_path):
    save = Save.plan({"weight": torch.ones(3)}, tmp_path / "folder", ShardedStateDict(), 0, 1, lambda value: value)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        before = list(warnings.filters)
        save.write()
        assert warnings.filters == before


def test_a_fit_on_two_hosts_leaves_what_ddp_does(hosts):
    def run():
        ours = changes_by(lambda: fit(Task(), speed(), num_nodes=2, devices=1, max_steps=1))
        # DDP can use the default group that the first fit has left, though it could not have made it.
        return ours, changes_by(lambda: fit(Task(), "ddp", num_nodes=2, devices=1, max_steps=1))

    for ours, lightnings in on_hosts(hosts, 1, run):
        assert ours == lightnings


def test_variables_are_put_back_as_they_were(monkeypatch):
    monkeypatch.setenv("SPEED_TEST_SET", "old")
    monkeypatch.setenv("SPEED_TEST_EMPTY", "")
    before = dict(os.environ)
    environment.set_for_run(SPEED_TEST_SET="new", SPEED_TEST_EMPTY="new", SPEED_TEST_UNSET="new")
    environment.set_for_run(SPEED_TEST_UNSET="newer")
    assert [os.environ[f"SPEED_TEST_{name}"] for name in ("SET", "EMPTY", "UNSET")] == ["new", "new", "newer"]
    environment.restore()
    assert dict(os.environ) == before


@pytest.mark.parametrize("before", [None, "old"])
@pytest.mark.parametrize("meanwhile", [None, "the user's"])
def test_variable_that_the_user_changes_during_a_run_stays_so(monkeypatch, before, meanwhile):
    def put(value):
        if value is None:
            os.environ.pop("SPEED_TEST", None)
        else:
            os.environ["SPEED_TEST"] = value

    monkeypatch.setenv("SPEED_TEST", "")  # So that it is removed afterwards.
    put(before)
    environment.set_for_run(SPEED_TEST="ours")
    put(meanwhile)
    environment.restore()
    assert os.environ.get("SPEED_TEST") == meanwhile

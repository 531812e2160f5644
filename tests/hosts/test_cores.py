"""Threads and cores on real ranks."""

import logging
import os
import subprocess
import sys
from contextlib import nullcontext
from dataclasses import replace

import pytest
import torch
from lightning.fabric import Fabric
from support.fitting import Task, fit, speed
from support.models import MLP
from support.ranks import on_ranks, rank
from torch.utils.data import DataLoader

from speed_strategy import _logging
from speed_strategy.hosts import cores, thread_count
from speed_strategy.hosts.roster import Roster
from speed_strategy.hosts.topology import Core, allowed_cpus, read_cores
from speed_strategy.zero import cpu_runtime

CORES = read_cores(allowed_cpus())
binds = pytest.mark.skipif(
    sys.platform != "linux" or len(CORES) < 2 or len({core.kind for core in CORES}) > 1,
    reason="needs Linux and two cores of one kind",
)
EIGHT = tuple(Core(name=index, cpus=(index, index + 8)) for index in range(8))


def placement():
    return torch.get_num_threads(), allowed_cpus()


class Watched(Task):
    def on_train_start(self):
        self.seen = [placement(), self.trainer.strategy.runtime.engine.cpu_runtime.cores.description]


def as_if_nothing_were_set(threads):
    """The pool sets the threads of its ranks. With `threads`, this is a process as torch starts it."""
    os.environ.pop("OMP_NUM_THREADS", None)
    thread_count._given, thread_count._threads_at_import = None, threads
    torch.set_num_threads(threads)
    cores.read_limits = dict


@binds
@pytest.mark.parametrize("fails", [False, True])
def test_ranks_divide_the_cores_until_teardown(fails):
    class Loading(Watched):
        def on_train_batch_end(self, *_):
            (self.forked,) = DataLoader(
                [0], num_workers=1, collate_fn=lambda _: allowed_cpus(), multiprocessing_context="fork"
            )
            self.spawned = subprocess.Popen(["sleep", "60"])
            if fails:
                raise KeyError

    def run():
        as_if_nothing_were_set(len(CORES))
        # Lightning's launcher sets the threads before any strategy has a say.
        before, task = (len(allowed_cpus()) // 2, allowed_cpus()), Loading()
        with pytest.raises(KeyError) if fails else nullcontext():
            fit(task, speed(), max_steps=1)
        outlasting = os.sched_getaffinity(task.spawned.pid)
        task.spawned.kill()
        assert placement() == before
        assert all(os.sched_getaffinity(int(thread)) == before[1] for thread in os.listdir("/proc/self/task"))
        assert task.forked == outlasting == before[1]
        return task.seen

    ((threads, first), line), ((other_threads, second), _) = on_ranks(2, run)
    assert not first & second
    assert first | second == allowed_cpus()
    assert threads == other_threads >= len(CORES) // 2 * 7 / 8
    assert "per rank, bound to CPUs " in line


@binds
def test_fabric_divides_them_too():
    def run():
        as_if_nothing_were_set(len(CORES))
        before, fabric, model = placement(), Fabric(accelerator="cpu", devices=2, strategy="speed"), MLP()
        fabric.launch()
        fabric.setup_optimizers(torch.optim.SGD(fabric.setup(model).parameters()))
        during = allowed_cpus()
        fabric.strategy.teardown()
        assert allowed_cpus() == before[1]
        return during

    first, second = on_ranks(2, run)
    assert first | second == allowed_cpus()
    assert not first & second


def test_a_count_set_in_code_outlasts_lightnings_launcher():
    def run():
        as_if_nothing_were_set(len(CORES))
        before = allowed_cpus()
        torch.set_num_threads(len(CORES) + 1)
        for _ in range(2):
            seen = fit(Watched(), speed(), max_steps=1).seen
            assert seen == [(len(CORES) + 1, before), f"{len(CORES) + 1} threads per rank, as you have set"]
            assert "OMP_NUM_THREADS" not in os.environ

    on_ranks(2, run)


def test_threads_rise_above_a_launchers_default_and_keep_within_the_limit():
    def run():
        as_if_nothing_were_set(1)
        thread_count._given = os.environ["OMP_NUM_THREADS"] = "1"
        thread_count._is_torchruns = lambda _: True
        cores.read_cores = lambda _: tuple(replace(core, name=core.name + 8 * rank()) for core in EIGHT)
        cores.read_limits = lambda: {"container": 6.5}
        before = placement()
        (threads, cpus), line = fit(Watched(), speed(), max_steps=1).seen
        assert (threads, cpus, placement()) == (3, before[1], before)
        return line

    line = "3 threads per rank, the most within the cgroup's CPU limit, on the CPUs that the launcher gave it"
    assert on_ranks(2, run) == [line] * 2


@pytest.mark.parametrize(("variables", "threads"), [({}, 4), ({"MPI_LOCALNRANKS": "1"}, 8)])
def test_a_lone_rank_keeps_off_the_efficiency_cores_that_torch_leaves_out(variables, threads):
    def run():
        as_if_nothing_were_set(1 if variables else 4)
        os.environ.update(variables)
        cores.read_cores = lambda _: tuple(replace(core, kind="atom" * (core.name >= 4)) for core in EIGHT)
        divided = cores.Cores(Roster(0, lambda value: [value]), lambda value: [value])
        return torch.get_num_threads(), divided.description

    assert on_ranks(1, run) == [(threads, f"{threads} threads per rank, on 8 cores")]


def test_a_fit_needs_no_list_of_the_hosts_addresses(monkeypatch):
    def forbidden():
        raise PermissionError

    monkeypatch.setattr("psutil.net_if_addrs", forbidden)
    assert fit(Task(), speed(), max_steps=1).trainer.global_step == 1


TORCHRUN = {"TORCHELASTIC_RUN_ID": "none", "OMP_NUM_THREADS": "1"}


@pytest.mark.parametrize(
    ("inherited", "launchers", "later", "at_import", "now", "chosen"),
    [
        pytest.param({}, {}, {}, 8, 8, False, id="nothing"),
        pytest.param({}, {}, {}, 8, 2, True, id="set_num_threads"),
        pytest.param({"OMP_NUM_THREADS": "4"}, {}, {}, 4, 4, True, id="variable, as Lightning would set it"),
        pytest.param({"OMP_NUM_THREADS": "4,2"}, {}, {}, 4, 4, True, id="variable with levels"),
        pytest.param({}, {}, {"OMP_NUM_THREADS": "4"}, 8, 4, False, id="Lightning"),
        pytest.param({}, {}, {"OMP_NUM_THREADS": "4"}, 8, 3, True, id="Lightning, then set_num_threads"),
        pytest.param({}, {}, {"OMP_NUM_THREADS": "1"}, 8, 1, True, id="variable set in code"),
        pytest.param({"MKL_NUM_THREADS": "2"}, {}, {}, 8, 8, True, id="MKL"),
        pytest.param({"OMP_PROC_BIND": "close"}, {}, {}, 8, 8, True, id="OpenMP binds"),
        pytest.param({"KMP_AFFINITY": "disabled"}, {}, {}, 8, 8, False, id="OpenMP doesn't bind"),
        pytest.param(TORCHRUN, {}, {}, 1, 1, False, id="torchrun"),
        pytest.param(TORCHRUN, {"OMP_NUM_THREADS": "1"}, {}, 1, 1, True, id="variable given to torchrun"),
        pytest.param(TORCHRUN, {}, {}, 2, 2, True, id="torchrun, then set_num_threads"),
        pytest.param(TORCHRUN | {"OMP_NUM_THREADS": "16", "LT_CLI_USED": "1"}, {}, {}, 8, 8, False, id="fabric run"),
        pytest.param({"OMPI_COMM_WORLD_LOCAL_SIZE": "4"}, {}, {}, 1, 1, False, id="MKL under Open MPI"),
        pytest.param({"MPI_LOCALNRANKS": "4"}, {}, {}, 1, 1, False, id="MKL under MPICH or Intel MPI"),
        pytest.param({"MPI_LOCALNRANKS": "4"}, {}, {}, 1, 3, True, id="MPICH, then set_num_threads"),
        pytest.param({}, {}, {}, 2, 2, sys.platform == "linux", id="set_num_threads before the import"),
    ],
)
def test_the_users_count_is_told_from_a_default(monkeypatch, inherited, launchers, later, at_import, now, chosen):
    monkeypatch.setattr(os, "environ", inherited | later)
    monkeypatch.setattr("psutil.Process.environ", lambda _: launchers)
    monkeypatch.setattr(thread_count, "_given", inherited.get("OMP_NUM_THREADS"))
    monkeypatch.setattr(thread_count, "_threads_at_import", at_import)
    monkeypatch.setattr(torch, "get_num_threads", lambda: now)
    found = thread_count.is_chosen(EIGHT, 4)
    monkeypatch.undo()
    assert found == chosen


def test_a_count_that_is_set_before_the_adapter_is_first_used_is_the_users():
    script = """
import os, speed_strategy, lightning, torch
torch.set_num_threads(os.cpu_count() + 1)
from speed_strategy.hosts import thread_count, topology
assert thread_count.is_chosen(topology.read_cores(topology.allowed_cpus()), 1)
"""
    environment = {name: value for name, value in os.environ.items() if not name.endswith("_NUM_THREADS")}
    subprocess.run([sys.executable, "-c", script], env=environment, check=True, timeout=200)


@pytest.mark.parametrize(
    ("precision", "has_bf16", "warnings"),
    [("bf16-mixed", False, 1), ("bf16-true", False, 1), ("32-true", False, 0), ("bf16-mixed", True, 0)],
)
def test_bf16_without_its_instructions_is_warned_of_once(monkeypatch, caplog, precision, has_bf16, warnings):
    monkeypatch.setattr(cpu_runtime, "cpu_multiplies_bf16", lambda: has_bf16)
    monkeypatch.setattr(_logging, "_given", set())
    for _ in range(2):
        fit(Task(), speed(), max_steps=1, precision=precision)
    found = [record for record in caplog.records if "no bf16 instructions, so bf16 saves memory" in record.getMessage()]
    assert [record.levelno for record in found] == [logging.WARNING] * warnings

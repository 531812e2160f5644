"""Two hosts under the real torchrun, and under mpirun and SLURM where those are installed."""

import importlib.util
import os
import shlex
import shutil
import sys
import time
from pathlib import Path

import pytest
import torch
from support.fitting import assert_close
from support.ranks import on_ranks
from support.recipes import TEXT, TINY_RECIPE

from speed_strategy.cli.main import main

ARGUMENTS = ["run", "tiny.yaml", "trainer.devices=auto", "sample.max_new_tokens=0"]
COMMAND = [sys.executable, "-m", "speed_strategy", *ARGUMENTS]


@pytest.fixture
def folder(hosts):
    (hosts[0].shared / "text.txt").write_text(TEXT, encoding="utf-8")
    (hosts[0].shared / "tiny.yaml").write_text(TINY_RECIPE, encoding="utf-8")
    return hosts[0].shared


def assert_matches_one_host(folder, *overrides, tolerance=0):
    def run():
        os.chdir(folder)
        assert main([*ARGUMENTS, *overrides, "output_dir=one"]) == 0

    on_ranks(2, run)
    (actual,), (expected,) = (folder.glob(f"{name}/tiny-*/last.ckpt") for name in ("runs", "one"))
    assert_close(torch.load(actual)["state_dict"], torch.load(expected)["state_dict"], tolerance)


def torchrun(hosts, pythons, *arguments, **environment):
    """With `--rdzv-backend=c10d`, torchrun itself would outlast a cut link for as long as TCP keeps trying."""
    command = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", f"--master-addr={hosts[0].name}"]
    return [
        host.start(*command, f"--node-rank={node}", *arguments, PYTHON_EXEC=python, **environment)
        for node, (host, python) in enumerate(zip(hosts, pythons, strict=True))
    ]


def test_a_killed_rank_restarts_from_the_last_checkpoint_to_the_same_weights(hosts, folder, python):
    overrides = "trainer.max_steps=40", "trainer.checkpoint_every_n_steps=7"
    jobs = torchrun(hosts, [python] * 2, "--max-restarts=1", *COMMAND[1:], *overrides, "resume=true")
    while not any(folder.glob("runs/*/last.ckpt")):
        assert jobs[0].process.poll() is None, jobs[0].output
        time.sleep(0.01)
    (rank,) = (process for process in hosts[1].processes() if process.ppid() == jobs[1].process.pid)
    rank.kill()
    assert [job.wait() for job in jobs] == [0, 0]
    assert "has lost a rank on host-b (rank 1)" in jobs[0].output
    assert "Continuing from step" in jobs[0].output
    assert [host.processes() for host in hosts] == [[], []]
    assert_matches_one_host(folder, *overrides)


def test_a_cut_link_ends_the_job_on_both_hosts(hosts, python):
    # Only a real interpreter can tell where its thread count came from, which is checked on the first host.
    script = Path(__file__).with_name("launched.py")
    jobs = torchrun(hosts, [sys.executable, python], "--nproc-per-node=2", script, OMP_NUM_THREADS=None)
    assert all(job.wait() != 0 for job in jobs)
    print(f"It ended {time.time() - (hosts[0].shared / 'cut').stat().st_mtime:.1f} s after the cut.")
    assert "the link to host-b (ranks 2-3) is down" in jobs[0].output
    assert "the link to host-a (ranks 0-1) is down" in jobs[1].output
    assert [host.processes() for host in hosts] == [[], []]
    assert [host.files_in("/dev/shm") for host in hosts] == [[], []]
    # torchrun's OMP_NUM_THREADS=1 is not the user's.
    assert "per rank" in jobs[0].output
    assert "as you have set" not in jobs[0].output


@pytest.mark.skipif(
    not (shutil.which("mpirun") and importlib.util.find_spec("mpi4py")), reason="needs Open MPI, mpi4py"
)
def test_mpirun_matches_one_host(hosts, folder):
    # In place of ssh.
    (agent := folder / "agent").write_text(f'#!/bin/sh\nshift\nexec {shlex.join(hosts[1].entering)} sh -c "$*"\n')
    agent.chmod(0o700)
    settings = {"plm_rsh_agent": agent, "oob_tcp_if_include": "cable", "btl_tcp_if_include": "cable", "btl": "tcp,self"}
    job = hosts[0].start(
        *["mpirun", "--allow-run-as-root", "--host", "host-a,host-b", "--bind-to", "none", *COMMAND],
        **{f"OMPI_MCA_{name}": value for name, value in settings.items()},
        OMP_NUM_THREADS=None,
    )
    assert job.wait() == 0
    assert "through gloo, on 2 hosts" in job.output
    assert "as you have set" not in job.output
    # These ranks have more threads than the ones that they are compared with.
    assert_matches_one_host(folder, tolerance=1e-5)


SLURM_CONF = """
ClusterName=test
SlurmctldHost=host-a({first.address})
SlurmUser=root
AuthType=auth/none
CredType=cred/none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
ReturnToService=2
SlurmdParameters=config_overrides
StateSaveLocation={first.local}/state
SlurmdSpoolDir={first.local}/spool
SlurmctldPidFile={first.local}/slurmctld.pid
SlurmdPidFile={first.local}/slurmd.pid
NodeName=host-a NodeAddr={first.address} CPUs=1
NodeName=host-b NodeAddr={second.address} CPUs=1
PartitionName=all Nodes=ALL Default=YES State=UP
"""


@pytest.mark.skipif(not all(map(shutil.which, ("slurmctld", "slurmd", "sbatch"))), reason="needs SLURM")
def test_slurm_matches_one_host(hosts, folder, monkeypatch):
    (folder / "slurm.conf").write_text(SLURM_CONF.format(first=hosts[0], second=hosts[1]))
    monkeypatch.setenv("SLURM_CONF", str(folder / "slurm.conf"))
    hosts[0].start("slurmctld", "-D")
    time.sleep(1)
    for host in hosts:
        host.start("slurmd", "-D")
    options = ["--wait", "--nodes=2", "--ntasks-per-node=1", "--output=job.log"]
    assert hosts[0].start("sbatch", *options, f"--wrap=srun {shlex.join(COMMAND)}").wait() == 0, _log(folder)
    assert "through gloo, on 2 hosts" in _log(folder)
    assert_matches_one_host(folder)


def _log(folder):
    return (folder / "job.log").read_text()

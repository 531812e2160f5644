"""Ways of starting ranks that would hang under DDP."""

import pytest
from lightning.fabric import Fabric
from lightning.pytorch import Trainer

import speed_strategy  # noqa: F401

BATCH_SCRIPT = {"SLURM_JOB_ID": "7", "SLURMD_NODENAME": "node1", "SLURM_NTASKS": "2", "SLURM_NTASKS_PER_NODE": "2"}
BATCH_SCRIPT |= {"SLURM_PROCID": "0", "SLURM_LOCALID": "0", "SLURM_NODEID": "0"}


@pytest.mark.parametrize("trainer", [Trainer, Fabric])
@pytest.mark.parametrize(
    ("variables", "message", "remedy"),
    [
        (BATCH_SCRIPT, "2 tasks, but its script started this process without srun", ("SLURM_STEP_ID", "0")),
        # Each process of mpirun's may be a job of its own, as in a sweep.
        ({"OMPI_COMM_WORLD_SIZE": "2", "OMPI_COMM_WORLD_LOCAL_SIZE": "2"}, "mpi4py", ("OMPI_COMM_WORLD_SIZE", "3")),
    ],
    ids=["no srun", "no mpi4py"],
)
def test_ranks_that_could_not_meet_are_refused(monkeypatch, trainer, variables, message, remedy):
    monkeypatch.setattr("lightning.fabric.plugins.environments.mpi._MPI4PY_AVAILABLE", False)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(RuntimeError, match=message):
        trainer(strategy="speed", accelerator="cpu", devices=2)
    monkeypatch.setenv(*remedy)
    assert trainer(strategy="speed", accelerator="cpu", devices=2).strategy.num_processes == 2

"""What a launcher that has started this process says of the other ranks."""

import os
from dataclasses import dataclass


@dataclass(frozen=True)
class Launch:
    launcher: str
    ranks: int
    ranks_here: int


def find_launch() -> Launch | None:
    """None if this process starts the other ranks. The order is Lightning's: torchrun may run under srun."""
    names = os.environ
    # Composer's launcher sets these, as torchrun does.
    if {"LOCAL_WORLD_SIZE", "WORLD_SIZE"} <= names.keys() and {"RANK", "TORCHELASTIC_RUN_ID"} & names.keys():
        return Launch("torchrun", int(names["WORLD_SIZE"]), int(names["LOCAL_WORLD_SIZE"]))
    # Lightning takes a job with one of these names for a shell.
    if "SLURM_NTASKS" in names and names.get("SLURM_JOB_NAME") not in ("bash", "interactive"):
        ranks = int(names["SLURM_NTASKS"])
        return Launch("SLURM", ranks, -(-ranks // int(names.get("SLURM_NNODES", 1))))
    return find_mpirun()


def find_mpirun() -> Launch | None:
    """Open MPI's, or that of MPICH and Intel MPI."""
    for world, here in ("OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE"), ("PMI_SIZE", "MPI_LOCALNRANKS"):
        if world in os.environ and here in os.environ:
            return Launch("mpirun", int(os.environ[world]), int(os.environ[here]))
    return None


def in_batch_script() -> bool:
    """Whether SLURM has started this job's script, and no `srun` this process."""
    return {"SLURM_JOB_ID", "SLURMD_NODENAME"} <= os.environ.keys() and "SLURM_STEP_ID" not in os.environ


def composer_variables() -> dict[str, str]:
    """What torchrun leaves out of the environment: Composer can't load a checkpoint without `NODE_RANK`."""
    lacking = "GROUP_RANK" in os.environ and "NODE_RANK" not in os.environ
    return {"NODE_RANK": os.environ["GROUP_RANK"]} if lacking else {}

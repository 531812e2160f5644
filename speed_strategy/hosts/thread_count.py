"""Tells a thread count that the user chose from one that torch, Lightning or torchrun came up with."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import psutil
import torch

from speed_strategy.hosts import environment
from speed_strategy.hosts.launchers import find_launch
from speed_strategy.hosts.topology import Core, allowed_cpus, read_cores

_COUNT = "OMP_NUM_THREADS"
# With one of these, OpenMP binds its threads itself.
_PLACES = ("OMP_PLACES", "OMP_PROC_BIND", "GOMP_CPU_AFFINITY", "KMP_AFFINITY")
_OFF = ("", "false", "disabled", "none")
# With one of these, which the launchers of Open MPI, MPICH and Intel MPI set, MKL starts fewer threads.
_MPI = ("OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS", "I_MPI_NUMBER_OF_MPI_PROCESSES_PER_NODE")

_threads_at_import = torch.get_num_threads()
# Lightning sets the variable only as it launches, which is after this.
_given = os.environ.get(_COUNT)


def is_chosen(cores: Sequence[Core], ranks_on_host: int) -> bool:
    if any(os.environ.get(name, "").lower() not in _OFF for name in ("MKL_NUM_THREADS", *_PLACES)):
        return True
    # The launcher's other processes are jobs of their own, which need cores too.
    if ranks_on_host == 1 and (launch := find_launch()) and launch.ranks_here > 1:
        return True
    if not (count := os.environ.get(_COUNT)):
        return _chosen_in_code(cores)
    lightnings = str(max(1, sum(len(core.cpus) for core in cores) // ranks_on_host))
    if not (_is_torchruns(count) if count == _given else count == lightnings):
        return True
    # MKL starts no more threads than there are cores.
    return torch.get_num_threads() not in (int(count), min(int(count), len(cores)))


def ceiling() -> int | None:
    """torch's own count, unless a launcher has had a say. It leaves out efficiency cores, which slow the others."""
    return None if os.environ.get(_COUNT) or _under_mpi() else torch.get_num_threads()


@contextmanager
def keeping_chosen() -> Iterator[None]:
    """Wrap Lightning's launch, which overrides `torch.set_num_threads` unless the variable is set."""
    global _given
    if _COUNT in os.environ or not _chosen_in_code(read_cores(allowed_cpus())):
        yield
        return
    before, _given = _given, str(torch.get_num_threads())
    try:
        with environment.setting(**{_COUNT: _given}):
            yield
    finally:
        _given = before


def _chosen_in_code(cores: Sequence[Core]) -> bool:
    """torch doesn't say whether its count was set. By default it is a thread a core, with the exceptions below."""
    threads = torch.get_num_threads()
    if threads != _threads_at_import:
        return True
    # torch leaves out efficiency cores, which only Linux's files tell apart, and MKL holds back under MPI.
    known = psutil.LINUX and len({core.kind for core in cores}) == 1 and not _under_mpi()
    return known and threads < len(cores)


def _under_mpi() -> bool:
    return any(name in os.environ for name in _MPI)


def _is_torchruns(count: str) -> bool:
    """torchrun's default is 1, and that of `fabric run` is every CPU. Neither was itself started with the variable."""
    if "TORCHELASTIC_RUN_ID" not in os.environ or not (count == "1" or "LT_CLI_USED" in os.environ):
        return False
    try:
        return _COUNT not in psutil.Process(os.getppid()).environ()
    except psutil.Error:
        return False

import pytest
import torch

from speed_strategy.recipe.config.hardware import Hardware, choose_hardware
from speed_strategy.recipe.config.trainer import TrainerSection
from speed_strategy.recipe.errors import RecipeError


def pretend_gpus(monkeypatch, *capabilities):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: bool(capabilities))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(capabilities))
    monkeypatch.setattr(torch.cuda, "get_device_capability", capabilities.__getitem__)


@pytest.mark.parametrize(("oldest", "precision"), [((8, 0), "bf16-mixed"), ((7, 5), "32-true")])
def test_auto_takes_every_gpu_and_bf16_only_if_all_have_it(monkeypatch, oldest, precision):
    pretend_gpus(monkeypatch, (9, 0), (9, 0), oldest)
    expected = Hardware(accelerator="cuda", devices=3, num_nodes=1, precision=precision)
    assert choose_hardware(TrainerSection(max_steps=1)) == expected


def test_gpus_that_are_not_there_are_refused(monkeypatch):
    pretend_gpus(monkeypatch, (9, 0))
    with pytest.raises(RecipeError, match="2 ranks need a GPU each"):
        choose_hardware(TrainerSection(max_steps=1, devices=2))
    pretend_gpus(monkeypatch)
    with pytest.raises(RecipeError, match="finds no CUDA GPU"):
        choose_hardware(TrainerSection(max_steps=1, accelerator="gpu"))


def test_torchrun_decides_the_ranks(monkeypatch):
    for name, value in {"TORCHELASTIC_RUN_ID": "x", "LOCAL_WORLD_SIZE": "3", "WORLD_SIZE": "6"}.items():
        monkeypatch.setenv(name, value)
    hardware = choose_hardware(TrainerSection(max_steps=1, accelerator="cpu"))
    assert (hardware.devices, hardware.num_nodes) == (3, 2)
    with pytest.raises(RecipeError, match="torchrun started 3 ranks"):
        choose_hardware(TrainerSection(max_steps=1, accelerator="cpu", devices=2))


SLURM = {"SLURM_NTASKS": "6", "SLURM_NNODES": "2", "SLURM_JOB_NAME": "train"}
MPIRUN = {"OMPI_COMM_WORLD_SIZE": "6", "OMPI_COMM_WORLD_LOCAL_SIZE": "3"}


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        (SLURM, (3, 2)),
        (MPIRUN, (3, 2)),
        ({"PMI_SIZE": "6", "MPI_LOCALNRANKS": "2"}, (2, 3)),
        (SLURM | {"RANK": "0", "WORLD_SIZE": "8", "LOCAL_WORLD_SIZE": "4"}, (4, 2)),
        (SLURM | {"SLURM_JOB_NAME": "bash"}, (2, 1)),
        (SLURM | {"SLURM_NTASKS": "1", "SLURM_NNODES": "1"}, (1, 1)),
    ],
    ids=["srun", "Open MPI", "MPICH", "torchrun under srun", "a shell under srun", "one task"],
)
def test_other_launchers_decide_the_ranks(monkeypatch, variables, expected):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    hardware = choose_hardware(TrainerSection(max_steps=1, accelerator="cpu"))
    assert (hardware.devices, hardware.num_nodes) == expected


@pytest.mark.parametrize("variables", [SLURM | {"SLURM_NTASKS": "5"}, MPIRUN | {"OMPI_COMM_WORLD_SIZE": "5"}])
def test_unequal_machines_are_refused(monkeypatch, variables):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(RecipeError, match="started 5 ranks, 3 of them on one machine"):
        choose_hardware(TrainerSection(max_steps=1, accelerator="cpu"))

"""What the trainer and speed sections mean on this machine: the devices, the precision and the engine's options."""

from dataclasses import dataclass
from typing import Any

import torch

from speed_strategy.deepspeed_config import configure
from speed_strategy.hosts.launchers import find_launch, in_batch_script
from speed_strategy.ops.products.kernels import cpu_multiplies_bf16
from speed_strategy.recipe.config.schema import Recipe
from speed_strategy.recipe.config.trainer import TrainerSection
from speed_strategy.recipe.errors import RecipeError, one_of
from speed_strategy.registry import PRESETS

_CPU_RANKS = 2


@dataclass(frozen=True, kw_only=True)
class Hardware:
    accelerator: str
    devices: int
    num_nodes: int
    precision: str

    @property
    def ranks(self) -> int:
        return self.devices * self.num_nodes


def choose_hardware(options: TrainerSection, backend: str = "lightning") -> Hardware:
    gpus = torch.cuda.device_count() if options.accelerator != "cpu" and torch.cuda.is_available() else 0
    if options.accelerator in ("cuda", "gpu") and not gpus:
        raise RecipeError(
            f"trainer.accelerator is {options.accelerator}, but torch finds no CUDA GPU. Use auto or cpu."
        )

    devices = options.devices if isinstance(options.devices, int) else gpus or _CPU_RANKS
    num_nodes = 1
    launch = find_launch()
    # A job's script may run one device without srun, however many tasks the job has room for.
    if launch and launch.launcher == "SLURM" and in_batch_script() and options.devices == 1 < launch.ranks_here:
        launch = None
    if launch:
        devices, num_nodes = launch.ranks_here, launch.ranks // launch.ranks_here
        if devices * num_nodes != launch.ranks:
            raise RecipeError(
                f"{launch.launcher} started {launch.ranks} ranks, {devices} of them on one machine. "
                "Start the same number on each."
            )
        if options.devices not in ("auto", devices):
            raise RecipeError(
                f"trainer.devices is {options.devices}, but {launch.launcher} started {devices} ranks on this machine. "
                "Use trainer.devices=auto."
            )
    if 0 < gpus < devices:
        raise RecipeError(
            f"{devices} ranks need a GPU each, but torch finds {gpus}. "
            "Lower trainer.devices (or the launcher's ranks on a machine), or use trainer.accelerator=cpu."
        )

    precision = options.precision
    if backend == "composer" and (precision == "bf16-true" or not gpus):
        if precision not in ("auto", "32-true"):
            raise RecipeError(
                f"Composer has no trainer.precision={precision} on {'a GPU' if gpus else 'the CPU'}. "
                "Use trainer.precision=auto, or backend=lightning."
            )
        precision = "32-true"
    if precision == "auto":
        precision = "bf16-mixed" if (_gpus_have_bf16(devices) if gpus else cpu_multiplies_bf16()) else "32-true"
    if precision == "16-mixed" and not gpus:
        raise RecipeError("trainer.precision=16-mixed needs a GPU, but this run is on the CPU. Use bf16-mixed or auto.")
    return Hardware(accelerator="cuda" if gpus else "cpu", devices=devices, num_nodes=num_nodes, precision=precision)


def _gpus_have_bf16(count: int) -> bool:
    return all(torch.cuda.get_device_capability(index) >= (8, 0) for index in range(count))


def speed_options(recipe: Recipe) -> dict[str, Any] | None:
    """None for the trainer's own DDP."""
    name = recipe.trainer.strategy
    one_of("trainer.strategy", name, ["ddp", *PRESETS])
    if name == "ddp":
        return None

    _, presets = PRESETS[name]
    for key, value in recipe.speed.items():
        if name != "speed" and presets.get(key, value) != value:
            raise RecipeError(
                f"trainer.strategy={name} means {key}={presets[key]}, but speed.{key} is {value}. "
                f"Remove speed.{key}, or use trainer.strategy=speed."
            )
    try:
        configure(presets | recipe.speed)
    except (TypeError, ValueError) as error:
        raise RecipeError(f"The speed section does not fit trainer.strategy={name}: {error}") from error
    return presets | recipe.speed


def group_size(recipe: Recipe) -> int:
    """How many ranks take each batch, and split its sequences."""
    return int((speed_options(recipe) or {}).get("sequence_parallel", 1))

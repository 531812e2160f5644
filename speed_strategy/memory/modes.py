"""The stages and kinds of offload, from the fastest to the slowest, and whether each fits."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from speed_strategy.config import SpeedConfig
from speed_strategy.memory.budget import Budget
from speed_strategy.memory.footprint import Estimator, Footprint
from speed_strategy.memory.workload import Workload

# A stage, and how much is offloaded: nothing, the optimizer's state, or all shards. Gathering weights costs less time
# than a step on the CPU. Stage 1 is no faster than stage 2, and is listed for comparison.
_RESIDENT = [(2, 0), (1, 0), (3, 0)]
_OFFLOADED = [(2, 1), (3, 1), (3, 2)]

REMEDIES = (
    "activation_checkpointing (for long sequences, with tile_mlps and offload_activations), smaller batches, "
    "more ranks, an nvme_path, or sharded checkpoints"
)


@dataclass(frozen=True)
class Verdict:
    """`footprint` is None for a mode that the engine refuses. `problem` says why, or else what doesn't fit."""

    config: SpeedConfig
    footprint: Footprint | None
    problem: str | None


def judge(estimator: Estimator, config: SpeedConfig, budget: Budget, activations: int = 0) -> Verdict:
    if (refusal := estimator.refusal(config)) is not None:
        return Verdict(config, None, refusal)
    footprint = estimator.footprint(config, activations)
    return Verdict(config, footprint, budget.shortfall(footprint))


def modes(config: SpeedConfig, workload: Workload) -> Iterator[SpeedConfig]:
    """The modes that agree with the options that a config with stage="auto" has fixed."""
    for_activations = config.nvme_path if config.offload_activations else None
    places = [(for_activations, _RESIDENT)]
    # Offloading to the host gains a CPU rank nothing. A user who asks for offload and gives nvme_path wants the disk.
    asked = bool(config.offload_optimizer or config.offload_parameters)
    if config.nvme_path is None or not (asked or for_activations):
        places += [(None, _OFFLOADED)] * (workload.device.type != "cpu" or asked)
    places += [(config.nvme_path, _OFFLOADED)] * (config.nvme_path is not None)
    for folder, kinds in places:
        for stage, offloaded in kinds:
            options = {"offload_optimizer": offloaded >= 1, "offload_parameters": offloaded == 2}
            if any(getattr(config, name) not in (None, value) for name, value in options.items()):
                continue
            for locally in _ways_to_accumulate(config, stage, workload):
                chosen: dict[str, Any] = options | {"accumulate_locally": locally, "nvme_path": folder}
                yield replace(config, stage=stage, memory_limit=None, **chosen)


def name_of(config: SpeedConfig) -> str:
    parts, place = [f"stage {config.stage}"], "on host" if config.nvme_path is None else "on disk"
    if config.offload_optimizer:
        what = "everything" if config.offload_parameters else "optimizer"
        parts.append(f"{what} {place}")
    if config.offload_activations:
        parts.append(f"activations {place}")
    if config.stage == 2 and not config.accumulate_locally:
        parts.append("reducing each micro-batch")
    return ", ".join(parts)


def _ways_to_accumulate(config: SpeedConfig, stage: int, workload: Workload) -> list[bool]:
    if (config.keep_gathered and stage != 3) or (stage == 1 and config.accumulate_locally is False):
        return []
    if config.accumulate_locally is not None:
        return [config.accumulate_locally]
    return [True, False] if stage == 2 and workload.accumulates and workload.world_size > 1 else [stage != 3]

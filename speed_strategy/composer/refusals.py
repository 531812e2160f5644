"""What `Speed` can't be combined with. Each is refused before any training, with the way out."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from composer.algorithms import SAM
from composer.core import Algorithm, State
from composer.utils import dist

from speed_strategy.composer._compat import device_of
from speed_strategy.config import SpeedConfig
from speed_strategy.runtime import offloads, shards_weights

_LIGHTNING_ONLY = {
    "checkpoint": "Composer writes one file, which holds the whole state",
    "background_save": "Composer writes its checkpoints itself, and waits for that",
    "save_frozen": "Composer saves the whole model. Leave weights out with Trainer(save_ignore_keys=...)",
}


def check_options(options: Mapping[str, Any]) -> None:
    defaults = SpeedConfig()
    for name, reason in _LIGHTNING_ONLY.items():
        if name in options and options[name] != getattr(defaults, name):
            raise ValueError(f"{name}={options[name]!r} is for Lightning's checkpoints only: {reason}.")


def check_trainer(state: State) -> None:
    if state.fsdp_config is not None or state.tp_config is not None:
        raise ValueError(
            "Speed and parallelism_config would both shard the model. Remove parallelism_config: Speed(stage=3) "
            "takes the place of FSDP's FULL_SHARD, and Speed(stage=2) that of SHARD_GRAD_OP."
        )
    if device_of(state).type not in ("cpu", "cuda"):
        raise ValueError(f'Speed runs on CPUs and CUDA GPUs, not on {state.device.name}. Set device="cpu".')


def check_state(state: State, config: SpeedConfig) -> None:
    """For what `fit` can change."""
    check_run(config, state.algorithms, state.precision.value, device_of(state).type, dist.get_world_size())
    if state.auto_microbatching and dist.get_world_size() > 1:
        raise ValueError(
            'device_train_microbatch_size="auto" retries after one rank runs out of memory, while the others '
            "would wait for its gradients. Give a number."
        )


def check_run(
    config: SpeedConfig, algorithms: Sequence[Algorithm], precision: str, device_type: str, world_size: int
) -> None:
    config.check_run(device_type, world_size, precision, ("amp_bf16", "amp_fp16"))
    device = torch.device(device_type)
    # What stage="auto" chooses is checked in its turn.
    sharded = config.stage != "auto" and shards_weights(config, device, world_size)
    if sharded and precision == "amp_fp8":
        raise ValueError(
            "Under amp_fp8, Transformer Engine reads weights by their address, and stage 3 keeps none there. "
            'Use stage=2, or precision="amp_bf16".'
        )
    in_pieces = sharded or (config.offload_optimizer and offloads(config, device))
    if in_pieces and any(isinstance(algorithm, SAM) for algorithm in algorithms):
        raise ValueError(
            "SAM moves each rank's full weights along that rank's own gradient, so it can't run at stage 3 or "
            "with offload. Use Speed(stage=2) without offload, or remove SAM."
        )

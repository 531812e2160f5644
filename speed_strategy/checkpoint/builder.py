"""Builds a checkpoint's state dicts: full ones for a single file, or each rank's shards for a folder."""

import os
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import nn
from torch.optim import Optimizer

from speed_strategy.checkpoint.sharded.writing import Save
from speed_strategy.config import SpeedConfig
from speed_strategy.ranks import gather_objects
from speed_strategy.zero.engine import Engine
from speed_strategy.zero.optim.state import ShardedState
from speed_strategy.zero.state_dict.sharded import ShardedStateDict


def require_own_files(config: SpeedConfig, plugin: object | None) -> None:
    """`plugin` is the user's `CheckpointIO`, if there is one."""
    if config.checkpoint == "sharded" and plugin is not None:
        raise ValueError(
            f'checkpoint="sharded" writes its own files, so it can\'t use {type(plugin).__name__}. '
            "Leave the plugin out: background_save=True saves asynchronously, and paths can be fsspec URLs."
        )


class StateDictBuilder:
    """Collects the state dicts of one checkpoint. All ranks must make the same calls."""

    def __init__(self, config: SpeedConfig, engine: Engine | None, rank: int, world_size: int) -> None:
        # None for a single file.
        self.shards = ShardedStateDict() if config.checkpoint == "sharded" else None
        self._engine, self._rank, self._world_size = engine, rank, world_size
        self._gather = partial(gather_objects, world_size)

    def model_state(self, model: nn.Module) -> dict[str, Any]:
        if (engine := self._engine) is None:
            return model.state_dict()
        if self.shards is not None:
            return self.shards.model_state_dict(model, engine.partition, engine.ranks)
        return engine.model_state_dict(model)

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any] | None:
        """None if the optimizer's state is not sharded, so that its own `state_dict` serves."""
        left_sharded = ShardedState.left_sharded_in(optimizer)
        sharded = self._engine.partition.sharded.get(optimizer) if self._engine else None
        state = left_sharded or (sharded.state if sharded else None)
        if state is None:
            return None
        if self.shards is not None:
            return self.shards.optimizer_state_dict(state, self._gather)
        if left_sharded:
            return left_sharded.left_sharded_state_dict()
        # Only the first rank writes the file.
        return state.state_dict() if self._rank == 0 else {}

    def plan_folder(
        self, checkpoint: dict[str, Any], path: str | os.PathLike[str], options: Any, broadcast: Callable[[Any], Any]
    ) -> Save:
        assert self.shards is not None
        if options is not None:
            raise TypeError('checkpoint="sharded" takes no storage_options. Set them in fsspec\'s configuration.')
        self.shards.compare_replicas(self._rank, self._gather)
        return Save.plan(checkpoint, path, self.shards, self._rank, self._world_size, broadcast)

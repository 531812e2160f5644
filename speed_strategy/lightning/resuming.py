"""Hosts that share no folder may find different checkpoints, and a run that has lost a rank has only weights."""

from typing import Any

import lightning.pytorch as pl
from lightning.pytorch.trainer.connectors.checkpoint_connector import _CheckpointConnector
from lightning.pytorch.trainer.states import TrainerFn

from speed_strategy.checkpoint.builder import gather_objects
from speed_strategy.checkpoint.errors import CheckpointError
from speed_strategy.hosts.topology import format_numbers
from speed_strategy.overrides import overriding

_REMEDY = "Only the first host writes a checkpoint file. Keep checkpoints in a folder that all hosts share."


class CheckpointConnector(_CheckpointConnector):
    def dump_checkpoint(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        strategy: Any = self.trainer.strategy
        if strategy.damage is None:
            return super().dump_checkpoint(*args, **kwargs)
        with overriding(strategy, lightning_module_state_dict=strategy.surviving_state_dict):
            return super().dump_checkpoint(weights_only=True)

    def _restore_modules_and_callbacks(self, checkpoint_path: Any = None, *args: Any, **kwargs: Any) -> None:
        paths = gather_objects(self.trainer.world_size, str(checkpoint_path or ""))
        if any(paths) and not all(paths):
            without = format_numbers(rank for rank, path in enumerate(paths) if not path)
            raise CheckpointError(f"Some ranks resume from {max(paths)}, but these have none: {without}. {_REMEDY}")
        super()._restore_modules_and_callbacks(checkpoint_path, *args, **kwargs)
        if not checkpoint_path or self.trainer.state.fn != TrainerFn.FITTING:
            return
        steps = gather_objects(self.trainer.world_size, self._loaded_checkpoint.get("global_step"))
        for rank, step in enumerate(steps):
            if step != steps[0]:
                raise CheckpointError(
                    f"{paths[0]} is at step {steps[0]} for rank 0, but {paths[rank]} is at step {step} for rank "
                    f"{rank}. {_REMEDY}"
                )


def resume_together(trainer: pl.Trainer) -> None:
    if type(trainer._checkpoint_connector) is _CheckpointConnector:
        trainer._checkpoint_connector.__class__ = CheckpointConnector

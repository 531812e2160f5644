"""Hosts that share no folder may find different checkpoints, and a run that has lost a rank has only weights."""

from functools import partial
from typing import Any

from speed_strategy.checkpoint.errors import CheckpointError
from speed_strategy.hosts.topology import format_numbers
from speed_strategy.overrides import overriding

from . import _compat
from ._compat import pl

_REMEDY = "Only the first host writes a checkpoint file. Keep checkpoints in a folder that all hosts share."


class CheckpointConnector(_compat.CheckpointConnector):
    def dump_checkpoint(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        strategy: Any = self.trainer.strategy
        if strategy.runtime.damage is None:
            return super().dump_checkpoint(*args, **kwargs)
        surviving = partial(strategy.checkpoints.surviving_state_dict, self.trainer.lightning_module)
        with overriding(strategy, lightning_module_state_dict=surviving):
            return super().dump_checkpoint(weights_only=True)

    def _restore_modules_and_callbacks(self, checkpoint_path: Any = None, *args: Any, **kwargs: Any) -> None:
        gather = self.trainer.strategy.runtime.gather
        paths = gather(str(checkpoint_path or ""))
        if any(paths) and not all(paths):
            without = format_numbers(rank for rank, path in enumerate(paths) if not path)
            raise CheckpointError(f"Some ranks resume from {max(paths)}, but these have none: {without}. {_REMEDY}")
        super()._restore_modules_and_callbacks(checkpoint_path, *args, **kwargs)
        if not checkpoint_path or self.trainer.state.fn != pl.trainer.states.TrainerFn.FITTING:
            return
        steps = gather(self._loaded_checkpoint.get("global_step"))
        for rank, step in enumerate(steps):
            if step != steps[0]:
                raise CheckpointError(
                    f"{paths[0]} is at step {steps[0]} for rank 0, but {paths[rank]} is at step {step} for rank "
                    f"{rank}. {_REMEDY}"
                )


def resume_together(trainer: pl.Trainer) -> None:
    if type(connector := _compat.checkpoint_connector(trainer)) is _compat.CheckpointConnector:
        connector.__class__ = CheckpointConnector

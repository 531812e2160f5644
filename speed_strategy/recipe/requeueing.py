"""SLURM's signal to requeue the job, in a run on Lightning."""

import signal
from pathlib import Path
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.plugins.environments import SLURMEnvironment
from lightning.pytorch.trainer.connectors.signal_connector import _SignalConnector

from speed_strategy.checkpoint.draft import gather_objects
from speed_strategy.overrides import override


class Requeueing:
    """Lightning would save in the middle of a step, to a file that `resume=true` knows nothing of."""

    def __init__(self, trainer: Trainer) -> None:
        """Call once Lightning has set its handlers. It puts back the earlier ones when the fit ends."""
        self._trainer, self._received = trainer, 0
        environment = getattr(trainer.strategy, "cluster_environment", None)
        self._signal = environment.requeue_signal if isinstance(environment, SLURMEnvironment) else None
        if self._signal is not None:
            signal.signal(self._signal, self._note)

    def _note(self, number: int, _: Any) -> None:
        self._received = number

    def is_asked_for(self) -> bool:
        """All ranks must call this."""
        return self._signal is not None and any(gather_objects(self._trainer.world_size, self._received))

    def save_and_requeue(self, path: Path) -> None:
        self._received = 0
        override(self._trainer._checkpoint_connector, hpc_save_path=lambda _: path)
        _SignalConnector._slurm_sigusr_handler_fn(self._trainer._signal_connector, self._signal, None)  # type: ignore[arg-type]

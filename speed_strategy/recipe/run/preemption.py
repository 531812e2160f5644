"""A scheduler's signals: SIGTERM, which it sends before it kills, and SLURM's request to requeue the job."""

import signal
from collections.abc import Callable
from pathlib import Path
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.plugins.environments import SLURMEnvironment

from speed_strategy.lightning import _compat
from speed_strategy.overrides import override
from speed_strategy.ranks import gather_objects
from speed_strategy.recipe.run.progress import RunProgress


class Termination:
    """On SIGTERM, a run saves the step under way, and then ends on all ranks.

    All ranks make the same calls. The handler only takes note, since a rank may be inside a collective.
    """

    def __init__(self, progress: RunProgress, on_any_rank: Callable[[bool], bool], launcher: Any) -> None:
        self._progress, self._on_any_rank, self._launcher = progress, on_any_rank, launcher
        self._received = self._has_saved = False
        self._earlier: Any = None

    def listen(self) -> None:
        """Call as the fit starts. Until then there is nothing to save, and the signal may as well end the process."""
        self._earlier = signal.signal(signal.SIGTERM, self._note)

    def _note(self, *_: Any) -> None:
        self._received = True

    def end_step(self, step: int) -> None:
        """Call before the step is reported."""
        if self._on_any_rank(self._received):
            self._progress.save_also(step)
        self._has_saved = self._progress.saves(step)

    def is_due(self) -> bool:
        """Call before each batch. It asks again, since the signal may have come during a validation or a save."""
        has_saved, self._has_saved = self._has_saved, False
        return has_saved and self._on_any_rank(self._received)

    def leave(self) -> None:
        """Call once this rank has written its part. A launcher kills the other ranks as soon as one has failed."""
        # Lightning's launcher would take the first rank to exit for a crash, and kill this one too.
        getattr(self._launcher, "procs", []).clear()
        self._on_any_rank(True)
        raise SystemExit(128 + signal.SIGTERM)

    def close(self) -> None:
        if self._earlier is not None:
            signal.signal(signal.SIGTERM, self._earlier)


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
        override(_compat.checkpoint_connector(self._trainer), hpc_save_path=lambda _: path)
        _compat.save_and_requeue(self._trainer, self._signal)

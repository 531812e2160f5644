"""The step that the data-efficiency schedules go by."""

from lightning.pytorch import Trainer


def steps_done(trainer: Trainer) -> int:
    """Under manual optimization each batch is a step. `global_step` would count each optimizer's updates."""
    if trainer.lightning_module.automatic_optimization:
        return trainer.global_step
    return trainer.fit_loop.epoch_loop.batch_progress.total.processed  # type: ignore[attr-defined]

"""What callbacks and loops ask of a Trainer, whatever its strategy."""

from speed_strategy.runtime import Runtime

from ._compat import pl


def runtime_of(trainer: pl.Trainer) -> Runtime | None:
    """None under a strategy that isn't ours."""
    runtime = getattr(trainer.strategy, "runtime", None)
    return runtime if isinstance(runtime, Runtime) else None


def group_size(trainer: pl.Trainer) -> int:
    """How many ranks take each batch."""
    return 1 if (runtime := runtime_of(trainer)) is None else runtime.config.sequence_parallel


def steps_done(trainer: pl.Trainer) -> int:
    """The step that schedules go by. Under manual optimization it counts batches, and not each optimizer's updates."""
    if trainer.lightning_module.automatic_optimization:
        return trainer.global_step
    return trainer.fit_loop.epoch_loop.batch_progress.total.processed  # type: ignore[attr-defined]

"""Keeps ranks in step when they have different numbers of batches, or when one alone wants to stop."""

from typing import Any

import lightning.pytorch as pl
import torch.distributed as dist
from lightning.pytorch.loops import _FitLoop, _TrainingEpochLoop
from lightning.pytorch.loops.fetchers import _DataFetcher, _PrefetchDataFetcher
from lightning.pytorch.loops.optimization import _AutomaticOptimization
from lightning.pytorch.trainer.connectors.signal_connector import _SignalConnector

from speed_strategy.zero.agreement import Point
from speed_strategy.zero.engine import Engine


def take_over(trainer: pl.Trainer) -> None:
    """Lightning has no hooks at these points. A loop of the user's own class stays as it is."""
    fit = trainer.fit_loop
    loops = {FitLoop: fit, EpochLoop: fit.epoch_loop, AutomaticOptimization: fit.epoch_loop.automatic_optimization}
    for ours, loop in [*loops.items(), (SignalConnector, trainer._signal_connector)]:
        if type(loop) is ours.__base__:
            loop.__class__ = ours


class FitLoop(_FitLoop):
    def setup_data(self) -> None:
        """An epoch is as long as the longest rank's, for schedulers and validation too."""
        before, trainer = self._data_fetcher, self.trainer
        super().setup_data()
        if self._data_fetcher is before or not dist.is_initialized():
            return
        mine = self.max_batches, getattr(trainer, "val_check_batch", None), self._last_train_dl_reload_epoch
        everyones: list[Any] = [None] * trainer.world_size
        dist.all_gather_object(everyones, mine)
        longest = max(everyones, key=lambda facts: facts[0])
        self.max_batches, trainer.val_check_batch, self._last_train_dl_reload_epoch = longest


class _EvenFetcher:
    """A rank without a batch borrows another's, and its gradients are dropped.

    So it runs the same hooks, collectives and steps as the others, whatever user code does.
    """

    def __init__(self, fetcher: _DataFetcher, engine: Engine) -> None:
        self._fetcher, self._engine = fetcher, engine
        self.done = False

    def __next__(self) -> tuple[Any, int, int]:
        fetcher, engine = self._fetcher, self._engine
        # After a resume, `done` lags behind the count.
        spent = fetcher.length is not None and fetcher.fetched >= fetcher.length
        fetched = None if spent else next(fetcher, None)
        batch = None if fetched is None else fetched[0]
        more = fetched is not None and not fetcher.done
        facts = [fetched is not None, more, batch is None, -1 if batch is None else engine.ranks.world_rank]
        any_fetched, any_more, any_lacks, lender = engine.agree(Point.BATCH_START, facts)
        if not any_fetched:
            raise StopIteration
        self.done, engine.counts_gradients = not any_more, batch is not None
        if any_lacks and lender >= 0:
            lent = engine.ranks.host_broadcast(batch, lender)
            batch = lent if batch is None else batch
        return batch, 0, 0  # The training loop keeps its own indices.


class EpochLoop(_TrainingEpochLoop):
    @property
    def _engine(self) -> Engine:
        return self.trainer.strategy._engine  # type: ignore[attr-defined]

    def run(self, data_fetcher: _DataFetcher) -> None:
        super().run(data_fetcher)
        self._agree_to_stop(Point.EPOCH_END)

    def advance(self, data_fetcher: Any) -> None:
        even = isinstance(data_fetcher, _PrefetchDataFetcher)
        try:
            super().advance(_EvenFetcher(data_fetcher, self._engine) if even else data_fetcher)  # type: ignore[arg-type]
        finally:
            self._engine.counts_gradients = True

    def on_advance_end(self, data_fetcher: _DataFetcher) -> None:
        self._agree_to_stop(Point.BATCH_END)
        super().on_advance_end(data_fetcher)

    def _broadcast_sigterm_tensor(self) -> None:
        """Lightning's waits for the GPU in every batch. `_agree_to_stop` does its work on the host."""

    def _agree_to_stop(self, point: Point) -> None:
        trainer = self.trainer
        stop, terminated = self._engine.agree(point, [bool(trainer.should_stop), trainer.received_sigterm])
        if stop:
            trainer.should_stop = True
        if terminated:
            trainer._signal_connector.received_sigterm = True


class AutomaticOptimization(_AutomaticOptimization):
    def run(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        """Hooks get a skipped batch's outputs as on one device, and not the loss that stood in for them."""
        outputs = super().run(*args, **kwargs)
        return {} if self.trainer.strategy._skipped else outputs  # type: ignore[attr-defined]


class SignalConnector(_SignalConnector):
    def _sigterm_notifier_fn(self, signum: Any, _: Any) -> None:
        """Lightning's runs a collective here, which a rank that waits in one of the engine's would never join."""
        if not self.received_sigterm and (launcher := self.trainer.strategy.launcher) is not None:
            launcher.kill(signum)
        self.received_sigterm = True

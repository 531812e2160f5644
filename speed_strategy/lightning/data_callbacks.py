"""The techniques that a `Feed` drives, as callbacks."""

import math
from collections.abc import Iterator, Sized
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from typing import Any

import torch

from speed_strategy.data.curriculum import CurriculumOptions
from speed_strategy.data.feed import Feed
from speed_strategy.data.length_warmup import LengthWarmupOptions
from speed_strategy.data.loaders import StandIn
from speed_strategy.data.lr_scaling import LearningRateScaling
from speed_strategy.data.progress import Progress
from speed_strategy.data.select import SelectOptions
from speed_strategy.data.token_budget import TokenBudgetOptions
from speed_strategy.overrides import overriding

from . import _compat
from ._compat import pl
from .queries import runtime_of, steps_done


class DataCallback(pl.Callback):
    """A trainer's data callbacks share one `Progress`, and the first of them runs the fit for all."""

    _progress: Progress | None = None
    _fit: "_Fit | None" = None
    _leads = False

    def __getstate__(self) -> dict[str, Any]:
        """A DataLoader's workers may be sent the trainer."""
        return vars(self) | {"_fit": None}

    @property
    def tokens(self) -> int:
        """The tokens that the finished steps have trained on, over all ranks."""
        return self.state_dict().get("tokens", 0)

    @property
    def feed(self) -> Feed:
        assert self._fit is not None
        return self._fit.feed

    def state_dict(self) -> dict[str, Any]:
        if self._fit:
            self._fit.settle()
        return self._progress.state_dict() if self._progress else {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._progress = self._progress or Progress()
        self._progress.load_state_dict(state_dict)

    def setup(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        group = [callback for callback in trainer.callbacks if isinstance(callback, DataCallback)]  # type: ignore[attr-defined]
        if stage != "fit" or self is not group[0]:
            return
        self._close()
        # A second fit goes on where the first stopped; a new trainer starts anew.
        progress = (trainer.global_step and self._progress) or Progress()
        fit = _Fit(trainer, group, progress)
        for callback in group:
            callback._progress, callback._fit, callback._leads = progress, fit, callback is self

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if self._fit and self._leads:
            self._fit.start()

    def on_train_batch_start(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, batch: Any, batch_idx: int
    ) -> None:
        if self._fit and self._leads:
            self._fit.start_batch()

    def on_train_batch_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule, *args: Any, **kwargs: Any) -> None:
        if self._fit and self._leads:
            self._fit.end_batch()

    def on_save_checkpoint(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        # Lightning refuses to give this empty state to a plain loader, in a run that resumes without the callbacks.
        state = checkpoint.get("loops", {}).get("fit_loop", {}).get("state_dict", {})
        if state.get("combined_loader") == [{}]:
            del state["combined_loader"]

    def on_exception(self, trainer: pl.Trainer, pl_module: pl.LightningModule, exception: BaseException) -> None:
        self._close()

    def teardown(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        if stage == "fit":
            self._close()

    def _close(self) -> None:
        if self._fit:
            self._fit.close()
        self._fit = None


class Curriculum(CurriculumOptions, DataCallback):
    """Trains on easy samples first, as measured by the metrics of an analysis."""


class Select(SelectOptions, DataCallback):
    """Keeps or weights samples by the metrics of an analysis."""


class SequenceLengthWarmup(LengthWarmupOptions, DataCallback):
    """Trains on short sequences first."""


class TokenBudget(TokenBudgetOptions, DataCallback):
    """Batches samples of like length, as many as fit in a number of tokens."""


class _Resumable(StandIn):
    """Lightning warns of a resume within an epoch unless the loader has these. The state is the callbacks'."""

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        pass


class _Fit:
    """No hook can replace the loader, or a batch that is a bare tensor, so methods are wrapped for the fit."""

    def __init__(self, trainer: pl.Trainer, callbacks: list[DataCallback], progress: Progress) -> None:
        step = trainer.lightning_module.training_step
        if pl.utilities.signature_utils.is_param_in_hook_signature(step, "dataloader_iter", explicit=True):
            raise ValueError(
                f"{type(callbacks[0]).__name__} needs to know which batch a step trains on, but training_step takes "
                "dataloader_iter. Let it take a batch."
            )
        ranks = trainer.distributed_sampler_kwargs or {"rank": 0, "num_replicas": 1}
        self._trainer = trainer
        self.feed = Feed(callbacks, progress, ranks["rank"], ranks["num_replicas"], trainer.world_size)
        if self.feed.chooses_samples and trainer.overfit_batches:  # type: ignore[attr-defined]
            raise ValueError(
                f"overfit_batches repeats the same batches, but {self.feed.choosers.name} draws new ones. "
                "Use a small Subset of the dataset instead."
            )
        self._batches: Any = trainer.fit_loop.epoch_loop.batch_progress
        self._counts = [0, 0]
        # For the batch in training: Lightning's counters before it, and whether it ends a step.
        self._open: tuple[int, int, bool] | None = None
        self._logs: dict[str, float] = {}
        self._length: int | None = 0
        self._epoch_has_begun = False
        self._undo = ExitStack()
        self._undo.callback(self.feed.close)
        self._undo.enter_context(_wrapped(trainer.strategy, "batch_to_device", self._batch_to_device))
        if self.feed.chooses_samples:
            self._undo.enter_context(_wrapped(trainer.fit_loop, "setup_data", self._setup_data))
            self._undo.enter_context(_wrapped(trainer.fit_loop.epoch_loop, "on_run_start", self._begin_epoch))
            # A datamodule's setup may have asked for the number of steps, and so have loaded the data.
            _compat.forget_loader(trainer)

    def close(self) -> None:
        self.settle()
        self._undo.close()

    def _setup_data(self, setup_data: Any) -> None:
        loaders = []

        def take_over(process_dataloader: Any, loader: Any) -> _Resumable:
            loaders.append(loader)
            if len(loaders) > 1:
                raise ValueError(
                    f"{self.feed.choosers.name} needs one DataLoader to train on, but there are several. "
                    "Join their datasets with ConcatDataset."
                )
            # A CombinedLoader of the user's keeps what an earlier fit put in it.
            loader = process_dataloader(loader.original if isinstance(loader, StandIn) else loader)
            _compat.fabric.add_worker_seeding(loader, self._trainer.global_rank)
            self._length = self.feed.attach(loader, self._trainer.accumulate_grad_batches)
            self._epoch_has_begun = False
            if self._length is None and isinstance(loader.dataset, Sized):
                self._require_no_estimate()
            return _Resumable(loader, self._length, self._rest_of_epoch)

        with _wrapped(self._trainer.strategy, "process_dataloader", take_over):
            setup_data()

    def _require_no_estimate(self) -> None:
        """Before there are optimizers, only `estimated_stepping_batches` sets the loader up. It would return -1."""
        trainer = self._trainer
        if not trainer.optimizers and trainer.max_steps < 0 and not isinstance(trainer.limit_train_batches, int):
            raise ValueError(
                f"estimated_stepping_batches can't know how many batches {self.feed.choosers.name} will make of an "
                "IterableDataset, whatever its length. Give the Trainer max_steps."
            )

    def _begin_epoch(self, on_run_start: Any, fetcher: Any) -> None:
        """Lightning fetches a stream's first batch as it sets the loader up, which may be before it has resumed."""
        self._epoch_has_begun = False
        on_run_start(fetcher)
        self._epoch_has_begun = True
        if fetcher.length is None:
            if self.feed.progress.chosen.get("epoch") != self._trainer.current_epoch:
                # After a checkpoint at a stream's last batch, Lightning would count on from there.
                self._batches.reset_on_run()
            iter(fetcher)

    @property
    def _batches_in_epoch(self) -> int | None:
        count = self._trainer.num_training_batches
        return None if math.isinf(count) else int(count)

    def _rest_of_epoch(self) -> Iterator[Any]:
        if not self._epoch_has_begun:
            return iter(())
        count, accumulation = self._batches_in_epoch, self._trainer.accumulate_grad_batches
        self.feed.progress.epoch = [count or 0, accumulation, self._length or 0]
        left = None if count is None else count - self._batches.current.ready
        return self.feed.batches(left, accumulation, self._trainer.current_epoch)

    def start(self) -> None:
        trainer, feed = self._trainer, self.feed
        if not feed.progress.step:
            # A checkpoint from a run without these callbacks has only Lightning's count.
            feed.progress.step = steps_done(trainer)
        if feed.budget and feed.budget.lr_scaling:
            self._undo.callback(LearningRateScaling(trainer.optimizers, feed.lr_scale).remove)
        if feed.chooses_samples and trainer.fit_loop.restarting:
            # Lightning would keep its count of the epoch's batches, whatever the new ranks and accumulation are.
            done, count = self._batches.current.processed, self._batches_in_epoch
            # A checkpoint from a run without these callbacks doesn't say how long its epoch was.
            ended = self._batches.is_last_batch and not feed.progress.epoch
            place = count if ended and count else done
            place = feed.place_in_epoch(place, count, trainer.accumulate_grad_batches, self._length)
            self._batches.current.increment_by(place - done)
            if 0 < place < (count or math.inf) and not self._batches.is_last_batch:
                feed.carry_into(trainer.current_epoch)

    def _batch_to_device(self, batch_to_device: Any, batch: Any, *args: Any, **kwargs: Any) -> Any:
        self.settle()
        # The user's own hooks may move other things, between batches or while one is in training.
        if self._trainer.training and self._open is None and "dataloader_idx" in kwargs:
            batch, self._counts = self.feed.prepare(batch)
        return batch_to_device(batch, *args, **kwargs)

    def start_batch(self) -> None:
        trainer, total = self._trainer, self._batches.total
        # Here, and not in `settle`, which one rank alone may call.
        if (runtime := runtime_of(trainer)) is not None:  # It needn't wait for a GPU.
            self._counts = runtime.total(self._counts)
        elif trainer.world_size > 1:
            on_device = torch.tensor(self._counts, device=trainer.strategy.root_device)
            self._counts = trainer.strategy.reduce(on_device, reduce_op="sum").tolist()
        self._open = total.started, total.processed, not _compat.is_accumulating(trainer)

    def settle(self) -> None:
        """Count the batch if it is done. Another callback may save a checkpoint before our `on_train_batch_end`."""
        total = self._batches.total
        if self._open is None or total.processed == self._open[1]:
            return
        (started, _, ends_step), self._open = self._open, None
        if total.started > started:
            self.feed.add(*self._counts)
            if ends_step:
                self._logs = self.feed.finish_step()

    def end_batch(self) -> None:
        self.settle()
        logs, self._logs = self._logs, {}
        for name, value in logs.items():
            # As float32, counts would stop being exact at 17 million.
            self._trainer.lightning_module.log(name, torch.tensor(value, dtype=torch.float64), batch_size=1)


def _wrapped(owner: Any, name: str, wrapper: Any) -> AbstractContextManager[None]:
    """Meanwhile, calls of the method go to `wrapper`, with the method as its first argument."""
    return overriding(owner, **{name: partial(wrapper, getattr(owner, name))})

"""The techniques that a `Feed` drives, as algorithms."""

import math
from collections.abc import Iterator, Sized
from functools import partial
from itertools import islice
from typing import Any

import torch
from composer.core import Algorithm, Event, State
from composer.loggers import Logger
from composer.utils import dist

from speed_strategy.composer.sequence_groups import group_size
from speed_strategy.data.batches import count_tokens, sequences
from speed_strategy.data.curriculum import CurriculumOptions
from speed_strategy.data.feed import Feed
from speed_strategy.data.length_warmup import LengthWarmupOptions
from speed_strategy.data.loaders import StandIn
from speed_strategy.data.lr_scaling import LearningRateScaling
from speed_strategy.data.progress import Progress
from speed_strategy.data.select import SelectOptions
from speed_strategy.data.token_budget import TokenBudgetOptions

_EVENTS = (Event.INIT, Event.FIT_START, Event.AFTER_DATALOADER, Event.BATCH_END, Event.FIT_END)


class DataAlgorithm(Algorithm):
    """A trainer's data algorithms share one `Progress`, and the first of them runs the fit for all."""

    _progress: Progress | None = None
    _fit: "_Fit | None" = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_fit": None}

    @property
    def tokens(self) -> int:
        """The tokens that the finished steps have trained on, over all ranks."""
        return self._progress.tokens if self._progress else 0

    @property
    def feed(self) -> Feed:
        assert self._fit is not None
        return self._fit.feed

    def state_dict(self) -> dict[str, Any]:
        return (self._progress or Progress()).state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._progress = self._progress or Progress()
        self._progress.load_state_dict(state)

    def match(self, event: Event, state: State) -> bool:
        return event in _EVENTS and self is _group(state)[0]

    def apply(self, event: Event, state: State, logger: Logger) -> None:
        if event == Event.INIT:
            _share_fit(state, None)
            _start_anew(state)
        elif event == Event.FIT_START:
            if self._fit:
                self._fit.close(state)
            if not int(state.timestamp.batch):
                # As after fit(reset_time=True).
                _start_anew(state)
            assert self._progress is not None
            _share_fit(state, _Fit(state, self._progress))
        elif self._fit and event == Event.AFTER_DATALOADER:
            self._fit.start_batch(state)
        elif self._fit and event == Event.BATCH_END:
            logger.log_metrics(self._fit.end_batch(state))
        elif self._fit:
            self._fit.close(state)
            _share_fit(state, None)


class Curriculum(CurriculumOptions, DataAlgorithm):
    """Trains on easy samples first, as measured by the metrics of an analysis."""


class Select(SelectOptions, DataAlgorithm):
    """Keeps or weights samples by the metrics of an analysis."""


class SequenceLengthWarmup(LengthWarmupOptions, DataAlgorithm):
    """Trains on short sequences first."""


class TokenBudget(TokenBudgetOptions, DataAlgorithm):
    """Batches samples of like length, as many as fit in a number of tokens."""


def _group(state: State) -> list[DataAlgorithm]:
    return [algorithm for algorithm in state.algorithms if isinstance(algorithm, DataAlgorithm)]


def _share_fit(state: State, fit: "_Fit | None") -> None:
    for algorithm in _group(state):
        algorithm._fit = fit


def _start_anew(state: State) -> None:
    progress = Progress()
    for algorithm in _group(state):
        algorithm._progress = progress


class _Fit:
    """Composer loads one batch for each step, and splits it into micro-batches itself."""

    def __init__(self, state: State, progress: Progress) -> None:
        ranks, copies = dist.get_world_size(), group_size(state)
        self.feed = feed = Feed(_group(state), progress, dist.get_global_rank() // copies, ranks // copies, ranks)
        self._rows_vary = bool(feed.budget or feed.packing or (feed.warmup and feed.warmup.mode == "reshape"))
        if self._rows_vary and state.auto_microbatching:
            raise ValueError(
                'TokenBudget, Packing and mode="reshape" change the rows of a batch from step to step, which '
                'device_train_microbatch_size="auto" can\'t follow. Give it a number, or leave it out.'
            )
        if feed.warmup and any(type(algorithm).__name__ == "SeqLengthWarmup" for algorithm in state.algorithms):
            raise ValueError("SequenceLengthWarmup and Composer's SeqLengthWarmup would both cut batches. Keep one.")
        self._microbatch_size = state.device_train_microbatch_size
        self._stand_in: StandIn | None = None
        self._limit = -1
        self._totals: list[int] = []
        # A checkpoint from a run without these algorithms has only Composer's count.
        progress.step = int(state.timestamp.batch)
        if feed.chooses_samples:
            self._take_over_loader(state)
        scales = feed.budget is not None and feed.budget.lr_scaling is not None
        self._scaling = LearningRateScaling(state.optimizers if scales else (), feed.lr_scale)

    def _take_over_loader(self, state: State) -> None:
        loader = state.dataloader
        length = self.feed.attach(loader, accumulation=1)
        if length is None and hasattr(loader.dataset, "load_state_dict"):
            raise ValueError(
                f"Composer would resume {type(loader.dataset).__name__} from its own count of samples, but "
                f"{self.feed.choosers.name} reads ahead. Wrap it in an IterableDataset without load_state_dict."
            )
        limit = state.dataloader_len
        if limit is not None and (not isinstance(loader.dataset, Sized) or int(limit) < len(loader)):
            self._limit = int(limit)
        count = length if self._limit < 0 else min(self._limit, length or self._limit)
        rest = partial(self._rest_of_stream, state) if length is None else partial(self._rest_of_epoch, state, count)
        self._stand_in = StandIn(loader, length, rest)
        state.set_dataloader(self._stand_in, state.dataloader_label, count or -1)
        done = self.feed.place_in_epoch(int(state.timestamp.batch_in_epoch), count, 1, length)
        state.timestamp = state.timestamp.copy(batch_in_epoch=done)

    def _rest_of_epoch(self, state: State, count: Any) -> Iterator[Any]:
        """On a resume Composer discards the epoch's finished batches, unless told not to spin the loader.

        It gets the next batch that many times: that loads nothing more, and is right if it does train on it.
        """
        if done := int(state.timestamp.batch_in_epoch):
            batch = next(self.feed.batches(1, 1))
            for _ in range(done):
                yield batch
                if int(state.timestamp.batch_in_epoch) > done:
                    break
        yield from self.feed.batches(count - int(state.timestamp.batch_in_epoch), 1)

    def _rest_of_stream(self, state: State) -> Iterator[Any]:
        """The same, but the stream is not read a second time."""
        done, batches = int(state.timestamp.batch_in_epoch), self.feed.batches(None, 1, int(state.timestamp.epoch))
        for batch in islice(batches, 1):
            for _ in range(done + 1):
                yield batch
                if int(state.timestamp.batch_in_epoch) > done:
                    break
        yield from batches

    def close(self, state: State) -> None:
        self._scaling.remove()
        self.feed.close()
        if self._stand_in is not None and state.dataloader is self._stand_in:
            state.set_dataloader(self._stand_in.original, state.dataloader_label, self._limit)

    def start_batch(self, state: State) -> None:
        full = state.batch
        state.batch, counts = self.feed.prepare(full)
        key = self.feed.main_key
        before, after = sequences(full, key), sequences(state.batch, key)
        sizes = [0 if tokens is None else tokens.shape[0] * tokens.shape[1] for tokens in (before, after)]
        rows = counts[0] if after is None else len(after)
        ways = self._ways_to_split(state, rows) if self._rows_vary else []
        real = [count_tokens(full, key), count_tokens(state.batch, key)]
        if self.feed.packing:  # It drops only padding, which a batch without a mask doesn't reveal.
            real[1] = count_tokens(warmup.shorten(full, self.feed.step) if (warmup := self.feed.warmup) else full, key)
        local = torch.tensor([*counts, *sizes, *real, *ways])
        totals = state.device.tensor_to_device(local)
        dist.all_reduce(totals)
        self._totals = totals.tolist()
        if ways:
            votes = self._totals[-len(ways) :]
            parts = max(parts for parts, count in enumerate(votes, 1) if count == dist.get_world_size())
            state.device_train_microbatch_size = math.ceil(rows / parts)

    def _ways_to_split(self, state: State, rows: int) -> list[int]:
        """Whether `rows` can be split in 1, 2, ... parts, up to as many as the loader's own batches would be.

        With a fixed size instead, the ranks would run different numbers of backward passes.
        """
        usual = getattr(getattr(state.dataloader, "batch_sampler", None), "batch_size", None)
        most = math.ceil(usual / self._microbatch_size) if usual else 0
        return [math.ceil(rows / math.ceil(rows / parts)) == parts for parts in range(1, most + 1)]

    def end_batch(self, state: State) -> dict[str, float]:
        samples, tokens, size_before, size_after, real_before, real_after = self._totals[:6]
        if self._rows_vary:
            state.device_train_microbatch_size = self._microbatch_size
        if size_after != size_before:
            # Composer counted before the cut: every position, or with the user's function, likely the real tokens.
            now = state.timestamp
            counted = int(now.token) - int(state.previous_timestamp.token)
            # `Speed` may have come first, and divided that among the ranks that took the same batch.
            by_size = size_before in (counted, counted * group_size(state))
            kept = counted * size_after // size_before if by_size else counted * real_after // max(real_before, 1)
            names = "token", "token_in_epoch", "token_in_iteration"
            state.timestamp = now.copy(**{name: int(getattr(now, name)) - counted + kept for name in names})
        self.feed.add(samples, tokens)
        return self.feed.finish_step()

"""Batches of a dataset with indices, in passes that a sampler, `Select` and `LossPruning` may each narrow."""

from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch.utils.data import BatchSampler, DistributedSampler
from tqdm import trange

from speed_strategy.data.analysis import checksum
from speed_strategy.data.batching import LengthOrder
from speed_strategy.data.curriculum import CurriculumOrder
from speed_strategy.data.loaders import ReorderedLoader
from speed_strategy.data.order import Cursor, Draw, Samples
from speed_strategy.data.progress import Progress
from speed_strategy.data.sources.base import Choosers, Planned, Ranks, Source
from speed_strategy.data.sources.samplers import SamplerDraws, Unbatched, is_plain


class _Pass:
    """Some samples, and the order that the techniques give them."""

    def __init__(self, choosers: Choosers, samples: Samples, batches: BatchSampler, shuffles: bool) -> None:
        self.samples, self.weights = samples, np.empty(0, np.float32)
        self.order = order = choosers.order(samples, batches.batch_size, batches.drop_last, shuffles)
        self.curriculum: CurriculumOrder | None = None
        self.identity, self.settings = order.identity, order.settings
        self.checksum = 0 if order.lengths is None else checksum(order.lengths.astype(np.int64))
        if options := choosers.curriculum:
            if isinstance(order, LengthOrder):
                self.curriculum = order.curriculum_order(options, samples)
                self.identity = f"{self.curriculum.identity}, in {order.identity}"
            else:
                self.curriculum = CurriculumOrder(options, samples, batches.batch_size)
                self.identity = self.curriculum.identity
            self.settings = f"curriculum, seed {options.seed}, in {order.settings}"
            self.checksum += self.curriculum.checksum

    def draw(self, cursor: Cursor, step: int, num_batches: int) -> Draw:
        if self.curriculum and isinstance(self.order, LengthOrder):
            return self.order.draw_admitted(self.curriculum, cursor, step, num_batches)
        return (self.curriculum or self.order).draw(cursor, step, num_batches)


class IndexedSource(Source):
    """Where passes differ, the one in use is in `progress.chosen`, and the next is chosen once it has been trained."""

    def __init__(self, choosers: Choosers, progress: Progress, ranks: Ranks, samples: Samples, loader: Any) -> None:
        self._batches = batches = _batch_sampler(loader, choosers)
        sampler, select = batches.sampler, choosers.select
        if isinstance(sampler, DistributedSampler):
            ranks = replace(ranks, replica=sampler.rank, replicas=sampler.num_replicas)
        super().__init__(choosers, progress, ranks)
        self._samples, self._loader = samples, ReorderedLoader(loader)
        self._sampler: SamplerDraws | None = None
        if not is_plain(sampler, len(samples)):
            draws = SamplerDraws(sampler, len(samples), choosers.seed, ranks)
            self._sampler = progress.draws = draws.continuing(progress.draws)
        self._frequencies = select.frequencies(samples) if select else None
        # A weight's repeats would follow each other.
        self._shuffles = self._sampler is None or bool(select and select.weights)
        self._varies = bool(self._sampler or choosers.pruning or (select and select.weights))
        # RandomSampler(num_samples=) is how a user sets the length of an epoch.
        self._has_own_epoch = self._sampler is None and getattr(sampler, "_num_samples", None) is not None
        self._epoch_is_a_pass = not (self._varies or choosers.curriculum or self._has_own_epoch)
        self._pass = self._first = self._pass_over(self._candidates(0))
        self._sampler_checksum = checksum(self._sampler.draw(0)) if self._sampler else 0
        self._pass_is_of: dict[str, Any] = {}
        self.identity = self._identity()
        ranks.require_alike(f"{self.identity}, checksum {self._first.checksum}")
        if choosers.pruning:
            choosers.pruning.attach(loader)

    def _identity(self) -> str:
        kept = self._frequencies
        # In 16 bits, since another machine may round a weight's last bit otherwise.
        parts = [] if kept is None else [f"selection {checksum(kept.astype(np.float16)):08x}"]
        if not self._varies:
            return ", ".join([self._first.identity, *parts])
        parts += [self._sampler.name] if self._sampler else []
        parts += ["pruning"] if self._choosers.pruning else []
        return ", ".join([f"passes over {len(self._samples)} samples in {self._first.settings}", *parts])

    def _candidates(self, number: int) -> np.ndarray | None:
        """A pass's samples before any pruning. None for the whole dataset."""
        ids = self._sampler.draw(number) if self._sampler else None
        if (select := self._choosers.select) and self._frequencies is not None:
            places = select.draw(self._frequencies if ids is None else self._frequencies[ids], number)
            if not len(places):
                raise ValueError(
                    f"Select keeps none of the {len(self._samples if ids is None else ids):,} samples. Widen its "
                    f"limits on {', '.join(map(repr, select.metrics))}."
                )
            return places if ids is None else ids[places]
        return ids

    def _pass_over(self, ids: np.ndarray | None) -> _Pass:
        samples = self._samples if ids is None else self._samples.at(ids)
        return _Pass(self._choosers, samples, self._batches, self._shuffles)

    def epoch_length(self, accumulation: int) -> int:
        """This rank's batches in an epoch, which are whole steps."""
        choosers = self._choosers
        if self._has_own_epoch or (choosers.all == [choosers.curriculum] and not self._sampler):
            steps = -(-len(self._batches) // accumulation)
        else:
            steps = self._first.order.steps_left(Cursor(), accumulation * self.ranks.replicas)
        return (max(round(steps * choosers.pruning.epoch_share), 1) if choosers.pruning else steps) * accumulation

    def steps_left(self, accumulation: int) -> int | None:
        if not self._epoch_is_a_pass:
            return None
        return self._pass.order.steps_left(self._cursor(accumulation), accumulation * self.ranks.replicas)

    def batches(self, count: int | None, accumulation: int, epoch: int) -> Iterator[Any]:
        assert count is not None
        cursor, step = self._cursor(accumulation), self._progress.step + 1
        if self._epoch_is_a_pass and self._progress.epoch == [count, accumulation, count] and cursor.offset:
            # The last epoch was not a whole pass. Continuing it would make every later epoch span two passes.
            cursor = Cursor(cursor.lap + 1, 0)
        chosen, starts_epoch = self._progress.chosen, self._progress.epoch[:1] == [count]
        if starts_epoch and chosen and chosen["sampler"] != self._sampler_checksum:
            # The loader has another sampler now, so the rest of the old one's pass is not wanted.
            self._progress.chosen = chosen | {"lap": -1, "end_step": 0}
        left, ranks, planned = count, self.ranks, deque[Planned]()

        def plan() -> Iterator[list[int]]:
            nonlocal cursor, step, left
            while left > 0 and not self._is_spent(cursor, step):
                batches, cursor = self._pass.draw(cursor, step, min(accumulation, left) * ranks.replicas)
                total, lengths, weights = sum(map(len, batches)), self._pass.order.lengths, self._pass.weights
                for places in batches[ranks.replica :: ranks.replicas]:
                    ids = self._pass.samples.ids(places)
                    own = weights[places] if len(weights) else None, None if lengths is None else lengths[places]
                    planned.append(Planned(step, total, cursor._asdict(), ids, *own))
                    yield ids.tolist()
                step, left = step + 1, left - accumulation

        while left > 0:
            if self._varies:
                cursor = self._enter_pass(cursor, step, accumulation * ranks.replicas)
            for batch in self._loader.load(plan, (step, ranks.replica)):
                self._current = planned.popleft()
                yield batch

    def take(self) -> Planned:
        return self._current

    def _is_spent(self, cursor: Cursor, step: int) -> bool:
        """A curriculum goes round its samples without end, so it keeps them for as long as a pass would take."""
        if not (chosen := self._progress.chosen):
            return self._varies
        return step >= chosen["end_step"] if self._choosers.curriculum else cursor.lap != chosen["lap"]

    def _enter_pass(self, cursor: Cursor, step: int, num_batches: int) -> Cursor:
        progress, chosen = self._progress, self._progress.chosen
        if is_new := self._is_spent(cursor, step):
            number = chosen["number"] + 1 if chosen else cursor.lap
            cursor = Cursor(cursor.lap + bool(cursor.offset), 0)
            chosen = {"number": number, "lap": cursor.lap, "sampler": self._sampler_checksum}
            chosen |= self._choose(number, step)
        if chosen is not self._pass_is_of:
            self._pass, self._pass_is_of = self._pass_over(chosen["ids"].cpu().numpy()), chosen
            self._pass.weights = chosen["weights"].cpu().numpy()
        if is_new:
            chosen["end_step"] = step + self._pass.order.steps_left(Cursor(), num_batches)
            progress.chosen, (progress.lap, progress.offset) = chosen, cursor
        return cursor

    def _choose(self, number: int, step: int) -> dict[str, torch.Tensor]:
        ids, weights = self._candidates(number), np.empty(0)
        ids = np.arange(len(self._samples)) if ids is None else ids
        if pruning := self._choosers.pruning:
            places, weights = pruning.choose(ids, number, step)
            ids = ids[places]
        dtype = torch.int32 if len(self._samples) < 2**31 else torch.int64
        return {"ids": torch.tensor(ids, dtype=dtype), "weights": torch.tensor(weights, dtype=torch.float32)}

    def _cursor(self, accumulation: int) -> Cursor:
        progress = self._progress
        if not progress.order and self._choosers.curriculum and not self._varies:
            progress.lap, progress.offset = self._after_steps(progress.step, accumulation * self.ranks.replicas)
        self._adopt_position()
        return Cursor(progress.lap, progress.offset)

    def _after_steps(self, steps: int, num_batches: int) -> Cursor:
        """The order follows from the seed and the step. A stored position only saves drawing the steps again."""
        cursor, hidden = Cursor(), self.ranks.replica > 0
        for step in trange(1, steps + 1, desc="Finding the curriculum's position", delay=2, disable=hidden):
            cursor = self._pass.draw(cursor, step, num_batches).cursor
        return cursor

    def close(self) -> None:
        self._loader.stop_workers()


def _batch_sampler(loader: Any, choosers: Choosers) -> BatchSampler:
    """Of a batch sampler of the user's own, only the choice of samples can be kept."""
    if not len(loader.dataset):
        raise ValueError(f"{choosers.name} needs samples, but the dataset is empty.")
    if type(batches := loader.batch_sampler) is BatchSampler:
        return batches
    size: Any = getattr(batches, "batch_size", None)
    if not choosers.budget and not (choosers.packing and isinstance(size, int)):
        raise ValueError(
            f"{choosers.name} needs a batch size, and would replace the DataLoader's {type(batches).__name__}, whose "
            "choice would be lost. Give the DataLoader a batch_size, and a sampler of single indices if you need one."
        )
    return BatchSampler(Unbatched(batches), 1 if choosers.budget else size, drop_last=False)

"""Runs a fit's curriculum, token budget and length warm-up together, and counts what it has trained on."""

import warnings
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch.distributed as dist
from torch.utils.data import DistributedSampler
from tqdm import trange

from speed_strategy.data.batches import Key, count_tokens, padding_mask, sequences
from speed_strategy.data.curriculum import CurriculumOptions, CurriculumOrder
from speed_strategy.data.length_warmup import LengthWarmupOptions
from speed_strategy.data.loaders import ReorderedLoader, plain_batch_sampler
from speed_strategy.data.order import Cursor, Draw
from speed_strategy.data.progress import Progress
from speed_strategy.data.token_budget import BudgetOrder, TokenBudgetOptions

Options = TypeVar("Options")


class _Planned(NamedTuple):
    step: int
    draw: Draw
    ids: np.ndarray


class Feed:
    """For each batch a trainer calls `prepare`, then `add` once it is trained on, and `finish_step` after the update.

    Workers load ahead, but `progress` moves only in `finish_step`.
    """

    def __init__(
        self, techniques: Sequence[Any], progress: Progress, rank: int, replicas: int, world_size: int
    ) -> None:
        """`rank` is one of the `replicas` that get batches of their own. Ranks that split a model share theirs."""
        self.curriculum = _only(techniques, CurriculumOptions, "Give one of them all the metrics.")
        self.budget = _only(techniques, TokenBudgetOptions, "Keep one.")
        self.warmup = _only(techniques, LengthWarmupOptions, "Keep one.")
        self.progress, self._rank, self._replicas, self._world_size = progress, rank, replicas, world_size
        self._samples = self._tokens = 0
        self._built_for: tuple[Any, int] = (None, 0)
        self._curriculum_order: CurriculumOrder | None = None
        self._budget_order: BudgetOrder | None = None
        self._loader: ReorderedLoader | None = None
        self._current: _Planned | None = None
        self._epoch_is_a_pass = self._warned = False

    @property
    def chooses_samples(self) -> bool:
        return self.curriculum is not None or self.budget is not None

    def attach(self, loader: Any, accumulation: int) -> int:
        """Take over the loader's order. Returns this rank's batches in an epoch, which are whole steps."""
        batches = plain_batch_sampler(loader, "Curriculum" if self.curriculum else "TokenBudget")
        dataset = loader.dataset
        if self._built_for[0] is not dataset or self._built_for[1] != batches.batch_size:
            self._budget_order = BudgetOrder(self.budget, loader) if self.budget else None
            if self.curriculum and self._budget_order:
                self._curriculum_order = self._budget_order.curriculum_order(self.curriculum, loader)
            elif self.curriculum:
                self._curriculum_order = CurriculumOrder(self.curriculum, loader, batches.batch_size)
            self._built_for = dataset, batches.batch_size
        if isinstance(batches.sampler, DistributedSampler):
            self._rank, self._replicas = batches.sampler.rank, batches.sampler.num_replicas
        self._require_ranks_alike()
        self._loader = ReorderedLoader(loader)
        # RandomSampler(num_samples=) is how a user sets the length of an epoch.
        if self._budget_order and getattr(batches.sampler, "_num_samples", None) is None:
            self._epoch_is_a_pass = self._curriculum_order is None
            return self._budget_order.steps_left(Cursor(), accumulation * self._replicas) * accumulation
        self._epoch_is_a_pass = False
        return -(-len(batches) // accumulation) * accumulation

    def _require_ranks_alike(self) -> None:
        """Each rank works out the whole order and takes its part. With different inputs, they would overlap or hang."""
        if self._world_size == 1 or not dist.is_initialized():
            return
        orders = [order for order in (self._curriculum_order, self._budget_order) if order]
        views: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(views, "; ".join(f"{order.identity}, checksum {order.checksum}" for order in orders))
        if other := next((rank for rank, view in enumerate(views) if view != views[0]), None):
            raise ValueError(
                f"The ranks disagree about the data. Rank 0 has: {views[0]}. Rank {other} has: {views[other]}. "
                "Give every rank the whole dataset and the same options, and seed any random_split."
            )

    def close(self) -> None:
        if self._loader:
            self._loader.stop_workers()

    def batches(self, count: int, accumulation: int) -> Iterator[Any]:
        """This rank's next `count` batches, from the start of the step after the last finished one."""
        assert self._loader is not None
        start, first_step = self._cursor(accumulation), self.progress.step + 1
        if self._epoch_is_a_pass and self.progress.epoch == [count, accumulation, count] and start.offset:
            # The last epoch was not a whole pass. Continuing it would make every later epoch span two passes.
            start = Cursor(start.lap + 1, 0)
        planned: deque[_Planned] = deque()

        def plan() -> Iterator[list[int]]:
            cursor = start
            for step, done in enumerate(range(0, count, accumulation), first_step):
                draw = self._draw(cursor, step, min(accumulation, count - done) * self._replicas)
                cursor = draw.cursor
                for ids in draw.batches[self._rank :: self._replicas]:
                    planned.append(_Planned(step, draw, ids))
                    yield ids.tolist()

        for batch in self._loader.load(plan, (first_step, self._rank)):
            self._current = planned.popleft()
            yield batch

    def _draw(self, cursor: Cursor, step: int, num_batches: int) -> Draw:
        if self._budget_order and self._curriculum_order:
            return self._budget_order.draw_admitted(self._curriculum_order, cursor, step, num_batches)
        order = self._curriculum_order or self._budget_order
        assert order is not None
        return order.draw(cursor, step, num_batches)

    def _cursor(self, accumulation: int) -> Cursor:
        order, progress = self._curriculum_order or self._budget_order, self.progress
        assert order is not None
        if progress.order != order.identity:
            if progress.order:
                warnings.warn(
                    f"The order of samples was that of: {progress.order}. It is now that of: {order.identity}. "
                    "The schedules go on, but with a new pass over the data.",
                    stacklevel=2,
                )
                progress.lap, progress.offset = progress.lap + 1, 0
            elif self._curriculum_order:
                progress.lap, progress.offset = self._after_steps(progress.step, accumulation * self._replicas)
            progress.order = order.identity
        return Cursor(progress.lap, progress.offset)

    def _after_steps(self, steps: int, num_batches: int) -> Cursor:
        """The order follows from the seed and the step. A stored position only saves drawing the steps again."""
        cursor = Cursor()
        for step in trange(1, steps + 1, desc="Finding the curriculum's position", delay=2, disable=self._rank > 0):
            cursor = self._draw(cursor, step, num_batches).cursor
        return cursor

    def place_in_epoch(self, done: int, count: int, accumulation: int, unlimited: int) -> int:
        """How many of the epoch's `count` batches to skip, for a checkpoint that was saved after `done` batches.

        The result is the start of a step: a checkpoint doesn't hold the gradients of an unfinished one.
        """
        before, self.progress.epoch = self.progress.epoch, [count, accumulation, unlimited]
        if not before or not done:
            return min(-(-done // accumulation) * accumulation, count)
        if done >= before[0]:
            return count
        steps, steps_done = -(-count // accumulation), done // before[1]
        if self._budget_order and self._epoch_is_a_pass and count == unlimited and before != self.progress.epoch:
            steps_done = steps - self._budget_order.steps_left(
                self._cursor(accumulation), accumulation * self._replicas
            )
        else:
            steps_done = steps_done * steps // -(-before[0] // before[1])
        return steps_done * accumulation

    @property
    def step(self) -> int:
        """The step of the batch in hand, counted from 1."""
        return self._current.step if self._current else self.progress.step + 1

    @property
    def main_key(self) -> Key:
        return self.warmup.main_key if self.warmup else "input_ids"

    def prepare(self, batch: Any) -> tuple[Any, list[int]]:
        """The batch to train on, and this rank's samples and tokens in it."""
        key = self.main_key
        full = sequences(batch, key)
        samples = len(self._current.ids) if self._current else 0 if full is None else len(full)
        masked = full is not None and padding_mask(batch, full) is not None
        if self.warmup:
            batch = self.warmup.shorten(batch, self.step)
        # A curriculum alone may be of images or features, which have no tokens.
        if full is None or not (self.warmup or self.budget or (full.ndim == 2 and not full.is_floating_point())):
            return batch, [samples, 0]
        tokens = count_tokens(batch, key)
        if self.budget and self._budget_order and self._current:
            self._check_budget(full.shape[0] * full.shape[1], self.budget.max_tokens)
            if not masked and len(full) == samples:
                # With no mask to tell, the lengths say what is padding. Samples joined into one row have none.
                lengths = self._budget_order.lengths[self._current.ids].astype(np.int64)
                tokens = min(tokens, int(np.minimum(lengths, tokens // samples).sum()))
        return batch, [samples, tokens]

    def _check_budget(self, size: int, max_tokens: int) -> None:
        if size > max_tokens and not self._warned:
            self._warned = True
            warnings.warn(
                f"A batch has {size} positions, but max_tokens={max_tokens}: the collate_fn makes samples longer than "
                "their metric says. Pad only to a batch's longest sample, or set pad_to_multiple_of.",
                stacklevel=2,
            )

    def lr_scale(self) -> float:
        if not self.budget or not self._current:
            return 1.0
        return self.budget.lr_scale(sum(map(len, self._current.draw.batches)))

    def add(self, samples: int, tokens: int) -> None:
        """Count a batch towards the step, given the sums over all ranks of what `prepare` returned."""
        self._samples += samples * self._replicas // self._world_size
        self._tokens += tokens * self._replicas // self._world_size

    def finish_step(self) -> dict[str, float]:
        """Returns what to log."""
        progress = self.progress
        progress.step = self.step
        progress.samples += self._samples
        progress.tokens += self._tokens
        if self._current:
            progress.lap, progress.offset = self._current.draw.cursor
        logs: dict[str, float] = {"samples": progress.samples, "batch_size": self._samples}
        if progress.tokens:
            logs["tokens"] = progress.tokens
        if self.curriculum:
            logs |= {f"difficulty/{name}": value for name, value in self.curriculum.difficulties(progress.step).items()}
        if self.warmup:
            logs["sequence_length"] = self.warmup.length(progress.step)
        if self.budget and self.budget.lr_scaling:
            logs["lr_scale"] = self.lr_scale()
        self._samples = self._tokens = 0
        return {f"data/{name}": value for name, value in logs.items()}


def _only(techniques: Sequence[Any], kind: type[Options], remedy: str) -> Options | None:
    found = [technique for technique in techniques if isinstance(technique, kind)]
    if len(found) > 1:
        raise ValueError(f"The trainer has {type(found[0]).__name__} {len(found)} times. {remedy}")
    return found[0] if found else None

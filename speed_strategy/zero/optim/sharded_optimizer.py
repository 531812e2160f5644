"""Unscales, clips and steps one of the user's optimizers on this rank's shards."""

from collections import defaultdict, deque
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from operator import is_
from types import NoneType
from typing import NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from speed_strategy.ops import FusedLAMB
from speed_strategy.ops.optim.base import FusedOptimizer
from speed_strategy.ops.optim.grad_norm import SumOfSquares, add_up, sum_of_squares
from speed_strategy.ops.optim.update import launch
from speed_strategy.zero.bucket import Bucket
from speed_strategy.zero.comm.groups import ProcessGroups
from speed_strategy.zero.comm.shard_server import ShardServer
from speed_strategy.zero.comm.streams import AsyncWork
from speed_strategy.zero.grads.gradients import ShardedGradients
from speed_strategy.zero.grads.lazy_grad import (
    NOTHING_PENDING,
    Gradient,
    LazyGrad,
    PendingScale,
    owned_parts,
    settle,
    shown_in_grad,
)
from speed_strategy.zero.grads.reducer import Reducer
from speed_strategy.zero.layout import ParamInfo
from speed_strategy.zero.offload.pipeline import held_sum_of_squares
from speed_strategy.zero.offload.placement import Held, Placement
from speed_strategy.zero.optim.fused_step import Task, UpdatePlan, measure_trust, offloaded_fused_update, tasks_of
from speed_strategy.zero.optim.native_step import (
    Owned,
    elementwise_update,
    offloaded_elementwise_update,
    tensorwise_update,
)
from speed_strategy.zero.optim.state import ShardedState
from speed_strategy.zero.plan import Mode
from speed_strategy.zero.profiling import label, labelled

# How many all-gathers are under way at once. One of fp32 weights holds a bucket's worth of memory.
_IN_FLIGHT = 2


class _Clipped(NamedTuple):
    """What clipping by norm has found, and the state in which it has left the gradients."""

    # The sum of squares over all ranks, and the scale that followed from it.
    total: Tensor
    scale: Tensor
    passes: int
    pendings: list[PendingScale]


class ShardedOptimizer:
    """Unscaling and clipping only record a `PendingScale`, which the update applies as it reads each gradient."""

    def __init__(
        self,
        optimizer: Optimizer,
        mode: Mode,
        buckets: Sequence[Bucket],
        reducer: Reducer,
        ranks: ProcessGroups,
        shard_server: ShardServer,
        placement: Placement,
    ) -> None:
        self.optimizer, self.mode = optimizer, mode
        infos = [bucket.infos for bucket in buckets]
        self.state = ShardedState(optimizer, infos, ranks, shard_server, placement, tensorwise=mode is Mode.TENSORWISE)
        self._placement = placement
        self._buckets, self._reducer, self._ranks, self._shard_server = buckets, reducer, ranks, shard_server
        self._items = [item for bucket in buckets for item in bucket.gradients.items]
        # The gradients of which this rank owns a part.
        self._mine = [item for item in self._items if item.info.segment is not None]
        self._bucket_of = {info: bucket for bucket in buckets for info in bucket.infos}
        self._reduces = any(isinstance(bucket.gradients, ShardedGradients) for bucket in buckets)
        self._plan = UpdatePlan(optimizer, self._bucket_of)
        self.state.on_move = self._plan.forget
        for bucket in buckets:
            bucket.weights.on_move = self._plan.forget
        self._squares: dict[tuple[Gradient, ...], Tensor] = {}
        self._squares_pass = -1
        self._sum_tables = SumOfSquares()
        self._overflowed: Tensor | None = None
        self._clipped: _Clipped | None = None

    @torch.no_grad()
    def unscale(self, inverse_scale: Tensor) -> None:
        self._defer(PendingScale(scale=inverse_scale))

    @torch.no_grad()
    def check_finite(self) -> Tensor:
        """Whether the gradients aren't finite. If so the step is skipped, whatever is done to them meanwhile."""
        with self._shard_server.lock:
            return self._note_overflow(~self._sum_of_squares().isfinite())

    def _note_overflow(self, overflowed: Tensor) -> Tensor:
        self._overflowed = overflowed if self._overflowed is None else overflowed | self._overflowed
        return self._overflowed

    @torch.no_grad()
    def grad_norm(self) -> Tensor:
        with self._shard_server.lock:
            self._make_linear()
            return self._sum_of_squares().sqrt()

    @labelled("clip")
    @torch.no_grad()
    def clip_by_norm(self, limit: float) -> Tensor:
        """Returns the norm before clipping."""
        with self._shard_server.lock:
            self._make_linear()
            total = self._sum_of_squares()
            norm = total.sqrt()
            scale = (limit / (norm + 1e-6)).clamp(max=1.0).float()
            scaled_users = self._note(PendingScale(scale=scale))
            pendings = [] if scaled_users else [item.pending for item in self._items]
            self._clipped = _Clipped(total, scale, self._reducer.passes, pendings)
        return norm

    @torch.no_grad()
    def clip_by_value(self, limit: float) -> None:
        self._defer(PendingScale(limit=limit))

    def survey(self) -> list[list[int]]:
        """What the other ranks must know before a step."""
        self.state.follow()  # It may read other ranks' shards, which they overwrite after the sync point.
        shown = shown_in_grad(self._items)
        return [
            [grad is not None for grad in shown],
            [bucket.weights.must_stay_unsharded() for bucket in self._buckets],
            [not self._is_as_clipped(shown)],
        ]

    @labelled("step")
    @torch.no_grad()
    def step(self, survey: list[list[int]]) -> tuple[Tensor, bool]:
        """Update the weights on all ranks. Returns whether that was skipped, and whether a loss scaler checked it.

        The ranks have just all-reduced `survey`, so none is still reading this one's weights or state.
        """
        present, must_stay, (changed,) = survey
        if isinstance(self.optimizer, FusedOptimizer) and self.optimizer.max_grad_norm is not None:
            self.clip_by_norm(self.optimizer.max_grad_norm)
            changed = False
        by_scaler, clipped, self._clipped = self._overflowed, self._clipped, None
        if changed or clipped is None:
            skip = self.check_finite()
        else:
            # Clipping has summed the ranks' squares already. An infinite sum gave a scale of zero.
            skip = self._note_overflow((clipped.total * clipped.scale).isnan())
        self._overflowed = None
        self.state.settle()

        stepped: dict[Bucket, Sequence[ParamInfo]] = {bucket: bucket.infos for bucket in self._buckets}
        if not all(present):
            wanted = {item.info for item, anywhere in zip(self._items, present, strict=True) if anywhere}
            stepped = {b: some for b in self._buckets if (some := [info for info in b.infos if info in wanted])}
        all_gathers: deque[AsyncWork] = deque()
        for bucket in self._update(skip, stepped):
            if len(all_gathers) >= _IN_FLIGHT:
                all_gathers.popleft().wait()
            all_gathers.append(bucket.weights.distribute_update(stepped[bucket]))
        for work in all_gathers:
            work.wait()
        for bucket, stays in zip(self._buckets, must_stay, strict=True):
            bucket.weights.end_step(bool(stays))
        self._shard_server.publish()
        self.state.refresh()
        return skip, by_scaler is not None

    def _update(self, skip: Tensor, stepped: dict[Bucket, Sequence[ParamInfo]]) -> Iterator[Bucket]:
        """Yield each bucket once its update is queued. Only the fused kernel can skip without a host sync."""
        # The step ends with waiting for the weights that aren't split, so their all-gathers go first.
        buckets = sorted(stepped, key=lambda bucket: bucket.weights.split_everywhere)
        infos = [*chain(*stepped.values())]
        if self.mode is not Mode.FUSED or self._placement.offloads_state:
            with label("update"):
                if not skip:
                    self._update_at_once(infos)
            yield from buckets
            return
        # On GPUs each of those all-gathers overlaps the update of the next bucket.
        overlaps = self._ranks.schedule.votes is not None and self._ranks.schedule.start_gather is None
        apart = [bucket for bucket in buckets if overlaps and not bucket.weights.split_everywhere]
        rounds = [*([bucket] for bucket in apart), buckets[len(apart) :]]
        for bucket in buckets:
            bucket.weights.await_update()
        if isinstance(self.optimizer, FusedLAMB):
            self._plan.forget()  # Its tasks have this step's trust ratios.
        flag = skip.float()
        try:
            launches = self._plan.launches(rounds, *self._gradients(), partial(self._tasks, infos))
            for some, theirs in zip(rounds, launches, strict=True):
                with label("update"):
                    launch(theirs, flag)
                yield from some
        finally:
            self._plan.vacate()

    def _update_at_once(self, stepped: Sequence[ParamInfo]) -> None:
        if self.mode is Mode.FUSED:
            offloaded_fused_update(self._tasks(stepped, self._owned()), self._ranks.device)
        elif self.mode is Mode.TENSORWISE:
            tensorwise_update(self.optimizer, stepped, self._owned(set(stepped)), self.state)
        elif self._placement.offloads_state:
            offloaded_elementwise_update(self.optimizer, self._owned(), self.state.shards, self._placement.state)
        else:
            elementwise_update(self.optimizer, self._owned(), self.state.shards)

    def _tasks(self, stepped: Sequence[ParamInfo], owned: Mapping[Tensor, Owned]) -> list[Task]:
        tasks = tasks_of(self.optimizer, owned, self.state.shards, self._placement.state)
        if isinstance(self.optimizer, FusedLAMB):
            measure_trust(tasks, stepped, self._ranks, self._placement.offloads_state)
        return tasks

    def _settle(self) -> None:
        settle(self._items)
        for item in self._items if self._reduces else ():
            # A sum that was never reduced is this rank's alone, as under DDP's no_sync.
            if item.local is not None:
                item.hand_over()

    def _is_as_clipped(self, shown: list[Tensor | None]) -> bool:
        """Whether the gradients are all the engine's, and nothing has been done to them since `clip_by_norm`."""
        clipped = self._clipped
        if clipped is None or clipped.passes != self._reducer.passes:
            return False
        if clipped.pendings != [item.pending for item in self._items]:
            return False
        untouched = all(map(is_, shown, [item.lazy for item in self._items]))
        return untouched and {*map(type, shown)} <= {LazyGrad, NoneType}

    def _make_linear(self) -> None:
        """Apply any pending clamp. A `PendingScale` scales and then clamps, so no scale can be added after one."""
        for item in self._items:
            if item.pending.limit is not None:
                settle([item])
                item.hand_over()

    def _defer(self, pending: PendingScale) -> None:
        with self._shard_server.lock:
            self._make_linear()
            self._settle()
            self._note(pending)

    def _note(self, pending: PendingScale) -> bool:
        """Add to each gradient's pending scale, or apply it if user code owns the gradient. Returns whether any is.

        The gradients must be settled, with no clamp pending.
        """
        combined, any_owned = {NOTHING_PENDING: pending}, False
        for item in self._items:
            if item.lazy is None:
                if (grad := item.info.param.grad) is not None:
                    pending.apply_(grad)
                    any_owned = True
                continue
            if item.pending not in combined:
                assert item.pending.scale is not None
                scale = item.pending.scale if pending.scale is None else item.pending.scale * pending.scale
                combined[item.pending] = replace(pending, scale=scale)
            item.pending = combined[item.pending]
        return any_owned

    def _sum_of_squares(self) -> Tensor:
        """The sum over all ranks. Engine-owned gradients can't change between passes, so they are read only once."""
        self._settle()
        if self._squares_pass != self._reducer.passes:
            self._squares, self._squares_pass = {}, self._reducer.passes
        by_pending: dict[PendingScale, list[Gradient]] = defaultdict(list)
        users, device = [], self._ranks.device
        for item in self._mine:
            if item.lazy is not None:
                by_pending[item.pending].append(item)
            elif (grad := item.info.param.grad) is not None:
                users.append(item.info.owned(grad))
        sums = [sum_of_squares(users)] if users else []
        for pending, members in by_pending.items():
            if (key := tuple(members)) not in self._squares:
                parts, offloaded = owned_parts(members), self._placement.offloads_shards
                self._squares[key] = held_sum_of_squares(parts, device) if offloaded else self._sum_tables(parts)
            squares = self._squares[key]
            squares = squares if pending.scale is None else squares * pending.scale.double().square()
            # A clamp makes infinities finite, and leaves NaN. Only that is asked of such a sum: see `_make_linear`.
            sums.append(squares if pending.limit is None else squares.clamp(max=pending.limit))
        total = add_up(sums) if sums else torch.zeros((), dtype=torch.float64, device=device)
        return self._ranks.sum(total)

    def _gradients(self) -> tuple[list[Gradient], list[Tensor]]:
        """The settled gradients that this rank has a part in, and those parts as contiguous tensors of any shape."""
        items = [item for item in self._mine if item.lazy is not None]
        grads = owned_parts(items)
        for item in self._mine:
            if item.lazy is None and (grad := item.info.param.grad) is not None:
                items.append(item)
                grads.append(item.info.owned(grad))
        # A weight may have gone back to fp32 since backward.
        movable = {info for b in self._buckets if b.splits and not b.weights.keeps_place for info in b.infos}
        if not movable:
            return items, grads
        return items, [
            grad.to(item.info.dtype) if item.info in movable and grad.itemsize < item.info.dtype.itemsize else grad
            for item, grad in zip(items, grads, strict=True)
        ]

    def _owned(self, needed: Container[ParamInfo] = ()) -> dict[Tensor, Owned]:
        """A parameter that is `needed` but has lost its gradient on this rank gets zeros."""
        owned: dict[Tensor, Owned] = {}
        for item in self._mine:
            info = item.info
            if (shown := info.param.grad) is None and info not in needed:
                continue
            weight, remainder = self._bucket_of[info].weights.owned(info)
            if shown is None:
                grad: Held = torch.zeros(weight.numel(), dtype=info.dtype, device=info.device)
            else:
                grad = info.owned(shown) if item.lazy is None else item.owned()
            if isinstance(grad, Tensor) and grad.itemsize < weight.dtype.itemsize:
                grad = grad.to(weight.dtype)  # The weight has gone back to fp32 since backward.
            owned[info.param] = Owned(info, weight, remainder, grad, item.pending)
        return owned

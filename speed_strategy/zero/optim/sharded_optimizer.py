"""Unscales, clips and steps one of the user's optimizers on what this rank owns."""

from collections import defaultdict, deque
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor
from torch.optim import Optimizer

from speed_strategy.ops import FusedLAMB
from speed_strategy.ops.optim.base import FusedOptimizer
from speed_strategy.ops.optim.grad_norm import add_up, sum_of_squares
from speed_strategy.ops.optim.update import launch
from speed_strategy.zero.bucket import Bucket
from speed_strategy.zero.comm.groups import Ranks
from speed_strategy.zero.comm.shard_server import Peers
from speed_strategy.zero.comm.streams import Transfer
from speed_strategy.zero.grads.gradients import (
    NO_EDIT,
    Edit,
    Gradient,
    ShardedGradients,
    owned_parts,
    settle,
    shown_in_grad,
)
from speed_strategy.zero.grads.reducer import Reducer
from speed_strategy.zero.layout import Slot
from speed_strategy.zero.offload.placement import Held, Placement
from speed_strategy.zero.optim.fused_step import Task, UpdatePlan, measure_trust, offloaded_fused_update, tasks_of
from speed_strategy.zero.optim.native_step import Owned, elementwise_update
from speed_strategy.zero.optim.offloaded_step import held_sum_of_squares, offloaded_elementwise_update
from speed_strategy.zero.optim.state import ShardedState
from speed_strategy.zero.optim.tensorwise_step import tensorwise_update
from speed_strategy.zero.plan import Mode
from speed_strategy.zero.profiling import label, labelled

# Gathers under way at once. One of fp32 weights holds a bucket's worth of memory.
_IN_FLIGHT = 2


class ShardedOptimizer:
    """Unscaling and clipping only note an `Edit`, which the update applies as it reads each gradient."""

    def __init__(
        self,
        optimizer: Optimizer,
        mode: Mode,
        buckets: Sequence[Bucket],
        reducer: Reducer,
        ranks: Ranks,
        peers: Peers,
        placement: Placement,
    ) -> None:
        self.optimizer, self.mode = optimizer, mode
        slots = [bucket.slots for bucket in buckets]
        self.state = ShardedState(optimizer, slots, ranks, peers, placement, tensorwise=mode is Mode.TENSORWISE)
        self._placement = placement
        self._buckets, self._reducer, self._ranks, self._peers = buckets, reducer, ranks, peers
        self._items = [item for bucket in buckets for item in bucket.gradients.items]
        # Those of which this rank owns a part.
        self._mine = [item for item in self._items if item.slot.segment is not None]
        self._bucket_of = {slot: bucket for bucket in buckets for slot in bucket.slots}
        self._reduces = any(isinstance(bucket.gradients, ShardedGradients) for bucket in buckets)
        self._plan = UpdatePlan(optimizer, self._bucket_of)
        self.state.on_move = self._plan.forget
        for bucket in buckets:
            bucket.weights.on_move = self._plan.forget
        self._squares: dict[tuple[Gradient, ...], Tensor] = {}
        self._squares_pass = -1
        self._overflowed: Tensor | None = None

    @torch.no_grad()
    def unscale(self, inverse_scale: Tensor) -> None:
        self._edit(Edit(scale=inverse_scale))

    @torch.no_grad()
    def check_finite(self) -> Tensor:
        """Whether the gradients aren't finite. If so the step is skipped, whatever is done to them meanwhile."""
        with self._peers.lock:
            overflowed = ~self._sum_of_squares().isfinite()
        self._overflowed = overflowed if self._overflowed is None else overflowed | self._overflowed
        return self._overflowed

    @labelled("clip")
    @torch.no_grad()
    def clip_by_norm(self, limit: float) -> Tensor:
        """Returns the norm before clipping."""
        with self._peers.lock:
            self._make_linear()
            norm = self._sum_of_squares().sqrt()
            self._note(Edit(scale=(limit / (norm + 1e-6)).clamp(max=1.0).float()))
        return norm

    @torch.no_grad()
    def clip_by_value(self, limit: float) -> None:
        self._edit(Edit(limit=limit))

    def survey(self) -> list[list[int]]:
        """What the other ranks must know before a step."""
        self.state.follow()  # It may read their shards, which they write once they have agreed.
        return [
            [grad is not None for grad in shown_in_grad(self._items)],
            [bucket.weights.pinned_here() for bucket in self._buckets],
        ]

    @labelled("step")
    @torch.no_grad()
    def step(self, survey: list[list[int]]) -> tuple[Tensor, bool]:
        """Update the weights on all ranks. Returns whether that was skipped, and whether a loss scaler had a say.

        The ranks have just agreed on `survey`, so none is still reading this one's weights or state.
        """
        present, pinned = survey
        if isinstance(self.optimizer, FusedOptimizer) and self.optimizer.max_grad_norm is not None:
            self.clip_by_norm(self.optimizer.max_grad_norm)
        by_scaler = self._overflowed
        skip, self._overflowed = self.check_finite(), None
        self.state.settle()

        stepped: dict[Bucket, list[Slot]] = defaultdict(list)
        for item, anywhere in zip(self._items, present, strict=True):
            if anywhere:
                stepped[self._bucket_of[item.slot]].append(item.slot)
        transfers: deque[Transfer] = deque()
        for bucket in self._update(skip, stepped):
            if len(transfers) >= _IN_FLIGHT:
                transfers.popleft().wait()
            transfers.append(bucket.weights.share_update(stepped[bucket]))
        for transfer in transfers:
            transfer.wait()
        for bucket, is_pinned in zip(self._buckets, pinned, strict=True):
            bucket.weights.end_step(bool(is_pinned))
        self._peers.publish()
        self.state.refresh()
        return skip, by_scaler is not None

    def _update(self, skip: Tensor, stepped: dict[Bucket, list[Slot]]) -> Iterator[Bucket]:
        """Gives each bucket once its update is queued. Only the fused kernel can skip without the host knowing."""
        # The step ends with waiting for the weights that aren't split, so their all-gathers go first.
        buckets = sorted(stepped, key=lambda bucket: bucket.weights.split_everywhere)
        slots = [slot for each in stepped.values() for slot in each]
        if self.mode is not Mode.FUSED or self._placement.offloads_state:
            with label("update"):
                if not skip:
                    self._update_at_once(slots)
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
        launches = self._plan.launches(rounds, *self._gradients(), partial(self._tasks, slots))
        for some, theirs in zip(rounds, launches, strict=True):
            with label("update"):
                launch(theirs, skip.float())
            yield from some

    def _update_at_once(self, stepped: Sequence[Slot]) -> None:
        if self.mode is Mode.FUSED:
            offloaded_fused_update(self._tasks(stepped, self._owned()), self._ranks.device)
        elif self.mode is Mode.TENSORWISE:
            tensorwise_update(self.optimizer, stepped, self._owned(set(stepped)), self.state)
        elif self._placement.offloads_state:
            offloaded_elementwise_update(self.optimizer, self._owned(), self.state.shards, self._placement.state)
        else:
            elementwise_update(self.optimizer, self._owned(), self.state.shards)

    def _tasks(self, stepped: Sequence[Slot], owned: Mapping[Tensor, Owned]) -> list[Task]:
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

    def _make_linear(self) -> None:
        """An edit scales and then clamps, so a clamp has to be carried out before anything follows it."""
        for item in self._items:
            if item.edit.limit is not None:
                settle([item])
                item.hand_over()

    def _edit(self, edit: Edit) -> None:
        with self._peers.lock:
            self._make_linear()
            self._settle()
            self._note(edit)

    def _note(self, edit: Edit) -> None:
        """The gradients are settled, and none has a clamp waiting."""
        combined = {NO_EDIT: edit}
        for item in self._items:
            if item.lazy is None:
                if (grad := item.slot.param.grad) is not None:
                    edit.apply_(grad)
                continue
            if item.edit not in combined:
                assert item.edit.scale is not None
                scale = item.edit.scale if edit.scale is None else item.edit.scale * edit.scale
                combined[item.edit] = replace(edit, scale=scale)
            item.edit = combined[item.edit]

    def _sum_of_squares(self) -> Tensor:
        """Over all ranks. Gradients that only the engine holds can't change between passes, so they are read once."""
        self._settle()
        if self._squares_pass != self._reducer.passes:
            self._squares, self._squares_pass = {}, self._reducer.passes
        by_edit: dict[Edit, list[Gradient]] = defaultdict(list)
        users = []
        for item in self._mine:
            if item.lazy is not None:
                by_edit[item.edit].append(item)
            elif (grad := item.slot.param.grad) is not None:
                users.append(item.slot.owned(grad))
        sums = [sum_of_squares(users)] if users else []
        for edit, members in by_edit.items():
            if (key := tuple(members)) not in self._squares:
                self._squares[key] = held_sum_of_squares(owned_parts(members), self._ranks.device)
            squares = self._squares[key]
            squares = squares if edit.scale is None else squares * edit.scale.double().square()
            # A clamp makes infinities finite, and leaves NaN. Only that is asked of such a sum: see `_make_linear`.
            sums.append(squares if edit.limit is None else squares.clamp(max=edit.limit))
        total = add_up(sums) if sums else torch.zeros((), dtype=torch.float64, device=self._ranks.device)
        return self._ranks.sum(total)

    def _gradients(self) -> tuple[list[Gradient], list[Tensor]]:
        """The settled gradients that this rank has a part in, and those parts as contiguous tensors of any shape."""
        items = [item for item in self._mine if item.lazy is not None]
        grads = owned_parts(items)
        for item in self._mine:
            if item.lazy is None and (grad := item.slot.param.grad) is not None:
                items.append(item)
                grads.append(item.slot.owned(grad))
        # A weight may have gone back to fp32 since backward.
        whole = {slot for bucket in self._buckets if not bucket.weights.keeps_place for slot in bucket.slots}
        return items, [
            grad.to(item.slot.dtype) if item.slot in whole and grad.itemsize < item.slot.dtype.itemsize else grad
            for item, grad in zip(items, grads, strict=True)
        ]

    def _owned(self, needed: Container[Slot] = ()) -> dict[Tensor, Owned]:
        """A parameter that is `needed` but has lost its gradient on this rank gets zeros."""
        owned: dict[Tensor, Owned] = {}
        for item in self._mine:
            slot = item.slot
            if (shown := slot.param.grad) is None and slot not in needed:
                continue
            weight, extra = self._bucket_of[slot].weights.owned(slot)
            if shown is None:
                grad: Held = torch.zeros(weight.numel(), dtype=slot.dtype, device=slot.device)
            else:
                grad = slot.owned(shown) if item.lazy is None else item.owned()
            if isinstance(grad, Tensor) and grad.itemsize < weight.dtype.itemsize:
                grad = grad.to(weight.dtype)  # The weight has gone back to fp32 since backward.
            owned[slot.param] = Owned(slot, weight, extra, grad, item.edit)
        return owned

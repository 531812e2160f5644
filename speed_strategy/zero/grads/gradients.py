"""A bucket's gradients, and what `.grad` shows of them.

A gradient is either the engine's or the user's. The engine's is a reduced share, a local sum that is yet to be
reduced, or both, with a `LazyGrad` in `.grad`. Once user code uses it or puts a tensor there it is the user's: an
ordinary whole tensor, which the engine reads and writes in place just as DDP would, until it is set to None.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from speed_strategy.ops.accumulate import sum_into
from speed_strategy.ops.core.stand_ins import lose, materialize
from speed_strategy.zero.comm.groups import Ranks
from speed_strategy.zero.comm.shard_server import Peers
from speed_strategy.zero.comm.streams import Transfer
from speed_strategy.zero.grads.lazy_grad import LazyGrad, can_show_again
from speed_strategy.zero.layout import Layout, Slot
from speed_strategy.zero.offload import buffer_pool
from speed_strategy.zero.offload.host_memory import HostMemory
from speed_strategy.zero.offload.placement import Held, Placement, is_on, load, start_loading

if TYPE_CHECKING:
    from speed_strategy.zero.grads.norms import GradientNorms


@dataclass(frozen=True, eq=False)
class Edit:
    """Unscaling and clipping that wait for the optimizer's pass over the gradient."""

    scale: Tensor | None = None
    limit: float | None = None

    def apply_(self, grad: Tensor) -> Tensor:
        if self.scale is not None:
            grad.mul_(self.scale.to(grad.device))
        if self.limit is not None:
            grad.clamp_(-self.limit, self.limit)
        return grad


NO_EDIT = Edit()
_DROPPED = "This gradient was dropped when the run ended. Clone it while training goes on."


class Gradient:
    """The state of one parameter's gradient."""

    def __init__(self, slot: Slot) -> None:
        self.slot = slot
        self.lazy: LazyGrad | None = None
        # The last one, to be shown again: making one takes longer than the rest of a parameter's step.
        self.retired: LazyGrad | None = None
        self.local: Tensor | None = None
        # This rank's elements in the reduced share, where there is one.
        self.segment: Held | None = None
        self.reduced = False
        self.edit = NO_EDIT
        self.users = False
        self.norms: GradientNorms | None = None
        # Surrounds each use of the `LazyGrad`.
        self.reading: Callable[[], AbstractContextManager] = nullcontext
        # Of the user's tensor, after a backward pass that more will follow.
        self.version: int | None = None

    @property
    def was_used(self) -> bool:
        """Whether user code may have changed it since such a pass."""
        if self.lazy is not None:
            return type(self.lazy) is not LazyGrad or self.lazy.scaled
        grad = self.slot.param.grad
        return grad is not None and self.version is not None and grad._version != self.version

    def owned(self) -> Held:
        """This rank's elements of a gradient that is the engine's, before its edit."""
        if self.segment is not None:
            return self.segment
        assert self.local is not None
        return self.slot.flatten(self.local)

    def hand_over(self) -> None:
        """Make a settled gradient the user's."""
        if self.lazy is not None:
            materialize(self.lazy)
            settle([self])


def shown_in_grad(items: Sequence[Gradient]) -> list[Tensor | None]:
    """What is in each `.grad`. `_grad` is torch's own descriptor, which costs no call of a guarded parameter's."""
    with torch._C.DisableTorchFunctionSubclass():
        return [item.slot.param._grad for item in items]


def settle(items: Sequence[Gradient]) -> None:
    """Catch up with what user code has done to `.grad`."""
    for item, shown in zip(items, shown_in_grad(items), strict=True):
        if type(shown) is LazyGrad:
            if shown is item.lazy:
                continue
            materialize(shown)
        if item.lazy is not None:
            if can_show_again(item):
                item.retired, item.lazy.scaled = item.lazy, False
            else:
                # Code that put the gradient aside before zero_grad may still use it, as it could under DDP.
                materialize(item.lazy)
        item.lazy, item.local, item.reduced, item.edit = None, None, False, NO_EDIT


def owned_parts(items: Sequence[Gradient]) -> list[Any]:
    """`owned` of each, but in any contiguous shape, which saves making a view."""
    return [
        item.local.contiguous()
        if item.local is not None and item.segment is None and item.slot.contiguous
        else item.owned()
        for item in items
    ]


class Gradients:
    """On a single rank there is nothing to reduce: the tensors that autograd made are kept, uncopied."""

    def __init__(self, slots: Sequence[Slot]) -> None:
        self.items = [Gradient(slot) for slot in slots]
        self.dtype = torch.promote_types(slots[0].dtype, torch.float32)

    def new_stand_in(self, item: Gradient) -> LazyGrad:
        return LazyGrad(item, partial(self._whole, item, item.slot.device))

    def end_pass(self, last: bool) -> None:
        """Leave a `LazyGrad` in `.grad` for each gradient that is the engine's, also if only other ranks had one."""
        with torch._C.DisableTorchFunctionSubclass():
            for item in self.items:
                if item.users:
                    shown = item.slot.param._grad
                    item.local, item.version = None, None if last or shown is None else shown._version
                elif item.local is not None or item.reduced:
                    if item.lazy is None:
                        item.lazy = self.new_stand_in(item) if item.retired is None else item.retired
                    item.slot.param._grad, item.retired = item.lazy, None
                elif item.lazy is not None:
                    lose(item.lazy, f"{item.slot.name}.grad was being reduced when its backward pass failed.")
                    item.slot.param._grad = item.lazy = None

    def add(self, item: Gradient, grad: Tensor) -> None:
        if item.local is None:
            item.local = grad
            return
        total = item.edit.apply_(item.local.to(item.slot.dtype))
        item.local, item.edit = add_into(total, grad), NO_EDIT

    def release(self, device: torch.device, memory: HostMemory | None) -> None:
        """Leave whole gradients, on `device`, in `.grad`."""
        gathered = {} if memory is None else self._gather_in(memory)
        for item in self.items:
            settle([item])
            if item.lazy is not None:
                item.lazy.fetch = (
                    partial(gathered.pop, item) if item in gathered else partial(self._whole, item, device)
                )
                param, whole = item.slot.param, item.lazy
                param.grad = None
                materialize(whole)
                param.data = param.data.to(device)
                param.grad = whole
                settle([item])
        self.drop()

    def drop(self) -> None:
        for item in self.items:
            if type(item.slot.param.grad) is LazyGrad:
                item.slot.param.grad = None
            for lazy in (each for each in (item.lazy, item.retired) if each is not None):
                lose(lazy, _DROPPED)
            item.lazy = item.retired = item.local = None

    def free_share(self) -> None:
        pass

    def _gather_in(self, memory: HostMemory) -> dict[Gradient, Tensor]:
        return {}

    def _whole(self, item: Gradient, device: torch.device) -> Tensor:
        assert item.local is not None
        return item.edit.apply_(item.local.to(device, item.slot.dtype))


class ShardedGradients(Gradients):
    """On several ranks, local sums gather in one flat buffer, and reducing it leaves each rank an fp32 share."""

    def __init__(
        self, slots: Sequence[Slot], layout: Layout, ranks: Ranks, peers: Peers, placement: Placement, keep_buffer: bool
    ) -> None:
        super().__init__(slots)
        self.was_read = False
        self._wire_dtype = self.dtype
        self._holds_partial_mean = False
        self._layout, self._ranks, self._peers = layout, ranks, peers
        self._keep_buffer = keep_buffer
        self._buffer: Tensor | None = None
        self._spare: Tensor | None = None
        # Never freed or zeroed between steps: another rank may still be reading the last step's gradient.
        self._share = placement.shares.zeros(layout.share_size, self.dtype)
        for item in self.items:
            item.segment = None if item.slot.segment is None else self._share[item.slot.segment.in_share]
        self._stores = placement.stores
        self._gathered: Tensor | None = None
        self._key = peers.offer(lambda: {"share": self._share})

    def begin_pass(self, wire_dtype: torch.dtype) -> None:
        self._wire_dtype = wire_dtype
        self._gathered = None
        if all(item.local is None for item in self.items):
            self._buffer = None

    def add(self, item: Gradient, grad: Tensor) -> None:
        if item.local is None:
            item.local = item.slot.view_in(self._open_buffer()).copy_(grad.detach())
            return
        assert self._buffer is not None
        if self._buffer.dtype != item.slot.dtype:
            self._buffer = self._buffer.to(item.slot.dtype)
            for other in self.items:
                other.local = None if other.local is None else other.slot.view_in(self._buffer)
        add_into(item.slot.view_in(self._buffer), grad.detach())

    def reduce(self, include_users: bool, again: bool, in_vain: Callable[[], bool]) -> Transfer:
        """Start adding the mean of the ranks' local sums to the shares. `again` is for a pass's second round.

        A mean that arrives `in_vain`, after its pass has failed, is dropped.
        """
        buffer = self._open_buffer()
        for item in self.items:
            if item.local is None:
                view, grad = item.slot.view_in(buffer), item.slot.param.grad
                if item.users and include_users and grad is not None:
                    view.copy_(grad.detach())
                else:
                    view.zero_()
            item.local = None
        self._buffer = None
        kept = [not item.users and (item.reduced or again) for item in self.items]

        def add(parts: Sequence[Tensor]) -> None:
            if not in_vain():
                self._add_to_share(parts, kept)

        def finish(parts: Sequence[Tensor]) -> Transfer | None:
            if self._keep_buffer:
                self._spare = buffer
            if self._ranks.replicas is None:
                add(parts)
                return None
            total = self._empty_share()
            sum_into(total, parts)
            return self._ranks.sum_replicas(total, partial(add, [total]))

        return self._ranks.reduce_scatter(buffer.to(self._wire_dtype), finish)

    def end_reduction(self, present: set[Slot], last: bool, was_read: bool) -> None:
        """`present` has the gradients that any rank had a part in; `was_read`, whether any read the last ones."""
        self._holds_partial_mean = not last
        users = [item.slot for item in self.items if item.users and item.slot in present]
        for item in self.items:
            item.reduced = not item.users and (item.reduced or item.slot in present)
        if not last or not (users or was_read):
            return
        # Code that read the last gradients will probably read these, and one collective is quicker than requests.
        gathered = self._ranks.gather_shares(load(self._share, self._ranks.device))
        self._gathered, self.was_read = gathered if was_read else None, False
        for slot in users:
            if slot.param.grad is None:
                slot.param.grad = slot.view_in(gathered).to(slot.dtype, copy=True)
            else:
                slot.param.grad.detach().copy_(slot.view_in(gathered))

    def release(self, device: torch.device, memory: HostMemory | None) -> None:
        self._holds_partial_mean = False
        super().release(device, memory)
        self._buffer = self._spare = self._gathered = None

    def free_share(self) -> None:
        self._share = torch.empty(0)
        for item in self.items:
            item.segment = None
        self._buffer = self._spare = self._gathered = None

    def _gather_in(self, memory: HostMemory) -> dict[Gradient, Tensor]:
        """The gradients that are in the shares alone, unless user code has made the ranks' differ."""
        items = [item for item in self.items if item.lazy is not None and item.reduced and item.local is None]
        edits = {e: (None if e.scale is None else float(e.scale).hex(), e.limit) for e in {i.edit for i in items}}
        mine = [(item.slot.name, edits[item.edit]) for item in items]
        if any(theirs != mine for theirs in self._ranks.from_neighbours(mine)) or not items:
            return {}
        share = load(self._share, self._ranks.device).clone()
        for item in (item for item in items if item.slot.segment is not None and item.edit is not NO_EDIT):
            item.edit.apply_(share[item.slot.segments[self._ranks.rank].in_share])
        whole = memory.concatenate(share.to(items[0].slot.dtype))
        return {item: whole.part(item.slot.span, item.slot.shape, item.slot.strides) for item in items}

    def _add_to_share(self, parts: Sequence[Tensor], kept: list[bool]) -> None:
        self._stores.finish()
        device, adds = self._ranks.device, any(kept)
        share = load(self._share, device) if is_on(self._share, device) else self._empty_share()
        if adds and share is not self._share:
            start_loading(share, self._share)
        for item, keep in zip(self.items, kept, strict=True) if adds else ():
            if item.slot.segment is not None:
                owned = share[item.slot.segment.in_share]
                item.edit.apply_(owned) if keep else owned.zero_()
            item.edit = NO_EDIT
        sum_into(share, parts, scale=1 / self._ranks.world, add=adds)
        self._stores.start(self._share, share)

    def _empty_share(self) -> Tensor:
        return buffer_pool.empty(self._layout.share_size, self.dtype, self._ranks.device)

    def _open_buffer(self) -> Tensor:
        if self._buffer is None:
            size, dtype = self._layout.size, self._wire_dtype
            if self._spare is not None and self._spare.dtype == dtype:
                self._buffer, self._spare = self._spare, None
            elif self._keep_buffer:
                self._spare = None
                self._buffer = buffer_pool.empty(size, dtype, self._ranks.device)
            else:
                self._buffer = self._ranks.outgoing(size, dtype)
        return self._buffer

    def _whole(self, item: Gradient, device: torch.device) -> Tensor:
        slot = item.slot
        if not item.reduced:
            assert item.local is not None
            return item.local.to(device, slot.dtype, copy=True)
        if self._holds_partial_mean:
            raise RuntimeError(
                f"{slot.name}.grad was used between micro-batches, where DDP would show this rank's own sum, but "
                "this strategy reduces every micro-batch and keeps no such sum. Use the gradient after the last "
                "one (in Lightning's on_before_optimizer_step, or at Composer's AFTER_TRAIN_BATCH), or pass "
                "accumulate_locally=True, which keeps whole gradients."
            )
        self.was_read = True
        if self._gathered is None:
            self._gathered = self._peers.read_shares(self._key, device)
        whole = item.edit.apply_(slot.view_in(self._gathered).to(device, copy=True))
        if item.local is not None:
            whole += item.local.to(device)
        if all(other is item or type(other.lazy) is not LazyGrad for other in self.items):
            self._gathered = None
        return whole.to(slot.dtype)


def add_into(total: Tensor, grad: Tensor) -> Tensor:
    if total.dtype == grad.dtype or not (total.is_contiguous() and grad.is_contiguous()):
        return total.add_(grad)
    sum_into(total, [grad], add=True)
    return total

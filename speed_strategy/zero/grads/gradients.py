"""Holds a bucket's gradients: local sums during backward, and this rank's shard after the reduction."""

from collections.abc import Callable, Container, Sequence
from functools import partial

import torch
from torch import Tensor

from speed_strategy._compat import DisableTorchFunctionSubclass, foreach_copy_, use_count
from speed_strategy.ops.accumulate import sum_into
from speed_strategy.ops.core.stand_ins import lose, materialize
from speed_strategy.zero.comm.groups import ProcessGroups
from speed_strategy.zero.comm.shard_server import ShardServer
from speed_strategy.zero.comm.streams import AsyncWork
from speed_strategy.zero.grads.lazy_grad import NOTHING_PENDING, Gradient, LazyGrad, settle
from speed_strategy.zero.layout import Layout, ParamInfo
from speed_strategy.zero.offload import buffer_pool
from speed_strategy.zero.offload.host_memory import HostMemory
from speed_strategy.zero.offload.placement import Placement, is_on, load, start_loading

_DROPPED = "This gradient was dropped when the run ended. Clone it while training goes on."
# In elements. For a small tensor a launch takes longer than the work, so small gradients are copied into their bucket
# together, once they add up to `_LOOSE`.
_SMALL, _LOOSE = 2**15, 2**18


class Gradients:
    """On a single rank there is nothing to reduce: the tensors that autograd made are kept, uncopied."""

    def __init__(self, infos: Sequence[ParamInfo]) -> None:
        self.items = [Gradient(info) for info in infos]
        self.dtype = torch.promote_types(infos[0].dtype, torch.float32)

    def new_stand_in(self, item: Gradient) -> LazyGrad:
        return LazyGrad(item, partial(self._full, item, item.info.device))

    def end_pass(self, last: bool) -> None:
        """Leave a `LazyGrad` in `.grad` for each engine-owned gradient, even if only other ranks had one."""
        with DisableTorchFunctionSubclass():
            for item in self.items:
                if item.user_owned:
                    shown = item.info.param._grad
                    item.local, item.version = None, None if last or shown is None else shown._version
                elif item.local is not None or item.reduced:
                    if item.lazy is None:
                        item.lazy = self.new_stand_in(item) if item.spare is None else item.spare
                    item.info.param._grad, item.spare = item.lazy, None
                elif item.lazy is not None:
                    lose(item.lazy, f"{item.info.name}.grad was being reduced when its backward pass failed.")
                    item.info.param._grad = item.lazy = None

    def add(self, item: Gradient, grad: Tensor) -> None:
        if item.local is None:
            item.local = grad
            return
        total = item.pending.apply_(item.local.to(item.info.dtype))
        item.local, item.pending = add_into(total, grad), NOTHING_PENDING

    def release(self, device: torch.device, memory: HostMemory | None) -> None:
        """Leave full gradients, on `device`, in `.grad`."""
        gathered = {} if memory is None else self._gather_in(memory)
        for item in self.items:
            settle([item])
            if item.lazy is not None:
                item.lazy.fetch = partial(gathered.pop, item) if item in gathered else partial(self._full, item, device)
                param, full = item.info.param, item.lazy
                param.grad = None
                materialize(full)
                param.data = param.data.to(device)
                param.grad = full
                settle([item])
        self.drop()

    def drop(self) -> None:
        for item in self.items:
            if type(item.info.param.grad) is LazyGrad:
                item.info.param.grad = None
            for lazy in (each for each in (item.lazy, item.spare) if each is not None):
                lose(lazy, _DROPPED)
            item.lazy = item.spare = item.local = None

    def free_shard(self) -> None:
        pass

    def _gather_in(self, memory: HostMemory) -> dict[Gradient, Tensor]:
        return {}

    def _full(self, item: Gradient, device: torch.device) -> Tensor:
        assert item.local is not None
        return item.pending.apply_(item.local.to(device, item.info.dtype))


class ShardedGradients(Gradients):
    """On several ranks, local sums accumulate in one flat buffer, and reducing it leaves each rank an fp32 shard."""

    def __init__(
        self,
        infos: Sequence[ParamInfo],
        layout: Layout,
        ranks: ProcessGroups,
        shard_server: ShardServer,
        placement: Placement,
        keep_buffer: bool,
    ) -> None:
        super().__init__(infos)
        self.was_read = False
        self._wire_dtype = self.dtype
        self._holds_partial_mean = False
        self._layout, self._ranks, self._shard_server = layout, ranks, shard_server
        self._keep_buffer = keep_buffer
        self._buffer: Tensor | None = None
        self._spare: Tensor | None = None
        # The gradients that backward writes into `_buffer` itself and that are yet to be added, with their addresses.
        self._lent: dict[Gradient, int] = {}
        # The gradients whose `local` is still the tensor that autograd made, and how many elements they have.
        self._loose: list[Gradient] = []
        self._loose_numel = 0
        self._adjacent: dict[tuple[ParamInfo, int], list[Gradient]] = {}
        # Never freed or zeroed between steps: another rank may still be reading the last step's gradient.
        self._shard = placement.shards.zeros(layout.shard_numel, self.dtype)
        for item in self.items:
            item.segment = None if item.info.segment is None else self._shard[item.info.segment.in_shard]
        self._stores = placement.stores
        self._gathered: Tensor | None = None
        self._key = shard_server.offer(lambda: {"shard": self._shard})

    def begin_pass(self, wire_dtype: torch.dtype) -> None:
        self._wire_dtype = wire_dtype
        self._gathered = None
        self._lent.clear()
        if self._buffer is not None and all(item.local is None for item in self.items):
            self._buffer = None

    def lend(self, first: ParamInfo, numel: int, begun: Container[ParamInfo]) -> Tensor | None:
        """Let backward write into a 16-bit buffer, unless one of the gradients there has a sum or has `begun` one."""
        if self._wire_dtype == first.dtype or (self._buffer is not None and self._buffer.dtype != self._wire_dtype):
            return None
        if (items := self._adjacent.get((first, numel))) is None:
            items = self._adjacent[first, numel] = _filling(self.items, first.span.start, first.span.start + numel)
        for item in items:
            if item.local is not None or item.user_owned or item in self._lent or item.info in begun:
                return None
        if not items:
            return None
        buffer = self._open_buffer()
        address, width = buffer.data_ptr(), buffer.itemsize
        for item in items:
            self._lent[item] = address + item.info.span.start * width
        return buffer[first.span.start : first.span.start + numel]

    def add(self, item: Gradient, grad: Tensor) -> None:
        grad = grad.detach() if grad.requires_grad else grad
        if item.local is None:
            if self._lent and self._lent.pop(item, None) == grad.data_ptr():
                item.local = grad
            # A gradient may be a view of an activation's, which the rest of backward is free to overwrite. An
            # unshared one has three references: autograd's own tensor, the one from `.grad`, and the storage's object.
            elif item.user_owned or item.info.numel >= _SMALL or use_count(grad.untyped_storage()) > 3:
                item.local = item.info.view_in(self._open_buffer()).copy_(grad)
            else:
                item.local = grad
                self._loose.append(item)
                self._loose_numel += item.info.numel
                if self._loose_numel >= _LOOSE:
                    self._copy_loose()
            return
        self._copy_loose()
        assert self._buffer is not None
        if self._buffer.dtype != item.info.dtype:
            self._lent.clear()
            self._buffer = self._buffer.to(item.info.dtype)
            for other in self.items:
                other.local = None if other.local is None else other.info.view_in(self._buffer)
        add_into(item.local, grad)

    def reduce(self, include_user_owned: bool, again: bool, in_vain: Callable[[], bool]) -> AsyncWork:
        """Start adding the mean of the ranks' local sums to the shards.

        `again` is true if this pass has reduced the bucket before. If `in_vain()` is true when the mean arrives, the
        pass has failed, and the mean is dropped.
        """
        self._copy_loose()
        buffer = self._open_buffer()
        if self._lent:  # The bucket is being sent early. Those gradients stay where they are, and are sent later.
            buffer = buffer.clone()
            self._lent.clear()
        for item in self.items:
            if item.local is None:
                view, grad = item.info.view_in(buffer), item.info.param.grad
                if item.user_owned and include_user_owned and grad is not None:
                    view.copy_(grad.detach())
                else:
                    view.zero_()
            item.local = None
        self._buffer = None
        kept = [not item.user_owned and (item.reduced or again) for item in self.items]

        def add(parts: Sequence[Tensor]) -> None:
            if not in_vain():
                self._add_to_shard(parts, kept)

        def finish(parts: Sequence[Tensor]) -> AsyncWork | None:
            if self._keep_buffer:
                self._spare = buffer
            if self._ranks.replicas is None:
                add(parts)
                return None
            total = self._empty_shard()
            sum_into(total, parts)
            return self._ranks.sum_replicas(total, partial(add, [total]))

        return self._ranks.reduce_scatter(buffer.to(self._wire_dtype), finish)

    def end_reduction(self, present: set[ParamInfo], last: bool, was_read: bool) -> None:
        """`present` has the gradients that any rank contributed to. `was_read` says if any rank read the last ones."""
        self._holds_partial_mean = not last
        user_owned = [item.info for item in self.items if item.user_owned and item.info in present]
        for item in self.items:
            item.reduced = not item.user_owned and (item.reduced or item.info in present)
        if not last or not (user_owned or was_read):
            return
        # Code that read the last gradients will probably read these, and one collective is quicker than requests.
        gathered = self._ranks.gather_shards(load(self._shard, self._ranks.device))
        self._gathered, self.was_read = gathered if was_read else None, False
        for info in user_owned:
            if info.param.grad is None:
                info.param.grad = info.view_in(gathered).to(info.dtype, copy=True)
            else:
                info.param.grad.detach().copy_(info.view_in(gathered))

    def release(self, device: torch.device, memory: HostMemory | None) -> None:
        self._holds_partial_mean = False
        super().release(device, memory)
        self._buffer = self._spare = self._gathered = None

    def free_shard(self) -> None:
        self._shard = torch.empty(0)
        for item in self.items:
            item.segment = None
        self._buffer = self._spare = self._gathered = None

    def _gather_in(self, memory: HostMemory) -> dict[Gradient, Tensor]:
        """Gather the gradients that exist only as shards, unless user code has made them differ between ranks."""
        items = [item for item in self.items if item.lazy is not None and item.reduced and item.local is None]
        described = {
            pending: (None if pending.scale is None else float(pending.scale).hex(), pending.limit)
            for pending in {item.pending for item in items}
        }
        mine = [(item.info.name, described[item.pending]) for item in items]
        if any(theirs != mine for theirs in self._ranks.group_gather(mine)) or not items:
            return {}
        shard = load(self._shard, self._ranks.device).clone()
        for item in (item for item in items if item.info.segment is not None and item.pending is not NOTHING_PENDING):
            item.pending.apply_(shard[item.info.segments[self._ranks.rank].in_shard])
        full = memory.concatenate(shard.to(items[0].info.dtype))
        return {item: full.part(item.info.span, item.info.shape, item.info.strides) for item in items}

    def _add_to_shard(self, parts: Sequence[Tensor], kept: list[bool]) -> None:
        self._stores.finish()
        device, adds = self._ranks.device, any(kept)
        shard = load(self._shard, device) if is_on(self._shard, device) else self._empty_shard()
        if adds and shard is not self._shard:
            start_loading(shard, self._shard)
        for item, keep in zip(self.items, kept, strict=True) if adds else ():
            if item.info.segment is not None:
                owned = shard[item.info.segment.in_shard]
                item.pending.apply_(owned) if keep else owned.zero_()
            item.pending = NOTHING_PENDING
        sum_into(shard, parts, scale=1 / self._ranks.world, add=adds)
        self._stores.start(self._shard, shard)

    def _empty_shard(self) -> Tensor:
        return buffer_pool.empty(self._layout.shard_numel, self.dtype, self._ranks.device)

    def _copy_loose(self) -> None:
        if loose := {item: item.local for item in self._loose if item.local is not None}:
            buffer = self._open_buffer()
            views = [item.info.view_in(buffer) for item in loose]
            foreach_copy_(views, [*loose.values()])
            for item, view in zip(loose, views, strict=True):
                item.local = view
        self._loose, self._loose_numel = [], 0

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

    def _full(self, item: Gradient, device: torch.device) -> Tensor:
        info = item.info
        if not item.reduced:
            assert item.local is not None
            return item.local.to(device, info.dtype, copy=True)
        if self._holds_partial_mean:
            raise RuntimeError(
                f"{info.name}.grad was used between micro-batches, where DDP would show this rank's own sum, but "
                "this strategy reduces every micro-batch and keeps no such sum. Use the gradient after the last "
                "one (in Lightning's on_before_optimizer_step, or at Composer's AFTER_TRAIN_BATCH), or pass "
                "accumulate_locally=True, which keeps full gradients."
            )
        self.was_read = True
        if self._gathered is None:
            self._gathered = self._shard_server.read_shards(self._key, device)
        full = item.pending.apply_(info.view_in(self._gathered).to(device, copy=True))
        if item.local is not None:
            full += item.local.to(device)
        if all(other is item or type(other.lazy) is not LazyGrad for other in self.items):
            self._gathered = None
        return full.to(info.dtype)


def _filling(items: Sequence[Gradient], start: int, stop: int) -> list[Gradient]:
    """The gradients of the contiguous weights that fill this part of their bucket exactly, if there are such."""
    inside = [item for item in items if start <= item.info.span.start and item.info.span.stop <= stop]
    filled = sum(item.info.numel for item in inside if item.info.contiguous)
    return inside if filled == stop - start else []


def add_into(total: Tensor, grad: Tensor) -> Tensor:
    if total.dtype == grad.dtype or total.numel() < _SMALL or not (total.is_contiguous() and grad.is_contiguous()):
        return total.add_(grad)
    sum_into(total, [grad], add=True)
    return total

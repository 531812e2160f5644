"""A bucket's weights: the user's own tensors, or a 16-bit copy on every rank plus a share of the rest."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor
from torch.nn import Parameter

from speed_strategy._logging import notice
from speed_strategy.ops.optim.master_weights import EXTRA_DTYPES, join_master, split_master
from speed_strategy.zero.comm.groups import Ranks
from speed_strategy.zero.comm.shard_server import Peers
from speed_strategy.zero.comm.streams import Arrival, Transfer
from speed_strategy.zero.layout import Layout, Slot
from speed_strategy.zero.offload import buffer_pool
from speed_strategy.zero.offload.host_memory import HostMemory
from speed_strategy.zero.offload.placement import HOST, Held, Placement, load, store
from speed_strategy.zero.params.split_parameter import Split, guard, unguard

# Weights that are needed in fp32 twice within this many steps stay in fp32: converting costs more than it saves.
_QUIET_STEPS = 8


class Weights:
    def __init__(self, slots: Sequence[Slot], layout: Layout, ranks: Ranks, peers: Peers, placement: Placement):
        self._slots, self._layout, self._ranks, self._peers = slots, layout, ranks, peers
        self._placement = placement
        self.half_dtype: torch.dtype | None = None
        self._embeds = False
        self._take_gradient: Callable[[Slot, Tensor], bool] = lambda slot, grad: False
        # `_half` goes when this rank needs fp32. `_extra` stays until all ranks know, since they may read it.
        self._half: Arrival | None = None
        self._extra: Held | None = None
        self._splits: dict[Slot, Split] = {}
        self._flat: dict[Slot, Tensor] = {}
        self._steps_since_restored = _QUIET_STEPS
        self._restored_for = ""
        self._pinned = False
        # Called when the memory that `keeps_place` vouches for comes or goes.
        self.on_move: Callable[[], None] = lambda: None
        self._key = peers.offer(lambda: {"share": self._extra})
        # Other ranks may read it after this one has gone back to fp32.
        self._half_at_failure: Tensor | None = None
        self._half_key = peers.offer(lambda: {"share": self._own_half()})

    @property
    def split_here(self) -> bool:
        return self._half is not None

    @property
    def split_everywhere(self) -> bool:
        """As far as the ranks have agreed."""
        return self._extra is not None

    @property
    def keeps_place(self) -> bool:
        """Whether `owned` gives the same memory in every step. User code may rebind an ordinary parameter's."""
        return self._half is not None and self._extra is not None

    def start_splitting(self, dtype: torch.dtype, embeds: bool, take_gradient: Callable[[Slot, Tensor], bool]) -> None:
        self.half_dtype, self._embeds, self._take_gradient = dtype, embeds, take_gradient
        self._split()

    def restored_here(self) -> bool:
        return self.split_everywhere and not self.split_here

    def restore_everywhere(self) -> None:
        """Follow a rank that has gone back to fp32. All ranks call this together."""
        assert self._extra is not None
        extra = self._ranks.gather_shares(load(self._extra, self._ranks.device))
        if self.split_here:
            self.replace_by(self._join(extra, self._slots, self._ranks.device))
        self.free_share()
        if self._steps_since_restored < _QUIET_STEPS:
            self._stay_whole()
        self._steps_since_restored = 0

    def pinned_here(self) -> bool:
        """Whether the weights are due to be split again, but user code on this rank holds on to their memory."""
        due = self.half_dtype is not None and not self.split_here
        return due and (self._pinned or any(type(s.param) is not Parameter or s.is_in_use() for s in self._slots))

    def pin(self, use: str) -> None:
        """Go back to fp32 for good."""
        if self.half_dtype is not None:
            self._pinned = True
            self._restore_for_user(self._slots[0], use)

    def end_step(self, pinned: bool) -> None:
        self._steps_since_restored += 1
        if pinned:
            self._stay_whole()
        elif self.half_dtype is not None and not self.split_here:
            self._split()

    def owned(self, slot: Slot) -> tuple[Held, Held | None]:
        """This rank's elements of a weight and of what completes its master, to update before `share_update`."""
        assert slot.segment is not None
        if self._half is not None and self._extra is not None:
            return self._half.get()[slot.segment.in_buffer], self._extra[slot.segment.in_share]
        flat = self._flatten(slot)
        return flat if len(slot.segments) == 1 else flat[slot.segment.in_parameter], None

    def await_update(self) -> None:
        """Have the current stream wait for the last all-gather of split weights."""
        if (half := self._half) is not None:
            half.get()

    def share_update(self, stepped: Sequence[Slot]) -> Transfer:
        """Start giving every rank the elements that their owners have updated.

        On a GPU, the result leaves split weights out. Their first use waits, so they overlap the next forward pass.
        """
        torch.autograd.graph.increment_version([self._splits[s].half if self._splits else s.param for s in stepped])
        if self._ranks.size == 1:
            self._write_back()
            return Transfer()
        if self._half is not None:
            transfer = self._ranks.all_gather(half := self._half.get())
            if self._ranks.schedule.votes is None:
                return transfer
            self._half = Arrival(half, transfer)
            return Transfer()
        if self._ranks.shares_memory:
            pieces = {
                rank: [self._flatten(s)[s.segments[rank].in_parameter] for s in self._slots if rank in s.segments]
                for rank in range(self._ranks.size)
            }
            return self._ranks.pass_around(pieces).followed_by(self._write_back)
        buffer = buffer_pool.empty(self._layout.size, self._slots[0].dtype, self._ranks.device)
        for slot in self._slots:
            if slot.segment is not None:
                buffer[slot.segment.in_buffer] = self._flatten(slot)[slot.segment.in_parameter]

        def unpack() -> None:
            for slot in self._slots:
                for rank, segment in slot.segments.items():
                    if rank != self._ranks.rank:
                        self._flatten(slot)[segment.in_parameter] = buffer[segment.in_buffer]
            self._write_back()

        return self._ranks.all_gather(buffer).followed_by(unpack)

    def read(self, device: torch.device, slots: Sequence[Slot] | None = None) -> dict[Slot, Tensor]:
        """Copies of the fp32 weights. A split bucket stays split."""
        with self._peers.lock:
            if not self.split_here:
                return {slot: slot.param.data.to(device, copy=True) for slot in slots or self._slots}
            return self._join(self._peers.read_shares(self._key, self._ranks.device), slots or self._slots, device)

    def release(self, device: torch.device, memory: HostMemory | None) -> None:
        if memory is not None and self.split_everywhere and all(self._ranks.from_neighbours(self.split_here)):
            assert self._half is not None and self._extra is not None
            half = self._half.get()[self._layout.share(self._ranks.rank)]
            whole = memory.concatenate(join_master(half, load(self._extra, half.device)))
            self.replace_by({slot: whole.part(slot.span, slot.shape, slot.strides) for slot in self._slots})
        elif self.split_here:
            self.replace_by(self.read(device))

    def free_share(self) -> None:
        self._extra = None
        self.on_move()

    def rounded(self, slots: Sequence[Slot]) -> dict[Slot, Tensor]:
        """The 16 bits that this rank has."""
        assert self._half is not None
        return {slot: slot.view_in(self._half.get()).to(HOST, slot.dtype) for slot in slots}

    def fetch_halves(self) -> None:
        """After a step that has failed, in place of its all-gather."""
        self._flat.clear()
        if self._half is not None:
            self._half_at_failure = self._own_half()
            halves = self._peers.read_shares(self._half_key, self._ranks.device, copy=True)
            for share in map(self._layout.share, self._peers.left_out):
                halves[share] = self._half.tensor[share]
            self._half = Arrival(halves, Transfer())

    def _own_half(self) -> Tensor | None:
        return (
            self._half_at_failure if (half := self._half) is None else half.tensor[self._layout.share(self._ranks.rank)]
        )

    def _flatten(self, slot: Slot) -> Tensor:
        if slot not in self._flat:
            slot.require_unchanged()
            data = slot.param.data
            self._flat[slot] = data.contiguous() if len(slot.shape) == 1 else slot.flatten(data)
        return self._flat[slot]

    def _write_back(self) -> None:
        # No view outlives a step, so rebinding `.data` between steps needs no watching.
        for slot, flat in self._flat.items():
            if flat.data_ptr() != slot.param.data_ptr():
                slot.param.data.copy_(slot.unflatten(flat))
        self._flat.clear()

    def _split(self) -> None:
        assert self.half_dtype is not None
        self.on_move()
        self._extra = self._placement.state.zeros(self._layout.share_size, EXTRA_DTYPES[self.half_dtype])
        buffer = torch.zeros(self._layout.size, dtype=self.half_dtype, device=self._ranks.device)
        self._half = Arrival(buffer, Transfer())
        for slot in self._slots:
            half, extra = split_master(self._flatten(slot), self.half_dtype)
            self._flat.clear()
            buffer[slot.span] = half
            if slot.segment is not None:
                store(self._extra[slot.segment.in_share], extra[slot.segment.in_parameter])
            self._splits[slot] = Split(
                half=slot.view_in(buffer).data,  # `.data` has a version counter of its own.
                device=slot.device,
                embeds=self._embeds,
                take_gradient=partial(self._take_gradient, slot),
                read=partial(self._read_one, slot),
                restore=partial(self._restore_for_user, slot),
                await_update=self.await_update,
            )
        splits = {slot.param: split for slot, split in self._splits.items()}
        if not guard(splits, allowed=lambda: not any(slot.is_in_use() for slot in self._slots)):
            self.replace_by({})  # Another thread has just taken one, which counts as going back to fp32 here.

    def _join(self, extra: Tensor, slots: Sequence[Slot], device: torch.device) -> dict[Slot, Tensor]:
        assert self._half is not None
        half = self._half.get()
        with torch.inference_mode(False):
            return {
                # `.data` is no view, whose base would count as another user of the parameter's memory.
                slot: slot.unflatten(join_master(half[slot.span], extra[slot.span]).to(device)).data
                for slot in slots
            }

    def _read_one(self, slot: Slot) -> Tensor:
        return self.read(self._ranks.device, [slot])[slot]

    def _restore_for_user(self, slot: Slot, use: str) -> None:
        self._restored_for = f"{slot.name}, by {use}"
        with self._peers.lock:
            self.release(self._ranks.device, None)

    def replace_by(self, values: dict[Slot, Tensor]) -> None:
        for slot, value in values.items():
            unguard(slot.param, value)
        self._half = None
        self._splits.clear()
        self.on_move()

    def _stay_whole(self) -> None:
        if self.half_dtype is not None and self._restored_for:
            notice(
                f"Weights that are used outside autocast's matrix products ({self._restored_for}) stay in fp32, "
                "as under DDP. The results are the same; it takes more time and memory.",
                once="stay whole",
            )
        self.half_dtype = None

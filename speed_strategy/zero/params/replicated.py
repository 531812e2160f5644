"""Holds a bucket's unsharded weights: the user's own tensors, or a 16-bit copy and a shard of the master remainder."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Protocol

import torch
from torch import Tensor
from torch.nn import Parameter

from speed_strategy._compat import foreach_copy_
from speed_strategy._logging import notice
from speed_strategy.ops.optim.master_weights import REMAINDER_DTYPES, join_master, split_master
from speed_strategy.zero.comm.groups import ProcessGroups
from speed_strategy.zero.comm.shard_server import ShardServer
from speed_strategy.zero.comm.streams import Arrival, AsyncWork
from speed_strategy.zero.layout import Layout, ParamInfo
from speed_strategy.zero.offload import buffer_pool
from speed_strategy.zero.offload.host_memory import HostMemory
from speed_strategy.zero.offload.placement import HOST, Held, Placement, load, store
from speed_strategy.zero.params.split_parameter import Split, guard, unguard

# Weights that are needed in fp32 twice within this many steps stay in fp32: converting costs more than it saves.
QUIET_STEPS = 8


def note_staying_in_fp32(use: str) -> None:
    notice(
        f"Weights that are used outside autocast's matrix products ({use}) stay in fp32, as under DDP. The results "
        "are the same; it takes more time and memory.",
        once="stay in fp32",
    )


class GradientReceiver(Protocol):
    """Serves the `take_gradient` and `gradient_space` of each `Split`."""

    def take_half(self, info: ParamInfo, grad: Tensor) -> bool: ...

    def gradient_space(self, info: ParamInfo, numel: int) -> Tensor | None: ...


class Weights:
    """A split bucket goes back to fp32 when user code needs that, and is split again after the step."""

    def __init__(
        self,
        infos: Sequence[ParamInfo],
        layout: Layout,
        ranks: ProcessGroups,
        shard_server: ShardServer,
        placement: Placement,
    ):
        self._infos, self._layout, self._ranks, self._shard_server = infos, layout, ranks, shard_server
        self._placement = placement
        self.half_dtype: torch.dtype | None = None
        self._embeds = False
        self._receiver: GradientReceiver | None = None
        # `_half` is dropped when this rank goes back to fp32. `_remainder` stays until all ranks know of that, since
        # they may still read it.
        self._half: Arrival | None = None
        self._remainder: Held | None = None
        self._splits: dict[ParamInfo, Split] = {}
        self._flat: dict[ParamInfo, Tensor] = {}
        self._steps_since_restored = QUIET_STEPS
        self._restored_for = ""
        # Called when the memory that `keeps_place` vouches for comes or goes.
        self.on_move: Callable[[], None] = lambda: None
        self._key = shard_server.offer(lambda: {"shard": self._remainder})
        # After a failure, other ranks may read this when this rank has gone back to fp32.
        self._half_at_failure: Tensor | None = None
        self._half_key = shard_server.offer(lambda: {"shard": self._own_half()})

    @property
    def split_here(self) -> bool:
        return self._half is not None

    @property
    def split_everywhere(self) -> bool:
        """Whether the bucket was split on all ranks at the last sync point."""
        return self._remainder is not None

    @property
    def keeps_place(self) -> bool:
        """Whether `owned` gives the same memory in every step. User code may rebind an ordinary parameter's."""
        return self._half is not None and self._remainder is not None

    def start_splitting(self, dtype: torch.dtype, embeds: bool, receiver: GradientReceiver) -> None:
        self.half_dtype, self._embeds, self._receiver = dtype, embeds, receiver
        self._split()

    def restored_here(self) -> bool:
        return self.split_everywhere and not self.split_here

    def restore_everywhere(self) -> None:
        """Follow a rank that has gone back to fp32. All ranks call this together."""
        assert self._remainder is not None
        remainder = self._ranks.gather_shards(load(self._remainder, self._ranks.device))
        if self.split_here:
            self.replace_by(self._join(remainder, self._infos, self._ranks.device))
        self.free_shard()
        if self._steps_since_restored < QUIET_STEPS:
            self._stay_unsharded()
        self._steps_since_restored = 0

    def must_stay_unsharded(self) -> bool:
        """Whether the weights are due to be split again, but user code on this rank holds on to their memory."""
        due = self.half_dtype is not None and not self.split_here
        return due and any(type(info.param) is not Parameter or info.is_in_use() for info in self._infos)

    def end_step(self, stay_unsharded: bool) -> None:
        self._steps_since_restored += 1
        if stay_unsharded:
            self._stay_unsharded()
        elif self.half_dtype is not None and not self.split_here:
            self._split()

    def owned(self, info: ParamInfo) -> tuple[Held, Held | None]:
        """This rank's elements of a weight and of its master remainder, to update before `distribute_update`."""
        assert info.segment is not None
        if self._half is not None and self._remainder is not None:
            return self._half.get()[info.segment.in_buffer], self._remainder[info.segment.in_shard]
        flat = self._flatten(info)
        return flat if len(info.segments) == 1 else flat[info.segment.in_parameter], None

    def await_update(self) -> None:
        """Have the current stream wait for the last all-gather of split weights."""
        if (half := self._half) is not None:
            half.get()

    def distribute_update(self, stepped: Sequence[ParamInfo]) -> AsyncWork:
        """Start giving every rank the elements that their owners have updated.

        On a GPU, the result leaves split weights out. Their first use waits, so they overlap the next forward pass.
        """
        torch.autograd.graph.increment_version(
            [self._splits[info].half if self._splits else info.param for info in stepped]
        )
        if self._ranks.size == 1:
            self._write_back()
            return AsyncWork()
        if self._half is not None:
            work = self._ranks.all_gather(half := self._half.get())
            if self._ranks.schedule.votes is None:
                return work
            self._half = Arrival(half, work)
            return AsyncWork()
        pieces = {rank: self._pieces(rank) for rank in range(self._ranks.size)}
        if self._ranks.shares_memory:
            return self._ranks.pass_around(pieces).followed_by(self._write_back)
        buffer = buffer_pool.empty(self._layout.size, self._infos[0].dtype, self._ranks.device)
        places, mine = self._layout.segments_in(buffer), self._ranks.rank
        if pieces[mine]:
            foreach_copy_(places[mine], pieces[mine])

        def unpack() -> None:
            others = self._ranks.others
            if targets := [piece for rank in others for piece in pieces[rank]]:
                foreach_copy_(targets, [place for rank in others for place in places[rank]])
            self._write_back()

        return self._ranks.all_gather(buffer).followed_by(unpack)

    def read(self, device: torch.device, infos: Sequence[ParamInfo] | None = None) -> dict[ParamInfo, Tensor]:
        """Copies of the fp32 weights. A split bucket stays split."""
        with self._shard_server.lock:
            if not self.split_here:
                return {info: info.param.data.to(device, copy=True) for info in infos or self._infos}
            return self._join(
                self._shard_server.read_shards(self._key, self._ranks.device), infos or self._infos, device
            )

    def release(self, device: torch.device, memory: HostMemory | None) -> None:
        if memory is not None and self.split_everywhere and all(self._ranks.group_gather(self.split_here)):
            assert self._half is not None and self._remainder is not None
            half = self._half.get()[self._layout.shard(self._ranks.rank)]
            full = memory.concatenate(join_master(half, load(self._remainder, half.device)))
            self.replace_by({info: full.part(info.span, info.shape, info.strides) for info in self._infos})
        elif self.split_here:
            self.replace_by(self.read(device))

    def free_shard(self) -> None:
        self._remainder = None
        self.on_move()

    def rounded(self, infos: Sequence[ParamInfo]) -> dict[ParamInfo, Tensor]:
        """The weights as this rank's 16-bit copy has them."""
        assert self._half is not None
        return {info: info.view_in(self._half.get()).to(HOST, info.dtype) for info in infos}

    def fetch_halves(self) -> None:
        """Read the other ranks' 16-bit shards after a step that has failed, in place of its all-gather."""
        self._flat.clear()
        if self._half is not None:
            self._half_at_failure = self._own_half()
            halves = self._shard_server.read_shards(self._half_key, self._ranks.device, copy=True)
            for shard in map(self._layout.shard, self._shard_server.left_out):
                halves[shard] = self._half.tensor[shard]
            self._half = Arrival(halves, AsyncWork())

    def _own_half(self) -> Tensor | None:
        return (
            self._half_at_failure if (half := self._half) is None else half.tensor[self._layout.shard(self._ranks.rank)]
        )

    def _flatten(self, info: ParamInfo) -> Tensor:
        if info not in self._flat:
            info.require_unchanged()
            data = info.param.data
            self._flat[info] = data.contiguous() if len(info.shape) == 1 else info.flatten(data)
        return self._flat[info]

    def _pieces(self, rank: int) -> list[Tensor]:
        """A rank's segments of the fp32 weights."""
        return [
            self._flatten(info) if len(info.segments) == 1 else self._flatten(info)[info.segments[rank].in_parameter]
            for info in self._infos
            if rank in info.segments
        ]

    def _write_back(self) -> None:
        # No view outlives a step, so rebinding `.data` between steps needs no watching.
        for info, flat in self._flat.items():
            if flat.data_ptr() != info.param.data_ptr():
                info.param.data.copy_(info.unflatten(flat))
        self._flat.clear()

    def _split(self) -> None:
        assert self.half_dtype is not None and self._receiver is not None
        self.on_move()
        self._remainder = self._placement.state.zeros(self._layout.shard_numel, REMAINDER_DTYPES[self.half_dtype])
        buffer = torch.zeros(self._layout.size, dtype=self.half_dtype, device=self._ranks.device)
        self._half = Arrival(buffer, AsyncWork())
        for info in self._infos:
            half, remainder = split_master(self._flatten(info), self.half_dtype)
            self._flat.clear()
            buffer[info.span] = half
            if info.segment is not None:
                store(self._remainder[info.segment.in_shard], remainder[info.segment.in_parameter])
            self._splits[info] = Split(
                half=info.view_in(buffer).data,  # `.data` has a version counter of its own.
                device=info.device,
                embeds=self._embeds,
                take_gradient=partial(self._receiver.take_half, info),
                gradient_space=partial(self._receiver.gradient_space, info),
                read=partial(self._read_one, info),
                restore=partial(self._restore_for_user, info),
                await_update=self.await_update,
            )
        splits = {info.param: split for info, split in self._splits.items()}
        if not guard(splits, allowed=lambda: not any(info.is_in_use() for info in self._infos)):
            self.replace_by({})  # Another thread has just taken one, which counts as going back to fp32 here.

    def _join(self, remainder: Tensor, infos: Sequence[ParamInfo], device: torch.device) -> dict[ParamInfo, Tensor]:
        assert self._half is not None
        half = self._half.get()
        with torch.inference_mode(False):
            return {
                # `.data` is no view, whose base would count as another user of the parameter's memory.
                info: info.unflatten(join_master(half[info.span], remainder[info.span]).to(device)).data
                for info in infos
            }

    def _read_one(self, info: ParamInfo) -> Tensor:
        return self.read(self._ranks.device, [info])[info]

    def _restore_for_user(self, info: ParamInfo, use: str) -> None:
        self._restored_for = f"{info.name}, by {use}"
        with self._shard_server.lock:
            self.release(self._ranks.device, None)

    def replace_by(self, values: dict[ParamInfo, Tensor]) -> None:
        for info, value in values.items():
            unguard(info.param, value)
        self._half = None
        self._splits.clear()
        self.on_move()

    def _stay_unsharded(self) -> None:
        if self.half_dtype is not None and self._restored_for:
            note_staying_in_fp32(self._restored_for)
        self.half_dtype = None

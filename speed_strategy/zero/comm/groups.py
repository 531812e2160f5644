"""The engine's process groups and all its collectives, with the differences between back ends and torch versions."""

import socket
import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import ExitStack
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from speed_strategy._compat import backend_collectives, broadcast_coalesced
from speed_strategy.hosts import environment
from speed_strategy.hosts.rendezvous import gloo_variables
from speed_strategy.zero.comm.cpu_collectives import Finish, Routes
from speed_strategy.zero.comm.gloo import close_connections
from speed_strategy.zero.comm.schedule import Schedule, Votes
from speed_strategy.zero.comm.shm import Links
from speed_strategy.zero.comm.small_messages import SmallMessages
from speed_strategy.zero.comm.sockets import link
from speed_strategy.zero.comm.streams import AsyncWork
from speed_strategy.zero.offload import buffer_pool
from speed_strategy.zero.profiling import labelled, waiting

_BROADCAST_BYTES = 2**26
# gloo's reduce-scatter and all-gather take several times as long as sending each shard.
_POINT_TO_POINT = {"cpu"}

_ours: weakref.WeakSet = weakref.WeakSet()


def new_group(members: list[list[int]], timeout: timedelta, backend: str | None) -> Any:
    """Make a group for each list of `members`, and return the one that this rank is in, if any."""
    with environment.setting(**gloo_variables()):
        group: Any = dist.new_subgroups_by_enumeration(members, timeout, backend)[0]
    if group is None:
        return None
    free_without_gil(group)
    _ours.add(group)
    return group


def free_without_gil(group: Any) -> None:
    """On torch 2.7 a group is freed with the GIL held, and waits for gloo's threads, which may need the GIL to let go
    of a tensor. A back end that outlives its group is freed without the GIL.
    """
    backends = [group._get_backend(device) for device in group._device_types]
    weakref.finalize(group, backends.clear).atexit = False


def is_ours(group: Any) -> bool:
    return group in _ours


def all_to_all_pays(hosts: Iterable[Hashable]) -> bool:
    """Whether no host sends more in a 16-bit all-to-all than in an fp32 ring. Each rank names its host."""
    counts = Counter(hosts)
    size = counts.total()
    return all(2 * local * (size - local) <= 4 * (size - 1) for local in counts.values())


class ProcessGroups:
    """The engine's own process groups, which the user's collectives never use. A single rank has none.

    State is sharded over a shard group of `size` ranks, in which this one is number `rank`. With a `shard_size`, the
    `world` holds several shard groups, each with a replica of the state.

    GPU ranks order their collectives by `schedule`. Before calling `all_gather`, `gather_shards` or `exchange`, a rank
    must have met the others through `schedule` or at a sync point, and must have run no user code since.
    """

    def __init__(self, device: torch.device, world_size: int, timeout: timedelta, shard_size: int | None = None):
        self.device, self.timeout = device, timeout
        self.world, self.size = world_size, shard_size or world_size
        self.world_rank = dist.get_rank() if world_size > 1 else 0
        self.rank = self.world_rank % self.size
        self.is_first = self.world_rank == 0
        self.others = [(self.rank + step) % self.size for step in range(1, self.size)]
        self.point_to_point = device.type in _POINT_TO_POINT
        self._groups: list[Any] = []
        # For what uses a `new_group`, and must end before it.
        self.closing = ExitStack()
        everyone = [list(range(world_size))]
        # For broadcasts and sums over the world. They overlap nothing: the caller, or its stream, waits at once.
        self._everyone = self.new_group(everyone, None)
        # For control messages over the world. They block the calling thread, but on gloo they never wait for a GPU.
        self.control = self.new_group(everyone, "gloo")
        # `data` has the shard group's reduce-scatters, which overlap backward, and its all-gathers, which overlap the
        # update or the forward pass. Whoever uses the result waits, through an `AsyncWork`. `shard_control` is
        # `control` for the shard group. `replicas` joins the ranks that own the same shard: its all-reduces overlap
        # backward, and the reducer waits for them.
        self.data, self.shard_control, self.replicas = self._everyone, self.control, None
        if self.size < world_size:
            groups = [everyone[0][first : first + self.size] for first in range(0, world_size, self.size)]
            self.data, self.shard_control = self.new_group(groups, None), self.new_group(groups, "gloo")
            self.replicas = self.new_group([everyone[0][rank :: self.size] for rank in range(self.size)], None)
        # `ShardServer` has this group to itself. Its thread answers while this rank does anything else, and only the
        # rank that asked waits.
        self.serving = self.new_group(everyone, "gloo")
        # Shared-memory mailboxes to the CPU ranks on this host: for the collectives, and for `ShardServer`'s replies.
        self._messages, self.replies = Links(timeout), Links(timeout)
        # The ranks of the shard group, in sets that share memory.
        self.hosts = [[rank] for rank in range(self.size)]
        if self.point_to_point and self.size > 1:
            self.hosts = link(self.rank, self.size, [self._messages, self.replies], self.group_gather)
        self._routes = Routes(self.rank, self.hosts, self._messages)
        by_collectives = self.size > 1 and not self.point_to_point
        # For the control messages of an ordinary step, and apart from them for votes, since a thread may cast one while
        # this rank is in another collective. Votes span the world, since sums over replicas must keep their place among
        # the other collectives too.
        self._small = [SmallMessages(self.world_rank, timeout) for _ in range(1 + by_collectives)]
        voters = self.new_group(everyone, "gloo") if by_collectives else None
        if world_size > 1:
            self._link_small_messages([self.control, voters])
        self.schedule = Schedule(Votes(self._small[1], voters) if by_collectives else None, timeout)
        # Straight to the back end, since in torch's dispatcher they would meet `meeting_first`'s Python kernels.
        self._collectives: Any = backend_collectives(self.data, device) if by_collectives else None
        # Whether 16-bit gradients travel as they are. If not, `reduce_scatter` should be given them in fp32.
        self.sends_16_bits = not by_collectives or all_to_all_pays(self.group_gather(socket.gethostname()))

    @property
    def shares_memory(self) -> bool:
        """Whether all ranks of the shard group share memory."""
        return self.point_to_point and self.size > 1 and len(self.hosts) == 1

    def group_gather(self, value: Any) -> list[Any]:
        """Gather a Python object from each rank of the shard group."""
        values = [None] * self.size
        dist.all_gather_object(values, value, group=self.shard_control)
        return values

    def new_group(self, members: list[list[int]], backend: str | None) -> Any:
        """One that is cut off and closed with the others."""
        if len(members[0]) == 1:
            return None
        if (group := new_group(members, self.timeout, backend)) is not None:
            self._groups.append(group)
        return group

    def _link_small_messages(self, groups_of_all: list[Any]) -> None:
        hosts = link(self.world_rank, self.world, self._small, self.host_gather)
        firsts = [host[0] for host in hosts]
        for messages, of_all in zip(self._small, groups_of_all, strict=False):
            messages.use(hosts, of_all if len(hosts) == self.world else self.new_group([firsts], "gloo"))

    def cut_off(self) -> None:
        """Make the ranks that wait for this one in an engine collective raise. They can still read its shards."""
        for ends in self._messages, *self._small:
            ends.close()
        for group in (group for group in self._groups if group is not self.serving):
            close_connections(group)

    def close(self) -> None:
        self.closing.close()
        self.schedule.close()
        for ends in self._messages, self.replies, *self._small:
            ends.close()
        while self._groups:
            dist.destroy_process_group(self._groups.pop())
        # A group's threads end with its last reference, and one that outlives Python can abort the process.
        self._everyone = self.control = self.data = self.shard_control = self.replicas = self.serving = None
        self._collectives = None

    def outgoing(self, numel: int, dtype: torch.dtype) -> Tensor:
        """An uninitialised buffer that `reduce_scatter` needn't copy. It must not be written to after that call."""
        if self._messages.outbox is None:
            return buffer_pool.empty(numel, dtype, self.device)
        return self._messages.outbox.empty(numel * dtype.itemsize).view(dtype)

    @labelled("reduce_scatter")
    def reduce_scatter(self, buffer: Tensor, finish: Finish) -> AsyncWork:
        """Hand `finish` tensors whose sum is this rank's shard of the sum of every rank's `buffer`.

        16-bit shards are never summed in 16 bits. `finish` must not keep the tensors, or write to them.
        """
        if self.point_to_point or self.size == 1:
            return self._routes.reduce_scatter(buffer, finish, self.data)
        if buffer.dtype in (torch.float32, torch.float64):
            parts: Sequence[Tensor] = [buffer.new_empty(buffer.numel() // self.size)]
            transfer = self._collectives.reduce_scatter(parts[0], buffer)
        else:
            received = torch.empty_like(buffer)
            parts = received.chunk(self.size)
            transfer = self._collectives.all_to_all(received.view(torch.uint8), buffer.view(torch.uint8), [], [])
        return AsyncWork([transfer], lambda: finish(parts))

    def give_up_reducing(self) -> None:
        """Make a rank of this host that has started more reductions than this one raise `GaveUp` instead of waiting."""
        for rank, inbox in self._messages.inboxes.items():
            assert self._messages.outbox is not None
            self._messages.outbox.give_up(rank)
            inbox.expect(0)  # If it gives up at the same point, both go on.

    @labelled("all_reduce")
    def sum_replicas(self, shard: Tensor, then: Callable[[], None]) -> AsyncWork:
        return AsyncWork([dist.all_reduce(shard, group=self.replicas, async_op=True)], then)

    @labelled("all_gather")
    def all_gather(self, buffer: Tensor, shard: Tensor | None = None) -> AsyncWork:
        """Fill `buffer` with every rank's shard. This rank's is either in its place there, or given as `shard`."""
        if self._collectives is not None:
            raw = buffer.view(torch.uint8)
            size = raw.numel() // self.size
            own = raw[self.rank * size : (self.rank + 1) * size] if shard is None else shard.view(torch.uint8)
            return AsyncWork([self._collectives.all_gather(raw, own)])
        if shard is not None:
            buffer.view(self.size, -1)[self.rank] = shard
        return AsyncWork() if self.size == 1 else self._routes.all_gather(buffer, self.data)

    @labelled("all_gather")
    def pass_around(self, pieces: dict[int, list[Tensor]]) -> AsyncWork:
        """All-gather flat tensors that needn't be adjacent in memory. It needs a group that `shares_memory`."""
        return self._routes.pass_around(pieces)

    @labelled("send_and_receive")
    def exchange(self, sent: Sequence[tuple[int, Tensor]], received: Sequence[tuple[int, Tensor]]) -> None:
        """Send flat tensors to some ranks and receive others. Both ends must list their tensors in the same order."""
        on_gpu = any(tensor.is_cuda for _, tensor in (*sent, *received))
        if on_gpu and self.data is not None and dist.get_backend(self.data) == "gloo":
            # GPUs without NCCL, as on Windows: gloo sends only host memory.
            staged = [(rank, torch.empty_like(tensor, device="cpu")) for rank, tensor in received]
            self.exchange([(rank, tensor.cpu()) for rank, tensor in sent], staged)
            for (_, target), (_, source) in zip(received, staged, strict=True):
                target.copy_(source)
            return
        own = ([tensor for rank, tensor in each if rank == self.rank] for each in (sent, received))
        for source, target in zip(*own, strict=True):
            if source.data_ptr() != target.data_ptr():
                target.copy_(source)
        operations = [
            dist.P2POp(operation, tensor.view(torch.uint8), group=self.data, group_peer=rank)
            for operation, tensors in ((dist.irecv, received), (dist.isend, sent))
            for rank, tensor in tensors
            if rank != self.rank and tensor.numel()
        ]
        AsyncWork(dist.batch_isend_irecv(operations) if operations else []).wait()

    def gather_shards(self, shard: Tensor) -> Tensor:
        """Every rank's `shard`, end to end."""
        full = shard.new_empty(self.size * shard.numel())
        self.all_gather(full, shard).wait()
        return full

    @labelled("all_reduce")
    def sum(self, value: Tensor, everywhere: bool = False) -> Tensor:
        """All-reduce over the shard group, or over the world if `everywhere`."""
        if (group := self._everyone if everywhere else self.data) is None:
            return value
        self.schedule.meet()
        with waiting():
            one_number = value.is_cpu and value.ndim == 0 and value.dtype == torch.float64
            if one_number and group is self._everyone and self._small[0].on_one_host:
                return value.new_full((), self._small[0].total(value.item()))
            total = value.clone()
            if self._collectives is not None and group is self.data and value.device == self.device:
                self._collectives.all_reduce([total]).wait()
            else:
                dist.all_reduce(total, group=group)
        return total

    @labelled("broadcast")
    def broadcast(self, tensors: Iterable[Tensor]) -> None:
        """Give every rank the values of rank 0, as DDP does."""
        detached = [tensor.detach() for tensor in tensors]
        if self.world > 1 and detached:
            self.schedule.meet()
            with waiting():
                broadcast_coalesced(self._everyone, detached, _BROADCAST_BYTES, 0)

    @labelled("agree")
    def small_max(self, values: Sequence[int]) -> Sequence[int]:
        """As `host_max`, but much quicker, for up to a hundred values."""
        with waiting():
            return self._small[0].highest(values)

    @labelled("agree")
    def host_max(self, values: Sequence[int]) -> list[int]:
        if self.world == 1:
            return list(values)
        tensor = torch.tensor(values, dtype=torch.int32, device="cpu")
        with waiting():
            dist.all_reduce(tensor, dist.ReduceOp.MAX, group=self.control)
        return tensor.tolist()

    def host_broadcast(self, value: Any, source: int) -> Any:
        values = [value]
        dist.broadcast_object_list(values, source, self.control)
        return values[0]

    def host_gather(self, value: Any) -> list[Any]:
        if self.world == 1:
            return [value]
        values = [None] * self.world
        dist.all_gather_object(values, value, group=self.control)
        return values

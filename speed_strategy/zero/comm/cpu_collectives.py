"""Reduce-scatter and all-gather for CPU ranks, through shared memory within a host and gloo between hosts.

gloo's own collectives take several times as long as sending each shard directly. Each shard crosses the network once
for each other host, since one rank there relays it for the rest.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from speed_strategy._compat import foreach_copy_
from speed_strategy.ops.accumulate import sum_into
from speed_strategy.zero.comm.shm import Links
from speed_strategy.zero.comm.streams import AsyncWork
from speed_strategy.zero.offload import buffer_pool

# Takes the parts whose sum is this rank's reduced shard, and may start further work.
Finish = Callable[[Sequence[Tensor]], AsyncWork | None]

# Message tags. A host with one rank starts a sum earlier than other hosts do, so the two kinds of message may arrive in
# either order.
_SUM, _SHARD = 1, 2


def relayed_by(hosts: Sequence[Sequence[int]]) -> dict[int, list[int]]:
    """For each rank, whose shards it handles on its host: its own, and those of its counterparts on other hosts."""
    places = sorted((rank, place) for host in hosts for place, rank in enumerate(host))
    return {
        relay: [rank for rank, place in places if place % len(host) == index]
        for host in hosts
        for index, relay in enumerate(host)
    }


class Routes:
    """Knows which rank sends what to which, and runs the collectives that way."""

    def __init__(self, rank: int, hosts: Sequence[Sequence[int]], links: Links) -> None:
        self._rank, self._links = rank, links
        self._relayed = relayed_by(hosts)
        self._size = len(self._relayed)
        self._host = next(host for host in hosts if rank in host)
        self._near = [other for other in self._host if other != rank]
        # The ranks of other hosts that this one relays for, and those that relay for it, with their hosts' sizes.
        self._clients = [other for other in self._relayed[rank] if other != rank]
        self._relays = {
            other: len(host) for host in hosts for other in host if other != rank and rank in self._relayed[other]
        }
        self._one_host = len(hosts) == 1

    def reduce_scatter(self, buffer: Tensor, finish: Finish, group: Any) -> AsyncWork:
        shards, mine = buffer.view(self._size, -1), self._relayed[self._rank]
        for other in self._near:
            for owner in self._relayed[other]:
                self._post(shards[owner], [other])
        inboxes = self._links.inboxes
        arriving = {(other, owner): inboxes[other].expect(shards[0].nbytes) for other in self._near for owner in mine}

        def parts_for(owner: int) -> list[Tensor]:
            return [
                shards[owner] if other == self._rank else arriving[other, owner].data.view(buffer.dtype)
                for other in self._host
            ]

        def between_hosts() -> AsyncWork:
            wide = torch.promote_types(buffer.dtype, torch.float32)
            theirs = {
                relay: buffer_pool.empty(shards.shape[1], buffer.dtype if ranks == 1 else wide, buffer.device)
                for relay, ranks in self._relays.items()
            }
            transfers = [group.recv([_raw(part)], relay, _SUM) for relay, part in theirs.items()]
            transfers += [group.send([_raw(_summed(parts_for(owner), wide))], owner, _SUM) for owner in self._clients]
            parts = sorted({**theirs, self._rank: _summed(parts_for(self._rank), wide)}.items())
            return AsyncWork(transfers, lambda: finish([part for _, part in parts]))

        if not self._near:
            return between_hosts()
        if self._one_host:
            return AsyncWork([*arriving.values()], lambda: finish(parts_for(self._rank)))
        return AsyncWork([*arriving.values()], between_hosts)

    def all_gather(self, buffer: Tensor, group: Any) -> AsyncWork:
        shards = _raw(buffer).view(self._size, -1)

        def within_host() -> AsyncWork:
            return self.pass_around({rank: [shards[owner] for owner in self._relayed[rank]] for rank in self._host})

        if self._one_host:
            return within_host()
        transfers = [group.recv([shards[owner]], owner, _SHARD) for owner in self._clients]
        transfers += [group.send([shards[self._rank]], relay, _SHARD) for relay in self._relays]
        return AsyncWork(transfers, within_host if self._near else lambda: None)

    def pass_around(self, pieces: dict[int, list[Tensor]]) -> AsyncWork:
        """Give the flat tensors listed for each rank of this host the values they have there. All have one dtype."""
        sizes = {rank: sum(piece.nbytes for piece in pieces[rank]) for rank in self._host}
        if sizes[self._rank]:
            assert self._links.outbox is not None
            message = self._links.outbox.empty(sizes[self._rank])
            foreach_copy_(_split_like(pieces[self._rank], message), pieces[self._rank])
            self._post(message, self._near)
        arriving = {other: self._links.inboxes[other].expect(sizes[other]) for other in self._near if sizes[other]}

        def unpack() -> None:
            for other, delivery in arriving.items():
                foreach_copy_(pieces[other], _split_like(pieces[other], delivery.data))

        return AsyncWork([*arriving.values()], unpack)

    def _post(self, tensor: Tensor, ranks: list[int]) -> None:
        assert self._links.outbox is not None
        self._links.outbox.send(_raw(tensor), ranks)


def _raw(tensor: Tensor) -> Tensor:
    return tensor.view(torch.uint8)


def _split_like(pieces: list[Tensor], message: Tensor) -> tuple[Tensor, ...]:
    return message.view(pieces[0].dtype).split_with_sizes([*map(Tensor.numel, pieces)])


def _summed(parts: list[Tensor], dtype: torch.dtype) -> Tensor:
    if len(parts) == 1:
        return parts[0]
    total = buffer_pool.empty(parts[0].numel(), dtype, parts[0].device)
    sum_into(total, parts)
    return total

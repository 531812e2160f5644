"""Gathers shards at the end of a fit, into memory that the ranks of a host have in common.

Each rank maps that memory copy-on-write, so its tensors behave as its own and outlive the other ranks.
"""

import os
import secrets
import socket
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate

import torch
from torch import Tensor

from speed_strategy.zero.comm.groups import ProcessGroups
from speed_strategy.zero.offload.placement import HOST, Held, load_into

# In bytes. Below this size, each rank gets its own copy.
_SHARED_FROM = 2**20
# Bytes of each rank's shard in one all-gather.
_STEP = 2**24


class GatheredShards:
    """Every rank's shard, concatenated in host memory."""

    def __init__(self, flat: Tensor, shared: bool) -> None:
        self._flat, self._shared = flat, shared
        self._storage = flat.untyped_storage()

    def part(self, span: slice, shape: Sequence[int], strides: Sequence[int]) -> Tensor:
        """One tensor, with a storage of its own. Otherwise saving it would save all the others too."""
        if not self._shared or span.stop - span.start < 2:
            return self._flat[span].clone().as_strided(shape, strides).data
        width = self._flat.itemsize
        return self._flat.new_empty(0).set_(self._storage[span.start * width : span.stop * width], 0, shape, strides)


class HostMemory:
    """Gathers shards to the host. All ranks of a shard group construct it together, and call it together."""

    def __init__(self, ranks: ProcessGroups) -> None:
        self.ranks = ranks
        with _nameless_file() as file:
            files = ranks.group_gather((socket.gethostname(), file))
            here = (rank for rank, (host, other) in enumerate(files) if host == files[ranks.rank][0] and other)
            first = next((rank for rank in here if file and _is_reachable(*files[rank][1])), ranks.rank)
            firsts = ranks.group_gather(first)
        # The ranks that map the files of one of them, which is `first`.
        self._first, self._near = first, [rank for rank, theirs in enumerate(firsts) if theirs == first]

    def concatenate(self, shard: Held) -> GatheredShards:
        """The shards have one dtype, and may differ in length."""
        ranks = self.ranks
        with _nameless_file() as file:
            lengths, files = zip(*ranks.group_gather((shard.numel(), file)), strict=True)
            total = sum(lengths)
            large = total * shard.dtype.itemsize >= _SHARED_FROM
            if shared := large and len(self._near) > 1:
                path, _ = files[self._first]
                written, flat = (torch.from_file(path, s, total, dtype=shard.dtype, device=HOST) for s in (True, False))
            else:
                written = flat = torch.empty(total, dtype=shard.dtype, device=HOST)
            rows = [written[end - length : end] for end, length in zip(accumulate(lengths), lengths, strict=True)]
            if shared and len(self._near) == ranks.size:
                load_into(rows[ranks.rank], shard)
            else:
                self._all_gather(shard, rows, self._near if shared else [ranks.rank])
            if large:
                ranks.group_gather(None)
        return GatheredShards(flat, shared)

    def _all_gather(self, shard: Held, rows: list[Tensor], writers: list[int]) -> None:
        """Gather through the device, whose links are the fast ones. The `writers` divide the rows among them."""
        ranks, step, longest = self.ranks, _STEP // shard.dtype.itemsize, max(map(len, rows))
        for start in range(0, longest, step):
            span = slice(start, start + step)
            buffer = torch.empty(ranks.size, min(step, longest - start), dtype=shard.dtype, device=ranks.device)
            if length := len(rows[ranks.rank][span]):
                load_into(buffer[ranks.rank, :length], shard[span])
            ranks.all_gather(buffer.view(-1)).wait()
            for rank in range(writers.index(ranks.rank), ranks.size, len(writers)):
                rows[rank][span] = buffer[rank, : len(rows[rank][span])]


def shares_files() -> bool:
    """Whether ranks may map each other's files in memory. A limit on the size of files holds for those too."""
    if sys.platform == "linux" and os.environ.get("SPEED_SHARED_MEMORY") != "0":
        import resource

        return resource.getrlimit(resource.RLIMIT_FSIZE)[0] == resource.RLIM_INFINITY
    return False


@contextmanager
def _nameless_file() -> Iterator[tuple[str, str] | None]:
    """The path of an empty file in memory, and its name. Only this user can open it, and only during the block."""
    if sys.platform == "linux" and shares_files():
        name = f"speed-strategy-{secrets.token_hex(16)}"
        with open(os.memfd_create(name), "rb") as file:
            yield f"/proc/{os.getpid()}/fd/{file.fileno()}", name
    else:
        yield None


def _is_reachable(path: str, name: str) -> bool:
    """Hosts may have one name, and containers number their processes apart."""
    return os.access(path, os.R_OK | os.W_OK) and name in os.readlink(path)

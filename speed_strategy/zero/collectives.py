"""All that the engine sends between ranks in step, and the differences between back ends and torch versions."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

# torch 2.13 deprecates the `_tensor` names.
_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
_reduce_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor

_BROADCAST_BYTES = 2**26


@dataclass
class Transfer:
    """Communication under way. `wait` ends it and runs what has to follow."""

    works: list[Any] = field(default_factory=list)
    then: Callable[[], None] = lambda: None

    def wait(self) -> None:
        for work in self.works:
            work.wait()
        self.then()


class Ranks:
    """The engine's own process groups. A single rank has none.

    `data` carries tensors, apart from the user's collectives. `control` is gloo on the host, so that ranks can
    agree on something without waiting for a GPU.
    """

    def __init__(self, device: torch.device, world_size: int, timeout: timedelta) -> None:
        self.device = device
        self.size = world_size
        self.timeout = timeout
        self.rank = 0
        self.data: Any = None
        self.control: Any = None
        if world_size > 1:
            self.rank = dist.get_rank()
            self.data = dist.new_group(timeout=timeout)
            self.control = dist.new_group(backend="gloo", timeout=timeout)
        self.others = [(self.rank + step) % world_size for step in range(1, world_size)]
        # gloo's reduce-scatter and all-gather take several times as long as sending each share directly.
        self.point_to_point = device.type == "cpu"

    def close(self) -> None:
        if self.size > 1:
            dist.destroy_process_group(self.data)
            dist.destroy_process_group(self.control)

    def reduce_scatter(self, buffer: Tensor, finish: Callable[[Sequence[Tensor]], None]) -> Transfer:
        """Hand `finish` tensors whose sum is this rank's share of the sum of every rank's `buffer`.

        16-bit shares arrive unsummed, so that `finish` can sum them in fp32.
        """
        shares = buffer.view(self.size, -1)
        if self.point_to_point:
            parts = [share if rank == self.rank else torch.empty_like(share) for rank, share in enumerate(shares)]
            works = [self.data.recv([parts[rank].view(torch.uint8)], rank, 0) for rank in self.others]
            works += [self.data.send([shares[rank].view(torch.uint8)], rank, 0) for rank in self.others]
        elif buffer.dtype in (torch.float32, torch.float64):
            parts = [torch.empty_like(shares[0])]
            works = [_reduce_scatter(parts[0], buffer, group=self.data, async_op=True)]
        else:
            received = torch.empty_like(buffer)
            parts = list(received.view(self.size, -1))
            works = [
                dist.all_to_all_single(
                    received.view(torch.uint8), buffer.view(torch.uint8), group=self.data, async_op=True
                )
            ]
        return Transfer(works, lambda: finish(parts))

    def all_gather(self, buffer: Tensor) -> Transfer:
        """Fill in the other ranks' shares of `buffer`, in place."""
        if self.size == 1:
            return Transfer()
        raw = buffer.view(torch.uint8)
        shares = raw.view(self.size, -1)
        if not self.point_to_point:
            return Transfer([_all_gather(raw, shares[self.rank], group=self.data, async_op=True)])
        works = [self.data.recv([shares[rank]], rank, 0) for rank in self.others]
        return Transfer(works + [self.data.send([shares[self.rank]], rank, 0) for rank in self.others])

    def gather_shares(self, share: Tensor) -> Tensor:
        """Every rank's `share`, end to end."""
        whole = share.new_empty(self.size, share.numel())
        whole[self.rank] = share
        self.all_gather(whole.view(-1)).wait()
        return whole.view(-1)

    def sum(self, value: Tensor) -> Tensor:
        if self.size > 1:
            value = value.clone()
            dist.all_reduce(value, group=self.data)
        return value

    def broadcast(self, tensors: Iterable[Tensor]) -> None:
        """Give every rank the values of rank 0, as DDP does."""
        detached = [tensor.detach() for tensor in tensors]
        if self.size > 1 and detached:
            dist._broadcast_coalesced(self.data, detached, _BROADCAST_BYTES, 0)

    def host_max(self, values: list[int]) -> list[int]:
        if self.size == 1:
            return values
        tensor = torch.tensor(values, dtype=torch.int32, device="cpu")
        dist.all_reduce(tensor, dist.ReduceOp.MAX, group=self.control)
        return tensor.tolist()

    def host_gather(self, value: Any) -> list[Any]:
        if self.size == 1:
            return [value]
        values = [None] * self.size
        dist.all_gather_object(values, value, group=self.control)
        return values

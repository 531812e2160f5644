"""Communication under way."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from speed_strategy.zero.waits import waiting


@dataclass
class Transfer:
    """`then` runs when the `works` have ended, and may start more."""

    works: list[Any] = field(default_factory=list)
    then: Callable[[], "Transfer | None"] = lambda: None

    def advance(self) -> "Transfer | None":
        if self.works:
            with waiting():
                for work in self.works:
                    work.wait()
        return self.then()

    def wait(self) -> None:
        if (following := self.advance()) is not None:
            following.wait()

    def followed_by(self, last: Callable[[], None]) -> "Transfer":
        def then() -> Transfer | None:
            if (following := self.then()) is not None:
                return following.followed_by(last)
            last()
            return None

        return Transfer(self.works, then)


class Arrival:
    """A tensor that a transfer is filling. Each stream waits for that when it first uses the tensor, and no sooner."""

    def __init__(self, tensor: Tensor, transfer: Transfer) -> None:
        self.tensor, self._transfer = tensor, transfer
        self._index = tensor.device.index if tensor.is_cuda else None
        self._streams: set[int | None] = set()

    def get(self) -> Tensor:
        stream = None if self._index is None else torch._C._cuda_getCurrentRawStream(self._index)
        if stream not in self._streams:
            self._transfer.wait()
            if stream is not None:
                self.tensor.record_stream(torch.cuda.current_stream(self._index))
            self._streams.add(stream)
        return self.tensor

"""One split pass: which tokens are this rank's, and the exchanges of tokens and heads."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from speed_strategy._compat import current_graph_task_id
from speed_strategy.zero.comm.sequence_group import Meeting, Pass, SequenceGroup

# The `Split` goes down to attention as this keyword argument, so a block that backward recomputes still has its own.
KEYWORD = "speed_split"


class Unsplittable(ValueError):
    """Its message says why a model can't be split."""


def share_of(length: int, rank: int, ranks: int) -> slice:
    """The positions that are this rank's. The first ranks have one more if `ranks` doesn't divide the length."""
    return slice(*(length // ranks * index + min(index, length % ranks) for index in (rank, rank + 1)))


class Split:
    def __init__(self, group: SequenceGroup, rows: int, length: int, digest: int) -> None:
        self.group, self.rows, self.length, self._digest = group, rows, length, digest
        shares = [share_of(length, rank, group.size) for rank in range(group.size)]
        self._lengths = [share.stop - share.start for share in shares]
        self.start, self.own = shares[group.rank].start, self._lengths[group.rank]
        # Arguments of the blocks, such as position_ids, as they were before the cut.
        self.uncut: dict[str, Tensor] = {}
        self._met_in = -1

    def gather(self, tensor: Tensor, axis: int) -> Tensor:
        """Every rank's tokens, which lie along this axis."""
        copies = torch.cat([tensor.movedim(axis, 0)] * self.group.size)
        return self._exchange(copies, [self.own] * self.group.size, self._lengths).movedim(0, axis).contiguous()

    def total(self, number: Tensor) -> Tensor:
        """Its sum over the ranks."""
        ones = [1] * self.group.size
        return self._exchange(number.expand(len(ones)), ones, ones).sum()

    def attend(self, attention: Callable[..., Tensor], query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """The arguments and the result have this rank's tokens, and `attention` gets its heads."""
        return self._to_tokens(attention(*self._to_heads([query, key, value])))

    def _to_heads(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """From (rows, heads, own tokens, width) to (rows, own heads, tokens, width), in one exchange."""
        ranks = self.group.size
        if len({tensor.dtype for tensor in tensors}) > 1:
            return [self._to_heads([tensor])[0] for tensor in tensors]
        # Each as (rank, token, row, that rank's heads end to end), so that what arrives is in the tokens' order.
        parts = [tensor.unflatten(1, (ranks, -1)).permute(1, 3, 0, 2, 4).flatten(3) for tensor in tensors]
        received = self._exchange(torch.cat(parts, 3).flatten(0, 1), [self.own] * ranks, self._lengths)
        pieces = zip(received.split([part.shape[3] for part in parts], 2), tensors, strict=True)
        return [piece.unflatten(2, (-1, tensor.shape[3])).permute(1, 2, 0, 3) for piece, tensor in pieces]

    def _to_tokens(self, tensor: Tensor) -> Tensor:
        """From (rows, tokens, own heads, width) to (rows, own tokens, heads, width)."""
        ranks = self.group.size
        received = self._exchange(tensor.transpose(0, 1), self._lengths, [self.own] * ranks)
        return received.unflatten(0, (ranks, -1)).permute(2, 1, 0, 3, 4).flatten(2, 3).contiguous()

    def _exchange(self, tensor: Tensor, sent: list[int], received: list[int]) -> Tensor:
        return _Exchange.apply(tensor, self, sent, received)

    def meet_in_backward(self) -> None:
        if self._met_in != (task := current_graph_task_id()) and self.group.is_usable:
            if self.group.meet(Pass.BACKWARD, self._digest) is not Meeting.TOGETHER:
                raise RuntimeError(
                    f"sequence_parallel has split a forward pass over {self.group.size} ranks, and only some of them "
                    "run backward through it. The ranks of a group must skip a batch together, and use the same "
                    "outputs in their losses."
                )
            self._met_in = task


class _Exchange(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, split: Split, sent: list[int], received: list[int]) -> Tensor:
        ctx.split, ctx.sizes = split, (received, sent)
        return split.group.all_to_all(tensor, sent, received)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        ctx.split.meet_in_backward()
        return _Exchange.apply(grad, ctx.split, *ctx.sizes), None, None, None
